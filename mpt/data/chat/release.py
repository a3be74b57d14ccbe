"""Renders chats as mpt 0.1.0 did, to tell whether the data behind one of its checkpoints has changed."""

from typing import Any

from mpt.data.chat.conversation import Conversation
from mpt.data.chat.renderer import ChatRenderer, Row
from mpt.data.chat.transcript import Transcript
from mpt.data.table import Table
from mpt.data.tokenizer import Chat
from mpt.errors import require


class ReleaseConversation(Conversation):
    """The template gets the messages as they are, once, and nothing is checked."""

    def prompt(self) -> str:
        is_open = self.messages[-1]["role"] == "assistant"
        options = {"add_generation_prompt": not is_open, "continue_final_message": is_open}
        return self.template.run(self.messages, self.arguments, **options)

    def transcripts(self, first: int = 0) -> list[Transcript]:
        return [Transcript.whole(self.as_written())]

    def finished(self) -> str:
        return self.as_written()

    def as_written(self) -> str:
        return self.template.run(self.messages, self.arguments)


class ReleaseRenderer(ChatRenderer):
    def read(self, messages: Any, row: Row | None = None, what: str = "the prompt") -> Conversation:
        arguments = self._arguments_for(row or {})
        require(all(isinstance(each, dict) and "role" in each for each in messages), "a message has no role.")
        chat = [{name: value for name, value in message.items() if value is not None} for message in messages]
        return ReleaseConversation(chat, self._template_for(arguments), arguments)

    def with_whole_answer(self, messages: Chat) -> Chat:
        *history, answer = super().with_whole_answer(messages)
        return [*messages[: len(history)], {"role": "assistant", "content": answer["content"]}]

    def without_padding(self, table: Table, *columns: str) -> Table:
        return table
