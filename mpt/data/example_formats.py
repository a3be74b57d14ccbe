"""What a row means to SFT and to DPO: its texts, and the samples that their tokens become."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mpt.data.config import ExampleConfig
from mpt.data.prompt_encoder import PromptEncoder, checked_chat
from mpt.data.sample import Sample
from mpt.data.tokenizer import Chat, Tokenizer
from mpt.data.turns import TurnFinder
from mpt.errors import UsageError, require

Row = Mapping[str, Any]
Tokens = tuple[np.ndarray, np.ndarray]
"""A text's ids, and which of them are trained."""


@dataclass
class Text:
    text: str
    is_templated: bool
    cuts: list[int] = field(default_factory=lambda: [0])
    """The characters at which the loss is turned on, off, on and so forth."""


class ExampleFormat(ABC):
    """Errors leave it to the caller to name the row."""

    texts_per_row = 1
    without_prompt = 0
    """Pairs so far that have no prompt. That is allowed, but is also what a misnamed column looks like."""

    def __init__(self, tokenizer: Tokenizer, config: ExampleConfig) -> None:
        self.tokenizer, self.config = tokenizer, config
        self.turns = TurnFinder(PromptEncoder(tokenizer, config))

    @abstractmethod
    def texts(self, row: Row) -> list[Text]: ...

    @abstractmethod
    def samples(self, example: list[Tokens], group: int) -> list[Sample]: ...

    def framed(self, ids: list[int], is_templated: bool) -> list[int]:
        return ids if is_templated else self.tokenizer.as_document(ids)


class SFTFormat(ExampleFormat):
    def texts(self, row: Row) -> list[Text]:
        if row.get("completion") is not None:
            prompt, completion = _prompt_and_answer(row, "completion")
            require(prompt, "there is a completion, but no prompt. Choose its column with data.columns.prompt=NAME.")
            if isinstance(prompt, str):
                return [Text(prompt + completion, False, [len(prompt)])]
            text, cuts = self.turns.find(prompt + completion, row, len(prompt))
            # As in TRL, a completion runs to the end of the text.
            cuts = cuts[:-1] if completion[-1]["role"] == "assistant" else cuts
        else:
            name = _filled_column(row, "messages", "text")
            if name == "text" and isinstance(row[name], str):
                require(row[name].strip(), "the text is empty.")
                return [Text(row[name], False)]
            if isinstance(row[name], str):
                raise UsageError(f"messages must be a list, not the text {row[name]!r:.60}.")
            text, cuts = self.turns.find(checked_chat(row[name], name), row)
        require(cuts, "the chat has no assistant turn to learn from.")
        return [Text(text, True, cuts)]

    def samples(self, example: list[Tokens], group: int) -> list[Sample]:
        return [Sample(ids[:1], ids[1:], trained[1:], group) for ids, trained in example]


class PairFormat(ExampleFormat):
    """For DPO. What both texts start with cancels in its loss, so all of that is the prompt, and is not scored."""

    texts_per_row = 2

    def texts(self, row: Row) -> list[Text]:
        sides = [_prompt_and_answer(row, _filled_column(row, name)) for name in ("chosen", "rejected")]
        require(type(sides[0][1]) is type(sides[1][1]), "chosen and rejected must both be strings, or both chats.")
        self.without_prompt += not row.get("prompt")
        return [self.render(prompt + answer, row) for prompt, answer in sides]

    def render(self, content: str | Chat, row: Row) -> Text:
        return Text(content, False) if isinstance(content, str) else Text(self.turns.render(content, row), True)

    def samples(self, example: list[Tokens], group: int) -> list[Sample]:
        start = max(1, shared_length(example))
        return [
            Sample(ids[:start], ids[start:], trained[start:], group, is_bound=side == 1)
            for side, (ids, trained) in enumerate(example)
        ]


def shared_length(pair: list[Tokens]) -> int:
    """How many tokens both start with, short of the last of either."""
    (first, _), (second, _) = pair
    limit = min(len(first), len(second)) - 1
    return int(np.append(first[:limit] != second[:limit], True).argmax())


def _filled_column(row: Row, *names: str) -> str:
    for name in names:
        if row.get(name) is not None:
            return name
    wanted = "prompt and completion, messages or text" if "text" in names else names[0]
    raise UsageError(
        f"the row has no {wanted}. Its columns: {[name for name, value in row.items() if value is not None]}. "
        f"Choose one with data.columns.{'completion' if row.get('prompt') and 'text' in names else names[-1]}=NAME."
    )


def _prompt_and_answer(row: Row, column: str) -> tuple[Any, Any]:
    """Two strings or two chats, which join into the whole example."""
    prompt, answer = row.get("prompt"), row[column]
    if isinstance(answer, str) and isinstance(prompt, str | None):
        require(f"{prompt or ''}{answer}".strip(), f"{column} is empty.")
        return prompt or "", answer
    if isinstance(answer, str):
        answer = [{"role": "assistant", "content": answer}]
    if not (answer and isinstance(answer, list)):
        raise UsageError(f"{column} must be a string or a list of messages, not {answer!r:.60}.")
    if isinstance(prompt, str):
        # Many datasets have whole chats as their answers, and the question once more as a string.
        is_whole = isinstance(answer[0], dict) and answer[0].get("role") != "assistant"
        prompt = None if is_whole else [{"role": "user", "content": prompt}]
    prompt = [] if prompt is None else checked_chat(prompt)
    checked_chat(prompt + answer, column)
    return prompt, answer
