"""What a failure means, in the terms of a run's phases and keys."""

import errno
import os
import re

from mpt.errors import UsageError

_LOST_PEER = re.compile(r"gloo/transport|ncclRemoteError|NCCL communicator was aborted")
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|bad_alloc|MemoryError|ALLOC_FAILED")
_NO_SPACE = re.compile("|".join(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))))

_SPLIT = "raise parallel.tp or parallel.pp"
_GENERATING = (
    f"Lower rollout.cache_gib, rollout.max_batch or rollout.prefill_tokens, set train.offload=true, or {_SPLIT}"
)
_UPDATING = f"Lower train.microbatch_tokens, set train.recompute=true, set parallel.cp for long samples, or {_SPLIT}"
MEMORY_ADVICE = {
    "load": f"Use more ranks, {_SPLIT}, or train less of the model with lora.rank",
    "generate": _GENERATING,
    "ahead": _GENERATING,
    "sync": f"Raise rollout.tp or rollout.pp, set train.offload=true, or {_SPLIT}",
    "reward": f"Lower train.microbatch_tokens, set train.offload=true, or {_SPLIT}",
    "forward": f"Lower train.microbatch_tokens, set train.offload=true, or {_SPLIT}",
    "eval": f"Lower train.microbatch_tokens or, in RL, rollout.cache_gib or rollout.max_batch, or {_SPLIT}",
    "save": "Set checkpoint.background=false, which needs no copy of the checkpoint in host memory",
    "export": "The last checkpoint is complete: run mpt export on it where there is more host memory",
}


def is_lost_peer(error: BaseException) -> bool:
    """Whether a collective raised this because another rank is gone. Such an error is never the root cause."""
    return not isinstance(error, UsageError) and _cause_like(_LOST_PEER, error) is not None


def explained(error: Exception, phase: str) -> Exception:
    """Turns a lack of memory or of disk space into a UsageError that says what to do. Other errors stay as they are."""
    if cause := _cause_like(_NO_SPACE, error):
        advice = "Free space for output, then run the same command again: the last checkpoint is intact"
        return UsageError(f"No room on the disk in phase {phase}. {advice}. ({cause})")
    if isinstance(error, UsageError):
        return error
    if cause := _cause_like(_NO_MEMORY, error):
        return UsageError(f"Out of memory in phase {phase}. {MEMORY_ADVICE.get(phase, _UPDATING)}. ({cause})")
    return error


def _cause_like(pattern: re.Pattern[str], error: BaseException | None) -> str | None:
    """The text of the first error in the chain of causes that matches. Rust and C++ libraries raise no telling type."""
    while error:
        text = f"{type(error).__name__}: {error}"
        if pattern.search(text):
            return text.removeprefix("UsageError: ")
        error = error.__cause__
    return None
