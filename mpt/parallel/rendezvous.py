"""How the processes of a job find each other, and the key-value store that they then share."""

import atexit
import os
import time
from datetime import timedelta

import torch.distributed as dist

from mpt.errors import require

MOST_MESHED_RANKS = 32
"""By default, gloo connects all pairs of ranks in each group. A larger job connects a pair when it is first used."""
_LAZY_VARIABLE = "TORCH_GLOO_LAZY_INIT"
WATCHED_WAIT = timedelta(days=14)
"""A collective's own limit while the watchdog runs. A rank may wait for as long as another makes progress."""
EXIT_PAUSE_SECONDS = 0.25


def join_job(timeout: float) -> None:
    """Under torchrun, makes the default process group unless there is one. Layouts make their own groups from it."""
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if ranks > MOST_MESHED_RANKS:
        os.environ.setdefault(_LAZY_VARIABLE, "1")
    if ranks > 1:
        # A job calls this several times, and needs one pause.
        atexit.unregister(_let_gloo_finish)
        atexit.register(_let_gloo_finish)
    if ranks > 1 and not dist.is_initialized():
        limit = timedelta(seconds=timeout)
        store, rank, size = next(dist.rendezvous("env://", timeout=limit))
        own = dist.PrefixStore(f"attempt{_agree_on_attempt(store, rank, size, timeout)}", store)
        dist.init_process_group("gloo", store=own, rank=rank, world_size=size, timeout=limit)


def connection_limit(timeout: timedelta) -> timedelta:
    """The timeout to make a group with. gloo goes by it when two ranks connect, whatever `set_timeout` says later.

    A lazy connection may be made at any time of a run, and then waits for all that the other rank is busy with.
    """
    return timeout if os.environ.get(_LAZY_VARIABLE, "0") == "0" else WATCHED_WAIT


def fresh_store(name: str) -> dist.Store:
    """A new connection, to keys that nobody has used. Ranks meet if each has asked for `name` equally often."""
    assert dist.group.WORLD
    store = dist.group.WORLD.get_group_store().clone()  # type: ignore[attr-defined]
    times_asked = store.add(f"{name}/users/{dist.get_rank()}", 1)
    return dist.PrefixStore(f"{name}{times_asked}", store)


def _let_gloo_finish() -> None:
    """gloo's threads take the GIL to drop a collective's tensors, and abort the process if Python is ending by then.

    torch offers no way to wait for them while a layout still holds their group (pytorch issue 190489).
    """
    time.sleep(EXIT_PAUSE_SECONDS)


def _agree_on_attempt(store: dist.Store, rank: int, size: int, timeout: float) -> int:
    """torchrun's store outlives a restart, with the dead ranks' addresses in it, and its restart count differs by node.

    So the first rank draws a new number, and each other rank asks for it under a ticket that is new too.
    """
    if rank:
        ticket = store.add("mpt/tickets", 1)
        attempt = int(store.get(f"mpt/answer{ticket}"))
        store.add(f"mpt/joined{attempt}", 1)
        return attempt
    attempt = store.add("mpt/attempts", 1)
    answered = 0
    deadline = time.monotonic() + timeout
    while missing := size - 1 - store.add(f"mpt/joined{attempt}", 0):
        require(time.monotonic() < deadline, f"{missing} of {size} ranks did not start within {timeout:g} s.")
        while answered < store.add("mpt/tickets", 0):
            answered += 1
            store.set(f"mpt/answer{answered}", str(attempt))
        time.sleep(0.02)
    return attempt
