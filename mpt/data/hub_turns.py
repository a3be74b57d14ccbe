"""Lets one rank of each node ask the hub, since a large job would otherwise run into the hub's rate limit."""

import os
import socket
import sys
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_LONGEST_PAUSE_SECONDS = 1.0


def ask_once(path: str, what: str, load: Callable[[bool], T]) -> T:
    """Returns `load(local_files_only)`. Only the node's first rank to want `what` of the model `path` asks the hub.

    The others wait for it, and then read the hub's cache. They meet in the job's store, so this is no collective.
    """
    dist = sys.modules.get("torch.distributed")
    if os.path.exists(path) or not (dist and dist.is_available() and dist.is_initialized()):
        return load(False)
    from huggingface_hub import constants

    store = dist.group.WORLD.get_group_store()
    node = f"{socket.gethostname()}/{os.environ.get('GROUP_RANK')}/{constants.HF_HUB_CACHE}"
    question = f"mpt/hub/{node}/{path}/{what}"
    answer = f"{question}/answer"
    if store.add(question, 1) == 1:
        outcome = "failed"
        try:
            loaded = load(False)
            outcome = "cached"
            return loaded
        finally:
            store.set(answer, outcome)
    # A download can take longer than the store would wait.
    pause = 0.01
    while not store.check([answer]):
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
    # After a failure each rank asks for itself, and so gets the hub's own error.
    return load(store.get(answer) == b"cached")
