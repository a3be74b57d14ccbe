"""The fused divergence, against plain autograd in fp64."""

import pytest
import torch

from mpt_kernels.head import linear, linear_divergence
from tests.kernels.backends import BACKENDS
from tests.kernels.test_head import problem

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")


def plain_divergences(logits, teacher_logits, beta):
    log_p, log_q = logits.log_softmax(-1), teacher_logits.log_softmax(-1)

    def kl(first, second):
        return (first.exp() * (first - second)).sum(-1)

    if beta in (0, 1):
        return kl(log_p, log_q) if beta else kl(log_q, log_p)
    log_m = ((1 - beta) * log_p.exp() + beta * log_q.exp()).log()
    return beta * kl(log_q, log_m) + (1 - beta) * kl(log_p, log_m)


def errors(device, backend, beta, vocab, padded, dtype=torch.float32, rows=6):
    """Relative errors of the loss, the reverse KL, the entropy and both gradients."""
    student = [each.requires_grad_() for each in problem(device, rows, 2, vocab, dtype, -50, padded)[:2]]
    teacher = problem(device, rows, 12, vocab, dtype, 30, padded)[:2]
    options = {"beta": beta, "temperature": 0.7, "vocab_size": vocab, "backend": backend}
    loss, reverse_kl, entropy = linear_divergence(*student, *teacher, **options)
    d_hidden, d_weight = torch.autograd.grad(-0.3 * loss, student)
    with torch.no_grad():
        assert linear_divergence(*student, *teacher, **options)[0] == loss

    exact = [each.detach().double().requires_grad_() for each in student]
    logits, others = (hidden.double() @ weight[:vocab].double().T / 0.7 for hidden, weight in (exact, teacher))
    wanted = plain_divergences(logits, others, beta).sum()
    exact_d_hidden, exact_d_weight = torch.autograd.grad(-0.3 * wanted, exact)
    pairs = [
        (loss, wanted),
        (reverse_kl, plain_divergences(logits, others, 1)),
        (entropy, torch.distributions.Categorical(logits=logits).entropy()),
        # The first column only sets the logits' level, so its gradient is a sum that cancels.
        (d_hidden[:, 1:], exact_d_hidden[:, 1:]),
        (d_weight, exact_d_weight),
    ]
    return [((actual - expected).norm() / expected.norm()).item() for actual, expected in pairs]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("beta", [1, 0, 0.3])
def test_values_and_gradients_equal_fp64s(device, backend, beta, monkeypatch):
    """There are two spans of rows, and padding whose logits are far above the real ones."""
    monkeypatch.setattr(linear, "CPU_CHUNK_ROWS", 4)
    monkeypatch.setattr(linear, "GPU_CHUNK_ROWS", 4)
    assert max(errors(device, backend, beta, vocab=101, padded=128)) < 2e-5


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_vocabulary_of_two_tiles(device, backend):
    assert max(errors(device, backend, 0.5, vocab=4097, padded=4099, rows=2)) < 2e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_are_close_though_logits_are_far_from_zero(device, dtype):
    assert max(errors(device, "auto", 1, vocab=3000, padded=3072, dtype=dtype)) < 0.02


def test_a_teacher_must_have_the_students_rows_and_vocabulary(device):
    student = problem(device)[:2]
    for teacher in (problem(device, rows=5)[:2], problem(device, vocab=201)[:2]):
        with pytest.raises(ValueError, match="must share rows, vocabulary"):
            linear_divergence(*student, *teacher)
