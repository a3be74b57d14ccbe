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
    """Each matmul takes a second or more to compile, so the two models share the options out between them."""
    if model.name == "qwen3-30b-a3b":
        _train_and_decode(model, experts=128)
    else:
        _train_with_options(model, experts=32)


def _train_and_decode(model: ModelShape, experts: int) -> None:
    gate_up = ExpertLinear(model.empty(experts * 2 * model.intermediate, model.hidden, requires_grad=True))
    down = ExpertLinear(model.empty(experts * model.hidden, model.intermediate, requires_grad=True))

    def layer(tokens: int) -> torch.Tensor:
        logits = model.empty(tokens, experts, dtype=torch.float32, requires_grad=True)
        routes = route(logits, RoutingRule(8), backend="triton")
        return expert_mlp(model.empty(tokens, model.hidden), *routes, gate_up, down, backend="triton")

    layer(4096).sum().backward()
    with torch.no_grad():
        layer(64)


def _train_with_options(model: ModelShape, experts: int, tokens: int = 4096, rank: int = 16) -> None:
    """Biases, LoRA and the clamp need the most registers. The routing rule is GLM's, which has the most steps."""
    logits = model.empty(tokens, experts, dtype=torch.float32)
    routes = route(logits, RoutingRule(4, "sigmoid", groups=4, top_groups=2), bias=logits[0], backend="triton")
    rows = experts * 2 * model.intermediate
    factors = model.empty(experts * rank, model.hidden), model.empty(rows, rank)
    gate_up = ExpertLinear(model.empty(rows, model.hidden), model.empty(rows), *factors, 2.0)
    rows = experts * model.hidden
    down = ExpertLinear(model.empty(rows, model.intermediate), model.empty(rows, requires_grad=True))
    x = model.empty(tokens, model.hidden)
    expert_mlp(x, *routes, gate_up, down, activation=ClampedGLU(), backend="triton").sum().backward()
