"""The policy for episodes that raise, exit or hang: they are logged and excluded, until there are too many."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mpt.data.prompts import Prompt, PromptSet
from mpt.data.sample import Sample
from mpt.errors import UsageError, printable
from mpt.parallel.axis import Axis
from mpt.reporting.console import Console
from mpt.reporting.logs import bounded, bounded_columns, json_line, write_durably

# The log cuts a value that is longer than this, since a column can hold a whole repository.
MAX_LOGGED_CHARACTERS = 20_000
MAX_SHOWN_CHARACTERS = 3000
MAX_SHOWN_CAUSES = 10


class FailurePolicy:
    def __init__(self, max_share: float, dp: Axis, console: Console) -> None:
        self.log: Path | None = None
        """The first rank appends each failure here, while a run has an output folder."""
        self._max_share = max_share
        self._dp = dp
        self._console = console
        self._shown_causes: set[str] = set()

    def apply(
        self,
        samples: Sequence[Sample],
        key: str,
        prompts: PromptSet,
        row_of: Callable[[int], int],
        step: int,
        failed_before: int = 0,
        total: int | None = None,
    ) -> int:
        """Returns how many episodes have failed on all replicas. Every rank calls this, and all raise together.

        `row_of` gives a group's index in `prompts`, which are the set with this `key`. If the samples are one round
        of `total` episodes, the limit applies to all of those, of which `failed_before` have failed in earlier rounds.
        """
        own = []
        for sample in samples:
            if sample.episode and sample.episode.failure:
                row = row_of(sample.group)
                own.append({"step": step, "set": key, "row": row + 1, **_details(prompts[row], sample.episode.failure)})
        failures, count = self._dp.reduce_objects((own, len(samples)), _joined)
        failed = failed_before + len(failures)
        total = total or count
        if self.log and failures:
            write_durably(self.log, "a", map(json_line, failures))
        place = f" All are in {self.log}." if self.log else ""
        if failures and failed / total > self._max_share:
            raise UsageError(
                f"{failed} of {total} episodes failed, which is over rollout.max_failure_share="
                f"{self._max_share:g}.{place} The first was {_summary(failures[0])}"
            )
        for failure in failures:
            cause = _cause_of(failure["traceback"])
            if cause not in self._shown_causes and len(self._shown_causes) < MAX_SHOWN_CAUSES:
                self._shown_causes.add(cause)
                self._console.say(f"Failed episodes are excluded.{place} One was {_summary(failure)}")
        return len(failures)


def _joined(shares: list[tuple[list[dict[str, Any]], int]]) -> tuple[list[dict[str, Any]], int]:
    return [failure for share, _ in shares for failure in share], sum(count for _, count in shares)


def _details(prompt: Prompt, traceback: str) -> dict[str, Any]:
    columns = bounded_columns(prompt.columns, MAX_LOGGED_CHARACTERS)
    traceback = printable(traceback, MAX_LOGGED_CHARACTERS)
    return {"traceback": traceback, "prompt": bounded(prompt.content, MAX_LOGGED_CHARACTERS), "columns": columns}


def _summary(failure: dict[str, Any]) -> str:
    return f"on prompt {failure['row']} of {failure['set']}:\n{printable(failure['traceback'], MAX_SHOWN_CHARACTERS)}"


def _cause_of(traceback: str) -> str:
    """The innermost frame. Messages vary with the row, so they would make every failure look new."""
    frames = [line for line in traceback.splitlines() if line.lstrip(" |").startswith('File "')]
    return frames[-1] if frames else ""
