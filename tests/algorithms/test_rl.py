"""Advantages, losses and controllers, on numbers worked out by hand."""

import math
import statistics

import numpy as np
import pytest
import torch

from mpt.algorithms.advantages import AdvantageInput, gae, grpo, reinforce_pp, rloo, token_rewards, whiten
from mpt.algorithms.controllers import RunningMoments, adapt_kl_coef
from mpt.algorithms.losses import LossInput, gspo_loss, kl_estimate, ppo_loss, value_errors


def advantage_input(scores, mask, groups, values=None):
    scores, mask = torch.tensor(scores), torch.tensor(mask, dtype=torch.bool)
    values = torch.zeros(mask.shape) if values is None else torch.tensor(values)
    rewards = token_rewards(scores, torch.zeros(mask.shape), mask)
    return AdvantageInput(rewards, scores, values, mask, torch.tensor(groups), lambda total: total)


def loss_input(logprobs, advantages, **fields):
    zeros = torch.zeros_like(logprobs)
    defaults = {"entropy": zeros, "old_logprobs": zeros, "sampler_logprobs": zeros, "ref_logprobs": None, "kl_coef": 0}
    counts = {"lengths": zeros + zeros.shape[1], "token_count": zeros.numel(), "sample_count": len(zeros)}
    return LossInput(logprobs, advantages=torch.tensor(advantages), mask=zeros == 0, **defaults | counts | fields)


def test_gae_steps_over_masked_spans():
    batch = advantage_input([4.0], [[1, 0, 0, 1, 0]], [0], values=[[1.0, 0, 0, 2, 0]])
    advantages, returns = gae(batch, gamma=0.5, lam=0.5)
    assert advantages.tolist() == [[0.5 * 2 - 1 + 0.25 * 2, 0, 0, 2, 0]]
    assert returns.tolist() == [[1.5, 0, 0, 4, 0]]


def test_group_estimators_go_by_id_and_not_by_order():
    batch = advantage_input([1.0, 0.1, 3.0, 0.1, 5.0, 0.1, 7.0], [[1]] * 7, [9, 2, 9, 2, 9, 2, 4])
    assert grpo(batch, scale=False)[0][:, 0].tolist() == [-2, 0, 0, 0, 2, 0, 0]
    assert grpo(batch)[0][:, 0].tolist() == pytest.approx([-2 / 2.0001, 0, 0, 0, 2 / 2.0001, 0, 0], rel=1e-6, abs=0)
    assert rloo(batch)[0][:, 0].tolist() == [-3, 0, 0, 0, 3, 0, 0]


def test_reinforce_pp():
    batch = advantage_input([2.0, 6.0], [[1, 1], [1, 0]], [0, 0])
    advantages, returns = reinforce_pp(batch, gamma=0.5)
    assert returns.tolist() == [[1, 2], [6, 0]]
    torch.testing.assert_close(advantages, torch.tensor([[-2, -1], [3, 0]]) / math.sqrt(14 / 3))
    assert reinforce_pp(batch, group_baseline=True)[1].tolist() == [[-2, -2], [2, 0]]


def test_whitening_counts_other_ranks_tokens():
    elsewhere = torch.tensor([2, 3 + 5, 9 + 25], dtype=torch.float64)
    result = whiten(torch.tensor([1.0, 99]), torch.tensor([True, False]), lambda own: own + elsewhere)
    assert result.tolist() == pytest.approx([-2 / math.sqrt(8 / 3), 0])


def test_the_surrogate_stops_pushing_only_in_the_advantages_direction():
    logprobs = torch.tensor([[1.5, 1.5, 0.5, 0.5]]).log().requires_grad_()
    loss, metrics = ppo_loss(loss_input(logprobs, [[1.0, -1, 1, -1]]), clip=0.2, clip_high=0.3)
    loss.backward()
    assert loss.item() == pytest.approx((-1.3 + 1.5 - 0.5 + 0.8) / 4)
    assert logprobs.grad[0].tolist() == pytest.approx([0, 1.5 / 4, -0.5 / 4, 0])
    assert metrics["clip_fraction"] == 1


def test_stale_tokens_are_clipped_against_the_recent_policy_and_weighted_by_its_ratio_to_the_sampler():
    logprobs = torch.tensor([[1.1, 1.1]]).log().requires_grad_()
    loss, metrics = ppo_loss(loss_input(logprobs, [[1.0, 1]], sampler_logprobs=torch.tensor([[0.5, 0.01]]).log()))
    assert loss.item() == pytest.approx(-1.1 * (2 + 5) / 2)
    assert metrics["clip_fraction"] == 0


def test_gspo_clips_the_geometric_mean():
    logprobs = torch.tensor([[4.0, 0.25], [4.0, 1.0]]).log()
    loss, _ = gspo_loss(loss_input(logprobs, [[1.0, 1], [1, 1]]), clip=0.1, clip_high=0.1)
    assert loss.item() == pytest.approx(-(1 + 1.1) / 2)


@pytest.mark.parametrize("loss_function", [ppo_loss, gspo_loss])
def test_huge_log_ratios_stay_finite(loss_function):
    logprobs = torch.tensor([[200.0], [-200], [200], [-200]], requires_grad=True)
    batch = loss_input(logprobs, [[1.0], [1], [-1], [-1]], ref_logprobs=torch.zeros(4, 1), kl_coef=0.1)
    loss, _ = loss_function(batch)
    loss.backward()
    assert loss.isfinite()
    assert logprobs.grad.isfinite().all()


def test_k3_averages_to_the_kl():
    p, q = torch.tensor([0.7, 0.2, 0.1]), torch.tensor([0.3, 0.3, 0.4])
    torch.testing.assert_close((p * kl_estimate(p.log(), q.log())).sum(), (p * (p / q).log()).sum())


def test_the_value_loss_takes_the_larger_error():
    errors = value_errors(torch.tensor([1.0, -1.0]), torch.zeros(2), torch.ones(2), clip=0.2)
    assert errors.tolist() == pytest.approx([0.8**2 / 2, 2])


def test_the_kl_controller():
    assert adapt_kl_coef(0.1, kl=6.6, target=6, samples=100, horizon=1000) == pytest.approx(0.101)
    assert adapt_kl_coef(0.1, kl=0, target=6, samples=100, horizon=1000) == pytest.approx(0.098)
    assert adapt_kl_coef(0.1, kl=0, target=6, samples=10**6, horizon=1000) > 0


def test_running_moments():
    values, moments = np.random.default_rng(0).normal(1e6, 3, 50).tolist(), RunningMoments()
    moments.update([values[0]])
    assert moments.deviation == 1
    moments.update(values[1:])
    assert moments.deviation == pytest.approx(statistics.stdev(values))
