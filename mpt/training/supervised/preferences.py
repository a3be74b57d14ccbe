"""The jobs that learn from pairs of a chosen and a rejected answer: reward modelling and DPO."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from mpt.algorithms.losses import LossResult
from mpt.algorithms.preferences import pairwise_loss
from mpt.data.config import ExampleConfig
from mpt.data.example_formats import PairFormat, Row, Text, Tokens, shared_length
from mpt.data.prompt_encoder import read_chat_template
from mpt.data.sample import Sample
from mpt.data.tokenizer import Chat
from mpt.errors import require
from mpt.models.gpt import GPTModel
from mpt.models.roles import Actor, RewardModel
from mpt.models.scoring import Microbatch, forward_scores, scored_rows, scored_values, store_series
from mpt.parallel.layout import Layout
from mpt.rollout.reward_models import RewardText
from mpt.training.continuity import require_same_reference
from mpt.training.supervised.base import Config, EvalRows, Rows, SupervisedTrainer
from mpt.training.supervised.config import DPOConfig, RewardModelConfig


class PairTrainer(SupervisedTrainer[Config]):
    @abstractmethod
    def rewards(self, model: GPTModel, microbatch: Microbatch, hidden: Tensor) -> Tensor:
        """One for each sample: chosen, rejected, chosen and so on."""

    def count(self, samples: Sequence[Sample]) -> int:
        return len(samples) // 2

    def objective(self, model: GPTModel, microbatch: Microbatch, hidden: Tensor, count: int) -> LossResult:
        chosen, rejected = self.rewards(model, microbatch, hidden).view(-1, 2).unbind(1)
        margins = chosen - rejected
        values = {"accuracy": margins > 0, "margin": margins}
        return pairwise_loss(margins).sum() / count, {name: each.sum() / count for name, each in values.items()}


class RewardFormat(PairFormat):
    """The tokens that the finished model will be given when it scores rollouts."""

    def __init__(self, reader: RewardText, config: ExampleConfig) -> None:
        hf = reader.tokenizer.hf
        hf.chat_template = read_chat_template(config) or hf.chat_template
        super().__init__(reader.tokenizer, config)
        self.reader = reader

    def render(self, content: str | Chat, row: Row) -> Text:
        if isinstance(content, str):
            return Text(*self.reader.render(content, ""))
        is_answered = len(content) > 1 and content[-1]["role"] == "assistant" and not content[-1].get("tool_calls")
        require(is_answered, "a reward model's chat must end with the assistant's text, after a prompt.")
        return Text(*self.reader.render(content[:-1], content[-1:]))

    def framed(self, ids: list[int], is_templated: bool) -> list[int]:
        return self.reader.framed(ids, is_templated)

    def samples(self, example: list[Tokens], group: int) -> list[Sample]:
        """The only scored row is that of the last token, so a stand-in follows it as its target."""
        start, samples = shared_length(example) + 1, []
        for side, (ids, _) in enumerate(example):
            rest = np.append(ids[start:], 0)
            samples.append(Sample(ids[:start], rest, np.arange(len(rest)) == len(rest) - 1, group, is_bound=side == 1))
        return samples


class RewardTrainer(PairTrainer[RewardModelConfig]):
    """`pairs` and `eval_pairs` take the place of `data.train` and `data.eval`: dict rows."""

    def __init__(
        self,
        config: RewardModelConfig,
        *,
        pairs: Rows = None,
        eval_pairs: EvalRows = None,
        layout: Layout | None = None,
    ) -> None:
        super().__init__(config, layout)
        origin = self.loader.origin
        require(
            self.config.model.random_init or origin.scores <= 1, f"{origin.path} has several labels, not one score."
        )
        reader = RewardText(origin.path)
        limit = min(reader.max_tokens, origin.config.max_positions)
        self._read_examples(RewardFormat(reader, self.config.data), limit, pairs, eval_pairs)
        self.reward_model = self._load_model("reward", RewardModel)
        self._announce("Reward modelling", "pairs")

    def rewards(self, model: GPTModel, microbatch: Microbatch, hidden: Tensor) -> Tensor:
        return scored_values(model, microbatch, hidden).squeeze(1)


class DPOTrainer(PairTrainer[DPOConfig]):
    """`pairs` and `eval_pairs` take the place of `data.train` and `data.eval`: dict rows."""

    def __init__(
        self, config: DPOConfig, *, pairs: Rows = None, eval_pairs: EvalRows = None, layout: Layout | None = None
    ) -> None:
        super().__init__(config, layout)
        loader = self.loader
        reference = loader.companion("reference.path", self.config.reference.path)
        limit = min(origin.config.max_positions for origin in (loader.origin, reference))
        self._read_examples(PairFormat(loader.tokenizer, self.config.data), limit, pairs, eval_pairs)
        self.actor = self._load_model("actor", Actor)
        self.reference, self._reference_print = loader.reference(self.actor, reference), loader.fingerprint(reference)
        self._announce("DPO", "pairs")

    def prepare(self, samples: Sequence[Sample], microbatches: Sequence[Microbatch]) -> None:
        store_series(samples, "ref_logprobs", forward_scores(self.reference, microbatches)[:, 0])

    def rewards(self, model: GPTModel, microbatch: Microbatch, hidden: Tensor) -> Tensor:
        logprobs = model.token_logprobs(scored_rows(model, microbatch, hidden), microbatch.targets)
        ratios = self.config.algorithm.beta * (logprobs - microbatch.series("ref_logprobs"))
        return microbatch.grid()(ratios).sum(1) if microbatch.samples else ratios

    def job_state(self) -> dict[str, Any]:
        return super().job_state() | {"reference": self._reference_print}

    def restore_job(self, state: dict[str, Any], is_resume: bool) -> None:
        super().restore_job(state, is_resume)
        require_same_reference(state.get("reference"), self._reference_print, is_resume, self.config.reference.path)
