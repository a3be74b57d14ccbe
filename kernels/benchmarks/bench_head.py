"""The head under PPO's clipped loss, both passes, in bf16."""

import atexit
import functools
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from harness import Case, Run, Settings
from torch import Tensor

from mpt_kernels.head import linear_logprobs, linear_token_loss

Logprobs = Callable[[Tensor, Tensor, Tensor], Tensor]
CLIP = 0.2


class Problem:
    def __init__(self, rows: int, width: int, vocab: int, device: torch.device) -> None:
        self.hidden = torch.randn(rows, width, device=device).bfloat16().requires_grad_()
        self.weight = (torch.randn(vocab, width, device=device) * width**-0.5).bfloat16().requires_grad_()
        self.targets = torch.randint(vocab, (rows,), device=device)
        self.advantages = torch.randn(rows, device=device)
        # Ratios lie well inside or well outside the clip range, so that rounding moves none across its edge.
        with torch.no_grad():
            self.old = _eager(self.hidden, self.weight, self.targets) + 0.5 * torch.randint_like(self.targets, -1, 2)

    def loss(self, logprobs: Tensor, entropy: Tensor | None = None, rows: slice = slice(None)) -> Tensor:
        ratio, advantages = (logprobs - self.old[rows]).exp(), self.advantages[rows]
        return -torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).sum() / len(self.old)

    def gradients(self, logprobs_of: Logprobs, dtype: torch.dtype = torch.bfloat16) -> tuple[Tensor, ...]:
        inputs = self.hidden.to(dtype), self.weight.to(dtype)
        return torch.autograd.grad(self.loss(logprobs_of(*inputs, self.targets)), inputs)

    def through(self, make: Callable[[], Logprobs]) -> Callable[[], Run]:
        return lambda: functools.partial(self.gradients, make())


def cases(settings: Settings) -> Iterator[Case]:
    full_size = (8192, 4096, 131072) if settings.device.type == "cuda" else (512, 768, 50304)
    rows, width, vocab = (64, 64, 2560) if settings.toy else full_size
    problem = Problem(rows, width, vocab, settings.device)
    yield Case(
        f"head with PPO loss, {rows} x {width} x {vocab}",
        {
            "mpt, into main_grad": functools.partial(_token_loss, problem, main_grad=True),
            "mpt": functools.partial(_token_loss, problem, main_grad=False),
            "mpt, recomputing": problem.through(lambda: lambda *args: linear_logprobs(*args, entropy=False)[0]),
            "three bare matmuls": functools.partial(_bare_matmuls, problem),
            "torch": problem.through(lambda: _eager),
            "torch, compiled": problem.through(lambda: _compiled(settings)),
            "TRL": problem.through(_trl),
            "Liger": problem.through(_liger),
            "Liger, cross-entropy alone": functools.partial(_liger_cross_entropy, problem, settings),
            "megatron-core": problem.through(lambda: _megatron(settings)),
        },
        expected=lambda: problem.gradients(_eager, torch.float32),
        tolerance=0.02,
        flops=6 * rows * width * vocab,
    )


def _token_loss(problem: Problem, main_grad: bool) -> Run:
    weight = problem.weight.detach().requires_grad_()
    weight.main_grad = torch.zeros_like(weight, dtype=torch.float32) if main_grad else None

    def run() -> tuple[Tensor, Tensor]:
        loss = linear_token_loss(problem.hidden, weight, problem.targets, problem.loss)[0]
        d_hidden, d_weight = torch.autograd.grad(loss, (problem.hidden, weight), allow_unused=True)
        return d_hidden, weight.main_grad if main_grad else d_weight

    return run


def _bare_matmuls(problem: Problem) -> Run:
    hidden, weight = problem.hidden.detach(), problem.weight.detach()
    logits, d_hidden, d_weight = hidden @ weight.T, torch.empty_like(hidden), torch.empty_like(weight)

    def run() -> None:
        torch.mm(hidden, weight.T, out=logits)
        torch.mm(logits, weight, out=d_hidden)
        torch.mm(logits.T, hidden, out=d_weight)

    return run


def _eager(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return -torch.nn.functional.cross_entropy((hidden @ weight.T).float(), targets, reduction="none")


def _compiled(settings: Settings) -> Logprobs:
    settings.require_compiled()
    return torch.compile(_eager)


def _trl() -> Logprobs:
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction

    # No bias, temperature 1, the vocabulary chunk that TRL's trainers use, no cap or scale, and no further outputs.
    return lambda hidden, weight, targets: ChunkedLogProbFunction.apply(
        hidden, weight, None, targets, 1.0, 32768, None, 1.0, (), None, None, None
    )[0]


def _liger() -> Logprobs:
    """Liger's head for per-token weights. It picks its CuTe kernels on an H100, and chunked torch elsewhere."""
    from liger_kernel.ops.fused_linear_scaled_cross_entropy import LigerFusedLinearScaledCrossEntropyFunction

    return lambda *args: -LigerFusedLinearScaledCrossEntropyFunction.apply(*args)


def _liger_cross_entropy(problem: Problem, settings: Settings) -> Run:
    """Its three-matmul head, in chunks as large as mpt's. That has no PPO loss, and rounds logits to 16 bits."""
    settings.require_cuda()
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction

    defaults = (None, None, -100, 0.0, 0.0, "mean", None, False, torch.float32, False, False, False, None, None)
    chunk_factor = 8

    def run() -> None:
        inputs = problem.hidden, problem.weight
        loss = LigerFusedLinearCrossEntropyFunction.apply(*inputs, problem.targets, *defaults, chunk_factor)[0]
        torch.autograd.grad(loss, inputs)

    return run


def _megatron(settings: Settings) -> Logprobs:
    settings.require_compiled()  # Its fused cross-entropy is built on torch.compile.
    from megatron.core.fusions.fused_cross_entropy import fused_vocab_parallel_cross_entropy

    if not dist.is_initialized():
        backend = "nccl" if settings.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(dist.destroy_process_group)
    return lambda hidden, weight, targets: (
        -fused_vocab_parallel_cross_entropy((hidden @ weight.T)[:, None], targets[:, None], dist.group.WORLD)[:, 0]
    )
