"""Reward models: the text that they read, the score that their logits mean, and one that transformers runs."""

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from mpt.data.chat.renderer import ChatRenderer
from mpt.data.hub_files import loading
from mpt.data.hub_turns import ask_once
from mpt.data.long_text import clipped
from mpt.data.tokenizer import Chat, Tokenizer
from mpt.errors import UsageError
from mpt.models.pretrained import Pretrained, is_supported

_BATCH_TOKENS = 8192


class Rendered(NamedTuple):
    text: str
    is_templated: bool
    """Whether a template has already put the special tokens in."""
    unused: set[str]


class RewardText:
    """Encodes prompts with their completions for the reward model at `path`, whatever the policy's tokenizer is."""

    def __init__(self, path: str, renderer: ChatRenderer | None = None) -> None:
        self.renderer = renderer or ChatRenderer(Tokenizer.load(path))
        self.tokenizer = self.renderer.tokenizer
        limits = (_context_of(path), self.tokenizer.hf.model_max_length)
        self.max_tokens: int = min(int(limit) for limit in limits if limit and limit > 0)
        self.cut = 0

    def encode(self, prompts: Sequence[str | Chat], completions: Sequence[str | Chat]) -> list[list[int]]:
        try:
            rendered = [self._render_rollout(*pair) for pair in zip(prompts, completions, strict=True)]
        except UsageError as error:
            raise UsageError(f"reward.model cannot read a sample: {error}") from error
        texts = [clipped(each.text, self.max_tokens, self.renderer.encode) for each in rendered]
        return [
            self._fit(ids, each.is_templated) for ids, each in zip(self.renderer.encode(texts), rendered, strict=True)
        ]

    def render(self, chat: Chat) -> Rendered:
        """`chat` ends with the answer."""
        chat = self.renderer.with_whole_answers(chat)
        if not self.renderer.has_template:
            return Rendered("\n".join(map(_plain_text, chat)), False, set())
        conversation = self.renderer.read(chat, what="the chat")
        return Rendered(conversation.finished(), True, conversation.unused)

    def framed(self, ids: list[int]) -> list[int]:
        """Plain text with its special tokens."""
        return self.tokenizer.with_bos(ids) + self.tokenizer.frame[1]

    def _render_rollout(self, prompt: str | Chat, completion: str | Chat) -> Rendered:
        turns = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else [*completion]
        if isinstance(prompt, str):
            return Rendered(prompt + "".join(turn["content"] for turn in turns), False, set())
        # What was appended after the policy's last word says nothing about the policy.
        while turns[-1]["role"] != "assistant":
            turns.pop()
        try:
            return self.render(prompt + turns)
        except UsageError:
            # Many reward models know no tools, and some no system prompt. To them, the user says all of that.
            return self.render(_as_dialogue(self.renderer.with_whole_answers(prompt + turns)))

    def _fit(self, ids: list[int], is_templated: bool) -> list[int]:
        ids = ids if is_templated else self.framed(ids)
        if len(ids) <= self.max_tokens:
            return ids
        self.cut += 1
        head = self.tokenizer.chat_bos(ids) if is_templated else self.tokenizer.frame[0]
        return head + ids[len(ids) - (self.max_tokens - len(head)) :]


def _context_of(path: str) -> int | None:
    from transformers import AutoConfig

    if is_supported(path):
        return Pretrained(path).config.max_positions
    with loading("a reward model", path):
        config = _from_pretrained(AutoConfig, path).get_text_config()
    return getattr(config, "max_position_embeddings", None)


def _from_pretrained(auto_class: Any, path: str, **options: Any) -> Any:
    path = os.path.expanduser(path)

    def load(is_cached: bool) -> Any:
        return auto_class.from_pretrained(path, local_files_only=is_cached, trust_remote_code=False, **options)

    return ask_once(path, auto_class.__name__, load)


def _as_dialogue(turns: Chat) -> Chat:
    runs = itertools.groupby(turns, lambda turn: "assistant" if turn["role"] == "assistant" else "user")
    return [{"role": role, "content": "\n".join(map(_plain_text, run))} for role, run in runs]


def _plain_text(message: dict[str, Any]) -> str:
    """For a model without a chat template. Reasoning and tool calls get lines of their own."""
    parts = [message.get("reasoning_content"), message["content"]]
    parts += [call["function"] for call in message.get("tool_calls", ())]
    return "\n".join(each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in parts if each)


def label_index(hf_config: Any, label: str | int | None) -> int | None:
    """The output that `reward.model_label` names, or None for a model with one output."""
    names = {int(index): str(name) for index, name in hf_config.id2label.items()}
    if len(names) == 1 and label is None:
        return None
    wanted = str(label).casefold()
    matches = [i for i, name in names.items() if name.casefold() == wanted] + [i for i in names if str(i) == wanted]
    if label is not None and matches:
        return matches[0] if len(names) > 1 else None
    if len(names) == 1:
        raise UsageError(f"reward.model has one output, which is the score. Remove reward.model_label={label}.")
    choices = ", ".join(f"{name} ({index})" for index, name in sorted(names.items()))
    problem = "has several labels" if label is None else f"has no label {label!r}"
    raise UsageError(f"reward.model {problem}. Set reward.model_label to one of: {choices}.")


def scores_from_logits(logits: torch.Tensor, index: int | None) -> list[float]:
    """From logits [N, labels]: the probability of label `index`, or the only output as it is."""
    return (logits[:, 0] if index is None else logits.float().softmax(-1)[:, index]).tolist()


class ClassifierReward:
    """Any transformers sequence classifier as a reward function. The whole model lies on one device."""

    def __init__(self, path: str, label: str | int | None, device: torch.device | str) -> None:
        self.text = RewardText(path)
        self.device = torch.device(device)
        self.model = _load_classifier(path, self.device)
        self.index = label_index(self.model.config, label)

    @torch.no_grad()
    def __call__(self, prompts: Sequence[str | Chat], completions: Sequence[str | Chat]) -> list[float]:
        sequences = self.text.encode(prompts, completions)
        scores: dict[int, float] = {}
        for batch in self._batches(sequences):
            logits = self._logits([sequences[i] for i in batch])
            scores.update(zip(batch, scores_from_logits(logits, self.index), strict=True))
        return [scores[i] for i in range(len(sequences))]

    def _batches(self, sequences: list[list[int]]) -> Iterator[list[int]]:
        order = sorted(range(len(sequences)), key=lambda i: -len(sequences[i]))
        while order:
            # With fewer rows than the vocabulary has ids, one is always free to serve as padding.
            rows = max(1, min(_BATCH_TOKENS // len(sequences[order[0]]), self.text.tokenizer.vocab_size - 1))
            yield order[:rows]
            order = order[rows:]

    def _logits(self, sequences: list[list[int]]) -> torch.Tensor:
        # A decoder scores the last token that is not the pad id, so that id must end no sequence, as EOS would.
        endings = {ids[-1] for ids in sequences}
        pad = next(token for token in (self.text.tokenizer.pad_id, *range(len(endings) + 1)) if token not in endings)
        self.model.config.pad_token_id = self.model.config.get_text_config().pad_token_id = pad
        # XLNet's head reads the last position, padded or not.
        side = "left" if getattr(self.model.config, "summary_type", None) == "last" else "right"
        rows = [torch.tensor(ids) for ids in sequences]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=side)
        ids = ids.to(self.device)
        return self.model(input_ids=ids.masked_fill(ids < 0, pad), attention_mask=(ids >= 0).long()).logits


def _load_classifier(path: str, device: torch.device) -> Any:
    from transformers import AutoModelForSequenceClassification

    with loading("a reward model", path):
        model, report = _from_pretrained(
            AutoModelForSequenceClassification,
            path,
            dtype=torch.float32 if device.type == "cpu" else "auto",
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # These are refused below, by name.
        )
    if absent := sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]):
        raise UsageError(
            f"reward.model={path} is not a trained sequence classifier: "
            f"its checkpoint has no tensor of the right shape for {', '.join(absent[:8])}."
        )
    model.config.use_cache = False
    return model.to(device).eval()
