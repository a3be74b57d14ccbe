"""Starts to score each group when it finishes, and completes the scores of the samples that a step takes."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from mpt.data.prompts import Prompt
from mpt.data.sample import EpisodeRecord, Sample
from mpt.data.tokenizer import Chat, Tokenizer
from mpt.reporting.logs import bounded_columns
from mpt.rewards.functions import Completion
from mpt.rewards.scorer import Scorer, StartedGroup
from mpt.rewards.scores import ModelScores, Scores
from mpt.rollout.completion_text import completions_of
from mpt.rollout.runner import GroupListener
from mpt.training.roles import FrozenRewardRole

MAX_COLUMN_CHARACTERS = 2000
"""The rollout log repeats a row's columns for each of its samples, so it cuts longer values."""


@dataclass
class ScoredBatch:
    """One replica's samples, with those of a prompt adjacent, and what the reward functions saw and said."""

    samples: list[Sample]
    completions: list[Completion]
    scores: Scores
    reported: Scores | None = None
    """In an evaluation, the scores of the functions that are only shown."""

    def groups(self) -> dict[int, list[int]]:
        """The places of each group's samples, by the group's id."""
        places: dict[int, list[int]] = {}
        for place, sample in enumerate(self.samples):
            places.setdefault(sample.group, []).append(place)
        return places

    def records(self) -> Iterator[dict[str, Any]]:
        """The rows of the rollout log. Their arrays are copies, since the log is written while training goes on."""
        scores = self.scores
        # The samples of a group mostly share one dict of columns, which can be large.
        distinct = {id(each.prompt.columns): each.prompt.columns for each in self.completions}
        columns = {key: bounded_columns(each, MAX_COLUMN_CHARACTERS) for key, each in distinct.items()}
        for index, (sample, completion) in enumerate(zip(self.samples, self.completions, strict=True)):
            logprobs = sample.sampler_logprobs
            record = {
                "prompt": completion.prompt.content,
                "completion": completion.text,
                "prompt_ids": sample.prompt_ids.copy(),
                "completion_ids": sample.completion_ids.copy(),
                "logprobs": None if logprobs is None else logprobs.copy(),
                "reward": scores.total[index],
                "finish_reason": sample.finish_reason,
                "group": sample.group,
                "rewards": scores.terms_of(index),
            }
            if sample.advantages is not None and sample.loss_mask.any():
                record["advantage"] = float(sample.advantages[sample.loss_mask].mean())
            if completion.prompt.columns:
                record["columns"] = columns[id(completion.prompt.columns)]
            if completion.prompt.source:
                record["source"] = completion.prompt.source
            if not sample.loss_mask.all():
                record["loss_mask"] = sample.loss_mask.astype("int8")
                record["turns"] = completion.turns
            if sample.episode:
                record["messages"] = _whole_chat(sample.episode, completion)
            if sample.parents is not None:
                record["parents"] = sample.parents.copy()
            if scores.extras:
                record["extras"] = {name: values[index] for name, values in scores.extras.items()}
            yield record


class _Group(NamedTuple):
    rewards: StartedGroup
    reported: StartedGroup | None


class GroupScoring:
    """Keeps a group only from its end until it is taken. With partial rollouts, that may be in a later step."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_of: Callable[[int], Prompt],
        scorer: Scorer,
        reward_model: FrozenRewardRole | None,
        reporter: Scorer | None = None,
        spans_steps: bool = False,
    ) -> None:
        """`prompt_of` gives a group's prompt. `spans_steps` says that a group may be taken after its last step."""
        self._tokenizer = tokenizer
        self._prompt_of = prompt_of
        self._scorer = scorer
        self._reward_model = reward_model
        self._reporter = reporter
        self._spans_steps = spans_steps
        self._started: dict[int, _Group] = {}

    def listener(self, step: int) -> GroupListener | None:
        """None if this rank can start nothing before generation ends."""
        starts_early = any(scorer.starts_early for scorer in (self._scorer, self._reporter) if scorer)
        return functools.partial(self._start, step=step) if starts_early else None

    def finish(self, samples: list[Sample], step: int) -> ScoredBatch:
        """Every rank of the replica calls this. It also starts the groups that no listener has heard of."""
        numbers = []
        for number, members in itertools.groupby(samples, lambda sample: sample.group):
            numbers.append(number)
            if number not in self._started:
                self._start(list(members), step)
        groups = [self._started[number] for number in numbers]
        completions = [completion for group in groups for completion in group.rewards.completions]
        scores = self._scorer.finish([group.rewards for group in groups], self._model_scores(completions))
        batch = ScoredBatch(samples, completions, scores)
        if self._reporter:
            batch.reported = self._reporter.finish([group.reported for group in groups if group.reported])
        for number in numbers:
            del self._started[number]
        for sample in samples:
            if sample.episode and sample.episode.lease:
                sample.episode.lease.release()
        return batch

    def cancel(self) -> None:
        """Stops the calls under way and forgets their groups."""
        for group in self._started.values():
            for started in filter(None, group):
                started.cancel()
        self._started.clear()

    @contextlib.contextmanager
    def cancelled_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.cancel()
            raise

    def _start(self, samples: list[Sample], step: int) -> None:
        number = samples[0].group
        completions = completions_of(self._tokenizer, {number: self._prompt_of(number)}, samples)
        if self._spans_steps:
            step = _last_step(samples, step)
        rewards = self._scorer.start(completions, step)
        self._started[number] = _Group(rewards, self._reporter.start(completions, step) if self._reporter else None)

    def _model_scores(self, completions: list[Completion]) -> ModelScores | None:
        if not self._reward_model:
            return None
        with self._reward_model.active():
            return self._reward_model.module.score(list(filter(self._scorer.is_for_model, completions)))


def _whole_chat(record: EpisodeRecord, completion: Completion) -> Chat:
    prompt = record.opening or completion.prompt.content
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    return [*prompt, *completion.messages]


def _last_step(samples: list[Sample], step: int) -> int:
    """The step that sampled a group's newest token. A checkpoint holds it, so it is the same after a resume."""
    versions = (sample.versions[sample.loss_mask] for sample in samples if sample.versions is not None)
    return max((int(each.max()) for each in versions if len(each)), default=step)
