"""A chat together with its template and arguments, and the texts that each use of it needs."""

import re
from dataclasses import dataclass, field, replace

from mpt.data.chat.coverage import CALL_TEXT, REASONING, Part, coverage_of
from mpt.data.chat.messages import Message, is_continued, joined_turn
from mpt.data.chat.probes import ANSWER, CALL, VALUE, tool_call
from mpt.data.chat.template import Arguments, ChatTemplate, TemplateRefusal
from mpt.data.chat.transcript import PREFILL_FIELD, Transcript, render_transcripts
from mpt.data.chat.turn import lost_part_error
from mpt.data.tokenizer import Chat, token_pattern
from mpt.errors import require

_UNTRAINED = {
    REASONING: "reasoning, which the chat template has no place for (some have one with enable_thinking=true)",
    CALL_TEXT: "text beside tool calls, which the chat template leaves out",
}


@dataclass
class Conversation:
    """`ChatRenderer.read` makes one. Its texts have escapes, so only `ChatRenderer.encode` may tokenise them."""

    messages: Chat
    template: ChatTemplate
    arguments: Arguments
    unused: set[str] = field(default_factory=set)
    """What the user wrote that has no effect, in words. Each rendering adds what it finds."""
    first_trained: int = 0
    """Messages before this one are only read."""

    def answered_from(self, index: int) -> "Conversation":
        """With the messages before `index` as the prompt. If that leaves a turn open, the answer continues it."""
        chat = self.messages
        if not (0 < index < len(chat) and is_continued(chat[index - 1], chat[index])):
            return replace(self, first_trained=index)
        start = chat[index - 1]
        joined = joined_turn(start, chat[index]) | {PREFILL_FIELD: len(start["content"])}
        return replace(self, messages=[*chat[: index - 1], joined, *chat[index + 1 :]], first_trained=index - 1)

    def prompt(self) -> str:
        """With the generation prompt or, if the assistant spoke last, with its turn left open."""
        last = self.messages[-1]
        if last["role"] != "assistant":
            text = self.template.render_prompt(self.messages, self.arguments)
            self._note_lost_context(len(self.messages))
            self._note_lost_tools(text)
            return text
        require("tool_calls" not in last, "the prompt ends with a tool call. Add its result, or remove the call.")
        text = self.template.render(self.messages, self.arguments, continue_final_message=True)
        self._note_lost_context(len(self.messages) - 1)
        self._note_lost_tools(text)
        return text

    def transcripts(self) -> list[Transcript]:
        """The sequences that train the assistant's turns. Empty if there is no such turn."""
        trained = self._trained_turns()
        if not trained:
            return []
        transcripts = render_transcripts(self.template, self.messages, trained, self.arguments)
        self._note_lost_context(trained[0])
        self._note_lost_tools(transcripts[-1].rounds[0].context)
        if len(trained) > 1:
            self._lost_context(trained[-1])
        if trained[-1] < len(self.messages) - 1:
            self.unused.add("messages after the last trained turn")
        for transcript in transcripts:
            self.unused.update(_UNTRAINED[kind] for _, turn in transcript.rounds for kind in turn.lost)
        return transcripts

    def as_written(self) -> str:
        """What the template makes of the whole chat, with nothing checked."""
        return self.template.render(self.messages, self.arguments)

    def finished(self) -> str:
        """The whole chat, as a reward model reads it. The last message is the assistant's."""
        last = len(self.messages) - 1
        text = self.as_written()
        lost = set(coverage_of(self.template, self.messages, self.arguments).lost)
        if lost <= set(self._note_lost_context(last)):
            return text
        # The template drops something that the model had when it wrote the answer, or a part of the answer.
        (transcript,) = render_transcripts(self.template, self.messages, [last], self.arguments)
        self.unused.update(_UNTRAINED[kind] for kind in transcript.rounds[0].turn.lost)
        return transcript.text

    def after_turn(self, start: int, last_token: str) -> str:
        """What follows a generated turn: its closing, the messages from `start` on, and the generation prompt.

        `last_token` is the turn's last, which is not written again if it is part of the closing.
        """
        history, added = self.messages[:start], self.messages[start:]
        try:
            chat = [*history, ANSWER, *added]
            text = self.template.render_prompt(chat, self.arguments).partition(ANSWER["content"])[2]
        except TemplateRefusal:
            # Some templates take a tool's result only after a call.
            chat = [*history, _call_answered_by(added), *added]
            after_value = self.template.render_prompt(chat, self.arguments).partition(VALUE)[2]
            end_token = self.template.call_end_token
            if not (end_token and end_token in after_value):
                raise
            text = after_value[after_value.index(end_token) :]
        for part in Conversation(chat, self.template, self.arguments)._lost_context(len(chat)):
            require(part.message <= start or part.kind in _UNTRAINED, "the chat template leaves out an added message.")

        frame_token = token_pattern(self.template.frame_tokens).pattern
        closing = re.match(rf"(?:\s|{frame_token})*", text)
        assert closing
        is_closed = last_token in self.template.frame_tokens and last_token in closing[0]
        return text.partition(last_token)[2] if is_closed else text

    def _trained_turns(self) -> list[int]:
        chat, template = self.messages, self.template
        untagged = coverage_of(template, chat, self.arguments).untagged if template.has_tags else frozenset()
        # A greeting that opens the chat follows no prompt, so the model will never be asked for it.
        return [
            index
            for index in range(max(self.first_trained, 1), len(chat))
            if chat[index]["role"] == "assistant"
            and chat[index].get("weight") != 0
            and index not in untagged
            and (index > 1 or self._can_answer_opening())
        ]

    def _can_answer_opening(self) -> bool:
        """Some templates want a question before they write a generation prompt."""
        opening = self.messages[:1]
        return opening[0]["role"] == "user" or bool(self.template.attempt(self.template.dialect.translate(opening)))

    def _note_lost_tools(self, prompt: str) -> None:
        tools = self.arguments.get("tools")
        schemas = (
            [tool.get("function", tool) for tool in tools if isinstance(tool, dict)] if isinstance(tools, list) else []
        )
        names = [str(schema["name"]) for schema in schemas if isinstance(schema, dict) and "name" in schema]
        if not all(name in prompt for name in names):
            self.unused.add("the tools, which the chat template leaves out")

    def _note_lost_context(self, stop: int) -> tuple[Part, ...]:
        lost = self._lost_context(stop)
        for part in lost:
            role = self.messages[part.message]["role"]
            self.unused.add(f"the {part.kind} of earlier {role:.40} messages, which the chat template leaves out")
        return lost

    def _lost_context(self, stop: int) -> tuple[Part, ...]:
        """The parts of the first `stop` messages that their prompt lacks. It is an error if no prompt ever has one."""
        chat = self.messages[:stop]
        lost = coverage_of(self.template, chat, self.arguments, as_prompt=True).lost if chat else ()
        # One part of each sort is enough to tell, which keeps the time linear.
        earliest = {(chat[part.message]["role"], part.kind): part for part in reversed(lost)}
        for part in sorted(earliest.values()):
            if part.kind not in _UNTRAINED and part in self._lost_when_new(chat, part.message):
                raise lost_part_error(part.message, part.kind, chat[part.message])
        return lost

    def _lost_when_new(self, chat: Chat, index: int) -> tuple[Part, ...]:
        """What is missing from the first prompt that follows message `index`."""
        answers = (later for later in range(index + 1, len(chat)) if chat[later]["role"] == "assistant")
        return coverage_of(self.template, chat[: next(answers, len(chat))], self.arguments, as_prompt=True).lost


def _call_answered_by(added: Chat) -> Message:
    """Templates take the tool's name from the call, so the stand-in has that of the result."""
    call = tool_call(VALUE)
    call["function"]["name"] = added[0].get("name", "tool")
    return CALL | {"tool_calls": [call]}
