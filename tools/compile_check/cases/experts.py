"""Routing and the experts, at the shapes of mixtures of experts instead of the dense models'."""

import torch

from mpt_kernels.experts import ClampedGLU, ExpertLinear, expert_mlp
from mpt_kernels.routing import RoutingRule, route
from tools.compile_check.cases import ModelShape

MODELS = (
    ModelShape("qwen3-30b-a3b", 2048, 32, 4, 128, 768, 151936, torch.bfloat16),
    ModelShape("gpt-oss-20b", 2880, 64, 8, 64, 2880, 201088, torch.bfloat16),
)


def run(model: ModelShape) -> None:
    """Each matmul takes seconds to compile, so the two models share the options out between them."""
    if model.name == "qwen3-30b-a3b":
        _layer(model, 4096, 128, RoutingRule(8)).sum().backward()
        with torch.no_grad():
            _layer(model, 64, 128, RoutingRule(8))
        logits = model.empty(64, 160, dtype=torch.float32)
        route(logits, RoutingRule(8, "sigmoid", groups=8, top_groups=4), bias=logits[0], backend="triton")
    else:
        _layer(model, 4096, 32, RoutingRule(4), rank=16, activation=ClampedGLU()).sum().backward()


def _layer(
    model: ModelShape, tokens: int, experts: int, rule: RoutingRule, rank: int = 0, activation: ClampedGLU | None = None
) -> torch.Tensor:
    def leaf(*shape: int) -> torch.Tensor:
        return model.empty(*shape, requires_grad=True)

    def linear(outputs: int, inputs: int) -> ExpertLinear:
        """With a rank, the layer has a frozen weight, a bias and LoRA."""
        if not rank:
            return ExpertLinear(leaf(experts * outputs, inputs))
        factors = leaf(experts * rank, inputs), leaf(experts * outputs, rank)
        return ExpertLinear(model.empty(experts * outputs, inputs), leaf(experts * outputs), *factors, 2.0)

    indices, weights = route(leaf(tokens, experts).float(), rule, backend="triton")
    layers = linear(2 * model.intermediate, model.hidden), linear(model.hidden, model.intermediate)
    return expert_mlp(leaf(tokens, model.hidden), indices, weights, *layers, activation=activation, backend="triton")
