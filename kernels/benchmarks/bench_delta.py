"""The gated delta rule against fla-core and transformers, and the convolution against torch's.

The peers cannot share a prompt, so they get a copy of it for each sample. Only the samples' rows are compared.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from harness import Case, Run, Settings, Unavailable
from torch import Tensor

from mpt_kernels import AttentionPlan, DeltaGates, RecurrentPlan, causal_conv, delta_rule, delta_rule_step

WIDTH = 4


class Heads(NamedTuple):
    keys: int
    values: int
    size: int


def cases(settings: Settings) -> Iterator[Case]:
    if settings.toy:
        heads, samples, length, batch = Heads(1, 2, 16), 2, 8, 2
    elif settings.device.type == "cuda":
        heads, samples, length, batch = Heads(16, 32, 128), 8, 1024, 256  # This is Qwen3.5-9B.
    else:
        heads, samples, length, batch = Heads(2, 4, 128), 4, 512, 32
    yield _rule(heads, 0, samples, length, False, settings)
    yield _rule(heads, 0, samples, length, True, settings)
    yield _rule(heads, length, samples, length // 4, True, settings)
    yield _decode(heads, batch, settings)
    yield _convolution((2 * heads.keys + heads.values) * heads.size, samples, length, settings)


def _operands(heads: Heads, rows: int, settings: Settings) -> tuple[list[Tensor], Tensor, Tensor]:
    """q, k, v and the two gates of each row, then `A_log` and `dt_bias`."""
    randn = functools.partial(torch.randn, device=settings.device, dtype=torch.bfloat16)
    qkv = [randn(rows, count, heads.size) for count in (heads.keys, heads.keys, heads.values)]
    a_log = torch.linspace(-5, 0, heads.values, device=settings.device)
    return [*qkv, *randn(2, rows, heads.values)], a_log, randn(heads.values).float()


def _with_fla(name: str, a_log: Tensor, dt_bias: Tensor, settings: Settings) -> Callable[..., tuple[Tensor, Tensor]]:
    settings.require_cuda()
    settings.require_compiled()  # Its autotuning takes as long as a compiled peer's set-up.
    from fla.ops import gated_delta_rule

    fused = dict.fromkeys(("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True)
    return functools.partial(getattr(gated_delta_rule, name), A_log=a_log, dt_bias=dt_bias, **fused)


def _with_transformers(name: str, a_log: Tensor, dt_bias: Tensor) -> Callable[..., tuple[Tensor, Tensor]]:
    from transformers.models.qwen3_5 import modeling_qwen3_5

    # This is plain torch, unless fla is installed and there is a GPU.
    function = getattr(modeling_qwen3_5, name)

    def rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: object) -> tuple[Tensor, Tensor]:
        log_decay = -a_log.exp() * F.softplus(g.float() + dt_bias)
        return function(q, k, v, log_decay, beta.sigmoid(), use_qk_l2norm_in_kernel=True, **options)

    return rule


def _rule(heads: Heads, prompt: int, samples: int, length: int, backward: bool, settings: Settings) -> Case:
    rows = prompt + samples * length
    end = np.repeat([rows, *range(prompt + length, rows + 1, length)], [prompt] + [length] * samples)
    plan = RecurrentPlan(AttentionPlan(end, np.zeros_like(end), settings.device), WIDTH)
    operands, a_log, dt_bias = _operands(heads, rows, settings)
    grad = torch.randn_like(operands[2][prompt:])

    def ours(backend: str = "auto", dtype: torch.dtype = torch.bfloat16) -> Run:
        leaves = [x.detach().to(dtype).requires_grad_(backward) for x in operands]

        def run() -> tuple[Tensor, ...]:
            out = delta_rule(*leaves[:3], DeltaGates(*leaves[3:], a_log, dt_bias), plan, backend=backend)[prompt:]
            if not backward:
                return (out,)
            return out, torch.autograd.grad(out, leaves, grad.to(dtype))[1][prompt:].unflatten(0, (samples, length))

        return run

    def peer(rule: Callable[..., tuple[Tensor, Tensor]]) -> Run:
        copies = [torch.stack([torch.cat((x[:prompt], own)) for own in x[prompt:].split(length)]) for x in operands]
        q, k, v, g, beta = leaves = [x.requires_grad_(backward) for x in copies]

        def run() -> tuple[Tensor, ...]:
            out = rule(q, k, v, g=g, beta=beta)[0][:, prompt:].flatten(0, 1)
            if not backward:
                return (out,)
            return out, torch.autograd.grad(out, leaves, grad)[1][:, prompt:]

        try:
            run()
        except RuntimeError as error:
            # On Hopper, fla's backward pass refuses the Triton releases that miscompile it.
            if "upgrade Triton" in str(error):
                raise Unavailable("needs a newer Triton on this GPU") from error
            raise
        return run

    contenders = {
        "mpt": ours,
        "fla-core": lambda: peer(_with_fla("chunk_gated_delta_rule", a_log, dt_bias, settings)),
        "transformers": lambda: peer(_with_transformers("torch_chunk_gated_delta_rule", a_log, dt_bias)),
    }
    passes = 3 if backward else 1
    return Case(
        f"delta rule, prompt of {prompt} + {samples} x {length}, {heads.values} heads of {heads.size}, "
        f"{'both passes' if backward else 'forward'}",
        contenders,
        expected=lambda: ours("torch", torch.float32)(),
        tolerance=2**-6,
        flops=passes * 6 * rows * heads.values * heads.size**2,
        bytes_moved=passes * (sum(x.nbytes for x in operands) + operands[2].nbytes),
    )


def _decode(heads: Heads, batch: int, settings: Settings) -> Case:
    operands, a_log, dt_bias = _operands(heads, batch, settings)
    states = torch.randn(batch, heads.values, heads.size, heads.size, device=settings.device)
    slots = torch.arange(batch, device=settings.device)

    def ours() -> Run:
        gates = DeltaGates(*operands[3:], a_log, dt_bias)
        return functools.partial(delta_rule_step, *operands[:3], gates, states.clone(), slots)

    def peer(rule: Callable[..., tuple[Tensor, Tensor]]) -> Run:
        q, k, v, g, beta = (x[:, None] for x in operands)
        return lambda: rule(q, k, v, g=g, beta=beta, initial_state=states, output_final_state=True)[0][:, 0]

    theirs = functools.partial(_with_transformers, "torch_recurrent_gated_delta_rule", a_log, dt_bias)
    contenders = {
        "mpt": ours,
        "fla-core": lambda: peer(_with_fla("fused_recurrent_gated_delta_rule", a_log, dt_bias, settings)),
        "transformers": lambda: peer(theirs()),
    }
    name = f"delta rule, decoding {batch} rows, {heads.values} heads of {heads.size}"
    return Case(name, contenders, lambda: peer(theirs())(), tolerance=2**-6, bytes_moved=2 * states.nbytes)


def _convolution(channels: int, samples: int, length: int, settings: Settings) -> Case:
    x, grad = torch.randn(2, samples * length, channels, device=settings.device, dtype=torch.bfloat16)
    weight = torch.randn(channels, WIDTH, device=settings.device, dtype=torch.bfloat16)
    plan = RecurrentPlan(AttentionPlan.from_lengths([length] * samples, settings.device), WIDTH)

    def in_torch(x: Tensor, weight: Tensor) -> Tensor:
        total = F.conv1d(x.view(samples, length, -1).mT, weight[:, None], padding=WIDTH - 1, groups=channels)
        return F.silu(total[..., :length]).mT.flatten(0, 1)

    def timed(convolve: Callable[[Tensor, Tensor], Tensor], dtype: torch.dtype = torch.bfloat16) -> Run:
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in (x, weight)]

        def run() -> tuple[Tensor, ...]:
            out = convolve(*leaves)
            return out, torch.autograd.grad(out, leaves, grad.to(dtype))[0]

        return run

    return Case(
        f"causal convolution, {samples} x {length} x {channels}, both passes",
        {"mpt": lambda: timed(functools.partial(causal_conv, plan=plan)), "torch": lambda: timed(in_torch)},
        expected=lambda: timed(in_torch, torch.float32)(),
        tolerance=2**-6,
        bytes_moved=5 * x.nbytes,
    )
