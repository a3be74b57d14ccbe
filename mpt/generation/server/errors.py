"""Errors in the form that OpenAI's clients read."""

from aiohttp import web
from aiohttp.typedefs import Handler

from mpt.errors import UsageError, printable

MAX_ERROR_CHARACTERS = 600


class ApiError(Exception):
    """An error with a status and a code of its own. Trying again cannot help."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except UsageError as error:
        return _error_response(400, "invalid_request_error", str(error))
    except ApiError as error:
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        response = _error_response(error.status, kind, str(error), error.code)
        response.headers["X-Should-Retry"] = "false"
        return response
    except web.HTTPTooManyRequests as error:
        response = _error_response(error.status, "rate_limit_error", str(error.text))
        response.headers["Retry-After"] = error.headers["Retry-After"]
        return response
    except web.HTTPClientError as error:
        return _error_response(error.status, "invalid_request_error", str(error.text))


def _error_response(status: int, kind: str, message: str, code: str | None = None) -> web.Response:
    details = {"message": printable(message, MAX_ERROR_CHARACTERS), "type": kind, "param": None, "code": code}
    return web.json_response({"error": details}, status=status)
