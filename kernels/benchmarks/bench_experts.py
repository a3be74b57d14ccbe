"""A layer's experts against Liger and transformers on `grouped_mm`: both passes in training, forward in decoding."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from harness import Case, Run, Settings
from torch import Tensor

from mpt_kernels import ExpertLinear, RoutingRule, expert_mlp, route

# A layer maps x, the indices and the weights to its result.
Layer = Callable[[Tensor, Tensor, Tensor], Tensor]


class Shape(NamedTuple):
    hidden: int
    intermediate: int
    experts: int
    top_k: int


def cases(settings: Settings) -> Iterator[Case]:
    if settings.toy:
        trained = decoded = Shape(32, 16, 4, 2)
        tokens, batch = 16, 2
    elif settings.device.type == "cuda":
        trained, tokens = Shape(4096, 512, 128, 8), 32768
        decoded, batch = Shape(2048, 768, 128, 8), 64  # This is Qwen3-30B-A3B.
    else:
        trained = decoded = Shape(512, 256, 32, 4)
        tokens, batch = 1024, 32
    yield _case(trained, tokens, True, settings)
    yield _case(decoded, batch, False, settings)
    yield _routing_case(trained, tokens, settings)
    yield _routing_case(decoded, batch, settings)


def _routing_case(shape: Shape, tokens: int, settings: Settings) -> Case:
    """Both sides list a token's experts best first, so a wrong choice shows in the weights."""
    logits = torch.randn(tokens, shape.experts, device=settings.device)

    def plain() -> Tensor:
        chosen = logits.softmax(1).topk(shape.top_k).values
        return chosen / chosen.sum(1, keepdim=True)

    return Case(
        f"routing, {tokens} tokens, top {shape.top_k} of {shape.experts}, forward",
        {"mpt": lambda: lambda: route(logits, RoutingRule(shape.top_k))[1], "torch": lambda: plain},
        expected=plain,
        tolerance=1e-5,
        bytes_moved=logits.nbytes,
    )


def _case(shape: Shape, tokens: int, backward: bool, settings: Settings) -> Case:
    hidden, intermediate, experts, top_k = shape
    randn = functools.partial(torch.randn, device=settings.device, dtype=torch.bfloat16)
    x, grad = randn(2, tokens, hidden)
    gate_up = randn(experts, 2 * intermediate, hidden).mul_(hidden**-0.5)
    down = randn(experts, hidden, intermediate).mul_(intermediate**-0.5)
    indices, weights = route(randn(tokens, experts, dtype=torch.float32), RoutingRule(top_k))

    def timed(layer: Layer, parameters: tuple[Tensor, ...], dtype: torch.dtype = torch.bfloat16) -> Run:
        """Every gradient is computed, but those of the experts are left out of the check: `main_grad` keeps growing."""
        inputs = [tensor.detach().requires_grad_(backward) for tensor in (x.to(dtype), weights)]

        def run() -> tuple[Tensor, ...]:
            with torch.set_grad_enabled(backward):
                out = layer(inputs[0], indices, inputs[1])
            if not backward:
                return (out,)
            return out, *torch.autograd.grad(out, (*inputs, *parameters), grad.to(dtype), allow_unused=True)[:2]

        return run

    def ours(main_grad: bool) -> Run:
        parameters = tuple(tensor.flatten(0, 1).detach().requires_grad_() for tensor in (gate_up, down))
        if main_grad:
            for parameter in parameters:
                parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
        linears = [ExpertLinear(parameter) for parameter in parameters]
        return timed(lambda *inputs: expert_mlp(*inputs, *linears), parameters)

    def liger() -> Run:
        settings.require_cuda()
        settings.require_compiled()  # Its autotuning takes as long as a compiled peer's set-up.
        from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

        parameters = tuple(tensor.detach().requires_grad_() for tensor in (gate_up, down))
        return timed(lambda x, *routes: LigerFusedMoEFunction.apply(x, *parameters, *routes), parameters)

    def with_transformers(implementation: str, dtype: torch.dtype) -> Run:
        from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

        config = Qwen3MoeConfig(hidden_size=hidden, moe_intermediate_size=intermediate, num_experts=experts)
        config._experts_implementation = implementation
        with torch.device("meta"):
            module = Qwen3MoeExperts(config)
        module.load_state_dict({"gate_up_proj": gate_up.to(dtype), "down_proj": down.to(dtype)}, assign=True)
        # The eager loop only gives the expected result. It would fill a whole weight gradient for each expert.
        module.requires_grad_(implementation != "eager")
        parameters = tuple(parameter for parameter in module.parameters() if parameter.requires_grad)
        return timed(lambda x, indices, weights: module(x, indices.long(), weights.to(dtype)), parameters, dtype)

    contenders = {"mpt, into main_grad": functools.partial(ours, True)} if backward else {}
    contenders["mpt"] = functools.partial(ours, False)
    contenders["Liger"] = liger
    contenders["transformers, grouped_mm"] = functools.partial(with_transformers, "grouped_mm", torch.bfloat16)
    passes = 3 if backward else 1
    expert_bytes = gate_up[0].nbytes + down[0].nbytes
    return Case(
        f"experts, {tokens} x {hidden}, top {top_k} of {experts} x {intermediate}, "
        f"{'both passes' if backward else 'forward'}",
        contenders,
        expected=lambda: with_transformers("eager", torch.float32)(),
        tolerance=2**-6,
        flops=passes * 6 * indices.numel() * hidden * intermediate,
        bytes_moved=passes * (len(indices.unique()) * expert_bytes + 2 * x.nbytes),
    )
