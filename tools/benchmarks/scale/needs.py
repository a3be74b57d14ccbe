"""How much more a rank may do for each rank that is added to a job, if each replica keeps its number of samples.

It needs the lengths and rewards of all samples in an RL step, the node of each rank, and the list of a checkpoint's
pieces. Everything else must stay as it is, or grow with the logarithm of the number of ranks.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tools.benchmarks.scale.job import SAMPLES_PER_REPLICA, Counts
from tools.benchmarks.scale.peers import TP

SOCKETS_PER_DOUBLING = 10
# A ring passes on a share of 1 - 1 / ranks.
TENSOR_GROWTH = 0.1
# Each rank's run of a bucket is padded to 128 elements. A step passes the two buckets round four times.
PADDING_BYTES = 4 * 2 * 128 * 4 // TP
# Numbers get more digits, and a tree gets more levels.
SLACK_BYTES = 8_000
# A rank's shard is cut in other places.
SLACK_OPENS = 8
# Samples are relayed once more for each factor of eight.
RELAY_BYTES = 30_000


class Needs(NamedTuple):
    """For each added rank. All but `opens` are in bytes."""

    gathered: int = 0
    broadcast: int = 0
    """The first rank sends a copy of these for each level of a tree."""
    opens: int = 0
    read: int = 0
    written: int = 0


def needs_of(job: str, phase: str) -> Needs:
    samples = SAMPLES_PER_REPLICA // TP if job == "grpo" else 0
    return {
        "start": Needs(gathered=400 + 160 * samples, broadcast=8 * samples),
        "step": Needs(gathered=160 * samples, broadcast=8 * samples),
        "save": Needs(gathered=300, read=1200, written=400),
        "export": Needs(broadcast=150, opens=2, read=2000),
        "resume": Needs(gathered=400, broadcast=500, read=4000),
    }[phase]


def total(counts: Counts, name: str) -> int:
    """Over one start of the job."""
    return sum(each[name] for phase, each in counts.items() if phase != "resume")


def excesses(job: str, small: Counts, large: Counts, ranks: int, more_ranks: int) -> Iterator[str]:
    """A sentence for each count that has grown by more than the job needs. Both sizes must be over 32."""
    added = more_ranks - ranks
    levels = math.ceil(math.log2(more_ranks))
    for name, allowed in (("sockets", SOCKETS_PER_DOUBLING * math.log2(more_ranks / ranks)), ("groups", 0)):
        if total(large, name) - total(small, name) > allowed:
            yield f"{job}: {name} grew from {total(small, name)} to {total(large, name)}."
    for phase, before in small.items():
        needs = needs_of(job, phase)
        slack = SLACK_BYTES + (RELAY_BYTES if job == "grpo" and phase in ("start", "step") else 0)
        allowances = {
            "opens": needs.opens * added + SLACK_OPENS,
            "read": needs.read * added + SLACK_BYTES,
            "written": needs.written * added + SLACK_BYTES,
            "objects received": (needs.gathered + needs.broadcast) * added + slack,
            "objects sent": (needs.gathered + needs.broadcast * levels) * added + slack,
            "tensors sent": TENSOR_GROWTH * before["tensors sent"] + PADDING_BYTES * added,
        }
        for name, allowed in allowances.items():
            if large[phase][name] - before[name] > allowed:
                yield f"{job}, {phase}: {name} grew from {before[name]:,.0f} to {large[phase][name]:,.0f}."
