"""The router of a mixture of experts, from its fp32 logits `[tokens, experts]` onwards.

Choosing experts is separate from weighing them, so that recorded choices can be replayed while the router learns.
"""

import torch
from torch import Tensor

from mpt_kernels.backend import resolve_backend
from mpt_kernels.routing import reference
from mpt_kernels.routing.rule import RoutingRule

__all__ = ["RoutingRule", "choose_experts", "route", "weigh_experts"]


def route(
    logits: Tensor, rule: RoutingRule, *, bias: Tensor | None = None, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """The results of `choose_experts` and of `weigh_experts`, in one launch."""
    _check_logits(logits, rule)
    if bias is not None:
        if rule.scoring != "sigmoid":
            raise ValueError("A bias on the choice needs sigmoid scoring. Add a router's own bias to its logits.")
        if bias.shape != logits.shape[1:] or bias.dtype != torch.float32:
            raise ValueError(f"The bias must be float32 [{logits.shape[1]}], not {bias.dtype} {list(bias.shape)}.")
    if resolve_backend(backend, logits.device) == "torch":
        indices = reference.choose(logits.detach(), rule, bias)
        return indices, reference.weigh(logits, indices, rule)
    from mpt_kernels.routing import kernel

    return kernel.route(logits, rule, bias, None)


def choose_experts(logits: Tensor, rule: RoutingRule, *, bias: Tensor | None = None, backend: str = "auto") -> Tensor:
    """Each token's experts as int32 `[tokens, top_k]`, best first. Ties go to the lower index.

    `bias` (fp32 `[experts]`) is added to the sigmoid scores for the choice, and does not change the weights. A token's
    experts are distinct and valid even if its logits are not finite.
    """
    return route(logits.detach(), rule, bias=bias, backend=backend)[0]


def weigh_experts(logits: Tensor, indices: Tensor, rule: RoutingRule, *, backend: str = "auto") -> Tensor:
    """The fp32 weights `[tokens, top_k]` of any given experts, differentiable in the logits.

    An index of -1 gets weight 0, and takes no part in the normalisation.
    """
    _check_logits(logits, rule)
    if indices.shape != (len(logits), rule.top_k) or indices.is_floating_point():
        raise ValueError(
            f"indices must be integers [{len(logits)}, {rule.top_k}], not {indices.dtype} {list(indices.shape)}."
        )
    if resolve_backend(backend, logits.device) == "torch":
        return reference.weigh(logits, indices, rule)
    from mpt_kernels.routing import kernel

    return kernel.route(logits, rule, None, indices)[1]


def _check_logits(logits: Tensor, rule: RoutingRule) -> None:
    if logits.dim() != 2 or logits.dtype != torch.float32:
        raise ValueError(f"The logits must be float32 [tokens, experts], not {logits.dtype} {list(logits.shape)}.")
    rule.check_experts(logits.shape[1])
