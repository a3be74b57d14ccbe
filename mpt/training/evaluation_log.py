"""What one evaluation has found so far. It works through each set in rounds, which `mpt eval` records."""

import contextlib
import itertools
import json
import math
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mpt.checkpoint.output import Output
from mpt.checkpoint.rollout_log import sample_line
from mpt.files.atomic import staging, write_atomically
from mpt.parallel.axis import Axis
from mpt.reporting.logs import write_durably
from mpt.reporting.progress import progress_bar
from mpt.training.round_journal import RoundJournal, delete_journals

Values = Mapping[str, Sequence[float | None]]
"""For each metric, the values whose mean or sum it is."""


class _Round(NamedTuple):
    key: str
    stop: int
    """The set's rows before this one are done."""
    values: dict[str, list[float]]
    parts: list[str]
    """The files that hold its samples, in order."""


class EvaluationLog:
    """All `ranks` that evaluate make the same calls. Without an `output`, nothing is written."""

    def __init__(self, output: Output | None = None, is_standalone: bool = False) -> None:
        """A standalone evaluation shows its progress, and records each round so that it can resume."""
        self._output = output
        self._is_standalone = is_standalone
        self._rounds: list[_Round] = []
        self._bar: Any = None
        self._round_stop = 0

    def resume(self, ranks: Axis) -> bool:
        """Takes up the rounds that an interrupted evaluation finished. Returns whether it has left anything."""
        found = (self._read_rounds(), any(self._scratch.glob("[!.]*"))) if ranks.is_first else ([], False)
        self._rounds, has_work = ranks.broadcast_object(found)
        return has_work

    def rounds(self, key: str, total: int, size: int, ranks: Axis, granule: int = 1) -> Iterator[range]:
        """The rows of a set that are still to do, in nearly equal rounds of at most `size` granules."""
        start = max((each.stop for each in self._rounds if each.key == key), default=0)
        with progress_bar(key, total, start, "rows", self._is_standalone and ranks.is_first) as bar:
            while start < total:
                left = math.ceil((total - start) / granule)
                rounds_left = math.ceil(left / size)
                stop = min(total, start + granule * math.ceil(left / rounds_left))
                self._bar = bar
                self._round_stop = stop
                yield range(start, stop)
                self.advance(stop - start)
                start = stop

    def advance(self, rows: int) -> None:
        """Moves the progress bar within a round."""
        self._bar.update(min(rows, self._round_stop - self._bar.n))

    def journal(self, key: str, own_rows: range, replica: Axis) -> RoundJournal | None:
        """For a replica's share of a round. Every rank of the replica calls this."""
        if not self._is_standalone:
            return None
        self._scratch.mkdir(exist_ok=True)
        return RoundJournal(self._scratch, key, own_rows, replica)

    def finish_round(
        self, key: str, rows: range, ranks: Axis, values: Values, samples: Iterable[dict[str, Any]] | None = None
    ) -> None:
        """Each value and each sample is brought by one rank. No sample crosses between ranks."""
        number = len(self._rounds)
        part = None
        if self._output and samples is not None:
            part = f"samples_{number}_{ranks.rank}.jsonl"
            write_durably(self._scratch_file(part), "w", map(sample_line, samples))
        known = {name: [float(value) for value in each if value is not None] for name, each in values.items()}
        finished = ranks.reduce_objects(_Round(key, rows.stop, known, [part] if part else []), _joined_shares)
        self._rounds.append(finished)
        if self._is_standalone and ranks.is_first:
            write_atomically(self._scratch_file(f"round_{number}.json"), json.dumps(finished))
            delete_journals(self._scratch, key, rows.stop)

    def values(self, key: str) -> dict[str, list[float]]:
        """All values of the set's finished rounds, from all ranks."""
        return _joined(each.values for each in self._rounds if each.key == key)

    def publish_samples(self, step: int, ranks: Axis) -> None:
        """Joins the samples of all rounds into the step's file."""
        parts = [part for each in self._rounds for part in each.parts]
        if not (self._output and parts and ranks.is_first):
            return
        if note := self._output.write_eval_samples(step, self._lines_of(parts)):
            self._output.say(note)
        if not self._is_standalone:
            self.forget()

    def forget(self) -> None:
        """Deletes the files of the rounds, once the results are safe elsewhere."""
        shutil.rmtree(self._scratch, ignore_errors=True)

    @property
    def _scratch(self) -> Path:
        assert self._output
        return staging(self._output.eval_samples)

    def _scratch_file(self, name: str) -> Path:
        self._scratch.mkdir(exist_ok=True)
        return self._scratch / name

    def _read_rounds(self) -> list[_Round]:
        """They end at the first that is missing or damaged, which is then run again."""
        rounds = []
        with contextlib.suppress(OSError, ValueError, TypeError):
            for number in itertools.count():
                found = _Round(*json.loads((self._scratch / f"round_{number}.json").read_bytes()))
                if not all((self._scratch / part).is_file() for part in found.parts):
                    break
                rounds.append(found)
        # Later rounds may have had other borders than those that will now follow.
        for path in self._scratch.glob("round_*.json"):
            if path.name not in {f"round_{number}.json" for number in range(len(rounds))}:
                path.unlink()
        return rounds

    def _lines_of(self, parts: list[str]) -> Iterator[str]:
        for part in parts:
            with (self._scratch / part).open(encoding="utf-8") as file:
                yield from file


def _joined_shares(shares: list[_Round]) -> _Round:
    parts = [part for share in shares for part in share.parts]
    return shares[0]._replace(values=_joined(share.values for share in shares), parts=parts)


def _joined(shares: Iterable[Mapping[str, list[float]]]) -> dict[str, list[float]]:
    joined: dict[str, list[float]] = defaultdict(list)
    for share in shares:
        for name, values in share.items():
            joined[name] += values
    return dict(joined)
