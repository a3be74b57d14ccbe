"""ColossalChat's losses and helpers, on numbers worked by hand."""

import math

import pytest
import torch

from mpt import algorithms

T = torch.tensor
LOGITS = T([[[0.5, 0.25, 0.25], [0.1, 0.1, 0.8], [0.2, 0.3, 0.5]]]).log() + 7


def test_masked_mean():
    values = T([[1.0, 2.0, math.inf], [4.0, 5.0, 6.0], [7.0, 8.0, 9.0]])
    assert algorithms.masked_mean(values, T([[1, 1, 0], [0, 0, 1], [0, 0, 0]])).tolist() == [1.5, 6, 0]


def test_language_model_loss():
    loss = algorithms.GPTLMLoss()
    assert loss(LOGITS, T([[0, 1, 2]])).item() == pytest.approx(-math.log(0.25 * 0.8) / 2, rel=1e-5)
    assert loss(LOGITS, T([[0, -100, 2]])).item() == pytest.approx(-math.log(0.8), rel=1e-5)


def test_action_log_probs():
    for count, expected in ((2, [[0.25, 0.8]]), (1, [[0.8]])):
        torch.testing.assert_close(algorithms.calc_action_log_probs(LOGITS, T([[0, 1, 2]]), count).exp(), T(expected))


def test_policy_loss():
    ratios, advantages = T([[1.5, 0.5], [1.5, 0.5]]), T([2.0, -1.0])
    log_probs = ratios.log().requires_grad_()
    # The tokens' losses are -2.4 (clipped), -1, 1.5 and 0.8 (clipped).
    loss = algorithms.PolicyLoss(0.2)(log_probs, torch.zeros(2, 2), advantages)
    assert loss.item() == pytest.approx(-1.1 / 4)
    torch.testing.assert_close(torch.autograd.grad(loss, log_probs)[0], T([[0, -0.25], [0.375, 0]]))
    masked = algorithms.PolicyLoss(0.2)(log_probs, torch.zeros(2, 2), advantages[:, None], T([[1, 1], [1, 0]]))
    assert masked.item() == pytest.approx((-1.7 + 1.5) / 2)


def test_value_loss():
    # The first is clipped to 0.4, which is 0.6 off; the second's plain error of 2 is the larger.
    loss = algorithms.ValueLoss(0.4)
    assert loss(T([1.0, -1.0]), torch.zeros(2), torch.ones(2)).item() == pytest.approx((0.18 + 2) / 2)
    assert loss(T([[1.0, -1.0]]), torch.zeros(1, 2), torch.ones(1), T([[1, 0]])).item() == pytest.approx(0.18)


@pytest.mark.parametrize("name", ["LogSigLoss", "LogExpLoss"])
def test_pairwise_losses(name):
    loss = getattr(algorithms, name)()
    assert loss(T([math.log(3), 1.0]), T([0.0, 1.0])).item() == pytest.approx(math.log(4 / 3 * 2) / 2)
    chosen = T([-1000.0, 1000.0], requires_grad=True)
    assert (value := loss(chosen, torch.zeros(2))) == 500
    assert torch.autograd.grad(value, chosen)[0].tolist() == [-0.5, 0]


def test_reward():
    # The base is twice as sure of the first token, so k3 there is 2 - 1 - ln 2.
    reward = algorithms.compute_reward(
        T([1.0]), 0.5, T([[0.25, 0.5, 0.9]]).log(), T([[0.5, 0.5, 0.1]]).log(), T([[1, 1, 0]])
    )
    assert reward.tolist() == pytest.approx([1 - 0.5 * (1 - math.log(2)) / 2])
