"""A user's reward function: where it can run, and the arguments that it asks for."""

import functools
import inspect
from collections.abc import Callable, Container, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from mpt.data.table import find_column
from mpt.rewards.call import HOOKS, Columns, Form, RewardCall, function_error
from mpt.rewards.verl_form import BATCH_NAMES, verl_arguments


class Place(Enum):
    MAIN_THREAD = auto()
    EVENT_LOOP = auto()
    WORKER = auto()


class Binding(NamedTuple):
    call: RewardCall
    used_columns: set[str]
    """The required arguments that the data supplies."""


class _Offer(NamedTuple):
    """What a function of one form can be given."""

    by_name: Mapping[str, Any]
    in_kwargs: Mapping[str, Any]
    from_mpt: Container[str]


class RewardFunction:
    def __init__(self, name: str, target: Callable[..., Any], weight: float | None, spec: str | None = None) -> None:
        """`spec` is the text that named the function, or None if Python code gave it.

        Without a `weight`, it scores only the samples of the sources in `source_weights`.
        """
        self.name = name
        self.target = target
        self.weight = weight
        self.source_weights: Mapping[str, float] = {}
        self.spec = spec
        self.is_async = _is_async(target)
        self._parameters = inspect.signature(target).parameters
        self._names = frozenset(self._parameters)
        self.form = _form_of(self._names)

    def weight_in(self, source: str) -> float | None:
        """None if it does not score this source's samples."""
        return self.source_weights.get(source, self.weight)

    def place(self, has_workers: bool) -> Place:
        if self.is_async:
            return Place.EVENT_LOOP
        # Live environments cannot leave their process.
        return Place.WORKER if has_workers and "environments" not in self._names else Place.MAIN_THREAD

    def bind(
        self, samples: Columns, columns: Columns, state: Mapping[str, int], may_be_absent: Container[str] | None
    ) -> Binding:
        """Finds every mistake that can be found without running the function.

        A required argument that no column supplies is None if it is in `may_be_absent`. None allows any.
        """
        count = len(samples["prompts"])
        is_trl = self.form is Form.TRL
        offer = self._trl_offer(samples, columns) if is_trl else self._verl_offer(samples, columns)
        kinds = inspect.Parameter
        takes_all = any(parameter.kind is kinds.VAR_KEYWORD for parameter in self._parameters.values())
        arguments = dict(offer.in_kwargs) if takes_all else {}
        used_columns = set()
        for name, parameter in self._parameters.items():
            if parameter.kind in (kinds.VAR_KEYWORD, kinds.VAR_POSITIONAL):
                continue
            source = None if parameter.kind is kinds.POSITIONAL_ONLY else find_column(name, offer.by_name)
            is_required = parameter.default is parameter.empty
            if source is not None:
                arguments[name] = offer.by_name[source]
                if is_required and source not in offer.from_mpt:
                    used_columns.add(name)
            elif is_required and (may_be_absent is None or name in may_be_absent):
                arguments[name] = [None] * count
            elif is_required:
                keywords = ", ".join(map(str, offer.by_name))
                raise function_error(
                    self.name,
                    f"needs the argument {name!r}, but it is called with keywords from these only: "
                    f"{keywords}. If a column has another name, set data.columns.{name}=NAME.",
                )
        if is_trl:
            self._refuse_hidden_columns({name for name in arguments if name in offer.from_mpt and name in columns})
        hooks = {name: hook for name, hook in arguments.items() if isinstance(hook, str)}
        own_columns = {name: values for name, values in arguments.items() if name not in hooks}
        return Binding(
            RewardCall(self.name, self.form, own_columns, hooks, self._names, state, range(count)), used_columns
        )

    def _trl_offer(self, samples: Columns, columns: Columns) -> _Offer:
        # A hook is made anew for each attempt. Until then its name stands for it.
        supplied: dict[str, Any] = samples | {hook: hook for hook in HOOKS}
        if find_column("turns", columns) is not None:  # The data's own column wins.
            del supplied["turns"]
        offered = columns | supplied
        return _Offer(offered, offered, supplied)

    def _verl_offer(self, samples: Columns, columns: Columns) -> _Offer:
        """verl passes no other columns, so one never replaces a default such as `score=1.0` or joins `**kwargs`."""
        own = verl_arguments(samples["turns"], columns)
        text = "solution_str"
        if self.form is Form.VERL_BATCH:
            own = {BATCH_NAMES[name]: values for name, values in own.items()}
            text = BATCH_NAMES[text]
        self._refuse_hidden_columns({text} & columns.keys())
        with_default = [
            name
            for name, each in self._parameters.items()
            if each.default is not each.empty and each.default is not None
        ]
        taken = {find_column(name, columns) for name in with_default}
        offered = {name: values for name, values in columns.items() if name not in taken} | own
        if "environments" in samples:
            offered["environments"] = samples["environments"]
        return _Offer(offered, own, {text, "extra_info", "extra_infos", "environments"})

    def _refuse_hidden_columns(self, names: set[str]) -> None:
        if name := min(names, default=None):
            raise function_error(
                self.name,
                f"gets {name!r} from mpt, which would hide the data's column of that name. "
                f"Rename the column: data.columns.my_{name}={name}.",
            )


def name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        return name_of(function.func)
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def _form_of(parameters: Container[str]) -> Form:
    if "completions" in parameters:
        return Form.TRL
    if "solution_str" in parameters:
        return Form.VERL_SAMPLE
    return Form.VERL_BATCH if "solution_strs" in parameters else Form.TRL


def _is_async(function: Callable[..., Any]) -> bool:
    if isinstance(function, functools.partial):
        return _is_async(function.func)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
