"""One call of one reward function: the arguments that it asks for, and the checks on what it returns."""

import asyncio
import copy
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from mpt.data.table import find_column
from mpt.errors import UsageError

Columns = dict[str, list[Any]]
"""A value for each sample, by name."""


class RewardCall:
    """Binding the arguments finds every mistake that can be found without running the function."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        samples: Columns,
        columns: Columns,
        state: dict[str, int],
        absent_is_none: bool,
    ) -> None:
        self.name, self._absent_is_none = name, absent_is_none
        self.metrics: dict[str, list[float]] = {}
        self.extras: Columns = {}
        self._function = function
        self._count = len(samples["prompts"])
        self._parameters = inspect.signature(function).parameters
        self._per_sample = "solution_str" in self._parameters and "completions" not in self._parameters  # as in verl
        self._results: list[Any] = []
        if self._per_sample:
            self._arguments = self._bind(_verl_arguments(samples, columns), columns)
        else:
            hooks = {"log_metric": self._log_metric, "log_extra": self._log_extra}
            if find_column("turns", columns) is not None:  # The data's own column wins.
                samples = {name: values for name, values in samples.items() if name != "turns"}
            self._arguments = self._bind(samples | hooks | {"trainer_state": SimpleNamespace(**state)}, columns)

    def start(self) -> None:
        """Runs a plain function to its end. An async one is left `unfinished`."""
        arguments = {name: _private_copy(name, value) for name, value in self._arguments.items()}
        if self._per_sample:
            rows = ({name: values[i] for name, values in arguments.items()} for i in range(self._count))
            self._results = [self._function(**row) for row in rows]
        else:
            try:
                result = self._function(**arguments)
            except TypeError as error:
                if "string indices" in str(error) and isinstance(arguments.get("completions", [None])[0], str):
                    error.add_note("Completions of plain prompts are strings. For messages, set data.as_chat=true.")
                raise
            self._results = [list(result) if inspect.isgenerator(result) or isinstance(result, map) else result]

    @property
    def unfinished(self) -> bool:
        return any(map(inspect.isawaitable, self._results))

    async def finish(self) -> None:
        self._results = await asyncio.gather(*self._results)

    def scores(self) -> list[float | None]:
        values = self._verl_scores() if self._per_sample else _plain(self._results[0])
        if not isinstance(values, list | tuple):
            raise self._error(f"must return a list with a score for each completion, not {values!r:.60}.")
        if len(values) != self._count:
            raise self._error(f"returned {len(values)} scores for {self._count} completions.")
        for column, logged in self.extras.items():
            if len(logged) != self._count:
                raise self._error(f"gave log_extra {len(logged)} values of {column!r} for {self._count} completions.")
        return [None if value is None else self._score(value, sample) for sample, value in enumerate(values)]

    def _bind(self, supplied: dict[str, Any], columns: Columns) -> dict[str, Any]:
        kinds = inspect.Parameter
        takes_all = any(parameter.kind is kinds.VAR_KEYWORD for parameter in self._parameters.values())
        offered = columns | supplied
        arguments = dict(offered) if takes_all else {}
        for name, parameter in self._parameters.items():
            if parameter.kind in (kinds.VAR_KEYWORD, kinds.VAR_POSITIONAL):
                continue
            source = find_column(name, offered)
            if source is not None and parameter.kind is not kinds.POSITIONAL_ONLY:
                arguments[name] = offered[source]
            elif parameter.default is parameter.empty and self._absent_is_none:
                arguments[name] = [None] * self._count
            elif parameter.default is parameter.empty:
                raise self._error(
                    f"needs the argument {name!r}, but it is called with keywords from these only: "
                    f"{', '.join(map(str, offered))}. If a column has another name, set data.columns.{name}=NAME."
                )
        for name in arguments:
            if name in columns and name in supplied:
                raise self._error(
                    f"gets {name!r} from mpt, which would hide the data's column of that name. "
                    f"Rename the column: data.columns.my_{name}={name}."
                )
        return arguments

    def _verl_scores(self) -> list[Any]:
        rows = [result if isinstance(result, Mapping) else {"score": result} for result in self._results]
        for sample, row in enumerate(rows):
            if "score" not in row:
                raise self._error(f"returned a dict without 'score' for sample {sample}: {row!r:.80}.")
        for key in dict.fromkeys(key for row in rows for key in row if key != "score"):
            self.extras[key] = [_plain(row.get(key)) for row in rows]
            if numbers := [float(value) for value in self.extras[key] if isinstance(value, int | float)]:
                self.metrics[key] = numbers
        return [row["score"] for row in rows]

    def _score(self, value: Any, sample: int) -> float:
        try:
            score = math.nan if isinstance(value, str | bytes) else float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            score = math.nan
        if not math.isfinite(score):
            raise self._error(
                f"returned {value!r:.60} for sample {sample}. A score is a finite number, or None to give none."
            )
        return score

    def _log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(name, []).append(float(value))

    def _log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.extras.setdefault(column, []).extend(map(_plain, values))

    def _error(self, problem: str) -> UsageError:
        return UsageError(f"The reward function {self.name} {problem}")


def _verl_arguments(samples: Columns, columns: Columns) -> Columns:
    texts = [_sampled_text(turns) for turns in samples["turns"]]
    arguments: Columns = {"solution_str": texts}
    if "ground_truth" not in columns and any(isinstance(cell, Mapping) for cell in columns.get("reward_model", ())):
        arguments["ground_truth"] = [(cell or {}).get("ground_truth") for cell in columns["reward_model"]]
    if find_column("extra_info", columns) is None:  # This column is optional in verl's files.
        arguments["extra_info"] = [{}] * len(texts)
    return arguments


def _sampled_text(turns: list[dict[str, Any]]) -> str:
    """What the policy wrote. The line break keeps the end of one turn from joining the start of the next."""
    return "\n".join(turn.get("content") or "" for turn in turns if turn["role"] == "assistant")


def _private_copy(name: str, argument: Any) -> Any:
    """Samples of a group share their row, so each sample's value is copied on its own."""
    if not isinstance(argument, list):
        return argument
    # deepcopy would take seconds to visit a step's tokens one by one.
    return [list(item) if name == "completion_ids" else copy.deepcopy(item) for item in argument]


def _plain(value: Any) -> Any:
    """Python's own form of a tensor or an array."""
    return value.tolist() if hasattr(value, "tolist") else value
