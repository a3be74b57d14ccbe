"""The reward functions of a run, and the calls that give them a list of completions."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mpt.config.reward import RewardConfig
from mpt.data.prompts import Prompt
from mpt.data.sources import SOURCE_COLUMN
from mpt.data.table import find_column
from mpt.data.tokenizer import Chat
from mpt.errors import UsageError
from mpt.plugins import load_callable
from mpt.rewards.call import Columns, Form, LiveObjects, RewardCall
from mpt.rewards.function import Binding, Place, RewardFunction, name_of

WeightedFunction = tuple[Callable[..., Any], float]


@dataclass
class Completion:
    prompt: Prompt
    ids: Sequence[int]
    text: str
    finish_reason: str
    turns: Chat | None = None
    """An episode's sampled text as assistant messages, and what was appended between them. None is a single turn."""
    has_failed: bool = False
    """No function or reward model sees the completion of a failed episode, and it gets no reward."""
    episode_rewards: Mapping[str, float | None] = field(default_factory=dict)
    """The terms that the episode gave itself, by name. Each counts in the total with weight 1."""
    environment: Any = None
    """The episode's live environment. It exists only on the first rank of the replica."""

    @property
    def messages(self) -> Chat:
        return self.turns or [{"role": "assistant", "content": self.text}]

    @property
    def content(self) -> str | Chat:
        """In the prompt's form: text after text, and messages after a chat."""
        return self.text if isinstance(self.prompt.content, str) else self.messages


class RewardFunctions:
    """The functions of `reward.function`, the callables in `extra`, and those of `reward.by_source`, with weights."""

    def __init__(self, config: RewardConfig, extra: Sequence[WeightedFunction] = ()) -> None:
        self.config = config
        self.all: list[RewardFunction] = []
        self.episodes_add_columns = False
        self.has_environments = False
        """Whether functions are offered the keyword `environments`."""
        self._partial_columns: set[str] = set()
        """Columns that some sets have. They are None in the others."""
        for spec, weight in config.weighted_functions():
            self._add(load_callable(spec), weight, spec)
        for target, weight in extra:
            self._add(target, weight)
        for spec, weights in config.weights_by_source().items():
            function = next((each for each in self.all if each.spec == spec), None)
            function = function or self._add(load_callable(spec), None, spec)
            function.source_weights = weights

    @property
    def names(self) -> list[str]:
        return [function.name for function in self.all]

    def has_terms_for(self, source: str) -> bool:
        """Whether a function or the reward model scores this data source's samples."""
        return self.config.model_scores(source) or any(each.weight_in(source) is not None for each in self.all)

    def check(self, prompt: Prompt) -> None:
        """Raises now what scoring would raise about the columns of this prompt's set. Runs no function."""
        self._bind(self._of_all_sources, [Completion(prompt, [], "", "stop")], {}, self._partial_columns)

    def check_source(self, prompt: Prompt) -> None:
        """Like `check`, for the functions that score only some sources, of which this prompt's is one."""
        own = [each for each in self.all if each.weight is None and prompt.source in each.source_weights]
        self._bind(own, [Completion(prompt, [], "", "stop")], {}, None if self.episodes_add_columns else ())

    def check_sets(self, train: Prompt | None, evaluation: Mapping[str, Prompt]) -> list[str]:
        """Like `check`, with a prompt of each set, by its key. Returns a sentence for each set that lacks columns.

        A column that one set has is None in the others. It is still a mistake if the training data, or all the
        evaluation sets together, have none of the columns that the functions need.
        """
        training = {} if train is None else {"data.train": train}
        found = {key: self._used_columns(prompt) for key, prompt in {**training, **evaluation}.items()}
        # What an episode will add is not known yet.
        for sets in () if self.episodes_add_columns else (training, evaluation):
            is_served = any(found[key] for key in sets)
            self._partial_columns = set().union(*found.values()) if is_served else set()
            for key, prompt in sets.items():
                try:
                    self.check(prompt)
                except UsageError as error:
                    raise UsageError(f"{key}: {error}") from None
        self._partial_columns = set().union(*found.values())
        absent = {key: sorted(self._partial_columns - names) for key, names in found.items()}
        return [f"{key} lacks {', '.join(names)}: functions get None there" for key, names in absent.items() if names]

    def check_episodes(self, completions: Sequence[Completion]) -> None:
        """Raises if a function needs a column that neither the data nor any of these episodes has supplied."""
        # Episodes that the budget ended returned nothing, so their columns' names are unknown here.
        if not self.episodes_add_columns or all(each.finish_reason == "length" for each in completions):
            return
        columns: dict[str, Any] = {}
        for each in completions:
            columns |= {name: value for name, value in each.prompt.columns.items() if columns.get(name) is None}
        self.check(replace(completions[0].prompt, columns=columns))

    def calls(
        self, function: RewardFunction, place: Place, completions: Sequence[Completion], state: Mapping[str, int]
    ) -> list[RewardCall]:
        """One call on all the completions or, where that is safe and can gain something, one on each."""
        # These may be a single group, whose episodes need not have returned what those of other groups did.
        may_be_absent = None if self.episodes_add_columns else self._partial_columns
        (binding,) = self._bind([function], completions, state, may_be_absent, place is not Place.WORKER)
        is_split = function.form is Form.VERL_SAMPLE or (self.config.per_sample and place is not Place.MAIN_THREAD)
        return binding.call.split() if is_split else [binding.call]

    def _add(self, target: Callable[..., Any], weight: float | None, spec: str | None = None) -> RewardFunction:
        self.all.append(RewardFunction(unused_name(name_of(target), self.names), target, weight, spec))
        return self.all[-1]

    @property
    def _of_all_sources(self) -> list[RewardFunction]:
        return [function for function in self.all if function.weight is not None]

    def _used_columns(self, prompt: Prompt) -> set[str]:
        bindings = self._bind(self._of_all_sources, [Completion(prompt, [], "", "stop")], {}, None)
        return {name for binding in bindings for name in binding.used_columns}

    def _bind(
        self,
        functions: Sequence[RewardFunction],
        completions: Sequence[Completion],
        state: Mapping[str, int],
        may_be_absent: Container[str] | None,
        is_in_process: bool = True,
    ) -> list[Binding]:
        samples: Columns = {
            "prompts": [each.prompt.content for each in completions],
            "completions": [each.content for each in completions],
            "turns": [each.messages for each in completions],
            "completion_ids": [_python_ints(each.ids) for each in completions],
            "finish_reason": [each.finish_reason for each in completions],
        }
        if self.has_environments and is_in_process:
            samples["environments"] = LiveObjects(each.environment for each in completions)
        names = dict.fromkeys(name for each in completions for name in each.prompt.columns)
        columns = {name: [each.prompt.columns.get(name) for each in completions] for name in names}
        if any(each.prompt.source for each in completions):
            column = find_column(SOURCE_COLUMN, columns) or SOURCE_COLUMN
            columns[column] = [_source_cell(each.prompt, column) for each in completions]
        return [function.bind(samples, columns, state, may_be_absent) for function in functions]


def unused_name(name: str, taken: Container[str]) -> str:
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


def _source_cell(prompt: Prompt, column: str) -> Any:
    """A row's own `data_source`, or else the name that the keys give its source."""
    cell = prompt.columns.get(column)
    return prompt.source if cell is None and prompt.source else cell


def _python_ints(ids: Sequence[int]) -> list[int]:
    return ids if isinstance(ids, list) else list(map(int, ids))
