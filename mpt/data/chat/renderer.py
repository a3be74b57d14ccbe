"""The one renderer of chats, for every job, for episodes, for reward models and for the server."""

import datetime
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mpt.data.chat.conversation import Conversation
from mpt.data.chat.encoding import Tokens, TranscriptEncoder
from mpt.data.chat.escaping import Escaper, encode_escaped
from mpt.data.chat.messages import REASONING_FIELDS, is_blank, is_continued, joined_turn, normalized_chat, parsed_json
from mpt.data.chat.template import ChatTemplate
from mpt.data.chat.transcript import Transcript
from mpt.data.chat.turn import turn_writer
from mpt.data.row_layouts import with_decoded_chats
from mpt.data.table import Table
from mpt.data.tokenizer import Chat, Tokenizer
from mpt.errors import UsageError, require

Row = Mapping[str, Any]
TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")
# These are either rendered, or only tie a tool's result to its call.
_KNOWN_FIELDS = {"role", "content", "tool_calls", "tool_call_id", *REASONING_FIELDS}


class ChatRenderer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        source: str | None = None,
        arguments: Mapping[str, Any] | None = None,
        date: datetime.date | None = None,
    ) -> None:
        """`source` replaces the tokenizer's template. Without a `date`, a template that writes one reads the clock."""
        self.tokenizer, self.source, self.date = tokenizer, source, date
        # transformers takes a template's arguments and its own options as one set of keywords.
        options = inspect.signature(tokenizer.hf.apply_chat_template).parameters
        self._reserved = {*options, "messages", "conversations", "self"} - {"tools", "documents", "kwargs"}
        self.arguments = self._checked_arguments(arguments or {}, "data.chat_template_kwargs")
        self._templates: dict[tuple[str, datetime.date | None], ChatTemplate] = {}
        self._escapers: dict[ChatTemplate, Escaper] = {}

    @property
    def has_template(self) -> bool:
        return bool(self.source or self.tokenizer.hf.chat_template)

    @property
    def has_read_chats(self) -> bool:
        return bool(self._templates)

    @property
    def writes_date(self) -> bool:
        """Whether the template of any chat that has been read does."""
        return any(template.mentions("strftime_now") for template in self._templates.values())

    @property
    def templates_read(self) -> list[str]:
        """The source of each template that a chat has needed."""
        return list(dict.fromkeys(source for source, _ in self._templates))

    def note_templates(self, sources: Sequence[str]) -> None:
        """Takes up another renderer's `templates_read`, as if its chats had been read here."""
        for source in sources:
            self._escaper_of(self._template_of(source))

    def read(
        self, messages: Any, row: Row | None = None, what: str = "the prompt", prompt_length: int = 0
    ) -> Conversation:
        """`row` may have the `TEMPLATE_COLUMNS`. Errors leave it to the caller to name the row.

        The first `prompt_length` messages are a prompt, and the others its answer.
        """
        try:
            chat = normalized_chat(messages, what)
            require(not is_blank(chat), f"{what} is empty.")
            arguments = self._arguments_for(row or {})
            template = self._template_for(arguments)
            if isinstance(arguments.get("tools"), list) and not template.takes_bare_tools:
                arguments["tools"] = list(map(_wrapped_tool, arguments["tools"]))
            escaper = self._escaper_of(template)
            unused = set(_unused(template, chat, arguments))
            conversation = Conversation(
                list(map(escaper.message, chat)), template, escaper.arguments(arguments), unused
            )
        except RecursionError:
            raise UsageError(f"{what} is nested too deeply.") from None
        return conversation.answered_from(prompt_length)

    def with_whole_answers(self, messages: Chat) -> Chat:
        """The chat, normalized, with each turn that continues one of the assistant's joined to it."""
        chat: Chat = []
        for message in normalized_chat(messages, "the chat"):
            chat.append(joined_turn(chat.pop(), message) if chat and is_continued(chat[-1], message) else message)
        return chat

    def encode(self, texts: list[str], *, continues: bool = False) -> list[list[int]]:
        """The ids of a conversation's texts. `continues` says that other tokens come before them."""
        return encode_escaped(self.tokenizer, texts, continues=continues)

    def encode_after(self, added_token: str, text: str) -> list[int]:
        """The ids of text that follows other tokens, of which `added_token` is the last if it is not empty."""
        if not added_token:
            return self.encode([text], continues=True)[0]
        # Some added tokens swallow the whitespace after them.
        lead, joined = self.encode([added_token, added_token + text])
        return joined[len(lead) :]

    def added_token(self, token: int) -> str:
        """The token's text if it is one of the tokenizer's added ones, such as an end token. Otherwise nothing."""
        text = self.tokenizer.ids_to_text([token])
        return text if text in self.tokenizer.added_tokens else ""

    def template_arguments(self, row: Row) -> dict[str, Any]:
        """The row's own variables for the template."""
        return self._checked_arguments(_structured(row, "chat_template_kwargs", dict), "chat_template_kwargs")

    def encode_transcripts(self, transcripts: Sequence[Transcript], limit: int) -> list[list[Tokens]]:
        frame_tokens = {token for template in self._escapers for token in template.frame_tokens}
        return TranscriptEncoder(self.tokenizer, frame_tokens, limit).encode(transcripts)

    def end_ids(self) -> set[int]:
        """The tokens that end the assistant's turn in the chats that have been read. Generation must stop at them."""
        writers = [turn_writer(template) for template in list(self._escapers)]
        tokens = {token for writer in writers for token in (writer.end_token, writer.call_end_token) if token}
        return {self.tokenizer.added_tokens[token] for token in tokens}

    def with_decoded_chats(self, table: Table) -> Table:
        """CSV files can hold a chat only as JSON text, which would otherwise be taken for a plain prompt or answer."""
        return with_decoded_chats(table)

    def without_padding(self, table: Table, *columns: str) -> Table:
        """Arrow gives every object the keys of all the others, set to None, and a template would write those out."""
        return table.without_padding(*columns, *TEMPLATE_COLUMNS)

    def _arguments_for(self, row: Row) -> dict[str, Any]:
        arguments = self.arguments | self.template_arguments(row)
        if tools := _structured(row, "tools", list):
            arguments["tools"] = [parsed_json(tool, "a tool") for tool in tools]
        return arguments

    def _checked_arguments(self, arguments: Mapping[str, Any], what: str) -> dict[str, Any]:
        for name in arguments:
            require(
                isinstance(name, str) and name not in self._reserved,
                f"{what} may hold only a template's own variables, and {name!r:.60} is not one.",
            )
        return {name: value for name, value in arguments.items() if value is not None}

    def _template_for(self, arguments: Mapping[str, Any]) -> ChatTemplate:
        require(self.has_template, "this is a chat, but the tokenizer has no chat template. Set data.chat_template.")
        try:
            # A tokenizer can have one template for chats with tools, and another for those without.
            source = self.source or self.tokenizer.hf.get_chat_template(tools=arguments.get("tools"))
        except ValueError as error:
            raise UsageError(f"the tokenizer has no default chat template. Set data.chat_template. {error}") from None
        return self._template_of(source)

    def _escaper_of(self, template: ChatTemplate) -> Escaper:
        return self._escapers.get(template) or self._escapers.setdefault(template, Escaper(template))

    def _template_of(self, source: str) -> ChatTemplate:
        if (source, self.date) not in self._templates:
            self._templates[source, self.date] = ChatTemplate(source, self.tokenizer, self.arguments, self.date)
        return self._templates[source, self.date]


def _unused(template: ChatTemplate, chat: Chat, arguments: Mapping[str, Any]) -> Iterator[str]:
    for name in arguments:
        if name != "tools" and not template.mentions(name):
            yield f"the argument {name!r:.40}, which the chat template does not read"
    for message in chat:
        for name in message.keys() - _KNOWN_FIELDS:
            if name == "name":
                # Templates use that word for a function's name, so a mention says nothing about a speaker's.
                is_used = message["role"] == "tool" or template.shows_names
            else:
                is_used = (name == "weight" and message[name] in (0, 1)) or template.mentions(name)
            if not is_used:
                yield f"the field {name!r:.40} of messages, which the chat template does not read"


def _wrapped_tool(tool: Any) -> Any:
    is_bare = isinstance(tool, dict) and "name" in tool and "function" not in tool
    return {"type": "function", "function": tool} if is_bare else tool


def _structured(row: Row, column: str, kind: type) -> Any:
    value = parsed_json(row.get(column) or kind(), f"the {column} column")
    if not isinstance(value, kind):
        raise UsageError(f"the {column} column must hold a {kind.__name__}, not {value!r:.60}.")
    return value
