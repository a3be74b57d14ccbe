"""The router of a mixture of experts, which chooses each row's experts and weighs them."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpt.errors import UsageError
from mpt.models.batch import TokenBatch
from mpt.parallel.layers import zero_parameter
from mpt.parallel.layout import Layout
from mpt_kernels.backend import Backend
from mpt_kernels.routing import RoutingRule, route, weigh_experts


@dataclass(frozen=True)
class RouterSpec:
    hidden_size: int
    experts: int
    rule: RoutingRule
    bias: bool = False
    """A trained bias on the logits."""
    choice_bias: bool = False
    """An fp32 bias on the scores that changes the choice but not the weights. It never trains."""

    def __post_init__(self) -> None:
        try:
            self.rule.check_experts(self.experts)
        except ValueError as error:
            raise UsageError(f"The model's router cannot work: {error}") from None

    def build(self, layout: Layout, dtype: torch.dtype, kernels: Backend) -> "Router":
        return Router(self, layout, dtype, kernels)


def is_choice_bias(name: str) -> bool:
    """Whether a whole tensor is such a bias. It never trains, and stays fp32 in a model of any type."""
    return name.endswith(".router.choice_bias")


class Router(nn.Module):
    """Every TP rank holds the whole router, and routes the rows that it has."""

    def __init__(self, spec: RouterSpec, layout: Layout, dtype: torch.dtype, kernels: Backend) -> None:
        super().__init__()
        self.spec = spec
        self.kernels = kernels
        self.weight = zero_parameter(layout, dtype, spec.experts, spec.hidden_size)
        self.bias = zero_parameter(layout, dtype, spec.experts) if spec.bias else None
        self.choice_bias = None
        if spec.choice_bias:
            self.choice_bias = zero_parameter(layout, torch.float32, spec.experts).requires_grad_(False)

    def forward(self, x: Tensor, batch: TokenBatch, depth: int, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each row's experts and their fp32 weights, both `[len(x), top_k]`. The arguments are the feed-forward's."""
        logits = self.logits(x)
        if batch.routing:
            return batch.routing.route(self, logits, depth, rows)
        return self.route(logits)

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The router's own choice of experts, and their weights."""
        return route(logits, self.spec.rule, bias=self.choice_bias, backend=self.kernels)

    def weigh(self, logits: Tensor, indices: Tensor) -> Tensor:
        """The weights of experts that were chosen elsewhere."""
        return weigh_experts(logits, indices, self.spec.rule, backend=self.kernels)

    def probabilities(self, logits: Tensor) -> Tensor:
        """Each row's scores for all experts, scaled to a sum of 1."""
        log_scores = F.logsigmoid(logits) if self.spec.rule.scoring == "sigmoid" else logits
        return log_scores.softmax(1)

    def logits(self, x: Tensor) -> Tensor:
        """They are fp32, because 16 bits would tie many experts."""
        logits = _WideLinear.apply(x, self.weight)
        return logits if self.bias is None else logits + self.bias


class _WideLinear(torch.autograd.Function):
    """`x @ weight.T` in fp32. Autograd would keep an fp32 copy of `x`, and round the weight's gradient to 16 bits."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None)
        ctx.weight = weight
        return F.linear(x.float(), weight.float())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x,) = ctx.saved_tensors
        weight = ctx.weight
        needs_x, needs_weight = ctx.needs_input_grad
        grad_x = grad_weight = None
        if needs_x:
            grad_x = (grad @ weight.float()).to(weight.dtype)
        if needs_weight and hasattr(weight, "main_grad"):
            weight.main_grad.addmm_(grad.T, x.float())
        elif needs_weight:
            grad_weight = grad.T @ x.float()
        return grad_x, grad_weight
