"""Reward models: the text that they read, the score that their logits mean, and one that transformers runs."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from mpt.data.tokenizer import Chat, Tokenizer
from mpt.data.tokenizer_files import loading
from mpt.errors import UsageError

_BATCH_TOKENS = 8192


class RewardText:
    """Encodes prompts with their completions for the reward model at `path`, whatever the policy's tokenizer is."""

    def __init__(self, path: str) -> None:
        from transformers import AutoConfig

        self.tokenizer = Tokenizer.load(path)
        with loading("a reward model", path):
            config = AutoConfig.from_pretrained(os.path.expanduser(path), trust_remote_code=False).get_text_config()
        limits = (getattr(config, "max_position_embeddings", None), self.tokenizer.hf.model_max_length)
        self.max_tokens: int = min(int(limit) for limit in limits if limit and limit > 0)
        self.cut = 0

    def encode(self, prompts: Sequence[str | Chat], completions: Sequence[str | Chat]) -> list[list[int]]:
        rendered = [self.render(*pair) for pair in zip(prompts, completions, strict=True)]
        encoded = self.tokenizer.encode_batch([text for text, _ in rendered])
        return [self._fit(ids, templated) for ids, (_, templated) in zip(encoded, rendered, strict=True)]

    def render(self, prompt: str | Chat, completion: str | Chat) -> tuple[str, bool]:
        """The text, and whether a template has already put the special tokens in."""
        answer = completion if isinstance(completion, str) else "".join(map(_text_of, completion))
        if isinstance(prompt, str):
            return prompt + answer, False
        if prompt[-1]["role"] == "assistant":  # The policy continued this turn.
            prompt, answer = prompt[:-1], _text_of(prompt[-1]) + answer
        chat = [*prompt, {"role": "assistant", "content": answer}]
        if not self.tokenizer.hf.chat_template:
            return "\n".join(map(_text_of, chat)), False
        try:
            return self.tokenizer.render_chat(chat), True
        except Exception as error:  # Templates refuse roles and orders that they do not know, each in its own way.
            raise UsageError(f"The chat template of reward.model failed on {chat!r:.200}: {error}") from error

    def framed(self, ids: list[int], templated: bool) -> list[int]:
        return ids if templated else self.tokenizer.with_bos(ids) + self.tokenizer.frame[1]

    def _fit(self, ids: list[int], templated: bool) -> list[int]:
        ids = self.framed(ids, templated)
        if len(ids) <= self.max_tokens:
            return ids
        self.cut += 1
        head = self.tokenizer.chat_bos(ids) if templated else self.tokenizer.frame[0]
        return head + ids[len(ids) - (self.max_tokens - len(head)) :]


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
        self.__name__ = "model"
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
        model, report = AutoModelForSequenceClassification.from_pretrained(
            os.path.expanduser(path),
            dtype=torch.float32 if device.type == "cpu" else "auto",
            trust_remote_code=False,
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


def _text_of(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)
