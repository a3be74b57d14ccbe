"""Which replica gives how many samples to which. Every replica works out the same plan from the same numbers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

# Groups are spread until the replicas' expected tokens differ by at most this share of their mean.
EVEN_ENOUGH = 0.1


@dataclass
class Load:
    """The samples of a replica."""

    running: int
    waiting: int
    incoming: int
    """Those that are on their way to its engine."""

    @property
    def total(self) -> int:
        return self.running + self.waiting + self.incoming

    def capacity(self, max_batch: int) -> int:
        """How many can run at once. If some wait while the batch has room, the cache is full."""
        return max(1, self.running) if self.waiting else max_batch

    def queue(self, max_batch: int) -> int:
        return max(0, self.total - self.capacity(max_batch))


def spread_groups(tokens: Sequence[dict[int, float]]) -> dict[tuple[int, int], int]:
    """`tokens` has each replica's expected tokens by group. Returns the taker of each (replica, group) that moves."""
    movable = [dict(own) for own in tokens]
    totals = [sum(own.values()) for own in tokens]
    tolerance = EVEN_ENOUGH * sum(totals) / len(totals)
    takers: dict[tuple[int, int], int] = {}
    while True:
        giver = totals.index(max(totals))
        taker = totals.index(min(totals))
        gap = totals[giver] - totals[taker]
        # A move leaves the two replicas this far apart.
        left, group = min(((abs(gap - 2 * size), group) for group, size in movable[giver].items()), default=(gap, 0))
        if gap <= tolerance or left >= gap:
            return takers
        size = movable[giver].pop(group)
        totals[giver] -= size
        totals[taker] += size
        takers[giver, group] = taker


def waiting_moves(loads: Sequence[Load], max_batch: int) -> Counter[tuple[int, int]]:
    """How many waiting samples each (giver, taker) moves.

    A move takes some time, so a replica takes samples as soon as its queue is shorter than its batch.
    """
    loads = [replace(load) for load in loads]
    moves: Counter[tuple[int, int]] = Counter()

    def burden(replica: int) -> tuple[int, int]:
        return loads[replica].queue(max_batch), loads[replica].total

    replicas = range(len(loads))
    while givers := [replica for replica in replicas if loads[replica].waiting]:
        pair = max(givers, key=burden), min(replicas, key=burden)
        giver, taker = (loads[replica] for replica in pair)
        queue = taker.queue(max_batch)
        has_enough = queue >= taker.capacity(max_batch) or 0 < queue >= giver.queue(max_batch) - 1
        if has_enough or giver.total - taker.total < 2:
            break
        giver.waiting -= 1
        taker.incoming += 1
        moves[pair] += 1
    return moves


def running_moves(loads: Sequence[Load]) -> Counter[tuple[int, int]]:
    """Where nothing waits, the busiest replica may share its batch with the idlest, the second with the second..."""
    moves: Counter[tuple[int, int]] = Counter()
    if any(load.waiting or load.incoming for load in loads):
        return moves
    by_load = sorted(range(len(loads)), key=lambda replica: loads[replica].running)
    for taker, giver in zip(by_load, reversed(by_load), strict=True):
        if loads[giver].running >= 2 * loads[taker].running + 2:
            moves[giver, taker] = (loads[giver].running - loads[taker].running) // 2
    return moves
