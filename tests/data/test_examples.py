import numpy as np
import pytest

from mpt.data.chat.encoding import Tokens
from mpt.data.example_formats import PairFormat, SFTFormat
from mpt.data.example_trees import join_sequences
from mpt.data.readers import stream_tables
from mpt.data.sample import Sample
from mpt.data.schedule import Lengths, Limits, count_microbatches, cut_microbatches
from mpt.data.tokenizer import Tokenizer
from mpt.errors import UsageError
from tests.data import templates
from tests.data.tiny import assistant, tiny_tokenizer, user
from tests.training.test_packing import trained_tokens

CHAT = [user("a"), assistant("b"), user("c"), assistant("d")]
HEADER = "{% if add_generation_prompt %}a:{% endif %}"
TAGGED = "{% generation %}{{ m.content }}{% endgeneration %}"


def each_message(body, ending=HEADER):
    return "{% for m in messages %}{{ m.role[0] }}:" + body + "{% endfor %}" + ending


def examples_of(rows, form=SFTFormat, tokenizer=None, **keys):
    return templates.examples_of(rows, tokenizer or tiny_tokenizer(), form, 1000, **keys)


def shown(*arguments, **keys):
    return templates.shown(examples_of(*arguments, **keys))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("ab", "<s>{ab</s>}"),
        ({"text": "<s>ab</s>"}, "<s>{ab</s>}"),
        ({"prompt": "a</s>b", "completion": "c"}, "<s>a</s>b{c</s>}"),
        ({"prompt": "a", "completion": ""}, "<s>a{</s>}"),
        (CHAT, "<s>u:a</s>a:{b</s>}u:c</s>a:{d</s>}"),
        ({"prompt": "unused", "messages": CHAT[:3]}, "<s>u:a</s>a:{b</s>}u:c</s>"),
        ({"prompt": CHAT[:3], "completion": CHAT[3:]}, "<s>u:a</s>a:b</s>u:c</s>a:{d</s>}"),
        ({"prompt": CHAT[:1], "completion": "b"}, "<s>u:a</s>a:{b</s>}"),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, "<s>u:a</s>a:{b</s>}u:c</s>a:{d</s>}"),
        (
            {"messages": CHAT[:2], "tools": [{"name": "f"}], "chat_template_kwargs": '{"mood": "!"}'},
            "<s>[f]!u:a</s>a:{b</s>}",
        ),
    ],
)
@pytest.mark.parametrize("has_offsets", [True, False])
def test_what_sft_trains_on(row, expected, has_offsets, monkeypatch):
    tokenizer = tiny_tokenizer()
    monkeypatch.setattr(type(tokenizer.hf), "is_fast", has_offsets)
    assert shown([row], tokenizer=tokenizer) == [expected]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (each_message("{{ m.content }}</s>{{ '\n' }}"), ["u:a</s>\na:{b</s>}\nu:c</s>\na:{d</s>}\n"]),
        (each_message("{{ m.content }}{{ '\n' }}"), ["u:a\na:{b\n</s>}", "u:a\na:b\nu:c\na:{d\n</s>}"]),
        (
            each_message("{{ '[think]' if loop.last and m.role == 'assistant' }}{{ m.content }}</s>"),
            ["u:a</s>a:{[think]b</s>}", "u:a</s>a:b</s>u:c</s>a:{[think]d</s>}"],
        ),
        (
            each_message("{{ m.content }}</s>", "{{ 'a:[think]' if add_generation_prompt else '<unk>' }}"),
            ["u:a</s>a:[think]{b</s>}", "u:a</s>a:b</s>u:c</s>a:[think]{d</s>}<unk>"],
        ),
        (
            each_message(f"{{% if loop.last %}}{TAGGED}{{% else %}}{{{{ m.content }}}}{{% endif %}}</s>"),
            ["u:a</s>a:b</s>u:c</s>a:{d</s>}"],
        ),
        (
            each_message(f"{{{{ '[skip]' if m.role == 'assistant' }}}}{TAGGED}</s>"),
            ["u:a</s>a:[skip]{b</s>}u:c</s>a:[skip]{d</s>}"],
        ),
        (
            "{{ messages | length }}" + each_message("{{ m.content }}</s>"),
            ["1u:a</s>a:{b</s>}", "3u:a</s>a:b</s>u:c</s>a:{d</s>}"],
        ),
    ],
    ids=[
        "newline",
        "no special token",
        "last turn differs",
        "header and ending differ",
        "tags skip a turn",
        "tags skip a part",
        "the start changes",
    ],
)
def test_turns_are_found_in_awkward_templates(template, expected):
    assert shown([CHAT], chat_template=template) == expected


@pytest.mark.hub
def test_turns_with_a_real_template():
    (text,) = shown([CHAT], tokenizer=Tokenizer.load("HuggingFaceTB/SmolLM2-135M-Instruct"))
    assert text.endswith(
        "assistant\n{b<|im_end|>}\n<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n{d<|im_end|>}\n"
    )


def test_a_turn_that_the_template_does_not_end_is_refused():
    template = each_message("{{ m.content }}{{ '</s>' if m.content }}")
    with pytest.raises(UsageError, match=r"row 1: .* message 2 as a continuation"):
        shown([[user("a"), assistant("")]], chat_template=template)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "q", "chosen": " ab", "rejected": " acd"}, ["<s>q a{b</s>}", "<s>q a{cd</s>}"]),
        ({"chosen": "a", "rejected": "a"}, ["<s>a{</s>}"] * 2),
        (
            {"prompt": "a", "chosen": CHAT[:2], "rejected": [user("a"), assistant("x")]},
            ["<s>u:a</s>a:{b</s>}", "<s>u:a</s>a:{x</s>}"],
        ),
        ({"prompt": "a", "chosen": CHAT[1:2], "rejected": CHAT[3:]}, ["<s>u:a</s>a:{b</s>}", "<s>u:a</s>a:{d</s>}"]),
    ],
)
def test_what_dpo_scores(row, expected):
    assert shown([row], PairFormat) == expected


@pytest.mark.parametrize(
    ("choice", "sft", "pairs"),
    [
        ("drop", [], []),
        ("cut_left", ["<s>b{cde</s>}", "<s>fgh{i</s>}"], ["<s>b{cde</s>}", "<s>b{x</s>}"]),
        ("cut_right", ["<s>ab{cde}"], ["<s>ab{cde}", "<s>ab{x</s>}"]),
    ],
)
def test_overlong_rows(choice, sft, pairs):
    rows = [{"prompt": "ab", "completion": "cde"}, {"prompt": "abcdefgh", "completion": "i"}, "fits"]
    assert shown(rows, max_tokens=6, overlong=choice) == [*sft, "<s>{fits</s>}"]
    examples = examples_of(rows, max_tokens=6, overlong=choice)
    assert (examples.cut, examples.dropped) == (len(sft), 2 - len(sft))
    # Cutting would take the first of these to where its answers differ, from either side.
    rows = [{"chosen": "abcde" + "x" * 9, "rejected": "abcdey"}, {"chosen": "abcde", "rejected": "abx"}]
    assert shown([*rows, {"chosen": "a", "rejected": "b"}], PairFormat, max_tokens=6, overlong=choice)[:-2] == pairs


@pytest.mark.parametrize(
    ("form", "line", "message"),
    [
        (SFTFormat, '{"prompt": "q", "answer": "a"}', "data.columns.completion=NAME"),
        (SFTFormat, '{"question": "q", "completion": "a"}', "data.columns.prompt=NAME"),
        (SFTFormat, '{"prompt": "q", "completion": 4}', "completion must be a string"),
        (SFTFormat, '{"text": " "}', "empty"),
        (SFTFormat, '{"text": "\\ud800"}', "surrogate"),
        (SFTFormat, '{"text": "much too long"}', "15 tokens, over the context of 9"),
        (SFTFormat, '{"messages": "hi"}', "messages must be a list"),
        (SFTFormat, '{"messages": [{"role": "user", "content": "q"}]}', "no assistant turn"),
        (SFTFormat, '{"messages": [{"speaker": "human", "value": "q"}]}', "needs a 'role'"),
        (PairFormat, '{"chosen": "a"}', "no rejected"),
        (PairFormat, '{"chosen": "a", "rejected": [{"role": "user", "content": "q"}]}', "both be strings"),
    ],
)
def test_a_bad_row_is_named(tmp_path, form, line, message):
    (tmp_path / "rows.jsonl").write_text('{"text": "a", "chosen": "a", "rejected": "b"}\n' * 3 + line)
    with pytest.raises(UsageError, match=rf"rows\.jsonl, line 4: .*{message}"):
        templates.examples_of(list(stream_tables(tmp_path / "rows.jsonl", 2)), tiny_tokenizer(), form, 9)


@pytest.mark.parametrize("seed", range(20))
def test_pairs_are_never_split(seed):
    random, samples = np.random.default_rng(seed), []
    for group in range(random.integers(1, 9)):
        prompt = np.zeros(random.integers(1, 9))
        samples += [Sample(prompt, own := np.ones(random.integers(1, 9)), own, group, is_bound=b) for b in (0, 1)]
    lengths, parts, budget = Lengths.of(samples), random.integers(1, 5), int(random.integers(1, 60))
    runs = cut_microbatches(lengths, budget, count_microbatches(lengths, Limits(budget, parts)))
    assert len(runs) >= parts and [each for run in runs for each in samples[run]] == samples
    assert all(run.start % 2 == 0 and (lengths[run].total <= budget or len(samples[run]) == 2) for run in runs)


@pytest.mark.parametrize("seed", range(30))
def test_joined_sequences_train_the_same_tokens_in_the_same_contexts(seed):
    rng, sequences, ids = np.random.default_rng(seed), [], np.zeros(0, np.int32)
    for _ in range(rng.integers(2, 7)):
        ids = np.append(ids[: rng.integers(12)], rng.integers(0, 3, rng.integers(7)))
        ids = ids if len(ids) else np.zeros(1, np.int32)
        sequences.append(Tokens(ids, rng.random(len(ids)) < rng.choice([0.1, 0.5])))
    limit = max(len(each.ids) for each in sequences) + rng.choice([0, 5, 100])
    trees = join_sequences(sequences, 0, limit)
    chains = [Sample(ids[:1], ids[1:], trained[1:], 0) for ids, trained in sequences]
    assert sorted(trained_tokens(trees)) == sorted(trained_tokens(chains))
    assert all(len(tree.prompt_ids) + len(tree.completion_ids) <= limit for tree in trees)


def test_a_chat_whose_turns_are_rewritten_costs_its_distinct_tokens():
    chat = []
    for turn in range(20):
        chat += [user(f"Question {turn}?"), assistant(f"Answer {turn}.") | {"reasoning_content": f"Thought {turn}."}]
    examples = templates.examples_of([{"messages": chat}], templates.tokenizer_of("qwen3"))
    ((sequences,), batch) = examples[0], examples.batch(range(1))
    prefixes = {ids[:length].tobytes() for ids, _ in sequences for length in range(1, len(ids) + 1)}
    assert len(sequences) == 20 and len(batch.lengths) == 1
    assert batch.lengths.total == len(prefixes) - 1
