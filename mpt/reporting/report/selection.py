"""Chooses the samples that a page holds, so that it stays small however long the run is."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mpt.errors import require
from mpt.files.numbered import numbered
from mpt.reporting.report.groups import Json, page_json, read_groups, rewards_of, shown_group

FOLDERS = {"training": "rollouts", "evaluation": "eval_samples"}
DEFAULT_STEPS = {"training": 20, "evaluation": 10}
_RANGE = re.compile(r"([0-9]{1,12})(?:-([0-9]{1,12}))?")


class SampleFile(NamedTuple):
    step: int
    kind: str
    path: Path


@dataclass(frozen=True)
class StepChoice:
    ranges: Sequence[range] | None = None
    """None spreads some steps evenly over the run."""

    @staticmethod
    def parse(text: str | None) -> "StepChoice":
        if text is None:
            return StepChoice()
        if text in ("all", "none"):
            return StepChoice([range(1 << 62)] if text == "all" else [])
        ranges = []
        for part in text.split(","):
            match = _RANGE.fullmatch(part.strip())
            steps = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
            require(steps, f"--steps takes all, none, or steps and ranges such as 1,50,100-110. It got {part!r}.")
            ranges.append(steps)
        return StepChoice(ranges)

    def among(self, files: Sequence[SampleFile], default_count: int) -> list[SampleFile]:
        if self.ranges is not None:
            return [file for file in files if any(file.step in steps for steps in self.ranges)]
        if len(files) <= default_count:
            return list(files)
        return [files[round(index * (len(files) - 1) / (default_count - 1))] for index in range(default_count)]


def saved_files(folder: Path) -> dict[str, list[SampleFile]]:
    """A run's files of samples by their kind, in the order of their steps."""
    return {
        kind: [SampleFile(step, kind, path) for step, path in numbered(folder / name, "step_", ".jsonl")]
        for kind, name in FOLDERS.items()
    }


def select_samples(files: Sequence[SampleFile], max_bytes: float) -> list[Json]:
    """A batch for each step and set, with its count of groups and those that fit.

    Each file gets an equal share of what is left. The newest goes first, so it is the last to be left empty.
    """
    batches = []
    left = max_bytes
    for done, file in enumerate(sorted(files, reverse=True)):
        sets = read_groups(file.path)
        for name, groups in sets.items():
            share = left / (len(files) - done) / len(sets)
            kept, size = _fitting(groups, share, left)
            left -= size
            batches.append({"kind": file.kind, "set": name, "step": file.step, "total": len(groups), "groups": kept})
    return batches[::-1]


def _fitting(groups: list[list[Json]], share: float, limit: float) -> tuple[list[Json], int]:
    """The groups that fit in `share` bytes, and their size. The first may take up to `limit`."""
    kept: dict[int, Json] = {}
    total = 0
    for index in _by_interest(groups):
        shown = shown_group(groups[index])
        size = len(page_json(shown).encode(errors="backslashreplace"))
        if total + size > (share if kept else limit):
            break
        kept[index] = shown
        total += size
    return [kept[index] for index in sorted(kept)], total


def _by_interest(groups: list[list[Json]]) -> list[int]:
    """The groups with the highest and the lowest reward come first, since an exploited reward shows there.

    The others follow in a random order that is the same at every step, so evaluations keep the same prompts.
    """
    order = list(range(len(groups)))
    random.Random(0).shuffle(order)
    rewards = {index: rewards for index in order if (rewards := rewards_of(groups[index]))}
    if not rewards:
        return order
    highest = max(rewards, key=lambda index: max(rewards[index]))
    lowest = min(rewards, key=lambda index: min(rewards[index]))
    return list(dict.fromkeys([highest, lowest, *order]))
