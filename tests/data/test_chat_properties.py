"""Random chats through every template that TRL ships. The oracle is transformers' own rendering and sanitizing.

CHATS_PER_TEMPLATE=200 runs a longer form.
"""

import itertools
import json
import os
import random
import re

import numpy as np
import pytest

from mpt.config.data import DataConfig
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.prompts import PromptSet
from mpt.data.table import Table
from mpt.data.tokenizer import Tokenizer
from mpt.errors import UsageError
from tests.data.templates import NAMES, examples_of, hf_tokenizer

CHATS = int(os.environ.get("CHATS_PER_TEMPLATE", 3))
TEMPLATES = [pytest.param(name, marks=pytest.mark.slow) if "_training" in name else name for name in NAMES]
RAW = {"ensure_ascii": False}
WORD = re.compile(r"w\d+q")
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "lookup",
            "description": "Looks a key up.",
            "parameters": {
                "type": "object",
                "properties": {"key": {"type": "string", "description": "The key."}},
                "required": ["key"],
            },
        },
    }
]


def random_chat(rng, special_tokens):
    """A chat in the form that transformers documents. Each text has a word of its own."""
    numbers = itertools.count()

    def text(forges=False):
        forged = f" {rng.choice(special_tokens)} é" if forges and rng.random() < 0.3 else ""
        return f"{rng.choice(['', '', 'the ', '汉 '])}w{next(numbers)}q{forged}{rng.choice(['', '.', '.', ' a tool'])}"

    def assistant(content):
        message = {"role": "assistant", "content": content}
        if has_reasoning and rng.random() < 0.7:
            if is_inline:
                message["content"] = f"<think>\n{text()}\n</think>\n\n{content}"
            else:
                message["reasoning_content"] = text()
        return message

    has_tools, has_reasoning, is_inline = (rng.random() < share for share in (0.4, 0.5, 0.4))
    chat = [{"role": "system", "content": text()}] if rng.random() < 0.5 else []
    for _ in range(rng.choice([1, 1, 2, 3, 8])):
        chat.append({"role": "user", "content": text(forges=True)})
        while has_tools and rng.random() < 0.45:
            ids = [f"call{next(numbers):05}" for _ in range(rng.choice([1, 1, 1, 2]))]
            function = ({"name": "lookup", "arguments": {"key": text()}} for _ in ids)
            calls = [{"type": "function", "id": id, "function": next(function)} for id in ids]
            chat.append(assistant(text() if rng.random() < 0.2 else "") | {"tool_calls": calls})
            chat += [{"role": "tool", "name": "lookup", "tool_call_id": id, "content": text(True)} for id in ids]
        chat.append(assistant(rng.choice(["", "", "", "\n", " "]) + text()))
    arguments = {"enable_thinking": rng.random() < 0.5} if rng.random() < 0.3 else {}
    return chat, arguments | ({"tools": TOOLS} if has_tools else {})


def as_users_write_it(rng, chat):
    """The same chat, with text parts, arguments as JSON text and null fields."""
    chat = json.loads(json.dumps(chat))
    for message in chat:
        content = message["content"]
        if content and rng.random() < 0.3:
            cut = rng.randrange(len(content) + 1)
            message["content"] = [{"type": "text", "text": each} for each in (content[:cut], content[cut:])]
        elif not content and rng.random() < 0.5:
            message["content"] = None
        for call in message.setdefault("tool_calls", rng.choice([None, []])) or ():
            if rng.random() < 0.5:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return chat


def spellings(chat):
    """The chat in each form that some template's makers expect."""

    def with_json_arguments(message):
        calls = [
            call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], **RAW)}}
            for call in message["tool_calls"]
        ]
        return message | {"tool_calls": calls}

    def with_calls_in_content(message):
        calls = [f"<tool_call>\n{json.dumps(call['function'], **RAW)}\n</tool_call>" for call in message["tool_calls"]]
        content = "\n".join(filter(None, [message["content"], *calls]))
        return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}

    def without_content(message):
        return message | {"content": message["content"] or None}

    yield chat
    yield [message | {"content": [{"type": "text", "text": message["content"]}]} for message in chat]
    if any("tool_calls" in message for message in chat):
        changes = [with_json_arguments, without_content, lambda m: without_content(with_json_arguments(m))]
        for change in [*changes, with_calls_in_content]:
            yield [change(message) if "tool_calls" in message else message for message in chat]


def rendered(hf, chat, arguments, **options):
    try:
        return hf.apply_chat_template(chat, return_dict=False, **arguments, **options)
    except Exception:
        return None


def is_generation_prompt(hf, ids, history, arguments):
    options = {"add_generation_prompt": True, "sanitize_control_tokens": True}
    return any(rendered(hf, form, arguments, **options) == ids for form in spellings(history))


def passes_through(hf, token):
    texts = (rendered(hf, form, {}, tokenize=False) for form in spellings([{"role": "user", "content": f"a{token}b"}]))
    return any(f"a{token}b" in (text or "") for text in texts)


def words(*values):
    return WORD.findall(json.dumps(values))


def parts_of(message):
    """The words of its reasoning, of its text, and of its tool calls."""
    reasoning, _, answer = message["content"].rpartition("</think>")
    return words(reasoning, message.get("reasoning_content")), words(answer), words(message.get("tool_calls"))


def transformers_cannot_write(hf, chat, arguments):
    """Whether it refuses the chat, or leaves out a message's text or a tool call even while that is the latest."""
    answers = [index for index, message in enumerate(chat) if message["role"] == "assistant"]
    for before, index in zip([-1, *answers], answers, strict=False):
        prompt = rendered(hf, chat[:index], arguments, add_generation_prompt=True, tokenize=False)
        finished = rendered(hf, chat[: index + 1], arguments, tokenize=False)
        if prompt is None or finished is None:
            return True
        if not all(word in prompt for message in chat[before + 1 : index] for word in words(message["content"])):
            return True
        if not all(word in finished for word in parts_of(chat[index])[2]):
            return True
    return False


def trained_spans(examples):
    """The ids before each trained span, and those in it."""
    for ids, trained in examples[0][0]:
        edges = np.flatnonzero(np.diff(trained, prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2):
            yield ids[:start].tolist(), ids[start:stop].tolist()


def check_turn(hf, examples, context, span, chat, index, arguments):
    text, unused = hf.decode(span), " ".join(examples.unused)
    assert is_generation_prompt(hf, context, chat[:index], arguments), hf.decode(context)

    # Generation stops at the span's last token, and no sooner.
    end_ids = examples.form.renderer.end_ids()
    assert span[-1] in end_ids | {hf.eos_token_id} and not end_ids & set(span[:-1]), text

    reasoning, answer, calls = parts_of(chat[index])
    expected = {*calls, *reasoning, *answer}
    optional = {*(reasoning if "reasoning" in unused else ()), *(answer if calls and "beside" in unused else ())}
    found = WORD.findall(text)
    assert len(found) == len(set(found)) and expected - optional <= set(found) <= expected, text

    # Where transformers writes all of the turn after its prompt, the span is just that.
    prompt = rendered(hf, chat[:index], arguments, add_generation_prompt=True, tokenize=False)
    finished = rendered(hf, chat[: index + 1], arguments, tokenize=False)
    if prompt and finished and finished.startswith(prompt):
        written = finished[len(prompt) :]
        if set(WORD.findall(written)) == expected:
            assert written.startswith(text) or written == hf.decode(span[:-1]), (written, text)


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_turn_is_trained_once_after_its_generation_prompt(name):
    hf, rng = hf_tokenizer(name), random.Random(name)
    hf.chat_control_tokens = []
    tokenizer = Tokenizer(hf)
    # A few templates refuse or alter a special token's text themselves, which leaves no oracle for it.
    candidates = rng.sample(sorted(tokenizer.special_tokens), min(6, len(tokenizer.special_tokens)))
    forgeable = [token for token in candidates if passes_through(hf, token)] or ["plain"]
    for _ in range(CHATS):
        chat, arguments = random_chat(rng, forgeable)
        kwargs = {key: value for key, value in arguments.items() if key != "tools"}
        row = {
            "messages": as_users_write_it(rng, chat),
            "tools": arguments.get("tools"),
            "chat_template_kwargs": kwargs,
        }
        try:
            examples = examples_of([row], tokenizer)
        except UsageError as error:
            assert re.search("template (failed|leaves out|does not write message)", str(error))
            # Around tool calls, these write finished turns that no generation prompt of theirs leads to.
            is_broken = name.startswith(("deepseekv3", "diffusion_gemma")) and "does not write message" in str(error)
            assert is_broken or transformers_cannot_write(hf, chat, arguments), f"{error}\n{chat}"
            continue

        answers = [index for index, message in enumerate(chat) if message["role"] == "assistant"]
        spans = list(trained_spans(examples))
        assert len(spans) == len(answers)
        for index in answers:
            own = set(words(chat[index]))
            matching = [(context, span) for context, span in spans if own & set(WORD.findall(hf.decode(span)))]
            assert len(matching) == 1, (chat[index], [hf.decode(span) for _, span in spans])
            check_turn(hf, examples, *matching[0], chat, index, arguments)

        # RL gives the model the same tokens before the last answer.
        table = Table.from_python("prompts", [row], "prompt")
        (prompt,) = PromptSet([table], tokenizer, DataConfig(), 100_000, ChatRenderer(tokenizer))
        assert prompt.ids.tolist() == matching[0][0]
