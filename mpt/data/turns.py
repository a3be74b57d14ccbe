"""Finds the assistant's turns in a rendered chat, with any template."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from mpt.data.prompt_encoder import PromptEncoder
from mpt.data.tokenizer import Chat, common_length
from mpt.errors import require

_GENERATION_TAG = re.compile(r"\{%(-?)\s*(?:end)?generation\s*(-?)%\}")
_MARK = "\ufdd0turn\ufdd0"  # Unicode keeps this character for a program's own use.
_AMBIGUOUS = (
    "the chat template writes the chat up to message {} differently once more follows, so that turn cannot be found. "
    "Give a data.chat_template with generation tags around the assistant's text, or prompt and completion columns."
)


class TurnFinder:
    def __init__(self, encoder: PromptEncoder) -> None:
        self.encoder, hf = encoder, encoder.tokenizer.hf
        template = encoder.template or hf.chat_template
        self._marked = None
        if isinstance(template, str) and _GENERATION_TAG.search(template):
            # Block tags on the outside, so that Jinja trims the same whitespace as around the tag.
            self._marked = _GENERATION_TAG.sub(r"{%\1 if true %}" + _MARK + r"{% endif \2%}", template)
        special = {*hf.all_special_tokens, *(each.content for each in hf.added_tokens_decoder.values() if each.special)}
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)")

    def render(self, chat: Chat, row: Mapping[str, Any], **options: Any) -> str:
        """The chat with its last turn closed."""
        closed = {"add_generation_prompt": False, "continue_final_message": False}
        return self.encoder.render_chat(chat, row, **closed | options)

    def find(self, chat: Chat, row: Mapping[str, Any], first: int = 0) -> tuple[str, list[int]]:
        """The text, and the start and end in it of each assistant turn from message `first` on.

        A turn leaves out the header, which a prompt supplies, and includes the token that ends it.
        """
        if self._marked and not first:
            return self._find_marked(chat, row)
        render = functools.partial(self.render, row=row)
        text, cuts = render(chat), []
        # An opening greeting follows no prompt, so it is not something that the model will be asked for.
        for index in range(max(first, 1), len(chat)):
            if chat[index]["role"] == "assistant":
                start = self._start(chat[:index], text, render)
                through = text if index == len(chat) - 1 else render(chat[: index + 1])
                cuts += [start, self._end(chat[: index + 1], through, text, start)]
        return text, cuts

    def _start(self, history: Chat, text: str, render: Callable[..., str]) -> int:
        prompt = render(history, add_generation_prompt=True)
        start = common_length(prompt, text)
        # A header may go on into something that finished turns lack, such as an opened <think>.
        is_found = start == len(prompt) or start > common_length(render(history), prompt)
        require(is_found, _AMBIGUOUS.format(len(history) + 1))
        return start

    def _end(self, chat: Chat, through: str, text: str, start: int) -> int:
        if text.startswith(through):
            last = max((match.end() for match in self._special.finditer(through, start)), default=0)
            return last if last and not through[last:].strip() else len(through)
        # Some templates give only the last turn its reasoning, or a closing token after its own.
        alone, within = self._special.search(through, start), self._special.search(text, start)
        turn, content = text[start : within.end()] if within else "", chat[-1].get("content")
        # That token ends the turn only if the message's last word comes before it.
        words = re.findall(r"\w+", content) if isinstance(content, str) else []
        is_whole = within and all(word in text[start : within.start()] for word in words[-1:])
        require(is_whole and alone and through[: alone.end()].endswith(turn), _AMBIGUOUS.format(len(chat)))
        return start + len(turn)

    def _find_marked(self, chat: Chat, row: Mapping[str, Any]) -> tuple[str, list[int]]:
        pieces = self.render(chat, row, chat_template=self._marked).split(_MARK)
        cuts, position = [], 0
        for before, turn, after in zip(pieces[::2], pieces[1::2], pieces[2::2], strict=False):
            start = position + len(before)
            position = start + len(turn)
            # Tags that stop short of the end-of-turn token would teach the model never to stop.
            is_closed = any(match.end() == len(turn.rstrip()) for match in self._special.finditer(turn))
            closing = None if is_closed else self._special.match(after)
            cuts += [start, position + (closing.end() if closing else 0)]
        return "".join(pieces), cuts
