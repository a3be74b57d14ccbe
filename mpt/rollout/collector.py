"""Turns prompts into scored samples. Each replica takes a run of whole groups."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpt.data.prompts import PromptSet
from mpt.data.sample import Sample
from mpt.data.tokenizer import Tokenizer
from mpt.errors import require
from mpt.generation.config import SamplingConfig
from mpt.parallel.layout import Layout
from mpt.rollout.interface import RolloutEngine, RolloutRequest
from mpt.rollout.rewards import Completion, Scores
from mpt.seeds import derive_seed


@dataclass
class Rollouts:
    """One replica's samples, with those of a prompt adjacent, and the same as reward functions see them."""

    samples: list[Sample]
    completions: list[Completion]

    def records(self, scores: Scores) -> Iterator[dict[str, Any]]:
        for index, (sample, completion) in enumerate(zip(self.samples, self.completions, strict=True)):
            record = {
                "prompt": completion.prompt.content,
                "completion": completion.text,
                "prompt_ids": sample.prompt_ids.tolist(),
                "completion_ids": sample.completion_ids.tolist(),
                "logprobs": sample.series["sampler_logprobs"].tolist(),
                "reward": scores.total[index],
                "finish_reason": sample.finish_reason,
                "group": sample.group,
                "rewards": {name: terms[index] for name, terms in scores.terms.items()},
            }
            if not sample.loss_mask.all():
                record["loss_mask"] = sample.loss_mask.astype(int).tolist()
            if scores.extras:
                record["extras"] = {name: values[index] for name, values in scores.extras.items()}
            yield record


class Collector:
    def __init__(self, engine: RolloutEngine, tokenizer: Tokenizer, layout: Layout, max_positions: int) -> None:
        self.engine, self.tokenizer, self.layout, self.max_positions = engine, tokenizer, layout, max_positions
        self._synced: int | None = None

    def forget_version(self) -> None:
        """For weights that changed without their version changing."""
        self._synced = None

    def generate(
        self, prompts: PromptSet, rows: Sequence[int], sampling: SamplingConfig, seed: int, version: int
    ) -> Rollouts:
        """`rows` are the prompts of all replicas. A sample's group id is its prompt's place among them."""
        if self._synced != version:
            self.engine.sync_weights(version)
            self._synced = version
        groups, group_size = self.layout.dp.share(len(rows)), sampling.n_samples_per_prompt
        own = {group: prompts[rows[group]] for group in groups}
        if not own:
            return Rollouts([], [])
        seeds = [derive_seed(seed, group) for group in groups]
        request = RolloutRequest.of([prompt.ids for prompt in own.values()], self.tokenizer.pad_id, seeds)
        batch = self.engine.generate(request, sampling)
        require(
            batch.batch_size == len(own) * group_size,
            f"The rollout engine returned {batch.batch_size} rows for {len(own)} prompts x {group_size} samples.",
        )
        samples = batch.samples(np.repeat(groups, group_size).tolist(), sampling.max_new_tokens, self.tokenizer.eos_id)
        # An engine with its own random numbers would leave a replica's ranks with different samples.
        samples = self.layout.replica.broadcast_object(samples)
        for index, sample in enumerate(samples):
            self._check(sample, samples[index - index % group_size])
            sample.columns = own[sample.group].columns
        texts = self.tokenizer.decode_batch([sample.completion_ids.tolist() for sample in samples])
        completions = [
            Completion(own[sample.group], sample.completion_ids.tolist(), text, sample.finish_reason)
            for sample, text in zip(samples, texts, strict=True)
        ]
        return Rollouts(samples, completions)

    def _check(self, sample: Sample, first_of_group: Sample) -> None:
        engine = f"The rollout engine {self.engine.name}"
        require(len(sample.prompt_ids), f"{engine} returned a row with no prompt before response_start_idx.")
        require(
            np.array_equal(sample.prompt_ids, first_of_group.prompt_ids),
            f"{engine} must return each prompt's samples next to each other.",
        )
        length = len(sample.prompt_ids) + len(sample.completion_ids)
        require(length <= self.max_positions, f"{engine} returned {length} tokens; the model has {self.max_positions}.")
        require(
            np.isfinite(sample.series.get("sampler_logprobs", 0)).all(), f"{engine} returned a non-finite log-prob."
        )
