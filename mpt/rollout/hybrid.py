"""The engine that generates on the training weights, in place."""

import numpy as np
import torch

from mpt.data.tokenizer import Tokenizer
from mpt.generation.config import SamplingConfig
from mpt.generation.engine import Engine
from mpt.models.roles import Actor
from mpt.rollout.config import RolloutConfig
from mpt.rollout.interface import RolloutBatch, RolloutEngine, RolloutRequest, right_padded
from mpt.seeds import derive_seed


class HybridEngine(RolloutEngine):
    name = "hybrid_engine"

    def __init__(self, config: RolloutConfig, model: Actor, tokenizer: Tokenizer) -> None:
        self.engine, self.pad_id = Engine(model.model, tokenizer, config), tokenizer.pad_id
        self._calls = 0

    def generate(self, request: RolloutRequest, sampling: SamplingConfig) -> RolloutBatch:
        prompts, replica = request.prompts, self.engine.model.layout.dp.rank
        self._calls += 1
        seeds = request.seeds
        if seeds is None:
            seeds = [derive_seed(replica, self._calls, row) for row in range(len(prompts))]
        done = self.engine.generate(prompts, sampling, seeds)
        if not self.engine.cache.is_small:
            self.engine.free_memory()

        ids, mask = (
            tensor.cpu().repeat_interleave(sampling.n_samples_per_prompt, dim=0)
            for tensor in (request.prompt_ids, request.prompt_attention_mask)
        )
        tokens = right_padded([each.tokens for each in done], -1, np.int64)
        logprobs = right_padded([each.logprobs for each in done], 0, np.float32)
        versions = right_padded([each.versions for each in done], 0, np.int32)
        device, width = request.prompt_ids.device, ids.shape[1]
        return RolloutBatch(
            input_ids=torch.cat((ids, tokens.masked_fill(tokens < 0, self.pad_id)), dim=1).to(device),
            attention_mask=torch.cat((mask, (tokens >= 0).to(mask.dtype)), dim=1).to(device),
            response_start_idx=torch.full((len(done),), width, device=device),
            logprobs=torch.nn.functional.pad(logprobs, (width, 0)).to(device),
            weight_versions=torch.nn.functional.pad(versions, (width, 0)).to(device),
            finish_reasons=[str(each.finish_reason) for each in done],
        )

    def sync_weights(self, step: int) -> None:
        self.engine.weights_changed(step)

    def shutdown(self) -> None:
        self.engine.free_memory()
