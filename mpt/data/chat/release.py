"""Renders chats as mpt 0.1.0 did, to tell whether the data behind one of its checkpoints has changed."""

from dataclasses import replace
from typing import Any

from mpt.data.chat.conversation import Conversation
from mpt.data.chat.renderer import ChatRenderer, Row
from mpt.data.chat.transcript import Round, Transcript
from mpt.data.chat.turn import Turn
from mpt.data.row_layouts import LAYOUT_COLUMNS
from mpt.data.table import Table
from mpt.data.tokenizer import Chat, common_length
from mpt.errors import require


class ReleaseConversation(Conversation):
    """The template gets the messages as they are, once, and nothing is checked."""

    def prompt(self) -> str:
        is_open = self.messages[-1]["role"] == "assistant"
        options = {"add_generation_prompt": not is_open, "continue_final_message": is_open}
        return self.template.run(self.messages, self.arguments, **options)

    def transcripts(self) -> list[Transcript]:
        """One text. Where its first trained turn starts decides whether a cut drops the row."""
        text, chat = self.as_written(), self.messages
        answers = (
            index for index in range(max(1, self.first_trained), len(chat)) if chat[index]["role"] == "assistant"
        )
        prompt = self.template.run(chat[: next(answers, len(chat))], self.arguments, add_generation_prompt=True)
        return [Transcript([Round("", Turn(text, end_token="", untagged=((0, common_length(prompt, text)),)))])]

    def finished(self) -> str:
        return self.as_written()

    def as_written(self) -> str:
        return self.template.run(self.messages, self.arguments)


class ReleaseRenderer(ChatRenderer):
    def read(
        self, messages: Any, row: Row | None = None, what: str = "the prompt", prompt_length: int = 0
    ) -> Conversation:
        arguments = self._arguments_for(row or {})
        require(all(isinstance(each, dict) and "role" in each for each in messages), "a message has no role.")
        chat = [{name: value for name, value in message.items() if value is not None} for message in messages]
        return ReleaseConversation(chat, self._template_for(arguments), arguments, first_trained=prompt_length)

    def with_whole_answers(self, messages: Chat) -> Chat:
        """Only the last turn was joined, and only its text was kept."""
        *start, answer = super().with_whole_answers(messages[-2:])
        return [*messages[: len(messages) - 2 + len(start)], {"role": "assistant", "content": answer["content"]}]

    def with_decoded_chats(self, table: Table) -> Table:
        """Nothing was decoded, and pairs got no prompt from ShareGPT's or Alpaca's columns."""
        if "chosen" not in table.columns or table.columns.keys() & {"prompt", "messages", "text"}:
            return table
        return replace(table, columns={name: table.columns[name] for name in table.columns.keys() - LAYOUT_COLUMNS})

    def without_padding(self, table: Table, *columns: str) -> Table:
        return table
