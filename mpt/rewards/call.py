"""One call of one reward function, and the checks on what it returns. Worker processes import this."""

import copy
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from types import SimpleNamespace
from typing import Any

from mpt.errors import UsageError
from mpt.rewards.private_copies import lazy_dict, lazy_list, private_list

Columns = dict[str, list[Any]]
"""A value for each sample, by name."""
HOOKS = ("log_metric", "log_extra", "trainer_state")
"""The keywords that are the same for all samples of a call."""


class Form(Enum):
    TRL = auto()
    VERL_BATCH = auto()
    VERL_SAMPLE = auto()
    """The function takes the values of one sample instead of lists."""


@dataclass
class CallResult:
    scores: list[float | None] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: Columns = field(default_factory=dict)
    retries: int = 0


@dataclass(frozen=True)
class RewardCall:
    """The arguments of a call. It does not hold the function, so that it can be sent to a worker."""

    name: str
    form: Form
    columns: Columns
    hooks: Mapping[str, str]
    """The one of `HOOKS` that each of these keywords gets."""
    parameters: frozenset[str]
    """The names in the function's signature. Any other keyword goes to its `**kwargs`."""
    state: Mapping[str, int]
    samples: range
    """The places of these samples among those that were bound together."""

    def split(self) -> list["RewardCall"]:
        """A call for each sample."""
        calls = []
        for index in range(len(self.samples)):
            own = slice(index, index + 1)
            columns = {name: values[own] for name, values in self.columns.items()}
            samples = self.samples[own]
            calls.append(RewardCall(self.name, self.form, columns, self.hooks, self.parameters, self.state, samples))
        return calls

    def error(self, problem: str) -> UsageError:
        return function_error(self.name, problem)


def function_error(name: str, problem: str) -> UsageError:
    return UsageError(f"The reward function {name} {problem}")


class Attempt:
    """Calls the function at once, on its own copies of the arguments. What a failed attempt logged is lost with it."""

    def __init__(self, call: RewardCall, function: Callable[..., Any]) -> None:
        self._call = call
        self._logged = CallResult()
        arguments = self._arguments()
        try:
            returned = function(**arguments)
        except TypeError as error:
            if "string indices" in str(error) and isinstance(call.columns.get("completions", [None])[0], str):
                error.add_note("Completions of plain prompts are strings. For messages, set data.as_chat=true.")
            raise
        is_lazy = inspect.isgenerator(returned) or isinstance(returned, map)
        self._returned: Any = list(returned) if is_lazy else returned

    @property
    def is_unfinished(self) -> bool:
        return inspect.isawaitable(self._returned)

    async def finish(self) -> None:
        if self.is_unfinished:
            self._returned = await self._returned

    def result(self, retries: int) -> CallResult:
        """Raises a UsageError if the function has not given a score for each sample."""
        call, count = self._call, len(self._call.samples)
        values = [self._returned] if call.form is Form.VERL_SAMPLE else _plain(self._returned)
        if not isinstance(values, list | tuple):
            raise call.error(f"must return a list with a score for each completion, not {values!r:.60}.")
        if len(values) != count:
            raise call.error(f"returned {len(values)} scores for {count} completions.")
        if call.form is not Form.TRL:
            values = self._verl_scores(values)
        for column, logged in self._logged.extras.items():
            if len(logged) != count:
                raise call.error(f"gave log_extra {len(logged)} values of {column!r} for {count} completions.")
        scores = list(map(self._score, values, call.samples))
        return CallResult(scores, self._logged.metrics, self._logged.extras, retries)

    def _arguments(self) -> dict[str, Any]:
        call = self._call
        arguments: dict[str, Any] = {name: self._private_copy(name, values) for name, values in call.columns.items()}
        if call.form is Form.VERL_SAMPLE:
            return {name: value for name, (value,) in arguments.items()}
        hooks = {
            "log_metric": self._log_metric,
            "log_extra": self._log_extra,
            "trainer_state": SimpleNamespace(**call.state),
        }
        return arguments | {keyword: hooks[name] for keyword, name in call.hooks.items()}

    def _private_copy(self, name: str, values: list[Any]) -> list[Any]:
        """What the function may never read is copied only if it does."""
        if isinstance(values, LiveObjects):
            return list(values)
        if name == "completion_ids":  # deepcopy would take seconds to visit a step's tokens one by one.
            return [list(ids) for ids in values]
        if self._call.form is not Form.TRL and name in ("extra_info", "extra_infos"):
            return [lazy_dict(item) if isinstance(item, dict) else copy.deepcopy(item) for item in values]
        return private_list(values) if name in self._call.parameters else lazy_list(values)

    def _verl_scores(self, results: Iterable[Any]) -> list[Any]:
        rows = [result if isinstance(result, Mapping) else {"score": result} for result in results]
        for sample, row in zip(self._call.samples, rows, strict=True):
            if "score" not in row:
                raise self._call.error(f"returned a dict without 'score' for sample {sample}: {row!r:.80}.")
        for key in dict.fromkeys(key for row in rows for key in row if key != "score"):
            values = self._logged.extras[key] = [_plain(row.get(key)) for row in rows]
            if numbers := [float(value) for value in values if isinstance(value, int | float)]:
                self._logged.metrics[key] = numbers
        return [row["score"] for row in rows]

    def _score(self, value: Any, sample: int) -> float | None:
        if value is None:
            return None
        try:
            score = math.nan if isinstance(value, str | bytes) else float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            score = math.nan
        if not math.isfinite(score):
            raise self._call.error(
                f"returned {value!r:.60} for sample {sample}. A score is a finite number, or None to give none."
            )
        return score

    def _log_metric(self, name: str, value: float) -> None:
        self._logged.metrics.setdefault(name, []).append(float(value))

    def _log_extra(self, column: str, values: Iterable[Any]) -> None:
        self._logged.extras.setdefault(column, []).extend(map(_plain, values))


class LiveObjects(list):
    """A column whose values a function gets as they are, and not as copies."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return LiveObjects(found) if isinstance(index, slice) else found


def _plain(value: Any) -> Any:
    """Python's own form of a tensor or an array."""
    return value.tolist() if hasattr(value, "tolist") else value
