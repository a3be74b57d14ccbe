"""Sampled ids into messages. The oracles are the chat templates that write the messages, and TRL's parser."""

import copy
import functools
import random

import numpy as np
import pytest
from trl.chat_template_utils import add_response_schema, parse_response, qwen3_5_template

from mpt.data.chat.messages import normalized_chat
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.chat.responses import ResponseParser
from mpt.data.chat.turn import render_turn
from mpt.data.tokenizer import Tokenizer
from mpt.errors import UsageError
from tests.data.sentencepieces import train_sentencepiece
from tests.data.templates import NAMES, hf_tokenizer, source_of, tokenizer_of

PROPERTIES = {"city": {"type": "string", "description": "Where."}, "days": {"type": "integer", "description": "How."}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "Tells.", "parameters": PARAMETERS}}]
QUESTION = [{"role": "user", "content": "Will it rain?"}]
FAMILIES = [
    *("qwen2_5", "qwen3", "qwen3_5_think", "glm4_7", "laguna", "llama3_1", "gptoss", "lfm2_2_5_v3"),
    *("nemotron_3_nano", "olmo3_instruct", "minicpm5", "gemma4", "deepseekv3", "deepseekv3_v5"),
]
WORDS = ["rain", "Zürich", "75001", "東京", "a b", "x < y", "🌧"]


class Model:
    """Writes what a model with this chat template would, and parses it."""

    def __init__(self, tokenizer, source=None, tools=TOOLS, chat=QUESTION, **arguments):
        self.tokenizer, self.renderer = tokenizer, ChatRenderer(tokenizer, source, arguments)
        self.parser = ResponseParser(self.renderer)
        self.conversation = self.renderer.read(chat, {"tools": tools})
        self.prompt = self.conversation.prompt()
        (self.context,) = self.renderer.encode([self.prompt])

    def turn(self, message):
        (message,) = normalized_chat([message])
        chat = self.conversation
        return render_turn(chat.template, chat.messages, self.prompt, message, chat.arguments)

    def parse(self, written, stop=()):
        ids = self.tokenizer.continuation_ids(written) if isinstance(written, str) else written
        return self.parser.parse(self.conversation, self.context, ids, stop)


@functools.cache
def model_of(name):
    return Model(tokenizer_of(name), enable_thinking=True)


def call(city="Paris", days=3):
    return {"type": "function", "function": {"name": "forecast", "arguments": {"city": city, "days": days}}}


def draw_message(rng, most_calls):
    message = {"role": "assistant", "content": " ".join(rng.choices(WORDS, k=3))}
    if rng.random() < 0.6:
        message["reasoning_content"] = " ".join(rng.choices(WORDS, k=4))
    if count := rng.randint(0, most_calls):
        message |= {"content": "", "tool_calls": [call(rng.choice(WORDS), rng.randint(-9, 9)) for _ in range(count)]}
    return message


def check_round_trips(writer, model, rng, draws):
    most_calls = 2 if model.parser.parses_calls(model.conversation) else 0
    checked = 0
    for _ in range(draws):
        message = draw_message(rng, most_calls)
        try:
            turn = writer.turn(message)
        except UsageError:
            continue
        parsed = model.parse(turn.text)
        assert parsed.problem is None, turn.text
        assert parsed.message.get("tool_calls") == message.get("tool_calls"), turn.text
        assert parsed.message["content"].strip() == message["content"], turn.text
        assert parsed.message.get("reasoning_content") == (None if turn.lost else message.get("reasoning_content"))
        assert normalized_chat([parsed.message]) == [parsed.message]
        checked += 1
    assert checked


@pytest.mark.parametrize("name", FAMILIES)
def test_what_a_template_writes_is_read_back(name):
    model = model_of(name)
    assert model.parser.parses_calls(model.conversation)
    check_round_trips(model, model, random.Random(name), 8)


@pytest.mark.parametrize("name", FAMILIES)
def test_an_edited_template_is_recognised_by_what_it_writes(name):
    model = Model(tokenizer_of(name), "{#- A fine-tune. -#}" + source_of(name), enable_thinking=True)
    assert model.parser.parses_calls(model.conversation)
    # Only the published text has TRL's variant, which DeepSeek's template needs in order to write reasoning.
    check_round_trips(model_of(name), model, random.Random(name), 6)


@pytest.mark.slow
def test_every_template_that_trl_can_parse_gives_the_calls_that_trl_gives():
    compared = 0
    for name in NAMES:
        if "training" in name:
            continue
        try:
            hf = add_response_schema(copy.copy(tokenizer_of(name).hf))
            model = model_of(name)
            ids = model.tokenizer.continuation_ids(model.turn({"role": "assistant", "tool_calls": [call()]}).text)
        except ValueError:
            continue
        expected = parse_response(hf, ids, model.context, TOOLS).get("tool_calls")
        assert model.parse(ids).message.get("tool_calls") == expected, name
        compared += expected == [call()]
    assert compared > 50


@pytest.mark.parametrize("name", [*FAMILIES, "smollm2"])
def test_any_ids_are_read_and_pieces_add_up_to_the_whole(name):
    model, rng = model_of(name), random.Random(name)
    message = {"role": "assistant", "content": "Yes. ", "reasoning_content": "Let me see."}
    if name == "gptoss":
        message["content"] = ""
    if name != "smollm2":
        message["tool_calls"] = [call()]
    sound = model.tokenizer.continuation_ids(model.turn(message).text)
    for _ in range(30):
        ids = list(sound)
        for _ in range(rng.randint(0, 4)):
            start = rng.randrange(len(ids) + 1)
            stranger = [rng.randrange(model.tokenizer.vocab_size + 3)]
            ids[start : start + rng.choice([0, 1, 9, 999])] = rng.choice([[], stranger, sound[rng.randrange(30) :]])
        stop = rng.choice([(), ["see"], ["s. x", "ar"]])
        whole = model.parse(np.array(ids, np.int64), stop)
        assert normalized_chat([whole.message]) == [whole.message]
        assert not (whole.problem and "tool_calls" in whole.message)

        reader, deltas = model.parser.reader(model.conversation, model.context, stop), []
        for token in ids:
            reader.add([token])
            deltas.append(reader.take())
        assert reader.finish() == whole, model.tokenizer.ids_to_text(ids)
        deltas.append(reader.take())
        assert "".join(delta.content for delta in deltas) == whole.message["content"]
        assert "".join(delta.reasoning for delta in deltas) == whole.message.get("reasoning_content", "")


@pytest.mark.parametrize(
    ("name", "written", "cause"),
    [
        ("qwen2_5", 'So:\n<tool_call>\n{"name": "forecast", "arguments": {city}}\n</tool_call>', "valid JSON"),
        ("qwen2_5", '<tool_call>\n{"name": "forecast", "argum', "valid JSON"),
        ("qwen2_5", '<tool_call>{"arguments": {}}</tool_call>', "name a tool"),
        ("qwen2_5", "<tool_call>7</tool_call>", "name a tool"),
        ("qwen2_5", '<tool_call>{"name": "forecast", "arguments": [1]}</tool_call>', "an object"),
        ("qwen2_5", '<tool_call>{"name": "forecast", "parameters": {"days": 1}}</tool_call>', '"arguments"'),
        ("qwen2_5", '<tool_call>{"name": "forecast", "arguments": {"days": NaN}}</tool_call>', "valid JSON"),
        ("qwen2_5", r'<tool_call>{"name": "forecast", "arguments": {"city": "\ud800"}}</tool_call>', "valid JSON"),
        pytest.param("qwen2_5", f"<tool_call>{'[' * 3000}</tool_call>", "form", id="deep"),
        ("qwen3_coder", "<tool_call>\n<function=forecast>\n<parameter=city>\nPar", "not closed"),
        ("qwen3_coder", '<tool_call>{"name": "forecast"}</tool_call>', "form"),
    ],
)
def test_a_call_that_cannot_be_read_stays_text(name, written, cause):
    parsed = model_of(name).parse(f"{written}<|im_end|>")
    assert cause in parsed.problem
    assert parsed.message == {"role": "assistant", "content": written}


def test_a_turn_that_ends_as_calls_do_is_not_dropped_when_it_has_none():
    parsed = model_of("gptoss").parse("<|channel|>analysis<|message|>Hm.<|end|><|channel|>forecast Paris<|call|>")
    assert parsed.problem
    assert parsed.message["content"].endswith("forecast Paris")


def test_a_call_that_runs_on_in_whitespace_does_not_hang_the_parser():
    """TRL's expression alone would need an hour for the first text."""
    model, opening = model_of("qwen3_coder"), "<tool_call>\n<function=forecast>\n<parameter=city>\n"
    assert "not closed" in model.parse(opening + "\n" * 20_000).problem
    city = f"a{' ' * 200}b"
    parsed = model.parse(f"{opening}{city}\n</parameter>\n</function>\n</tool_call>")
    assert parsed.message["tool_calls"][0]["function"]["arguments"] == {"city": city}


@pytest.mark.parametrize("from_folder", [False, True])
def test_a_sentencepiece_tokenizer_keeps_spaces_and_whole_characters(tmp_path, from_folder):
    path = train_sentencepiece(tmp_path, "bpe")
    tokenizer = Tokenizer.load(tmp_path if from_folder else path)
    model = Model(tokenizer, source_of("qwen2_5"))
    ids = tokenizer.text_to_ids('pack my 東京 box<tool_call>{"name": "forecast"}</tool_call>')
    reader = model.parser.reader(model.conversation, model.context)
    for token in [*ids, tokenizer.eos_id]:
        reader.add([token])
    message = reader.finish().message
    assert (message["content"], len(message["tool_calls"])) == ("pack my 東京 box", 1)
    assert model.parse(ids).message == message


def test_a_spelled_control_token_is_only_text():
    model = model_of("qwen3")
    pieces = ["<tool_call>", '{"name": "forecast"}', "</tool_call>", "<|im_end|>", "!"]
    parsed = model.parse([token for piece in pieces for token in model.tokenizer.spell(piece)])
    assert (parsed.message["content"], parsed.problem) == ("".join(pieces), None)


def test_text_that_only_resembles_a_call_is_content():
    assert model_of("lfm2_2_5").parse("First, print(x) runs.<|im_end|>").message["content"] == "First, print(x) runs."
    both = model_of("lfm2_2_5").parse(
        "So, f(x) fails.<|tool_call_start|>[forecast(city='Paris', days=3)]<|tool_call_end|>"
    )
    assert both.message == {"role": "assistant", "content": "So, f(x) fails.", "tool_calls": [call()]}
    written = '<tool_call>{"name": "forecast"}</tool_call>'
    assert Model(tokenizer_of("qwen3"), tools=None).parse(written).message == {"role": "assistant", "content": written}


@pytest.mark.parametrize("name", ["qwen3_5_think", "nemotron_3_nano", "deepseek_r1_distill", "glm4_7"])
def test_reasoning_that_the_prompt_opened_is_streamed_and_stays_reasoning_when_cut(name):
    model = model_of(name)
    reader = model.parser.reader(model.conversation, model.context)
    reader.add(model.tokenizer.continuation_ids("Clouds mean rain"))
    assert reader.take() == ("Clouds mean rain", "")
    assert reader.finish().message["content"] == ""


def test_a_continued_turn_keeps_its_space_and_its_calls():
    model = Model(tokenizer_of("qwen3_coder"), chat=[*QUESTION, {"role": "assistant", "content": "I will"}])
    parsed = model.parse(" look.<tool_call>\n<function=forecast>\n</function>\n</tool_call><|im_end|>")
    assert parsed.message["content"] == " look."
    assert parsed.message["tool_calls"] == [{"type": "function", "function": {"name": "forecast", "arguments": {}}}]


def test_without_a_response_template_the_content_is_the_text():
    model = model_of("smollm2")
    assert not model.parser.parses_calls(model.conversation)
    assert model.parse(" <think>a</think><|im_start|> b\n<|im_end|>").message["content"] == (
        " <think>a</think><|im_start|> b\n"
    )
    assert model.parse("Act.\nObservation: x", stop=["Observation:"]).message["content"] == "Act.\n"


def test_the_tokenizers_response_template_counts_only_for_its_own_chat_template():
    hf = hf_tokenizer("qwen2_5")
    hf.response_template = qwen3_5_template
    written = "<tool_call>\n<function=forecast>\n</function>\n</tool_call>"
    assert "tool_calls" in Model(Tokenizer(hf)).parse(written).message
    assert Model(Tokenizer(hf), source_of("qwen3")).parse(written).problem
    assert hf.response_template is qwen3_5_template
    assert hf.chat_template == source_of("qwen2_5")


def test_only_the_end_of_the_context_is_read():
    model = model_of("qwen3_5_think")
    context = [None] * 100_000 + model.context
    ids = model.tokenizer.continuation_ids("Hm.</think>Yes.")
    assert model.parser.parse(model.conversation, context, ids).message["reasoning_content"] == "Hm."
    assert getattr(model.tokenizer.hf, "response_template", None) is None
