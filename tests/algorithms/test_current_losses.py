"""What TRL's trainer cannot show of CISPO, SAPO, Dr. GRPO and GDPO: their edges."""

from dataclasses import replace

import pytest
import torch

from mpt import GRPOConfig, UsageError, load_config
from mpt.algorithms.advantages import AdvantageInput, Term, gdpo
from mpt.algorithms.choice import choose_function
from mpt.algorithms.losses import LOSSES, LossInput
from mpt.algorithms.rounding import has_narrow_clip


def chosen(name, **arguments):
    config = load_config(None, {"algorithm.loss": name, "algorithm.loss_args": arguments}, GRPOConfig)
    return choose_function("algorithm.loss", name, config.loss_arguments, LOSSES)


@pytest.mark.parametrize("name", ["cispo", "sapo", "dr_grpo"])
def test_extreme_ratios_stay_finite_and_no_advantage_gives_no_gradient(name):
    logprobs = torch.tensor([[0.0, -200.0, -1.0]] * 3, requires_grad=True)
    others = torch.tensor([[-200.0, 0.0, -1.1]] * 3)
    advantages = torch.tensor([[1.0], [-1.0], [0.0]]).expand(3, 3)
    ones = torch.ones(3, 3)
    batch = LossInput(logprobs, ones, others, others, others, advantages, ones.bool(), 3 * ones, 0.0, 9, 3)
    (gradient,) = torch.autograd.grad(chosen(name)(batch)[0], logprobs)
    assert gradient[0, 2] < 0 < gradient[1, 2] and not gradient[2].any()
    loss, _ = chosen(name)(replace(batch, kl_coef=0.1))
    assert loss.isfinite() and torch.autograd.grad(loss, logprobs)[0].isfinite().all()
    assert not has_narrow_clip(chosen(name), "bf16")


@pytest.mark.parametrize(("name", "argument"), [("sapo", "temperature_neg"), ("dr_grpo", "length")])
def test_a_divisor_of_zero_is_refused(name, argument):
    with pytest.raises(UsageError, match=f"{argument} must be above 0"):
        chosen(name, **{argument: 0})


def gdpo_of(groups, *terms):
    size = len(groups)
    mask = torch.ones(size, 1, dtype=torch.bool)
    weights = torch.ones(size, dtype=torch.float64)
    named = {str(number): Term(weights.new_tensor(values), weights) for number, values in enumerate(terms)}
    zeros = torch.zeros(size, 1)
    batch = AdvantageInput(zeros, zeros[:, 0], zeros, mask, torch.tensor(groups), lambda total: total, named)
    return gdpo(batch)[0][:, 0].tolist()


def test_gdpo_gives_exact_zeros_to_ties_and_to_terms_that_cancel():
    advantages = gdpo_of([0, 0, 0, 1, 1, 1], [0.3, 0.1 + 0.2, 0.3, 0.1, 0.7, 0.2])
    assert advantages[:3] == [0, 0, 0] and advantages[4] > 1
    assert gdpo_of([0, 0, 0], [0.1, 0.7, 0.3], [0.9, 0.3, 0.7]) == [0, 0, 0]
    assert gdpo_of([]) == []
