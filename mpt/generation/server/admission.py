"""Bounds what all clients together make the server hold. Past a bound, a request gets a 429 at once."""

import contextlib
from collections.abc import Iterator

from aiohttp import web

RETRY_AFTER_SECONDS = 2


class Budget:
    """An amount that requests share. It is used from one event loop."""

    def __init__(self, limit: int, what: str) -> None:
        self.limit, self.what = limit, what
        self.used = 0

    @contextlib.contextmanager
    def holding(self, amount: int) -> Iterator[None]:
        """A request that is alone always gets its amount, since trying again could not help it."""
        if self.used and self.used + amount > self.limit:
            raise web.HTTPTooManyRequests(
                text=f"The server is busy: it holds at most {self.limit} {self.what}. Try again shortly.",
                headers={"Retry-After": str(RETRY_AFTER_SECONDS)},
            )
        self.used += amount
        try:
            yield
        finally:
            self.used -= amount
