"""Work that one rank does for the others on its node."""

import contextlib
import mmap
import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from mpt.errors import UsageError
from mpt.parallel.axis import Axis

T = TypeVar("T")


class Node:
    """The ranks of an axis that run on this machine. Every rank of the axis makes the same calls."""

    def __init__(self, ranks: Axis, work: str = "") -> None:
        """Ranks that name different `work` count as being on different nodes."""
        self.ranks = ranks
        place = (socket.gethostname(), os.environ.get("GROUP_RANK"), work)
        places = ranks.gather_objects(place)
        self._leader = places.index(place)
        self._size = places.count(place)
        self.is_leader = self._leader == ranks.rank

    def share(self, content: bytearray | None) -> bytearray | mmap.mmap | None:
        """Maps the leader's `content` into each of the node's ranks, which then hold one copy between them.

        The file behind it has no name afterwards. If the temporary folder has no room, only the leader gets it.
        """
        with contextlib.ExitStack() as held:
            path = None
            if content is not None and self._size > 1:
                with contextlib.suppress(OSError), contextlib.ExitStack() as attempt:
                    file = attempt.enter_context(tempfile.NamedTemporaryFile(prefix="mpt-"))
                    file.write(content)
                    file.flush()
                    path = file.name
                    held.push(attempt.pop_all())
            path = self.ranks.gather_objects(path)[self._leader]
            mapped = _mapped(path) if path else None
            self.ranks.barrier()
        return content if mapped is None else mapped


@contextlib.contextmanager
def sharing_errors(ranks: Axis) -> Iterator[None]:
    """Ends with a barrier. If the block has found a user's mistake on any rank, all ranks raise it."""
    own = None
    try:
        yield
    except UsageError as error:
        own = error
    first = first_found(own, ranks)
    if first:
        raise own or first


def first_found(own: T | None, ranks: Axis) -> T | None:
    """What the first rank that has found anything has found."""
    return ranks.reduce_objects(own, lambda found: next(filter(None, found), None))


def on_first_rank(work: Callable[[], T], ranks: Axis) -> T:
    """The first rank does the work, and all get its result or the user's mistake that it found."""
    result: Any = None
    with sharing_errors(ranks):
        if ranks.is_first:
            result = work()
    return ranks.broadcast_object(result)


def _mapped(path: str) -> mmap.mmap | None:
    """None if the file is out of reach, as it is from another container with the same host name."""
    try:
        with open(path, "rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except OSError:
        return None
