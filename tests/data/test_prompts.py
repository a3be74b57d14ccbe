import json
import random

import numpy as np
import pytest

from mpt.config.data import DataConfig
from mpt.data.prompts import load_prompts, make_prompts
from mpt.data.tokenizer import Tokenizer
from mpt.errors import UsageError
from tests.data.tiny import assistant, tiny_tokenizer, user

TOKENIZER = tiny_tokenizer()


def prompts(rows, tokenizer=TOKENIZER, max_tokens=100, **config):
    return make_prompts(rows, tokenizer, DataConfig(**config), max_tokens)


def texts(rows, tokenizer=TOKENIZER, **options):
    return [tokenizer.ids_to_text(prompt.ids) for prompt in prompts(rows, tokenizer, **options)]


@pytest.mark.parametrize(("frame", "bos"), [("$A", ""), ("<s> $A", "<s>"), ("<s> $A </s>", "<s>"), ("$A </s>", "")])
def test_bos_comes_once_and_eos_is_never_appended(frame, bos):
    rows = ["hi", "<s>hi", "a</s>", [user("hi")]]
    assert texts(rows, tiny_tokenizer(frame)) == [f"{bos}hi", "<s>hi", f"{bos}a</s>", "<s>u:hi</s>a:"]


def test_the_prompt_column_and_the_others():
    (first,) = prompts([{"text": "t", "prompt": "p", "n": 1}])
    assert (first.content, first.columns, first.ids.dtype) == ("p", {"text": "t", "n": 1}, np.int32)
    chat = [user("q"), assistant("gold")]
    (second,) = prompts([{"messages": chat}])
    assert (second.content, second.columns) == ([user("q")], {"messages": chat})
    assert prompts([{"Q": "p"}], columns={"prompt": "Q"})[0].content == "p"


def test_as_chat_makes_text_a_users_message_and_leaves_chats_alone():
    rows = ["hi", [user("q"), assistant("Well,")]]
    assert texts(rows, as_chat=True) == ["<s>u:hi</s>a:", "<s>u:q</s>a:Well,"]
    assert [prompt.content for prompt in prompts(rows, as_chat=True)] == [[user("hi")], rows[1]]


def test_a_prompt_that_ends_in_an_assistant_turn_is_continued():
    assert texts([[user("q"), assistant("Well,")]]) == ["<s>u:q</s>a:Well,"]


def test_template_arguments_come_from_the_config_and_the_row():
    rows = [
        {"prompt": [user("q")], "chat_template_kwargs": {"mood": None}},
        {"prompt": [user("q")], "chat_template_kwargs": {"mood": "!"}, "tools": [{"name": "add"}]},
        {"prompt": [user("q")], "tools": '[{"name": "mul"}]'},
    ]
    expected = ["<s>?u:q</s>a:", "<s>[add]!u:q</s>a:", "<s>[mul]?u:q</s>a:"]
    assert texts(rows, chat_template_kwargs={"mood": "?"}) == expected


def test_the_template_can_be_replaced(tmp_path):
    template = "Q {{ messages[0].content }}"
    (tmp_path / "t.jinja").write_text(template, encoding="utf-8-sig")
    for value in (template, str(tmp_path / "t.jinja")):
        assert texts([[user("x")]], chat_template=value) == ["Q x"]
    with pytest.raises(UsageError, match=r"data\.chat_template"):
        prompts(["x"], chat_template=str(tmp_path / "absent.jinja"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": " "}, "empty"),
        ({"other": 1}, "empty"),
        ({"prompt": [user("")]}, "empty"),
        ({"prompt": 7}, "string or a list of messages"),
        ({"prompt": "\ud83d"}, "not valid Unicode"),
        ({"prompt": [{"speaker": "human", "value": "q"}]}, "message 1 needs a 'role'"),
        ({"prompt": [user("q"), user(7)]}, "message 2 needs text"),
        ({"prompt": [user("q")], "tools": "{"}, "tools column"),
        ({"prompt": "x" * 20}, "21 tokens, over the limit of 20.*data.overlong"),
    ],
)
def test_a_bad_row_is_found_with_its_file_and_line(tmp_path, row, message):
    path = tmp_path / "a.jsonl"
    path.write_text('"fine"\n' * 1100 + f'\n{json.dumps(row)}\n"fine"')
    with pytest.raises(UsageError, match=f"a.jsonl, line 1102: .*{message}"):
        load_prompts(path, TOKENIZER, DataConfig(), 20)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "no rows"),
        ("a.jsonl", {}, "must be a list"),
        ([{"question": "q"}], {}, "question.*data.columns.prompt"),
        ([{"messages": "q"}], {}, "row 1: messages must be a list"),
        ([[user("q")]], {"tokenizer": tiny_tokenizer(template=None)}, "row 1: .*no chat template"),
        ([[user("q")]], {"chat_template": "{{ raise_exception('no users') }}"}, "row 1: .*no users"),
        (["long"], {"max_prompt_tokens": 2, "overlong": "drop"}, "all 1 are over 2"),
        ([[user("long")]], {"max_tokens": 4, "overlong": "cut_left"}, "no room"),
        (["q"], {"max_tokens": 0}, "rollout.max_new_tokens"),
    ],
)
def test_unusable_data_is_refused(rows, options, message):
    with pytest.raises(UsageError, match=message):
        prompts(rows, **options)


@pytest.mark.parametrize(
    ("overlong", "expected", "counts"),
    [
        ("drop", ["<s>abcdefg"], (2, 0)),
        ("cut_left", ["<s>3456789", "<s>6789</s>a:", "<s>abcdefg"], (0, 2)),
        ("cut_right", ["<s>0123456", "<s>u:01</s>a:", "<s>abcdefg"], (0, 2)),
    ],
)
def test_overlong_prompts(overlong, expected, counts):
    rows = [{"prompt": p, "n": n} for n, p in enumerate(["0123456789", [user("0123456789")], "abcdefg"])]
    for limits in ({"max_tokens": 8, "max_prompt_tokens": 50}, {"max_prompt_tokens": 8}):
        found = prompts(rows, overlong=overlong, **limits)
        assert [TOKENIZER.ids_to_text(prompt.ids) for prompt in found] == expected
        assert ((found.dropped, found.cut), found[-1].columns) == (counts, {"n": 2})


@pytest.mark.parametrize("overlong", ["cut_left", "cut_right"])
def test_any_cut_chat_keeps_bos_and_header(overlong):
    rng = random.Random(0)
    for _ in range(50):
        turns = [user, assistant] * rng.randrange(3) + [user]
        chat = [turn("".join(rng.choices("0a:", k=rng.randint(1, 9)))) for turn in turns]
        limit = rng.randint(5, 20)
        (whole,), (cut,) = prompts([chat]), prompts([chat], max_tokens=limit, overlong=overlong)
        text = TOKENIZER.ids_to_text(cut.ids)
        assert len(cut.ids) == min(limit, len(whole.ids))
        assert text.startswith("<s>") and text.count("<s>") == 1 and text.endswith("</s>a:")


def test_files_with_different_columns_join(tmp_path):
    (tmp_path / "a.txt").write_text("one")
    (tmp_path / "b.csv").write_text("prompt,n\ntwo,2")
    found = load_prompts([tmp_path / name for name in ("a.txt", "b.csv", "a.txt")], TOKENIZER, DataConfig(), 9)
    assert [(p.content, p.columns["n"]) for p in found] == [("one", None), ("two", "2"), ("one", None)]


def test_the_fingerprint_follows_the_content_alone(tmp_path):
    import datasets

    rows = [{"prompt": "a", "n": "1"}, {"prompt": "b", "n": "2"}]
    (tmp_path / "a.csv").write_text("n,prompt\n1,a\n2,b")
    original = prompts(rows).fingerprint
    assert load_prompts(tmp_path / "a.csv", TOKENIZER, DataConfig(), 9).fingerprint == original
    assert prompts(datasets.Dataset.from_list(rows)).fingerprint == original
    changed = [rows[::-1], rows[:1], [rows[0], {"prompt": "b", "n": 2}], [rows[0], {"prompt": "c", "n": "2"}]]
    assert len({original, *(prompts(other).fingerprint for other in changed)}) == 5
    one, other = (prompts([{"prompt": "a", "x": object(), "s": set(order)}]) for order in ([0, 8], [8, 0]))
    assert one.fingerprint == other.fingerprint


def test_a_system_message_goes_only_to_rows_that_have_none():
    own = [{"role": "system", "content": "Own."}, user("q")]
    rows = ["hi", [user("q")], own]
    expected = ["<s>s:Be.</s>u:hi</s>a:", "<s>s:Be.</s>u:q</s>a:", "<s>s:Own.</s>u:q</s>a:"]
    assert texts(rows, system="Be.") == expected
    assert prompts(rows, system="Be.")[0].content == [{"role": "system", "content": "Be."}, user("hi")]
    with pytest.raises(UsageError, match="row 1: the prompt is empty"):
        prompts([" "], system="Be.")


@pytest.mark.hub
def test_a_real_chat_template():
    tokenizer = Tokenizer.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    chat = [user("Count the sheep. " * 10)]
    expected = tokenizer.hf.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert prompts([chat], tokenizer)[0].ids.tolist() == expected
    for overlong in ("cut_left", "cut_right"):
        (text,) = texts([chat], tokenizer, max_tokens=40, overlong=overlong)
        assert text.endswith("<|im_end|>\n<|im_start|>assistant\n")
