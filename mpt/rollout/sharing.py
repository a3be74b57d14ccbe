"""Moves samples to neighbouring replicas that have less to do. A sample depends only on its seed and its tokens.

A parcel takes three meetings: its size is reported at the first, it is sent at the second, and opened at the third.
Each rank talks to the ranks with its own place in the other replicas, so nothing passes between a replica's ranks.
"""

import pickle
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

from mpt.generation.engine import Engine
from mpt.generation.scheduler import Generation
from mpt.parallel.axis import wait_for
from mpt.rollout.local_channel import Order
from mpt.rollout.longest_first import LongestFirstChannel
from mpt.rollout.meetings import Meetings, WorkClock
from mpt.rollout.moves import Load, running_moves, spread_groups, waiting_moves
from mpt.rollout.turn import Key, Progress, Turn

T = TypeVar("T")
# Running samples move if that promises this many times its cost, since their lengths are only a guess.
LEAST_GAIN = 2


@dataclass
class _Parcel:
    turns: list[Turn] = field(default_factory=list)
    """Those that the receiver is to continue."""
    results: dict[Key, Progress] = field(default_factory=dict)
    """Of the receiver's own turns."""


class _Report(NamedTuple):
    is_finished: bool
    """Whether all its own turns are over, wherever they ran."""
    load: Load
    parcel_bytes: list[int]
    parcel_turns: list[int]
    """The last two have a number for each receiver."""

    def numbers(self) -> list[int]:
        load = self.load
        return [self.is_finished, load.running, load.waiting, load.incoming, *self.parcel_bytes, *self.parcel_turns]

    @staticmethod
    def of(numbers: list[int]) -> "_Report":
        is_finished, running, waiting, incoming, *sizes = numbers
        half = len(sizes) // 2
        return _Report(bool(is_finished), Load(running, waiting, incoming), sizes[:half], sizes[half:])


class SharingChannel(LongestFirstChannel):
    """All neighbours drive one together, also those with no turns. A result returns to the turn's own channel."""

    def __init__(
        self, engine: Engine, chunk_size: int, running: dict[Generation, Order], rest: Callable[[], None]
    ) -> None:
        super().__init__(engine, chunk_size, running, rest)
        self._neighbours = engine.model.layout.neighbours
        self._clock = WorkClock(engine)
        self._meetings = Meetings(self._neighbours, self._clock)
        self._away: dict[Key, Order] = {}
        self._outbox: dict[int, _Parcel] = defaultdict(_Parcel)
        self._announced: list[bytes] = []
        self._arriving: tuple[Sequence[torch.Tensor], dist.Work] | None = None
        self._has_spread = False
        self._is_finished = False
        self._have_all_finished = False

    def advance(self) -> None:
        if not self._has_spread:
            self._has_spread = True
            self._spread()
        super().advance()
        if self._meetings.is_due():
            self._meet()

    def drive(self, work: Callable[[], T]) -> T:
        def work_and_help() -> T:
            result = work()
            self._is_finished = True
            while not self._have_all_finished:
                self.advance()
            return result

        return super().drive(work_and_help)

    def _spread(self) -> None:
        """Before the first step, whole groups move by their expected lengths."""
        neighbours = self._neighbours
        lengths = defaultdict(list)
        for order in self._queued:
            lengths[order.turn.key[0]].append(order.turn.expected_tokens)
        shares = neighbours.gather_objects({group: (len(each), each[0]) for group, each in lengths.items()})
        known = [length for share in shares for _, length in share.values() if length]
        usual = statistics.fmean(known) if known else 1
        tokens = [{group: count * (length or usual) for group, (count, length) in share.items()} for share in shares]
        if not (takers := spread_groups(tokens)):
            return
        for order in [self._queued.popleft() for _ in range(len(self._queued))]:
            if (taker := takers.get((neighbours.rank, order.turn.key[0]))) is None:
                self._queued.append(order)
            else:
                self._send(order, taker)
        for parcel in neighbours.exchange([self._outbox.pop(rank, None) for rank in range(neighbours.size)]):
            if parcel:
                self._open(parcel)

    def _meet(self) -> None:
        self._receive_parcels()
        reports = list(map(_Report.of, self._meetings.collect()))
        if reports and all(report.is_finished for report in reports):
            self._have_all_finished = True
            return
        incoming = 0
        if reports:
            self._start_parcels(reports)
            underway = [sum(counts) for counts in zip(*(report.parcel_turns for report in reports), strict=True)]
            loads = [report.load for report in reports]
            for load, count in zip(loads, underway, strict=True):
                load.incoming += count
            self._give_away(loads)
            incoming = underway[self._neighbours.rank]
        self._report(incoming)

    def _report(self, incoming: int) -> None:
        scheduler = self._engine.scheduler
        load = Load(len(scheduler.running), len(scheduler.waiting), incoming + len(self._queued))
        parcels = [self._outbox.pop(rank, None) for rank in range(self._neighbours.size)]
        self._announced = [pickle.dumps(parcel) if parcel else b"" for parcel in parcels]
        turns = [len(parcel.turns) if parcel else 0 for parcel in parcels]
        self._meetings.post(_Report(self._is_finished, load, list(map(len, self._announced)), turns).numbers())

    def _start_parcels(self, reports: list[_Report]) -> None:
        if not any(any(report.parcel_bytes) for report in reports):
            return
        rank = self._neighbours.rank
        joined = bytearray().join(self._announced)
        sent = torch.frombuffer(joined, dtype=torch.uint8) if joined else torch.empty(0, dtype=torch.uint8)
        sizes = [report.parcel_bytes[rank] for report in reports]
        arriving, work = self._neighbours.start_all_to_all(sent, reports[rank].parcel_bytes, sizes)
        self._arriving = arriving.split(sizes), work

    def _receive_parcels(self) -> None:
        if self._arriving is None:
            return
        messages, work = self._arriving
        self._arriving = None
        wait_for(work)
        for message in filter(len, messages):
            self._open(pickle.loads(message.numpy().data))

    def _open(self, parcel: _Parcel) -> None:
        for turn in parcel.turns:
            self.start(turn).add_done_callback(partial(self._send_result, turn))
        for key, output in parcel.results.items():
            order = self._away.pop(key)
            # The runner holds this same record.
            vars(order.turn.output).update(vars(output))
            self._learn_length(key[0], len(output.tokens))
            order.future.set_result(None)

    def _give_away(self, loads: list[Load]) -> None:
        scheduler = self._engine.scheduler
        for taker, count in self._takers(waiting_moves(loads, scheduler.max_batch)):
            self._move(list(islice(filter(self._is_own, reversed(scheduler.waiting)), count)), taker)
        for taker, count in self._takers(running_moves(loads)):
            # The shortest are the cheapest to read again.
            rows = sorted(filter(self._is_own, scheduler.running), key=lambda row: row.length)
            count = min(count, len(rows) // 2)
            if count and self._pays_to_move(rows[:count], rows[count:]):
                self._move(rows[:count], taker)

    def _takers(self, moves: Counter[tuple[int, int]]) -> list[tuple[int, int]]:
        """The takers of this replica's samples, with their counts."""
        return [(taker, count) for (giver, taker), count in moves.items() if giver == self._neighbours.rank]

    def _pays_to_move(self, leaving: list[Generation], staying: list[Generation]) -> bool:
        """A sample is expected to go on for as long as it has run. Those that leave pause for two intervals."""
        clock = self._clock
        rows = leaving + staying
        passes = statistics.median(min(row.tokens_left, row.generated + len(row.tokens)) for row in rows)
        gain = passes * (clock.of_pass(rows) - clock.of_pass(staying))
        cost = clock.of_prefill(sum(row.length for row in leaving)) + 2 * self._meetings.interval
        return gain > LEAST_GAIN * cost

    def _move(self, generations: list[Generation], taker: int) -> None:
        self._engine.cancel(generations)
        for generation in generations:
            order = self._running.pop(generation)
            del self._priorities[generation]
            del self._generations[order.turn.key]
            order.deliver(generation, len(generation.tokens))
            self._send(order, taker)

    def _send(self, order: Order, taker: int) -> None:
        """Away from its own replica, a turn has a negative group number, which also names that replica."""
        turn = order.turn
        group, index, number = turn.key
        if group >= 0:
            self._away[turn.key] = order
            turn = replace(turn, key=(~(group * self._neighbours.size + self._neighbours.rank), index, number))
        self._outbox[taker].turns.append(turn)

    def _send_result(self, turn: Turn, _: Future[None]) -> None:
        foreign_group, index, number = turn.key
        group, owner = divmod(~foreign_group, self._neighbours.size)
        self._outbox[owner].results[group, index, number] = turn.output
