"""The jobs that learn from pairs of a chosen and a rejected answer: reward modelling and DPO."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from mpt.algorithms.losses import LossResult
from mpt.algorithms.preferences import pairwise_loss
from mpt.config.data import ExampleConfig
from mpt.config.supervised import DPOConfig, RewardModelConfig
from mpt.data.chat.messages import normalized_chat
from mpt.data.chat.renderer import ChatRenderer, Row
from mpt.data.chat.transcript import Transcript
from mpt.data.example_formats import Example, PairFormat, PlainText, Side, shared_length
from mpt.data.sample import Sample
from mpt.data.tokenizer import Chat
from mpt.errors import require
from mpt.models.batch import upload
from mpt.models.gpt import GPTModel
from mpt.models.scoring import Microbatch, scored_rows, scored_values
from mpt.parallel.layout import Layout
from mpt.reporting.preview import example_lines
from mpt.rewards.models import RewardText
from mpt.training.supervised.base import Config, EvalRows, Rows, SupervisedTrainer
from mpt.training.supervised.by_source import source_numbers, sums_by_source


class PairTrainer(SupervisedTrainer[Config]):
    reported = ("loss", "accuracy", "margin")
    unit = "pairs"

    @abstractmethod
    def rewards(self, model: GPTModel, microbatch: Microbatch, hidden: Tensor) -> Tensor:
        """Returns a reward for each sample of the micro-batch, on every CP rank."""

    def count(self, samples: Sequence[Sample]) -> int:
        return sum(not sample.is_bound for sample in samples)

    def objective(
        self, model: GPTModel, microbatch: Microbatch, hidden: Tensor, count: int, sources: Sequence[str] = ()
    ) -> LossResult:
        chosen, rejected = self.rewards(model, microbatch, hidden).view(-1, 2).unbind(1)
        margins = chosen - rejected
        values = {"accuracy": margins > 0, "margin": margins}
        metrics = {name: each.sum() / count for name, each in values.items()}
        losses = pairwise_loss(margins)
        if sources:
            numbers = upload(source_numbers(microbatch.samples[::2], sources), losses.device)
            metrics |= sums_by_source(losses, numbers, sources, count)
        return microbatch.counted_once((losses.sum() / count, metrics))


class RewardFormat(PairFormat):
    """The tokens that the finished model will be given when it scores rollouts."""

    def __init__(self, reader: RewardText, config: ExampleConfig, max_tokens: int) -> None:
        super().__init__(reader.renderer, config, min(reader.max_tokens, max_tokens))
        self.reader = reader

    def chat_pair(self, sides: list[tuple[Chat, Chat]], row: Row) -> Example:
        example = Example([], set())
        for chat in (prompt + answer for prompt, answer in sides):
            last = normalized_chat(chat, "the chat")[-1]
            is_answered = len(chat) > 1 and last["role"] == "assistant" and "tool_calls" not in last
            require(is_answered, "a reward model's chat must end with the assistant's text, after a prompt.")
            text, is_templated, unused = self.reader.render(chat)
            example.sides.append([Transcript.whole(text)] if is_templated else PlainText(self._joined(text)))
            example.unused |= unused
        return example

    def framed(self, ids: list[int]) -> list[int]:
        return self.reader.framed(ids)

    def samples(self, sides: list[Side], group: int) -> list[Sample]:
        """The only scored row is that of the last token, so a stand-in follows it as its target."""
        pair = [tokens for (tokens,) in sides]
        start = shared_length(pair) + 1
        samples = []
        for is_rejected, (ids, _) in zip((False, True), pair, strict=True):
            rest = np.append(ids[start:], 0)
            is_last = np.arange(len(rest)) == len(rest) - 1
            samples.append(Sample(ids[:start], rest, is_last, group, is_bound=is_rejected, is_rejected=is_rejected))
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

        def form(renderer: ChatRenderer) -> RewardFormat:
            return RewardFormat(RewardText(origin.path, renderer), self.config.data, origin.config.max_positions)

        self._read_examples(form, pairs, eval_pairs)
        self._load_roles()
        self._announce("Reward modelling")

    def rewards(self, model: GPTModel, microbatch: Microbatch, hidden: Tensor) -> Tensor:
        return microbatch.joined(scored_values(model, microbatch, hidden).squeeze(1))

    def _example_lines(self, samples: list[Sample]) -> list[str]:
        # The stand-in target is no part of the text.
        texts = [
            replace(each, completion_ids=each.completion_ids[:-1], loss_mask=each.loss_mask[:-1]) for each in samples
        ]
        heading = "The first pair. Each side is scored at its last token:"
        return [heading, *example_lines(self.loader.tokenizer, texts, ("chosen", "rejected"))]


class DPOTrainer(PairTrainer[DPOConfig]):
    """`pairs` and `eval_pairs` take the place of `data.train` and `data.eval`: dict rows."""

    def __init__(
        self, config: DPOConfig, *, pairs: Rows = None, eval_pairs: EvalRows = None, layout: Layout | None = None
    ) -> None:
        super().__init__(config, layout)
        limit = min(spec.origin.config.max_positions for spec in self.role_specs)
        self._read_examples(lambda renderer: PairFormat(renderer, self.config.data, limit), pairs, eval_pairs)
        self._load_roles()
        self._announce("DPO")

    def rewards(self, model: GPTModel, microbatch: Microbatch, hidden: Tensor) -> Tensor:
        logprobs = model.token_logprobs(scored_rows(model, microbatch, hidden), microbatch.targets)
        ratios = self.config.algorithm.beta * (logprobs - microbatch.scored(lambda sample: sample.ref_logprobs))
        return microbatch.grid()(ratios).sum(1) if microbatch.samples else ratios

    def _sample_title(self, sample: Sample) -> str:
        return "rejected" if sample.is_rejected else "chosen"
