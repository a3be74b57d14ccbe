"""Renders one assistant turn as the model would generate it: after the generation prompt, and up to its end token.

For most templates, that is what the finished chat adds to the prompt. The others need the search in `_candidates`.
"""

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mpt.data.chat.coverage import CALL_TEXT, REASONING, coverage_of
from mpt.data.chat.marks import mark
from mpt.data.chat.messages import THINK_CLOSE, THINK_OPEN, Message, split_reasoning, with_reasoning
from mpt.data.chat.probes import CALL, QUESTION, RESULT
from mpt.data.chat.template import Arguments, ChatTemplate, TemplateRefusal
from mpt.data.tokenizer import Chat
from mpt.errors import UsageError, require

# Stands for reasoning that is empty. Given none at all, some templates leave the prompt's <think> unclosed.
_BLANK = mark("blank")
_TOLERATED_LOSSES: tuple[set[str], ...] = (set(), {CALL_TEXT}, {REASONING}, {CALL_TEXT, REASONING})


@dataclass(frozen=True)
class Turn:
    text: str
    """From the first token that the model generates through `end_token`."""
    end_token: str
    rest: str = ""
    """What the template writes after the end token when the chat ends here."""
    untagged: tuple[tuple[int, int], ...] = ()
    """The ranges of `text` that the template's generation tags leave out."""
    lost: frozenset[str] = frozenset()
    """The kinds of parts that the template has no place for."""


def turn_writer(template: ChatTemplate) -> ChatTemplate:
    """The template whose tokens end a turn. In some formats only the next message does, which TRL's variant mends."""
    variant = None if template.end_token else template.for_training
    return variant if variant and variant.end_token else template


def render_turn(template: ChatTemplate, history: Chat, prompt: str, message: Message, arguments: Arguments) -> Turn:
    """`prompt` is `history` with the generation prompt."""
    return _TurnSearch(template, history, prompt, message, arguments).find()


class _TurnSearch:
    def __init__(
        self, template: ChatTemplate, history: Chat, prompt: str, message: Message, arguments: Arguments
    ) -> None:
        self.template, self.arguments = template, arguments
        self.history, self.prompt, self.message = history, prompt, message
        self.short_history = [QUESTION, CALL, RESULT] if history[-1]["role"] == "tool" else [QUESTION]
        # This raises if the template objects to the message as the user wrote it.
        self.as_written = template.render_tagged([*history, message], arguments)

    def find(self) -> Turn:
        for tolerated in _TOLERATED_LOSSES:
            for turn in self._candidates(tolerated):
                if turn is not None and self._fits_opening(turn):
                    return turn
        return self._after_prefill()

    @functools.cached_property
    def _opening(self) -> str:
        """The <think> with which the generation prompt ends, if it does."""
        found = re.search(rf"{THINK_OPEN}\s*$", self.prompt[-40:])
        return found[0] if found else ""

    def _fits_opening(self, turn: Turn) -> bool:
        """After the prompt's <think>, a turn must close the reasoning, and must not open it again."""
        if not self._opening:
            return True
        if turn.text.lstrip().startswith(THINK_OPEN):
            return False
        is_cut_short = THINK_OPEN in self.message["content"]
        return THINK_CLOSE in turn.text or is_cut_short

    def _candidates(self, tolerated: set[str]) -> Iterator[Turn | None]:
        """Each way to render the turn that loses only what is `tolerated`, the most faithful first."""
        for writer in self._writers():
            # Some templates rewrite the history once an answer follows. A short history has nothing to rewrite.
            for history in (self.history, self.short_history):
                for form, dropped in self._forms():
                    lost = dropped | self._lost(writer, form)
                    if lost <= tolerated:
                        prompt = self.prompt if history is self.history else self._short_prompt
                        yield self._continuation(writer, history, prompt, form, lost)

    def _writers(self) -> Iterator[ChatTemplate]:
        yield turn_writer(self.template)
        if self.template.end_token and self.template.for_training:
            yield self.template.for_training

    def _forms(self) -> Iterator[tuple[Message, frozenset[str]]]:
        """The message with its reasoning in each place where a template may want it, and with what that drops."""
        message, nothing = self.message, frozenset[str]()
        yield message, nothing

        reasoning, answer = split_reasoning(message)
        bare = with_reasoning(message | {"content": answer}, None)
        yield with_reasoning(bare, reasoning or _BLANK), nothing

        is_closed = self.prompt.rstrip().endswith(THINK_CLOSE)
        if self._opening or (reasoning and self.template.has_think_tags and not is_closed):
            start = self._opening or f"{THINK_OPEN}\n"
            rest = f"{reasoning or _BLANK}\n{THINK_CLOSE}\n\n{answer}"
            yield bare | {"content": start + rest}, nothing
            if self._opening:
                # Some templates write the opening tag themselves.
                yield bare | {"content": rest}, nothing

        yield bare, frozenset([REASONING] if reasoning else [])

    def _lost(self, writer: ChatTemplate, form: Message) -> frozenset[str]:
        lost = coverage_of(writer, [*self.short_history, form], self.arguments).lost
        return frozenset(part.kind for part in lost if part.message == len(self.short_history))

    def _after_prefill(self) -> Turn:
        """The last resort, for a generation prompt that ends in text which no finished turn has."""
        *_, (bare, dropped) = self._forms()
        writer = turn_writer(self.template)
        lost = dropped | self._lost(writer, bare)
        if refused := lost - _TOLERATED_LOSSES[-1]:
            raise lost_part_error(len(self.history), min(refused), self.message)
        prompt = self._short_prompt.removesuffix(self.template.prefill)
        turn = self._continuation(writer, self.short_history, prompt, bare, lost)
        if turn is None:
            raise UsageError(
                f"the chat template does not write message {len(self.history) + 1} as a continuation of its "
                "generation prompt, so a model could not generate it. Set another data.chat_template."
            )
        return turn

    @functools.cached_property
    def _short_prompt(self) -> str:
        prompt = self.template.render_prompt(self.short_history, self.arguments)
        return prompt.partition(self.short_history[-1]["content"])[2]

    def _continuation(
        self, writer: ChatTemplate, history: Chat, prompt: str, form: Message, lost: frozenset[str]
    ) -> Turn | None:
        is_own = writer is self.template
        if is_own and history is self.history and form is self.message:
            pieces = self.as_written
        else:
            try:
                pieces = [piece.replace(_BLANK, "") for piece in writer.render_tagged([*history, form], self.arguments)]
            except TemplateRefusal:
                return None
        text = "".join(pieces)
        # In the short history only what follows its last message matters, and `prompt` is just that.
        offset = 0 if history is self.history else len(text) - len(text.partition(history[-1]["content"])[2])
        if not text.startswith(prompt, offset):
            return None
        start = offset + len(prompt)
        turn = _through_end_token(writer, text[start:], "tool_calls" in form)
        if turn is None:
            return None
        untagged = _untagged_ranges(writer, pieces, start, turn) if is_own and writer.has_tags else ()
        return replace(turn, untagged=untagged, lost=lost)


def lost_part_error(index: int, kind: str, message: Message) -> UsageError:
    what = "a tool call" if kind == "tool call" else "the text"
    return UsageError(
        f"the chat template leaves out {what} of message {index + 1} (role {message['role']!r:.40}), "
        "so the model would never see it. Set a data.chat_template that writes it, or remove it."
    )


def _through_end_token(writer: ChatTemplate, text: str, is_call: bool) -> Turn | None:
    if writer.end_token is None:
        # Without a token to end its turn, a trained model would never stop.
        eos = writer.tokenizer.hf.eos_token
        require(eos, "the chat template ends a turn with no special token, and the tokenizer has no EOS.")
        return Turn(text + eos, eos)
    end_token = writer.call_end_token if is_call else writer.end_token
    assert end_token
    body, is_found, rest = text.rpartition(end_token)
    return Turn(body + end_token, end_token, rest) if is_found else None


def _untagged_ranges(writer: ChatTemplate, pieces: list[str], start: int, turn: Turn) -> tuple[tuple[int, int], ...]:
    """The model must generate the turn's frame, so that is trained whatever the tags say, as is mere whitespace."""

    def is_optional(text: str) -> bool:
        return bool(text.strip()) and not any(token in text for token in writer.frame_tokens)

    edges = [0, *itertools.accumulate(map(len, pieces))]
    body_length = len(turn.text) - len(turn.end_token)
    inside_body = [min(max(0, edge - start), body_length) for edge in edges]
    ranges = zip(inside_body[::2], inside_body[1::2], strict=False)
    return tuple((first, last) for first, last in ranges if is_optional(turn.text[first:last]))
