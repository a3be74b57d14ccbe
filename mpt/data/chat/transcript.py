"""Joins a chat's trained turns into as few sequences as keep each turn after its own generation prompt."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mpt.data.chat.marks import mark
from mpt.data.chat.template import MAX_RENDERED_CHARACTERS, Arguments, ChatTemplate, TemplateRefusal
from mpt.data.chat.turn import Turn, render_turn
from mpt.data.tokenizer import Chat
from mpt.errors import require

# Rendering the whole history for each turn would take quadratic time, so long chats are rendered in windows.
_WINDOW_TURNS = 6
PREFILL_FIELD = mark("prefill")
"""In a message, the number of its content's first characters that belong to the prompt."""
_PREFILL_END = mark("split")


class Round(NamedTuple):
    context: str
    """What the model reads after the turn before, through the generation prompt."""
    turn: Turn


@dataclass
class Transcript:
    """The text of one sequence."""

    rounds: list[Round] = field(default_factory=list)
    tail: str = ""
    """What follows the last turn."""

    @staticmethod
    def whole(text: str) -> "Transcript":
        """A rendered chat that is not told apart into turns."""
        return Transcript([Round("", Turn(text, end_token=""))])

    @property
    def text(self) -> str:
        return "".join(context + turn.text for context, turn in self.rounds) + self.tail


def render_transcripts(
    template: ChatTemplate, chat: Chat, trained: list[int], arguments: Arguments
) -> list[Transcript]:
    """`trained` has the indices of the assistant messages to train, in order."""
    joined = _in_windows(template, chat, trained, arguments) if len(trained) > _WINDOW_TURNS else None
    transcripts = [joined] if joined else _turn_by_turn(template, chat, trained, arguments)

    last = transcripts[-1]
    if trained[-1] == len(chat) - 1:
        last.tail = last.rounds[-1].turn.rest
    else:
        whole, text = template.render(chat, arguments), last.text
        last.tail = whole[len(text) :] if whole.startswith(text) else ""
    return transcripts


def _turn_by_turn(template: ChatTemplate, chat: Chat, trained: list[int], arguments: Arguments) -> list[Transcript]:
    transcripts: list[Transcript] = []
    text, characters = "", 0
    for index in trained:
        prompt, turn = _prompt_and_turn(template, chat, index, arguments)
        if not (transcripts and prompt.startswith(text)):
            # The template has rewritten an earlier turn, so this one needs a sequence of its own.
            transcripts.append(Transcript())
            text = ""
        context = prompt[len(text) :]
        transcripts[-1].rounds.append(Round(context, turn))
        text = prompt + turn.text
        characters += len(context) + len(turn.text)
        require(
            characters <= MAX_RENDERED_CHARACTERS,
            f"the chat template rewrites earlier turns, so each turn needs its own copy of the chat, and those have "
            f"over {MAX_RENDERED_CHARACTERS:,} characters in all. Split the chat.",
        )
    return transcripts


def _prompt_and_turn(template: ChatTemplate, chat: Chat, index: int, arguments: Arguments) -> tuple[str, Turn]:
    history, message = chat[:index], chat[index]
    prompt = template.render_prompt(history, arguments)
    if not (length := message.get(PREFILL_FIELD)):
        return prompt, render_turn(template, history, prompt, message, arguments)
    marked = message | {"content": message["content"][:length] + _PREFILL_END + message["content"][length:]}
    turn = render_turn(template, history, prompt, marked, arguments)
    prefill, _, rest = turn.text.rpartition(_PREFILL_END)
    return prompt + prefill, replace(turn, text=rest, untagged=())


def _in_windows(template: ChatTemplate, chat: Chat, trained: list[int], arguments: Arguments) -> Transcript | None:
    """None unless the windows add up to what the template makes of the whole chat."""
    opening = chat[: trained[0]]
    rounds: list[Round] = []
    for start in range(0, len(trained) - 1, _WINDOW_TURNS - 1):
        # Each window starts with the last turn of the one before, which shows where its own text begins.
        turns = trained[start : start + _WINDOW_TURNS]
        window = opening + chat[turns[0] : turns[-1] + 1]
        try:
            found = _turn_by_turn(template, window, [index - turns[0] + len(opening) for index in turns], arguments)
        except TemplateRefusal:
            return None
        if len(found) > 1:
            return None
        rounds += found[0].rounds[1:] if rounds else found[0].rounds
    last_prompt = Transcript(rounds[:-1], rounds[-1].context).text
    return Transcript(rounds) if last_prompt == template.render_prompt(chat[: trained[-1]], arguments) else None
