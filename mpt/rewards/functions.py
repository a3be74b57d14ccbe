"""Scores completions with the user's reward functions and adds up their weighted terms."""

import asyncio
import functools
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from mpt.config.reward import RewardConfig
from mpt.data.prompts import Prompt
from mpt.data.tokenizer import Chat
from mpt.errors import UsageError
from mpt.plugins import load_callable
from mpt.rewards.call import Columns, RewardCall
from mpt.rewards.time_limit import call_with_time_limit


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


@dataclass
class Scores:
    total: list[float | None]
    """The weighted sum of each sample's terms, or None where it has none."""
    terms: dict[str, list[float | None]]
    """Each function's scores before weighting."""
    metrics: dict[str, list[float]]
    """What was passed to `log_metric`."""
    extras: dict[str, list[Any]]
    """What was passed to `log_extra`: a value for each sample."""


class RewardFunctions:
    """The functions of `reward.function`, then the callables in `extra`, each with its weight."""

    def __init__(self, config: RewardConfig, extra: Sequence[tuple[Callable[..., Any], float]] = ()) -> None:
        weighted = [*((load_callable(spec), weight) for spec, weight in config.weighted_functions()), *extra]
        self._functions = [function for function, _ in weighted]
        self._weights = [weight for _, weight in weighted]
        self._timeout = config.timeout
        self.names: list[str] = []
        self.episodes_add_columns = False
        self.has_environments = False
        self._partial_columns: set[str] = set()
        """Columns that some sets have. They are None in the others."""
        for function in self._functions:
            self.names.append(_unused(_name_of(function), self.names))

    def check(self, prompt: Prompt) -> None:
        """Raises now what `score` would raise about the columns of this prompt's set. Runs no function."""
        self._bind([Completion(prompt, [], "", "stop")], {}, self._partial_columns)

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

    def score(self, completions: list[Completion], *, global_step: int, max_steps: int) -> Scores:
        scores = Scores([], {name: [] for name in self.names}, {}, {})
        if not completions:
            return scores
        # Episodes that the budget ended returned nothing, so their columns' names are unknown here.
        all_cut = self.episodes_add_columns and all(c.finish_reason == "length" for c in completions)
        state = {"global_step": global_step, "max_steps": max_steps}
        calls = self._bind(completions, state, None if all_cut else self._partial_columns)
        for call in calls:
            self._limited(call.start, [call])
        if waiting := [call for call in calls if call.unfinished]:
            self._finish_together(waiting)
        for call in calls:
            scores.terms[call.name] = call.scores()
            for name, values in call.metrics.items():
                scores.metrics.setdefault(name, []).extend(values)
            for name, column in call.extras.items():
                scores.extras[_unused(name, scores.extras)] = column
        for sample in range(len(completions)):
            terms = zip(self._weights, (term[sample] for term in scores.terms.values()), strict=True)
            weighted = [weight * term for weight, term in terms if term is not None]
            scores.total.append(sum(weighted) if weighted else None)
        return scores

    def _used_columns(self, prompt: Prompt) -> set[str]:
        calls = self._bind([Completion(prompt, [], "", "stop")], {}, None)
        return {name for call in calls for name in call.used_columns}

    def _bind(
        self, completions: list[Completion], state: dict[str, int], may_be_absent: Container[str] | None
    ) -> list[RewardCall]:
        samples: Columns = {
            "prompts": [c.prompt.content for c in completions],
            "completions": [c.text if isinstance(c.prompt.content, str) else c.messages for c in completions],
            "turns": [c.messages for c in completions],
            "completion_ids": [list(map(int, c.ids)) for c in completions],
            "finish_reason": [c.finish_reason for c in completions],
        }
        names = dict.fromkeys(name for c in completions for name in c.prompt.columns)
        columns = {name: [c.prompt.columns.get(name) for c in completions] for name in names}
        functions = zip(self.names, self._functions, strict=True)
        return [RewardCall(name, function, samples, columns, state, may_be_absent) for name, function in functions]

    def _limited(self, work: Callable[[], object], calls: list[RewardCall]) -> None:
        def subject() -> str:
            names = ", ".join(call.name for call in [call for call in calls if call.unfinished] or calls)
            return f"The reward function {names}"

        def overdue() -> str:
            return f"{subject()} ran for longer than reward.timeout={self._timeout:g} seconds."

        try:
            call_with_time_limit(work, self._timeout, overdue)
        except SystemExit as ending:
            if ending.code:
                raise
            # Code that a model wrote often calls exit(), and status 0 would look like the end of a finished run.
            raise UsageError(f"{subject()} ended with a SystemExit.") from ending

    def _finish_together(self, calls: list[RewardCall]) -> None:
        async def finish_all() -> None:
            await asyncio.gather(*(call.finish() for call in calls))

        def run() -> None:
            try:
                self._loop.run_until_complete(finish_all())
            except BaseException:
                # Left as they are, the other tasks would print warnings that bury the cause.
                tasks = asyncio.all_tasks(self._loop)
                if cancelled := [task for task in tasks if task.cancel()]:
                    self._loop.run_until_complete(asyncio.wait(cancelled, timeout=1))
                raise

        if _loop_is_running():  # In a notebook, this thread cannot run a second loop.
            self._limited(lambda: ThreadPoolExecutor(1).submit(run).result(), calls)
        else:
            self._limited(run, calls)

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One loop for the whole run, because HTTP clients and semaphores stay tied to the first that uses them."""
        loop = asyncio.new_event_loop()
        weakref.finalize(self, loop.close)
        return loop


def _loop_is_running() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False


def _name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        return _name_of(function.func)
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def _unused(name: str, taken: Container[str]) -> str:
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate
