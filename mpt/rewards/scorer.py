"""Scores a replica's samples: each once, in whole groups, with the work spread over the replica's ranks."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from mpt.config.reward import RewardConfig
from mpt.data.sample import Sample
from mpt.errors import require
from mpt.models.files import TensorFiles
from mpt.models.fingerprint import take_fingerprint
from mpt.models.pretrained import WEIGHT_FILES, Pretrained, is_supported
from mpt.models.roles import RewardModel
from mpt.models.scoring import forward_scores, make_microbatches
from mpt.models.vocabulary import grow_hf_embedding
from mpt.parallel.layout import Layout
from mpt.parallel.offload import Offload
from mpt.rewards.functions import Completion, RewardFunctions, Scores
from mpt.rewards.models import ClassifierReward, RewardText, label_index, scores_from_logits

WeightedFunction = tuple[Callable[..., Any], float]


class ShardedReward:
    """A reward model of a supported family. All ranks `prepare` the scores; a call then hands out this rank's."""

    def __init__(self, config: RewardConfig, layout: Layout, microbatch_tokens: int, **options: Any) -> None:
        assert config.model
        self.__name__ = "model"
        self.text = RewardText(config.model)
        origin = Pretrained(config.model).fitted_to(self.text.tokenizer)
        self.model = RewardModel.from_pretrained(origin, layout, **options).model
        self.index = label_index(origin.hf_config, config.model_label)
        self.microbatch_tokens = microbatch_tokens
        self._scores: list[float] = []

    def prepare(self, completions: list[Completion], own: slice) -> None:
        prompts = [each.prompt.content for each in completions]
        answers = [each.text if isinstance(each.prompt.content, str) else each.messages for each in completions]
        encoded = self.text.encode(prompts, answers)
        samples = [Sample.for_last_token(np.array(ids), group) for group, ids in enumerate(encoded)]
        logits = forward_scores(self.model, make_microbatches(samples, self.microbatch_tokens, self.model.layout))
        self._scores = scores_from_logits(torch.from_numpy(logits[own]), self.index)

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any]) -> list[float]:
        return self._scores


class Scorer:
    def __init__(
        self,
        config: RewardConfig,
        functions: Sequence[WeightedFunction],
        layout: Layout,
        microbatch_tokens: int = 1,
        **model_options: Any,
    ) -> None:
        self.layout, self._offload = layout, Offload()
        self.model: ShardedReward | ClassifierReward | None = None
        require(config.model or config.model_label is None, "reward.model_label is set, but reward.model is not.")
        if config.model and is_supported(config.model):
            self.model = ShardedReward(config, layout, microbatch_tokens, **model_options)
        elif config.model:
            self.model = ClassifierReward(config.model, config.model_label, layout.device)
            grow_hf_embedding(self.model.model, self.model.text.tokenizer)
        self.fingerprint: str | None = None
        if config.model:
            # Taken now, from the files that were loaded.
            files = TensorFiles(os.path.expanduser(config.model), WEIGHT_FILES, str)
            self.fingerprint = take_fingerprint(files, layout.world)
        self.functions = RewardFunctions(
            config, [*functions, *([(self.model, config.model_weight)] if self.model else [])]
        )

    def offload_model(self) -> None:
        """From now on the reward model waits in host memory between calls."""
        if self.model:
            # A copy, because transformers may leave weights mapped from their file, which cannot be resized.
            weights = list(self.model.model.parameters())
            for weight in weights:
                weight.data = weight.data.clone()
            self._offload = Offload(weights)
            self._offload.park()

    def score(self, completions: list[Completion], group_size: int, step: int, max_steps: int) -> Scores:
        """The same result on all ranks of the replica."""
        groups = self.layout.replica.share(len(completions) // group_size)
        own = slice(groups.start * group_size, groups.stop * group_size)
        cut_before = self.model.text.cut if self.model else 0
        with self._offload.fetched():
            if isinstance(self.model, ShardedReward):
                self.model.prepare(completions, own)
            scores = self.functions.score(completions[own], global_step=step, max_steps=max_steps)
        if self.model:
            # A sharded model's ranks each read all of the replica's texts.
            read = len(completions) if isinstance(self.model, ShardedReward) else len(scores.total)
            scores.metrics["model_cut_share"] = [(self.model.text.cut - cut_before) / max(1, read)] * len(scores.total)
        shares = self.layout.replica.gather_objects(scores)
        return Scores(
            total=[score for share in shares for score in share.total],
            terms={name: [term for share in shares for term in share.terms[name]] for name in self.functions.names},
            metrics={
                name: [value for share in shares for value in share.metrics.get(name, ())]
                for name in dict.fromkeys(name for share in shares for name in share.metrics)
            },
            extras={
                name: [value for share in shares for value in share.extras.get(name, [None] * len(share.total))]
                for name in dict.fromkeys(name for share in shares for name in share.extras)
            },
        )
