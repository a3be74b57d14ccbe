"""One call of one reward function: the arguments that it asks for, and the checks on what it returns."""

import asyncio
import copy
import inspect
import math
from collections.abc import Callable, Container, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from mpt.data.table import find_column
from mpt.errors import UsageError
from mpt.rewards.private_copies import lazy_dict, lazy_list, private_list
from mpt.rewards.verl_form import BATCH_NAMES, verl_arguments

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
        may_be_absent: Container[str] | None,
    ) -> None:
        """A required argument that no column supplies is None if it is in `may_be_absent`. None allows any."""
        self.name, self._may_be_absent = name, may_be_absent
        self.metrics: dict[str, list[float]] = {}
        self.extras: Columns = {}
        self.used_columns: set[str] = set()
        """The required arguments that the data supplies."""
        self._function = function
        self._count = len(samples["prompts"])
        self._parameters = inspect.signature(function).parameters
        names = self._parameters.keys()
        self._is_verl = "completions" not in names and not names.isdisjoint({"solution_str", "solution_strs"})
        self._per_sample = self._is_verl and "solution_str" in names
        self._results: list[Any] = []
        if self._is_verl:
            self._arguments = self._bind_as_verl(samples, columns)
        else:
            self._arguments = self._bind_as_trl(samples, columns, state)

    def start(self) -> None:
        """Runs a plain function to its end. An async one is left `unfinished`."""
        arguments = {name: self._private_copy(name, value) for name, value in self._arguments.items()}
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
        values = self._results if self._per_sample else _plain(self._results[0])
        if not isinstance(values, list | tuple):
            raise self._error(f"must return a list with a score for each completion, not {values!r:.60}.")
        if len(values) != self._count:
            raise self._error(f"returned {len(values)} scores for {self._count} completions.")
        if self._is_verl:
            values = self._verl_scores(values)
        for column, logged in self.extras.items():
            if len(logged) != self._count:
                raise self._error(f"gave log_extra {len(logged)} values of {column!r} for {self._count} completions.")
        return [None if value is None else self._score(value, sample) for sample, value in enumerate(values)]

    def _bind_as_trl(self, samples: Columns, columns: Columns, state: dict[str, int]) -> dict[str, Any]:
        hooks = {"log_metric": self._log_metric, "log_extra": self._log_extra}
        supplied: dict[str, Any] = samples | hooks | {"trainer_state": SimpleNamespace(**state)}
        if find_column("turns", columns) is not None:  # The data's own column wins.
            del supplied["turns"]
        offered = columns | supplied
        arguments = self._bind(offered, offered, supplied)
        self._refuse_hidden_columns(arguments.keys() & supplied.keys() & columns.keys())
        return arguments

    def _bind_as_verl(self, samples: Columns, columns: Columns) -> dict[str, Any]:
        """verl passes no other columns, so one never replaces a default such as `score=1.0` or joins `**kwargs`."""
        own = verl_arguments(samples["turns"], columns)
        if not self._per_sample:
            own = {BATCH_NAMES[name]: values for name, values in own.items()}
        with_default = [
            name
            for name, each in self._parameters.items()
            if each.default is not each.empty and each.default is not None
        ]
        taken = {find_column(name, columns) for name in with_default}
        offered = {name: values for name, values in columns.items() if name not in taken} | own
        text = "solution_str" if self._per_sample else "solution_strs"
        self._refuse_hidden_columns({text} & columns.keys())
        return self._bind(offered, own, {text, "extra_info", "extra_infos"})

    def _bind(self, offered: dict[str, Any], for_kwargs: dict[str, Any], from_mpt: Container[str]) -> dict[str, Any]:
        kinds = inspect.Parameter
        takes_all = any(parameter.kind is kinds.VAR_KEYWORD for parameter in self._parameters.values())
        arguments = dict(for_kwargs) if takes_all else {}
        for name, parameter in self._parameters.items():
            if parameter.kind in (kinds.VAR_KEYWORD, kinds.VAR_POSITIONAL):
                continue
            source = None if parameter.kind is kinds.POSITIONAL_ONLY else find_column(name, offered)
            is_required = parameter.default is parameter.empty
            if source is not None:
                arguments[name] = offered[source]
                if is_required and source not in from_mpt:
                    self.used_columns.add(name)
            elif is_required and (self._may_be_absent is None or name in self._may_be_absent):
                arguments[name] = [None] * self._count
            elif is_required:
                raise self._error(
                    f"needs the argument {name!r}, but it is called with keywords from these only: "
                    f"{', '.join(map(str, offered))}. If a column has another name, set data.columns.{name}=NAME."
                )
        return arguments

    def _refuse_hidden_columns(self, names: set[str]) -> None:
        if name := min(names, default=None):
            raise self._error(
                f"gets {name!r} from mpt, which would hide the data's column of that name. "
                f"Rename the column: data.columns.my_{name}={name}."
            )

    def _private_copy(self, name: str, argument: Any) -> Any:
        """What the function may never read is copied only if it does."""
        if not isinstance(argument, list):
            return argument
        if name == "completion_ids":  # deepcopy would take seconds to visit a step's tokens one by one.
            return [list(ids) for ids in argument]
        if self._is_verl and name in ("extra_info", "extra_infos"):
            return [lazy_dict(item) if isinstance(item, dict) else copy.deepcopy(item) for item in argument]
        return private_list(argument) if name in self._parameters else lazy_list(argument)

    def _verl_scores(self, results: Iterable[Any]) -> list[Any]:
        rows = [result if isinstance(result, Mapping) else {"score": result} for result in results]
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


def _plain(value: Any) -> Any:
    """Python's own form of a tensor or an array."""
    return value.tolist() if hasattr(value, "tolist") else value
