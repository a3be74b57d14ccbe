"""Gets samples from a user's engine, through the padded interface, and checks them."""

from collections.abc import Sequence

import numpy as np

from mpt.data.sample import Sample
from mpt.data.tokenizer import Tokenizer
from mpt.errors import require
from mpt.rollout.interface import RolloutEngine, RolloutRequest
from mpt.rollout.runner import GroupRequest


def sample_padded(
    engine: RolloutEngine, requests: Sequence[GroupRequest], tokenizer: Tokenizer, max_positions: int
) -> list[Sample]:
    """The requests have the same sampling settings, and their ids are their groups' numbers."""
    sampling = requests[0].sampling
    size = sampling.n_samples_per_prompt
    prompts = [request.prompt.ids for request in requests]
    seeds = [request.seed for request in requests]
    batch = engine.generate(RolloutRequest.of(prompts, tokenizer.pad_id, seeds), sampling)
    name = f"The rollout engine {engine.name}"
    require(
        batch.batch_size == len(requests) * size,
        f"{name} returned {batch.batch_size} rows for {len(requests)} prompts x {size} samples.",
    )
    groups = np.array([request.id for request in requests]).repeat(size).tolist()
    samples = batch.samples(groups, sampling.max_new_tokens, tokenizer.end_ids)
    for index, sample in enumerate(samples):
        require(len(sample.prompt_ids), f"{name} returned a row with no prompt before response_start_idx.")
        first_of_group = samples[index - index % size]
        require(
            np.array_equal(sample.prompt_ids, first_of_group.prompt_ids),
            f"{name} must return each prompt's samples next to each other.",
        )
        length = len(sample.prompt_ids) + len(sample.completion_ids)
        require(length <= max_positions, f"{name} gave {length} tokens; the model has {max_positions}.")
        is_finite = sample.sampler_logprobs is None or np.isfinite(sample.sampler_logprobs).all()
        require(is_finite, f"{name} gave a non-finite log-prob.")
    return samples
