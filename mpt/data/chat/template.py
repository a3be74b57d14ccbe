"""One Jinja chat template: runs it through transformers, and finds out by trial what it can write."""

import copy
import datetime
import functools
import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

from mpt.data.chat.deadline import Overdue, deadline
from mpt.data.chat.dialect import Dialect, find_dialect
from mpt.data.chat.marks import mark, readable
from mpt.data.chat.messages import THINK_CLOSE, THINK_OPEN
from mpt.data.chat.probes import ANSWER, CALL, QUESTION, RESULT, SYSTEM, TOOL, TOOL_NAME, VALUE, tool_call
from mpt.data.tokenizer import Chat, Tokenizer, common_length, token_pattern
from mpt.errors import UsageError

MAX_RENDER_SECONDS = 5.0
MAX_RENDERED_CHARACTERS = 1 << 27
TAG = mark("tag")
_GENERATION_TAG = re.compile(r"\{%(-?)\s*(?:end)?generation\s*(-?)%\}")
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")

Arguments = Mapping[str, Any]


class TemplateRefusal(UsageError):
    """The template raised an error on these messages. It may take others."""


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer, arguments: Arguments, date: datetime.date | None) -> None:
        """`arguments` are those that every chat gets. Without a `date`, the template reads the clock."""
        self.source, self.tokenizer, self.arguments, self.date = source, tokenizer, arguments, date
        self._program = _DATE_CALL.sub(lambda call: json.dumps(date.strftime(call[2])), source) if date else source
        self._words = set(re.findall(r"\w+", source))
        self.has_tags = _GENERATION_TAG.search(source) is not None
        self.has_think_tags = THINK_OPEN in source or THINK_CLOSE in source

    def mentions(self, name: str) -> bool:
        return name in self._words

    def render(self, chat: Chat, arguments: Arguments, **options: Any) -> str:
        """`chat` is normalized. `options` are those of `apply_chat_template`."""
        return self.run(self.dialect.translate(chat), arguments, **options)

    def render_prompt(self, chat: Chat, arguments: Arguments) -> str:
        return self.render(chat, arguments, add_generation_prompt=True)

    def render_tagged(self, chat: Chat, arguments: Arguments) -> list[str]:
        """The text in pieces, of which every second one lies between the template's generation tags."""
        return self.render(chat, arguments, chat_template=self._tagged_program).split(TAG)

    def run(self, messages: Chat, arguments: Arguments, **options: Any) -> str:
        """Gives the template these messages as they are."""
        keywords = {"chat_template": self._program, **arguments, **options}
        try:
            with deadline(MAX_RENDER_SECONDS):
                text = self.tokenizer.hf.apply_chat_template(messages, tokenize=False, **keywords)
        except Overdue:
            raise UsageError(f"the chat template ran for over {MAX_RENDER_SECONDS:g} seconds on one chat.") from None
        except Exception as error:  # A template is a program, and can fail in any way on a chat that it dislikes.
            cause = f"{type(error).__name__}: {readable(str(error)):.500}"
            raise TemplateRefusal(f"the chat template failed ({cause}).") from error
        if len(text) > MAX_RENDERED_CHARACTERS:
            raise UsageError(f"the chat has over {MAX_RENDERED_CHARACTERS:,} characters once it is rendered.")
        return text

    def attempt(self, messages: Chat, **options: Any) -> str:
        """Like `run`, but empty if the template refuses."""
        try:
            return self.run(messages, self.arguments, **options)
        except TemplateRefusal:
            return ""

    @functools.cached_property
    def dialect(self) -> Dialect:
        return find_dialect(self.source, self.attempt)

    @functools.cached_property
    def takes_bare_tools(self) -> bool:
        """Whether a tool may be just a function's schema, without OpenAI's wrapper around it."""
        return self._shows_tool(TOOL["function"]) or not self._shows_tool(TOOL)

    @functools.cached_property
    def shows_names(self) -> bool:
        return VALUE in self.attempt(self.dialect.translate([QUESTION | {"name": VALUE}]))

    @functools.cached_property
    def prefill(self) -> str:
        """The end of the generation prompt that a finished turn lacks, such as an opened <think>."""
        prompt = self._text_after(QUESTION["content"], [QUESTION], add_generation_prompt=True)
        finished = self._text_after(QUESTION["content"], [QUESTION, ANSWER])
        start = common_length(prompt, finished)
        # <think> and </think> begin alike, but a token cannot be split.
        tokens = token_pattern({*self.tokenizer.added_tokens, THINK_OPEN, THINK_CLOSE}).finditer(prompt)
        start = next((token.start() for token in tokens if token.start() < start < token.end()), start)
        return prompt[start:]

    @functools.cached_property
    def for_training(self) -> "ChatTemplate | None":
        """TRL's variant of a published template, which writes out all that the model generates in a turn."""
        # This import takes seconds, and most templates never need it.
        from trl.chat_template_utils import get_training_chat_template

        hf = copy.copy(self.tokenizer.hf)
        hf.chat_template = self.source
        try:
            source = get_training_chat_template(hf, require_prefix_preservation=False)
        except ValueError:
            return None
        return ChatTemplate(source, self.tokenizer, self.arguments, self.date) if source else None

    @functools.cached_property
    def end_token(self) -> str | None:
        """The token that ends an answer. What only follows the last answer of a chat is no part of the turn."""
        as_last = self._text_after(ANSWER["content"], [QUESTION, ANSWER])
        as_earlier = self._text_after(ANSWER["content"], [QUESTION, ANSWER, QUESTION])
        shared = common_length(as_last, as_earlier)
        tokens = list(self._added_tokens.finditer(as_last))
        for token, following in itertools.zip_longest(tokens, tokens[1:]):
            if following is None or following.end() > shared:
                return token[0]
            # A token that text follows, such as a role's name, opens the next header.
            rest = as_last[following.end() :].strip()
            if rest and not self._added_tokens.match(rest):
                return token[0]
        return None

    @functools.cached_property
    def call_end_token(self) -> str | None:
        """The token that ends a tool call, which in some formats is another than `end_token`."""
        after = self._text_after(VALUE, [QUESTION, CALL], tools=[TOOL]).rstrip()
        if self.end_token is None or self.end_token in after:
            return self.end_token
        # A token that also stands between two calls ends a call, but not the turn.
        two_calls = CALL | {"tool_calls": [tool_call(VALUE), tool_call(ANSWER["content"])]}
        between = self._text_after(VALUE, [QUESTION, two_calls], tools=[TOOL]).rpartition(ANSWER["content"])[0]
        last_tokens = (
            token for token in self.tokenizer.special_tokens if after.endswith(token) and token not in between
        )
        return max(last_tokens, key=len, default=self.end_token)

    @functools.cached_property
    def frame_tokens(self) -> frozenset[str]:
        """The tokens with which the template separates messages."""
        exchange = [QUESTION, ANSWER, QUESTION]
        with_system = self.attempt(self.dialect.translate([SYSTEM, *exchange]))
        # Templates put instructions after the system message, and those can mention any token.
        opening, is_found, _ = with_system.partition(SYSTEM["content"])
        text = (opening if is_found else "") + self._text_after(QUESTION["content"], exchange)
        hf = self.tokenizer.hf
        tokens = {*self._added_tokens.findall(text), self.end_token, self.call_end_token, hf.bos_token, hf.eos_token}
        return frozenset(filter(None, tokens)) - {THINK_OPEN, THINK_CLOSE}

    @functools.cached_property
    def result_tokens(self) -> frozenset[str]:
        """The tokens that the template puts around a tool's result."""
        text = self._text_after(ANSWER["content"], [QUESTION, ANSWER, RESULT])
        return frozenset(self._added_tokens.findall(text)) - {THINK_OPEN, THINK_CLOSE}

    @functools.cached_property
    def user_markers(self) -> frozenset[str]:
        """What the template looks for at either end of a user's message, such as a wrapped tool result."""
        tested = re.findall(r"""\.(?:startswith|endswith)\(\s*["']([^"']+)["']""", self.source)
        return frozenset(tested) - self.frame_tokens - {THINK_OPEN, THINK_CLOSE}

    @functools.cached_property
    def _added_tokens(self) -> re.Pattern[str]:
        return token_pattern(self.tokenizer.added_tokens)

    @functools.cached_property
    def _tagged_program(self) -> str:
        # The block tags stay on the outside, so that Jinja trims the same whitespace as around the generation tag.
        return _GENERATION_TAG.sub(r"{%\1 if true %}" + TAG + r"{% endif \2%}", self._program)

    def _shows_tool(self, tool: Any) -> bool:
        return TOOL_NAME in self.attempt(self.dialect.translate([QUESTION]), tools=[tool])

    def _text_after(self, text: str, chat: Chat, **options: Any) -> str:
        return self.attempt(self.dialect.translate(chat), **options).partition(text)[2]
