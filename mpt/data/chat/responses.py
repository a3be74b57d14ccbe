"""Turns sampled ids into an assistant's message, with transformers' response parsing. It knows no model."""

import copy
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from mpt.data.chat.conversation import Conversation
from mpt.data.chat.marks import mark
from mpt.data.chat.messages import REASONING_FIELDS, THINK_CLOSE, THINK_OPEN, Message, with_reasoning
from mpt.data.chat.probes import ANSWER, CALL, QUESTION, TOOL, TOOL_NAME
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.chat.response_format import CALLS, ResponseFormat, ResponseTemplate
from mpt.data.chat.response_reader import ParsedResponse, ResponseReader
from mpt.data.chat.response_text import ControlTokens, ResponseDecoder
from mpt.data.chat.template import ChatTemplate
from mpt.data.chat.turn import render_turn, turn_writer
from mpt.data.tokenizer import token_pattern
from mpt.errors import UsageError, require

Ids = Sequence[int] | np.ndarray
# The assistant's header and what a generation prompt writes after it fit into this many tokens.
HEADER_TOKENS = 48
_THOUGHT = mark("thought")
_TAG = re.compile(r"<[^<>\s=]+>")


class ResponseParser:
    """Any thread may use it. The first answer of a chat template can take seconds, to import TRL."""

    def __init__(self, renderer: ChatRenderer, *, skip_special_tokens: bool = False) -> None:
        """By default, the only special tokens that a message leaves out are those that end a turn."""
        self.renderer = renderer
        self._skips_special_tokens = skip_special_tokens
        self._templates: dict[ChatTemplate, _TemplateResponses] = {}

    def check_tools(self, conversation: Conversation, remedy: str) -> None:
        """Refuses a chat whose tools the model could never call. Its prompt must have been rendered."""
        are_shown = not any(note.startswith("the tools") for note in conversation.unused)
        require(are_shown, f"The chat template does not show tools to the model. {remedy}")
        require(
            self.parses_calls(conversation),
            f"Neither the tokenizer nor TRL has a response template that reads this model's tool calls. {remedy}",
        )

    def parses_calls(self, conversation: Conversation) -> bool:
        form = self._responses_of(conversation).form
        return form is not None and form.has_calls

    def parse(self, conversation: Conversation, context_ids: Ids, ids: Ids, stop: Sequence[str] = ()) -> ParsedResponse:
        """`ids` were sampled after `context_ids`, of which only the last few are read. No ids make this raise.

        Calls are looked for only if the conversation has tools. The text is cut at the first of the `stop` strings.
        """
        reader = self.reader(conversation, context_ids, stop)
        reader.add(ids.tolist() if isinstance(ids, np.ndarray) else ids)
        return reader.finish()

    def reader(self, conversation: Conversation, context_ids: Ids, stop: Sequence[str] = ()) -> ResponseReader:
        """For an answer that is parsed while it is sampled."""
        responses = self._responses_of(conversation)
        tools = conversation.arguments.get("tools")
        form = responses.form if tools else responses.form_without_tools
        last = conversation.messages[-1]
        opens_turn = last["role"] != "assistant"
        if form is None:
            prefill = ""
        elif opens_turn:
            context_end = self.renderer.tokenizer.ids_to_text(list(map(int, context_ids[-HEADER_TOKENS:])))
            prefill = form.prefill(context_end, conversation.template.frame_tokens)
        else:
            is_thinking = last["content"].rfind(THINK_OPEN) > last["content"].rfind(THINK_CLOSE)
            prefill = THINK_OPEN if is_thinking and form.has_reasoning else ""
        decoder = ResponseDecoder(responses.controls, opens_turn)
        hidden = responses.special_tokens if self._skips_special_tokens else responses.end_tokens
        return ResponseReader(decoder, form, hidden, prefill=prefill, tools=tools, stop=stop, opens_turn=opens_turn)

    def _responses_of(self, conversation: Conversation) -> "_TemplateResponses":
        template = conversation.template
        if template not in self._templates:
            self._templates[template] = _TemplateResponses(template)
        return self._templates[template]


class _TemplateResponses:
    """What is known about the answers of one chat template."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template, self.tokenizer = template, template.tokenizer
        self.controls = ControlTokens(template)
        self._has_reasoning = template.has_think_tags or any(map(template.mentions, REASONING_FIELDS))
        self._probes: dict[str, tuple[str, str]] = {}

    @functools.cached_property
    def end_tokens(self) -> re.Pattern[str]:
        return token_pattern(self._end_texts)

    @functools.cached_property
    def special_tokens(self) -> re.Pattern[str]:
        return token_pattern(self.tokenizer.special_tokens | self._end_texts)

    @functools.cached_property
    def form_without_tools(self) -> ResponseFormat | None:
        """None if all text is content, which for most templates is known without importing TRL."""
        form = self.form if self._has_reasoning else None
        return form.without_calls if form and form.has_reasoning else None

    @functools.cached_property
    def form(self) -> ResponseFormat | None:
        if published := self._published_template():
            return self._adapted(published)
        # A fine-tune's template is often a published one with a few words changed.
        forms = [self._adapted(candidate) for candidate in self._known_templates()]
        thinking = [form for form in forms if self._round_trips(form, with_reasoning(ANSWER, _THOUGHT))]
        for form in (*thinking, *forms):
            if self._round_trips(form, CALL):
                return form
        return thinking[0].without_calls if thinking else None

    @functools.cached_property
    def _end_texts(self) -> frozenset[str]:
        writer = turn_writer(self.template)
        ends = [self.controls.texts.get(token) for token in self.tokenizer.end_ids]
        return frozenset(filter(None, [writer.end_token, writer.call_end_token, *ends]))

    @functools.cached_property
    def _call_marker(self) -> str | None:
        """The first tag before a tool's name that an ordinary answer lacks."""
        _, call = self._probe(CALL)
        _, answer = self._probe(ANSWER)
        tags = _TAG.findall(call.partition(TOOL_NAME)[0])
        return next((tag for tag in tags if tag not in answer and tag not in (THINK_OPEN, THINK_CLOSE)), None)

    def _published_template(self) -> ResponseTemplate | None:
        """The tokenizer's own response template, or the one that TRL has for exactly this chat template."""
        hf = self.tokenizer.hf
        own_sources = hf.chat_template.values() if isinstance(hf.chat_template, dict) else [hf.chat_template]
        if self.template.source in own_sources and (own := self._own_template()):
            return own
        from trl.chat_template_utils import add_response_schema

        # TRL writes to the tokenizer that it is given, and the run's own is exported.
        stand_in = copy.copy(hf)
        stand_in.chat_template = self.template.source
        try:
            return add_response_schema(stand_in).response_template
        except ValueError:
            return None

    def _own_template(self) -> ResponseTemplate | None:
        own = getattr(self.tokenizer.hf, "response_template", None)
        try:
            return own if own and ResponseFormat(own).up_to_calls else None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UsageError(f"The tokenizer's response_template cannot be used: {error}") from None

    def _known_templates(self) -> Iterator[ResponseTemplate]:
        from trl import chat_template_utils

        if own := self._own_template():
            yield own
        for value in vars(chat_template_utils).values():
            if isinstance(value, dict) and "fields" in value and "defaults" in value:
                yield value

    def _adapted(self, template: ResponseTemplate) -> ResponseFormat:
        """Reasoning for which the chat template has no place stays in the content, where later turns can see it."""
        form = ResponseFormat(template)
        if form.has_calls:
            writer = turn_writer(self.template)
            own_end = None if writer.call_end_token == writer.end_token else writer.call_end_token
            form = replace(form, call_marker=self._call_marker, call_end_token=own_end)
        return form if self._has_reasoning else form.without(*REASONING_FIELDS)

    def _round_trips(self, form: ResponseFormat, message: Message) -> bool:
        prompt, turn = self._probe(message)
        prefill = form.prefill(prompt, self.template.frame_tokens)
        decoder = ResponseDecoder(self.controls, opens_turn=True)
        reader = ResponseReader(decoder, form, self.end_tokens, prefill=prefill, tools=[TOOL])
        reader.add(self.tokenizer.continuation_ids(turn))
        return _essence(reader.finish().message) == _essence(message)

    def _probe(self, message: Message) -> tuple[str, str]:
        """A prompt, and the message as the model would write it. Both are empty if the template cannot write it."""
        key = repr(message)
        if key not in self._probes:
            self._probes[key] = self._render_probe(message)
        return self._probes[key]

    def _render_probe(self, message: Message) -> tuple[str, str]:
        arguments = {**self.template.arguments}
        if "reasoning_content" in message:
            arguments["enable_thinking"] = True
        if CALLS in message:
            arguments["tools"] = [TOOL]
        try:
            prompt = self.template.render_prompt([QUESTION], arguments)
            return prompt, render_turn(self.template, [QUESTION], prompt, message, arguments).text
        except UsageError:
            return "", ""


def _essence(message: Message) -> tuple[object, ...]:
    functions = [call["function"] for call in message.get(CALLS, [])]
    return message["content"].strip(), message.get("reasoning_content"), functions
