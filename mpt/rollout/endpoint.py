"""OpenAI's API on loopback, through which an agent written for any framework samples inside its episode."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any, Protocol

from aiohttp import web

from mpt.data.chat.renderer import ChatRenderer
from mpt.data.chat.response_reader import Delta
from mpt.data.tokenizer import Chat, common_length
from mpt.errors import UsageError, require
from mpt.generation.server.errors import ApiError, errors_as_json
from mpt.generation.server.listener import Listener
from mpt.generation.server.protocol.choices import (
    ChoiceWriter,
    ReplyWriter,
    Usage,
    chat_choice,
    chat_logprob,
    message_of,
)
from mpt.generation.server.protocol.fields import Json, decode_body, unsupported
from mpt.generation.server.protocol.requests import SETTING_NAMES, ChatRequest
from mpt.generation.server.protocol.responses_request import ResponsesRequest
from mpt.generation.server.protocol.responses_writer import ResponsesWriter
from mpt.generation.server.transport import Transport
from mpt.generation.text import TokenTexts
from mpt.rollout.answer import Answer, BudgetSpent, PromptTooLong

MODEL_NAME = "policy"
# The clients share this process's interpreter, so a busy trainer can hold one up for a long time.
TIMEOUT_SECONDS = 600
IDLE_SECONDS = 120
# Training needs the run's own sampling settings. Frameworks send the last two unasked, for OpenAI's own models.
IGNORED_FIELDS = frozenset({*SETTING_NAMES, "seed", "reasoning_effort", "verbosity"} - {"ignore_eos"})
# `mpt serve` honours these, but an episode can only leave them at their defaults.
_SERVER_FIELDS = ("ignore_eos", "stop_token_ids", "sample_index", "generated", "top_logprobs")


class Agent(Protocol):
    async def chat(
        self,
        messages: Chat,
        tools: list[Any] | None = None,
        *,
        stop: Sequence[str] | None = None,
        max_new_tokens: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Answer:
        """Is awaited on the endpoint's loop. `messages` are in normalized form."""


class _Access:
    """What one key gives access to. Only `is_closed` is touched outside the endpoint's loop."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.is_closed = False
        self.calls: set[asyncio.Task[Answer]] = set()
        self._stored: dict[str, Chat] = {}
        self._last_stored: Chat = []

    def cancel_calls(self) -> None:
        for call in self.calls:
            call.cancel()

    def store(self, response_id: str, chat: Chat) -> None:
        """Most clients send the whole chat again at each turn, so equal messages are kept once."""
        shared = common_length(self._last_stored, chat)
        self._stored[response_id] = self._last_stored = self._last_stored[:shared] + chat[shared:]

    def stored_chat(self, response_id: str | None) -> Chat:
        if response_id is None:
            return []
        if response_id not in self._stored:
            problem = f"previous_response_id={response_id!a:.80} is no stored response of this episode."
            raise ApiError(400, "previous_response_not_found", problem)
        return self._stored[response_id]


class EpisodeEndpoint:
    """One listener serves all episodes of a process, and the key of a request says whose it is."""

    def __init__(self, renderer: ChatRenderer, on_ignored: Callable[[str], object] | None = None) -> None:
        """`on_ignored` is told once about each field that a request sets in vain. It runs on the endpoint's thread."""
        self._on_ignored = on_ignored
        self._reported: set[str] = set()
        self._token_texts = TokenTexts(renderer.tokenizer)
        self._transport = Transport(TIMEOUT_SECONDS)
        self._accesses: dict[str, _Access] = {}
        self._started = int(time.time())
        application = web.Application(middlewares=[errors_as_json])
        application.router.add_get("/v1/models", self._models)
        application.router.add_post("/v1/chat/completions", self._chat)
        application.router.add_post("/v1/responses", self._respond)
        self._listener = Listener(application, "127.0.0.1", 0, IDLE_SECONDS)
        self.base_url = f"{self._listener.url}/v1"

    def open(self, agent: Agent) -> str:
        """A secret key whose requests go to this agent. Any thread may call this."""
        key = f"mpt-{secrets.token_urlsafe(24)}"
        self._accesses[key] = _Access(agent)
        return key

    def close_key(self, api_key: str) -> None:
        """Later requests get a 401, as do those in flight, whose calls are cancelled. Any thread may call this."""
        access = self._accesses.pop(api_key, None)
        if access is not None:
            access.is_closed = True
            self._listener.loop.call_soon_threadsafe(access.cancel_calls)

    def close(self) -> None:
        for key in list(self._accesses):
            self.close_key(key)
        self._listener.close()

    async def _models(self, request: web.Request) -> web.Response:
        self._access_of(request)
        model = {"id": MODEL_NAME, "object": "model", "created": self._started, "owned_by": "mpt"}
        return web.json_response({"object": "list", "data": [model]})

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        access = self._access_of(request)
        chat = self._chat_request(await self._receive(request))
        answers = await _ask(access, chat)
        model = chat.model or MODEL_NAME
        writer = ChoiceWriter(model, is_chat=True, streams=chat.stream, streams_usage=chat.streams_usage)
        choices = [self._choice(index, answer, chat) for index, answer in enumerate(answers)]
        return await self._send(request, writer, choices, answers)

    async def _respond(self, request: web.Request) -> web.StreamResponse:
        access = self._access_of(request)
        values = await self._receive(request)
        responses = ResponsesRequest.read(values)
        messages = [*access.stored_chat(responses.previous_response_id), *responses.messages()]
        chat = self._chat_request(responses.chat_body(values, messages))
        (answer,) = await _ask(access, chat)
        writer = ResponsesWriter(chat.model or MODEL_NAME, responses, chat)
        choice = self._choice(0, answer, chat)
        if responses.store:
            access.store(writer.id, [*messages, _as_input(message_of(choice))])
        return await self._send(request, writer, [choice], [answer])

    def _access_of(self, request: web.Request) -> _Access:
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        access = self._accesses.get(key)
        if access is None:
            raise _not_running()
        return access

    async def _receive(self, request: web.Request) -> Json:
        async with self._transport.body(request) as body:
            return decode_body(body)

    def _chat_request(self, values: Json) -> ChatRequest:
        chat = ChatRequest.read_body({name: value for name, value in values.items() if name not in IGNORED_FIELDS})
        for name in _SERVER_FIELDS:
            if getattr(chat, name):
                raise unsupported(
                    name, getattr(chat, name), [ChatRequest.model_fields[name].get_default(call_default_factory=True)]
                )
        require(chat.token_limit != 0, "max_tokens must be at least 1, not 0.")
        for name in sorted(IGNORED_FIELDS - self._reported):
            if values.get(name) is not None:
                self._reported.add(name)
                if self._on_ignored:
                    self._on_ignored(name)
        return chat

    def _choice(self, index: int, answer: Answer, chat: ChatRequest) -> Json:
        message = answer.message
        calls = message.get("tool_calls", [])
        if not chat.parallel_tool_calls:
            calls = calls[:1]
        text = Delta(message.get("reasoning_content", ""), message["content"])
        choice = chat_choice(index, text, calls, answer.finish_reason, streams=chat.stream)
        if chat.logprobs:
            pairs = zip(self._token_texts.of(answer.token_ids), answer.logprobs, strict=True)
            entries: list[Json] = [
                chat_logprob(token, float(logprob)) | {"top_logprobs": []} for token, logprob in pairs
            ]
            choice["logprobs"] = {"content": entries}
        if chat.return_token_ids:
            choice["token_ids"] = list(map(int, answer.token_ids))
        return choice

    async def _send(
        self, request: web.Request, writer: ReplyWriter, choices: list[Json], answers: list[Answer]
    ) -> web.StreamResponse:
        async def pieces() -> AsyncGenerator[Json, None]:
            for choice in choices:
                yield choice

        usage = Usage(answers[0].prompt_tokens, sum(len(answer.token_ids) for answer in answers))
        return await self._transport.reply(request, writer, pieces(), lambda: usage)


async def _ask(access: _Access, chat: ChatRequest) -> list[Answer]:
    """One call of the agent for each choice. When one fails, or the client leaves, the others are cancelled."""
    # The key may have been closed while the body arrived.
    if access.is_closed:
        raise _not_running()
    calls = [asyncio.create_task(_call(access.agent, chat)) for _ in range(chat.n)]
    access.calls.update(calls)
    answers = asyncio.gather(*calls)
    try:
        # A cancelled call must not look like a cancelled handler, whose client would see no reply and try again.
        await asyncio.wait([answers])
    finally:
        access.calls.difference_update(calls)
        for call in calls:
            call.cancel()
        answers.add_done_callback(lambda done: done.exception())
    if isinstance(answers.exception(), asyncio.CancelledError):
        raise _not_running()
    return answers.result()


async def _call(agent: Agent, chat: ChatRequest) -> Answer:
    try:
        return await agent.chat(
            chat.messages,
            chat.offered_tools or None,
            stop=chat.stop_strings or None,
            max_new_tokens=chat.token_limit,
            chat_template_kwargs=chat.chat_template_kwargs or None,
        )
    except BudgetSpent:
        raise ApiError(400, "context_length_exceeded", "The episode has no tokens left.") from None
    except PromptTooLong as error:
        raise ApiError(400, "context_length_exceeded", str(error)) from None
    except (UsageError, asyncio.CancelledError):
        raise
    except BaseException as error:  # Even SystemExit, which would stop the loop of all episodes.
        raise ApiError(500, "episode_failed", f"The episode could not answer: {error!r}") from None


def _as_input(message: Json) -> Json:
    """The assistant's message as a later request would have it."""
    given: Json = {"role": "assistant", "content": message["content"] or ""}
    if "reasoning_content" in message:
        given["reasoning_content"] = message["reasoning_content"]
    if "tool_calls" in message:
        given["tool_calls"] = [{key: call[key] for key in ("type", "id", "function")} for call in message["tool_calls"]]
    return given


def _not_running() -> ApiError:
    return ApiError(401, "invalid_api_key", "This key is not that of a running episode. Pass episode.api_key.")
