"""`reward.model` on the ranks of a replica: split over them if mpt has its family, and otherwise whole on each."""

import math
import os
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from mpt.config.reward import RewardConfig
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.hub_files import loading
from mpt.data.sample import Sample
from mpt.data.tokenizer import Chat, Tokenizer
from mpt.errors import require
from mpt.models.files import TensorFiles
from mpt.models.fingerprint import take_fingerprint
from mpt.models.gpt import GPTModel
from mpt.models.pretrained import WEIGHT_FILES, Pretrained
from mpt.models.roles import RewardModel
from mpt.models.scoring import forward_scores, make_microbatches
from mpt.models.vocabulary import grow_hf_embedding
from mpt.parallel.layout import Layout
from mpt.rewards.functions import Completion
from mpt.rewards.models import ClassifierReward, RewardText, label_index, scores_from_logits
from mpt.rewards.scores import ModelScores

Forward = Callable[[GPTModel, list[Sample]], np.ndarray]
"""Gives a model's `[samples, labels]` outputs for this replica's samples. All replicas call it together."""


class ShardedReward:
    """A reward model of a supported family. All ranks of the replica, and of its EP and CP groups, call it."""

    def __init__(
        self,
        origin: Pretrained,
        label: str | None,
        layout: Layout,
        microbatch_tokens: int,
        forward: Forward | None = None,
        **options: Any,
    ) -> None:
        """`forward` is for a model whose layout is not that of the replicas that call it."""
        self._forward = forward or self._forward_here
        self.text = RewardText(origin.path, ChatRenderer(Tokenizer.load(origin.tokenizer_path)))
        origin = origin.fitted_to(self.text.tokenizer)
        self.model = RewardModel.from_pretrained(origin, layout, **options).model
        self.index = label_index(origin.hf_config, label)
        self.microbatch_tokens = microbatch_tokens

    def __call__(self, prompts: Sequence[str | Chat], completions: Sequence[str | Chat]) -> list[float]:
        encoded = self.text.encode(prompts, completions) if prompts else []
        samples = [Sample.for_last_token(np.array(ids), group) for group, ids in enumerate(encoded)]
        return scores_from_logits(torch.from_numpy(self._forward(self.model, samples)), self.index)

    def _forward_here(self, model: GPTModel, own: list[Sample]) -> np.ndarray:
        layout = model.layout
        # The replicas of a CP group score the texts of them all together.
        by_rank = layout.cp.gather_objects([sample.prompt_ids for sample in own])
        samples = [Sample.for_last_token(ids, group) for group, ids in enumerate(chain(*by_rank))]
        logits = forward_scores(model, make_microbatches(samples, self.microbatch_tokens, layout))
        first = sum(map(len, by_rank[: layout.cp.rank]))
        return logits[first : first + len(own)]


class ReplicaRewardModel:
    def __init__(
        self,
        config: RewardConfig,
        layout: Layout,
        microbatch_tokens: int,
        forward: Forward | None = None,
        origin: Pretrained | None = None,
        **options: Any,
    ) -> None:
        """`origin` is the opened `config.model`. Without it, transformers runs the model."""
        path, label = config.model, config.model_label
        assert path
        self._replica = layout.replica
        self._reward: ShardedReward | ClassifierReward
        if origin:
            self._reward = ShardedReward(origin, label, layout, microbatch_tokens, forward, **options)
        else:
            self._reward = ClassifierReward(path, label, layout.device)
            grow_hf_embedding(self._reward.model, self._reward.text.tokenizer)
        is_shared = forward is not None or max(layout.ep.size, layout.cp.size) > 1
        self._has_peers = isinstance(self._reward, ShardedReward) and is_shared
        self.model = self._reward.model
        self.text = self._reward.text

    def score(self, completions: Sequence[Completion]) -> ModelScores:
        """Every rank of the replica calls this, and gets the same result."""
        if isinstance(self._reward, ShardedReward):
            return self._score_here(completions)
        own = [completions[index] for index in self._replica.share(len(completions))]
        shares = self._replica.gather_objects(self._score_here(own))
        return ModelScores([score for share in shares for score in share.scores], sum(share.cut for share in shares))

    def _score_here(self, completions: Sequence[Completion]) -> ModelScores:
        # A replica with nothing to score still holds experts that the others need, or takes a share of their rows.
        if not (completions or self._has_peers):
            return ModelScores([], 0)
        cut_before = self.text.cut
        scores = self._reward([each.prompt.content for each in completions], [each.content for each in completions])
        require(all(map(math.isfinite, scores)), "reward.model gave a score that is not a finite number.")
        return ModelScores(scores, self.text.cut - cut_before)


def weights_fingerprint(path: str, layout: Layout) -> str:
    """Every rank that holds the model calls this."""
    return take_fingerprint(TensorFiles(os.path.expanduser(path), WEIGHT_FILES, str), layout.world)


def without_weights(path: str, origin: Pretrained | None, layout: Layout, **options: Any) -> nn.Module:
    """The tensors that a rank would hold, from the config alone. `layout` is on the meta device."""
    if origin:
        return GPTModel(origin.config, layout, scores=origin.hf_config.num_labels, **options)
    from transformers import AutoConfig, AutoModelForSequenceClassification

    with loading("a reward model", path), layout.device:
        return AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(path, trust_remote_code=False))
