"""GPTModel and the roles on padded input, and packed scoring."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mpt import Actor, Critic, Layout, RewardModel, UsageError
from mpt.models import GPTConfig, GPTModel, get_base_model, get_ltor_masks_and_position_ids
from mpt.models.scoring import forward_scores, make_microbatches
from tests.models.oracle import IDS, hf_logprobs, make_samples
from tests.tiny import EOS, make_model, save_model

NEMO = GPTConfig(vocab_size=50257, num_layers=1, hidden_size=128, ffn_size=512, num_heads=2, max_positions=512)
CLOSE = {"rtol": 1e-4, "atol": 2e-5}


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return Actor.from_pretrained(save_model(tmp_path_factory.mktemp("gpt2"), "gpt2"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_model_from_a_config_alone(dtype):
    model = GPTModel(NEMO, dtype=dtype)
    assert (model.padded_vocab_size, model.num_weights) == (50304, 6702976)
    tokens, labels = torch.tensor([[31373, 11, 995]]), torch.tensor([[11, 995, 50256]])
    mask, _, positions = get_ltor_masks_and_position_ids(tokens, 50256, False, False, False)
    logits = model(tokens, positions, mask)
    assert (logits.shape, logits.dtype) == ((1, 3, 50304), dtype)
    expected = F.cross_entropy(logits[0].float(), labels[0], reduction="none")
    torch.testing.assert_close(
        model(tokens, positions, mask, labels)[0], expected, rtol=0, atol=10 * torch.finfo(dtype).eps + 1e-5
    )


def test_masks_and_positions():
    tokens = torch.tensor([[5, 9, 6, 7], [9, 9, 5, 9]])
    mask, loss_mask, positions = get_ltor_masks_and_position_ids(tokens, 9, False, False, False)
    assert (mask.dtype, loss_mask.dtype, positions.dtype) == (torch.bool, torch.float32, torch.int64)
    assert torch.equal(mask, torch.ones(1, 1, 4, 4).triu(1).bool())
    assert loss_mask.tolist() == [[1] * 4] * 2 and positions.tolist() == [[0, 1, 2, 3]] * 2
    mask, loss_mask, positions = get_ltor_masks_and_position_ids(tokens, 9, True, True, True)
    assert (~mask).int().tolist() == [
        [[[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 1, 1]]],
        [[[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 1, 1]]],
    ]
    assert loss_mask.tolist() == [[1, 0, 1, 1], [0, 0, 1, 0]] and positions.tolist() == [[0, 1, 0, 1], [0, 0, 0, 1]]


def test_resets_make_documents_independent(gpt2):
    tokens = torch.tensor([[4, 5, EOS, 6, 7, 8]])
    mask, _, positions = get_ltor_masks_and_position_ids(tokens, EOS, True, True, False)
    expected = torch.cat([make_model("gpt2")(part).logits for part in tokens.chunk(2, 1)], 1)
    torch.testing.assert_close(gpt2.model(tokens, positions, mask)[..., :101], expected, **CLOSE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((IDS[0],), "2-D"),
        ((IDS + 101,), "Token ids must be in"),
        ((IDS.repeat(1, 9),), "96 positions"),
        ((IDS, None, torch.ones(2, 3)), "does not match"),
        ((IDS, None, IDS), "only 0 and 1"),
        ((IDS, None, torch.zeros(1, 1, 11, 11).bool()), "cannot be packed"),
    ],
)
def test_bad_input(gpt2, arguments, message):
    with pytest.raises(UsageError, match=message):
        gpt2.model(*arguments)


@pytest.mark.parametrize("pads", [0, 1, 7])
def test_left_padding_shifts_nothing_and_an_eos_inside_is_attended_to(gpt2, pads):
    ids = torch.tensor([[4, EOS, 5, 6, EOS]])
    logits = gpt2(F.pad(ids, (pads, 0), value=EOS), F.pad(torch.ones_like(ids), (pads, 0)))
    torch.testing.assert_close(logits[:, pads:], make_model("gpt2")(ids).logits, **CLOSE)


def test_the_closing_eos_is_trained_on(gpt2):
    sample = replace(make_samples()[1], prompt_ids=np.array([4, EOS, 5]), completion_ids=np.array([6] * 6 + [EOS]))
    scores = forward_scores(gpt2.model, make_microbatches([sample], 64, Layout()))
    torch.testing.assert_close(torch.from_numpy(scores[:, 0]), hf_logprobs(make_model("gpt2"), [sample]), **CLOSE)


@pytest.mark.parametrize("family", ["gpt2", "bloom", "opt", "llama"])
def test_roles_take_any_mask(tmp_path, family):
    lm, classifier = make_model(family), make_model(family, labels=1)
    lm.save_pretrained(tmp_path / "lm")
    classifier.save_pretrained(tmp_path / "classifier")
    mask = torch.tensor([[0, 1, 1, 0, 0, 1, 0, 1, 1, 0, 0], [1, 0, 1, 1, 1, 1, 1, 1, 0, 0, 1]])
    actor = Actor.from_pretrained(tmp_path / "lm")
    assert isinstance(get_base_model(actor), GPTModel)
    logits = actor(IDS, mask)
    values, rewards = (role.from_pretrained(tmp_path / "classifier")(IDS, mask) for role in (Critic, RewardModel))
    assert (logits.shape, values.shape, rewards.shape) == ((2, 11, 101), (2, 11), (2,))
    for row, kept in enumerate(mask.bool()):
        ids = IDS[row, kept][None]
        expected = classifier.score(classifier.base_model(ids).last_hidden_state)[0, :, 0]
        torch.testing.assert_close(logits[row, kept], lm(ids).logits[0], **CLOSE)
        torch.testing.assert_close((values[row, kept], rewards[row]), (expected, expected[-1]), **CLOSE)
    assert not Critic.from_pretrained(tmp_path / "lm")(IDS).any()


def test_packed_samples_do_not_leak(gpt2):
    samples = make_samples()
    before = forward_scores(gpt2.model, make_microbatches(samples, 4096, Layout()))[:, 0]
    samples[1].completion_ids = (samples[1].completion_ids + 1) % 101
    after = forward_scores(gpt2.model, make_microbatches(samples, 4096, Layout()))[:, 0]
    assert np.flatnonzero(before != after).tolist() == list(range(1, 8))


def test_the_rotary_table_stays_exact_in_bf16():
    frequencies = tuple(10000 ** (-pair / 32) for pair in range(32))
    config = replace(NEMO, vocab_size=10, max_positions=4096, rotary_frequencies=frequencies)
    angles = 4095 * np.array(frequencies)
    table = GPTModel(config, dtype=torch.bfloat16).bfloat16().rotary
    assert np.abs(table[4095].numpy() - np.concatenate((np.cos(angles), np.sin(angles)))).max() <= 2**-25


def test_an_impossible_split_names_those_that_work():
    with pytest.raises(UsageError, match=r"would work: 1, 2, 4, 12\."):
        GPTConfig(50257, 1, 96, 512, num_heads=12, max_positions=512, num_kv_heads=4).check_tp(3)
