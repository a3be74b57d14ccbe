"""Turns prompts into samples. Each replica takes a run of whole groups."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mpt.config.generation import SamplingConfig
from mpt.config.rollout import RolloutConfig
from mpt.data.chat.messages import opens_turn
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.prompts import Prompt
from mpt.data.sample import Sample
from mpt.errors import require
from mpt.parallel.layout import Layout
from mpt.plugins import load_callable
from mpt.rewards.functions import Completion, Scores
from mpt.rollout.completion_text import turns_of, written_text
from mpt.rollout.interface import RolloutEngine, RolloutRequest
from mpt.rollout.partial import PartialRequest, PartialRolloutManager
from mpt.seeds import derive_seed


@dataclass
class Rollouts:
    """One replica's samples, with those of a prompt adjacent, and the same as reward functions see them."""

    samples: list[Sample]
    completions: list[Completion]

    def records(self, scores: Scores) -> Iterator[dict[str, Any]]:
        for index, (sample, completion) in enumerate(zip(self.samples, self.completions, strict=True)):
            logprobs = sample.sampler_logprobs
            record = {
                "prompt": completion.prompt.content,
                "completion": completion.text,
                "prompt_ids": sample.prompt_ids.tolist(),
                "completion_ids": sample.completion_ids.tolist(),
                "logprobs": None if logprobs is None else logprobs.tolist(),
                "reward": scores.total[index],
                "finish_reason": sample.finish_reason,
                "group": sample.group,
                "rewards": {name: terms[index] for name, terms in scores.terms.items()},
            }
            if not sample.loss_mask.all():
                record["loss_mask"] = sample.loss_mask.astype(int).tolist()
                record["turns"] = completion.turns
            if scores.extras:
                record["extras"] = {name: values[index] for name, values in scores.extras.items()}
            yield record


class Collector:
    def __init__(
        self, config: RolloutConfig, engine: RolloutEngine, renderer: ChatRenderer, layout: Layout, max_positions: int
    ) -> None:
        self.config, self.engine, self.renderer, self.tokenizer = config, engine, renderer, renderer.tokenizer
        self.layout, self.max_positions = layout, max_positions
        self.version: int | None = None
        """Of the weights that the engine has."""

    def sync(self, version: int) -> None:
        if self.version != version:
            self.engine.sync_weights(version)
            self.version = version

    def new_manager(self) -> PartialRolloutManager:
        config = self.config
        return PartialRolloutManager(
            self.engine,
            new_tokens_per_chunk=config.new_tokens_per_chunk,
            function=load_callable(config.function) if config.function else None,
            renderer=self.renderer,
            timeout=config.timeout,
        )

    def generate(self, prompts: Mapping[int, Prompt], sampling: SamplingConfig, seed: int) -> Rollouts:
        """This replica's prompts, by their group ids, each to its end."""
        seeds = {group: derive_seed(seed, group) for group in prompts}
        if not prompts:
            samples = []
        elif self.config.function:
            samples = self.new_manager().finish([PartialRequest(g, prompts[g], sampling, seeds[g]) for g in prompts])
        else:
            request = RolloutRequest.of(
                [each.ids for each in prompts.values()], self.tokenizer.pad_id, [*seeds.values()]
            )
            samples = self._single_turns(request, list(prompts), sampling)
        return self.rollouts(samples, prompts)

    def rollouts(self, samples: list[Sample], prompts: Mapping[int, Prompt]) -> Rollouts:
        completions = []
        for sample in samples:
            prompt = prompts[sample.group]
            # What an episode returned joins the row's columns.
            sample.columns = prompt.columns | sample.columns if sample.columns else prompt.columns
            seen = replace(prompt, columns=sample.columns)
            ids = sample.completion_ids.tolist()
            text = written_text(self.tokenizer, ids, opens_turn(prompt.content))
            turns = turns_of(self.tokenizer, prompt.content, sample)
            completions.append(Completion(seen, ids, text, sample.finish_reason, turns))
        return Rollouts(samples, completions)

    def _single_turns(self, request: RolloutRequest, groups: Sequence[int], sampling: SamplingConfig) -> list[Sample]:
        batch, size = self.engine.generate(request, sampling), sampling.n_samples_per_prompt
        engine = f"The rollout engine {self.engine.name}"
        require(
            batch.batch_size == len(groups) * size,
            f"{engine} returned {batch.batch_size} rows for {len(groups)} prompts x {size} samples.",
        )
        samples = batch.samples(np.repeat(groups, size).tolist(), sampling.max_new_tokens, self.tokenizer.end_ids)
        for index, sample in enumerate(samples):
            require(len(sample.prompt_ids), f"{engine} returned a row with no prompt before response_start_idx.")
            require(
                np.array_equal(sample.prompt_ids, samples[index - index % size].prompt_ids),
                f"{engine} must return each prompt's samples next to each other.",
            )
            length = len(sample.prompt_ids) + len(sample.completion_ids)
            require(length <= self.max_positions, f"{engine} gave {length} tokens; the model has {self.max_positions}.")
            is_finite = sample.sampler_logprobs is None or np.isfinite(sample.sampler_logprobs).all()
            require(is_finite, f"{engine} gave a non-finite log-prob.")
        # An engine with its own random numbers would leave a replica's ranks with different samples.
        return self.layout.replica.broadcast_object(samples)
