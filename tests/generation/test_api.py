import random
from unittest import mock

import pytest
import torch
import transformers
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from typer.testing import CliRunner

from mpt import Actor, Tokenizer, UsageError
from mpt.cli.main import build_app
from mpt.generation import SamplingConfig, generate, stream
from mpt.generation.scheduler import Generation
from mpt.generation.text import TextStream
from tests.ranks import torchrun
from tests.tiny import EOS, VOCAB, make_model, make_tokenizer, save_model

CHAT = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def actor(tiny):
    return Actor.from_pretrained(tiny)


def greedy_text(prompt, count):
    tokenizer = make_tokenizer()
    ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
    whole = make_model().generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return tokenizer.decode(whole[0, ids.shape[1] :], skip_special_tokens=True)


def test_padded_ids_equal_transformers(tmp_path):
    ids = torch.tensor([[EOS, EOS, EOS, 7], [3, EOS, 9, 4], [EOS, 5, 6, 7]])
    mask = torch.tensor([[0, 0, 0, 1], [1, 1, 1, 1], [0, 1, 1, 1]])
    actor, hf_model = Actor.from_pretrained(save_model(tmp_path, "gpt2")), make_model("gpt2")
    options = {"attention_mask": mask, "max_length": 15, "do_sample": False, "pad_token_id": 99}
    stop = int(hf_model.generate(ids, **options)[0, 6])
    expected = hf_model.generate(ids, eos_token_id=[EOS, stop], **options)
    expected = torch.nn.functional.pad(expected, (0, 15 - expected.shape[1]), value=99)
    assert expected[0, -1] == 99
    assert torch.equal(generate(actor, ids, stop_ids=[stop], **options), expected)


def test_every_sampling_setting_is_an_option(actor):
    ids = torch.tensor([[5, 6, 7]])
    options = {"attention_mask": torch.ones_like(ids), "max_length": 30, "do_sample": False}
    expected = make_model().generate(ids, repetition_penalty=0.3, **options)
    assert torch.equal(generate(actor, ids, repetition_penalty=0.3, min_p=None, **options), expected)
    assert not torch.equal(generate(actor, ids, **options), expected)
    with pytest.raises(UsageError, match="Did you mean temperature"):
        generate(actor, ids, temprature=0.5)


def test_sampling_follows_torchs_seed_and_rows_differ(actor):
    def sample():
        ids = torch.ones(2, 3, dtype=torch.long)
        return generate(actor, ids, max_length=12, do_sample=True, temperature=1.0, top_k=50, top_p=0.95)

    torch.manual_seed(0)
    first, second = sample(), sample()
    torch.manual_seed(0)
    assert first.shape == (2, 12)
    assert torch.equal(sample(), first)
    assert not torch.equal(first, second)
    assert not torch.equal(*first)


@pytest.mark.parametrize("option", [{"top_k": 1}, {"top_p": 1e-9}, {"temperature": 1e-6}], ids=str)
def test_the_narrowest_sampling_is_greedy(actor, option):
    options, greedy = {"max_new_tokens": 8, "seed": 0}, greedy_text("the dog", 8)
    assert generate(actor, "the dog", **options | option) == greedy != generate(actor, "the dog", **options)


def test_text_chat_and_streaming(actor):
    options = {"max_new_tokens": 8, "do_sample": False}
    expected = [greedy_text("the dog", 8), greedy_text("u:hi<eos>a:", 8)]
    assert [generate(actor, "the dog", **options), generate(actor, CHAT, **options)] == expected
    assert generate(actor, ["the dog", CHAT], **options) == expected
    assert list(stream(actor, "the dog", **options)) == list(expected[0])
    text = generate(actor, "a", seed=1, ignore_eos=True)
    assert "".join(stream(actor, "a", seed=1, ignore_eos=True, stop=[text[9:12]])) == text[:9]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (torch.ones(3, dtype=torch.long), {}, "2-D"),
        (torch.ones(1, 3, dtype=torch.long), {"max_length": 3}, "no room"),
        (torch.ones(1, 3, dtype=torch.long), {"attention_mask": torch.ones(1, 2)}, "does not match"),
        ("a", {"max_length": 5, "max_new_tokens": 2}, "not both"),
        ("", {}, "no tokens"),
    ],
)
def test_mistakes_are_named(actor, prompt, options, message):
    with pytest.raises(UsageError, match=message):
        generate(actor, prompt, **options)


def test_streamed_text_never_shows_half_a_character_or_a_stop_string():
    backend = Backend(models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer, rng = Tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=backend)), random.Random(0)
    for _ in range(200):
        text, stop = ("".join(rng.choices("a é猫🐈", k=count)) for count in (20, 2))
        before, found, _ = text.partition(stop)
        tokens, prompt = tokenizer.text_to_ids(before + found), torch.tensor(tokenizer.text_to_ids("é")).numpy()
        generation = Generation(prompt, SamplingConfig(99, stop=[stop]), 0, frozenset(), None, tokens)
        pieces = TextStream(tokenizer, generation, is_chat=False)
        shown = [pieces.advance(count, None) for count in range(1, len(tokens), rng.randint(1, 3))]
        assert "".join([*shown, pieces.advance(len(tokens), "stop" if found else "length")]) == before


def test_a_continuation_keeps_its_opening_space():
    backend = Backend(models.BPE({"▁a": 0, "▁b": 1}, []))
    backend.decoder = decoders.Metaspace()
    tokenizer = Tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=backend))
    generation = Generation(torch.tensor([0]).numpy(), SamplingConfig(2), 0, frozenset(), None, [1, 0])
    assert [TextStream(tokenizer, generation, chat).advance(2, "length") for chat in (False, True)] == [" b a", "b a"]


def run_command(path, *settings):
    result = CliRunner().invoke(build_app(), ["generate", f"model.path={path}", "train.precision=fp32", *settings])
    assert result.exit_code == 0, result.exception
    return result.stdout


def test_the_command_prints_text_and_chat(tiny):
    greedy = "rollout.temperature=0", "rollout.max_new_tokens=5"
    assert run_command(tiny, "prompt=the dog", *greedy) == greedy_text("the dog", 5) + "\n"
    assert run_command(tiny, "prompt=hi", "system=be", *greedy) == greedy_text("s:be<eos>u:hi<eos>a:", 5) + "\n"


def test_kernels_that_cannot_run_are_a_usage_error(tiny):
    with mock.patch("mpt_kernels.backend._require_triton", side_effect=ValueError("no interpreter")):
        result = CliRunner().invoke(build_app(), ["generate", f"model.path={tiny}", "prompt=a", "kernels=triton"])
    assert isinstance(result.exception, UsageError)
    assert str(result.exception) == "kernels=triton: no interpreter"


def test_the_command_spells_out_escape_codes(tmp_path):
    vocab = ["<eos>", "a", *(f"\x1b[{index}m\x9b\r\x07\n" for index in range(2, len(VOCAB)))]
    printed = run_command(save_model(tmp_path, vocab=vocab), "prompt=a", "train.seed=0", "rollout.max_new_tokens=4")
    assert "\\x1b[" in printed
    assert printed.replace("\n", "").isprintable()


@pytest.mark.slow
def test_the_command_prints_the_same_text_once_under_torchrun(tiny):
    settings = "prompt=hi", "chat=true", "train.seed=3", "rollout.max_new_tokens=12", "train.precision=fp32"
    job = torchrun(2, "-m", "mpt", "generate", f"model.path={tiny}", "parallel.pp=2", *settings)
    assert job.returncode == 0, job.stdout
    assert job.stdout.count(run_command(tiny, *settings)) == 1


def test_an_abandoned_stream_leaves_no_copy_of_the_weights_in_use(tiny):
    streamed, fresh = (Actor.from_pretrained(tiny, dtype=torch.bfloat16) for _ in range(2))
    pieces = stream(streamed, "the", max_new_tokens=30, ignore_eos=True, seed=0)
    next(pieces)
    with torch.no_grad():
        for weight in (*streamed.model.parameters(), *fresh.model.parameters()):
            weight.mul_(2)
        assert torch.equal(*(actor.model(torch.arange(9)[None]) for actor in (streamed, fresh)))
