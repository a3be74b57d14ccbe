"""The order of an update's passes and transfers on each pipeline rank: 1F1B, or with virtual stages interleaved 1F1B.

A model's chunks are numbered from 0 to PP x `virtual_stages`, and rank r holds chunks r, r + PP and so on.
"""

import functools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

FORWARD_SLOTS = 1
BACKWARD_SLOTS = 2


class ChunkPass(NamedTuple):
    microbatch: int
    chunk: int
    is_backward: bool

    @property
    def slots(self) -> int:
        return BACKWARD_SLOTS if self.is_backward else FORWARD_SLOTS


class Transfer(NamedTuple):
    """The activations or gradients that one pass makes, on their way to the pass that takes them."""

    source: ChunkPass
    target: ChunkPass


def bubble_share(pp: int, virtual_stages: int, microbatches: int) -> float:
    """The share of an update for which a rank idles, if all micro-batches and all chunks cost the same."""
    return (pp - 1) / (virtual_stages * microbatches + pp - 1)


def update_length(pp: int, virtual_stages: int, costs: Sequence[float]) -> float:
    """How long an update takes, if both passes of each micro-batch take its cost on every rank."""
    per_slot = [cost / virtual_stages / (FORWARD_SLOTS + BACKWARD_SLOTS) for cost in costs]
    starts = _start_slots(pp, virtual_stages, per_slot)
    return max(start + each.slots * per_slot[each.microbatch] for each, start in starts.items())


def chunks_in_flight(pp: int, rank: int, virtual_stages: int, microbatches: int) -> int:
    """The forward passes that a rank runs before its first backward pass. It never keeps the activations of more."""
    stages_to_end = pp - rank
    warm_up = stages_to_end if virtual_stages == 1 else (virtual_stages - 1) * pp + 2 * stages_to_end - 1
    return min(microbatches * virtual_stages, warm_up)


def rank_passes(pp: int, rank: int, virtual_stages: int, microbatches: int) -> list[ChunkPass]:
    """After the warm-up, backward and forward passes alternate. Rounds of PP micro-batches take the chunks in turn."""
    assert virtual_stages == 1 or microbatches % pp == 0
    chunks = range(rank, pp * virtual_stages, pp)
    rounds = [range(start, min(start + pp, microbatches)) for start in range(0, microbatches, pp)]
    forward = deque(ChunkPass(index, chunk, False) for each in rounds for chunk in chunks for index in each)
    backward = [ChunkPass(index, chunk, True) for each in rounds for chunk in reversed(chunks) for index in each]
    passes = [forward.popleft() for _ in range(chunks_in_flight(pp, rank, virtual_stages, microbatches))]
    for backward_pass in backward:
        passes.append(backward_pass)
        if forward:
            passes.append(forward.popleft())
    return passes


@functools.lru_cache(maxsize=16)
def rank_program(pp: int, rank: int, virtual_stages: int, microbatches: int) -> tuple[ChunkPass | Transfer, ...]:
    """This rank's passes, sends and receives.

    All ranks cut their programs out of one timetable. So none can wait for another in a circle, even where each
    transfer blocks both of its ends, as NCCL's may.
    """
    timetable: list[tuple[float, ChunkPass | Transfer]] = []
    for source, start in _start_slots(pp, virtual_stages, [1] * microbatches).items():
        is_own = source.chunk % pp == rank
        if is_own:
            timetable.append((start, source))
        target = _successor(source, pp * virtual_stages)
        if target and target.chunk != source.chunk and (is_own or target.chunk % pp == rank):
            timetable.append((start + source.slots, Transfer(source, target)))
    # Within a slot, transfers come before the pass that may need them.
    timetable.sort(key=lambda entry: (entry[0], isinstance(entry[1], ChunkPass), entry[1]))
    return tuple(action for _, action in timetable)


def _successor(source: ChunkPass, chunks: int) -> ChunkPass | None:
    """The micro-batch's next pass."""
    index, chunk, is_backward = source
    if is_backward:
        return ChunkPass(index, chunk - 1, True) if chunk else None
    return ChunkPass(index, chunk + 1, False) if chunk + 1 < chunks else ChunkPass(index, chunk, True)


def _start_slots(pp: int, virtual_stages: int, per_slot: Sequence[float]) -> dict[ChunkPass, float]:
    """When each pass of any rank starts, if it waits only for its input and for its rank.

    `per_slot` has the length of a slot for each micro-batch.
    """
    microbatches = len(per_slot)
    queues = [deque(rank_passes(pp, rank, virtual_stages, microbatches)) for rank in range(pp)]
    input_at = {ChunkPass(index, 0, False): 0.0 for index in range(microbatches)}
    free_at = [0.0] * pp
    starts = {}
    while any(queues):
        for rank, queue in enumerate(queues):
            while queue and queue[0] in input_at:
                current = queue.popleft()
                starts[current] = max(free_at[rank], input_at[current])
                free_at[rank] = starts[current] + current.slots * per_slot[current.microbatch]
                if successor := _successor(current, pp * virtual_stages):
                    input_at[successor] = free_at[rank]
    return starts
