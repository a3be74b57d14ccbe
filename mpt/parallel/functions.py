"""The differentiable steps of tensor parallelism.

A weight with a `main_grad` (the optimizer gives it one) has its gradient added there in fp32, in one pass.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mpt.parallel.axis import Axis
from mpt_kernels.matmul import add_product
from mpt_kernels.packed import inference_linear


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, tp: Axis, gather_input: bool) -> Tensor:
    """`x @ weight.T + bias` where each rank of `tp` needs all rows of `x`: it has them, or gathers them first."""
    if not torch.is_grad_enabled():
        return inference_linear(tp.gather(x) if gather_input else x, weight, bias)
    return _Linear.apply(x, weight, bias, tp, gather_input and tp.size > 1)


def add_low_rank(output: Tensor, low: Tensor, up: Tensor, scale: float) -> Tensor:
    """`output += scale * low @ up.T`, in one launch."""
    return output.addmm_(low, up.T, alpha=scale)


def embed(ids: Tensor, weight: Tensor) -> Tensor:
    return _Embed.apply(ids, weight) if hasattr(weight, "main_grad") else F.embedding(ids, weight)


def sum_partials(partial: Tensor, tp: Axis, scatter: bool) -> Tensor:
    """Sums the ranks' partial results. With `scatter`, each rank keeps only its own rows."""
    return partial if tp.size == 1 else _SumPartials.apply(partial, tp, scatter)


def gather_rows(rows: Tensor, tp: Axis, partial_gradient: bool) -> Tensor:
    """Joins the ranks' rows. `partial_gradient` says that each rank will supply only its term of the gradient."""
    return rows if tp.size == 1 else _GatherRows.apply(rows, tp, partial_gradient)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, tp: Axis, gather_input: bool) -> Tensor:
        # Only this rank's rows are kept, which the backward pass gathers again. A frozen weight needs none.
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None)
        ctx.weight = weight
        ctx.tp = tp
        ctx.gather_input = gather_input
        return inference_linear(tp.gather(x) if gather_input else x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        weight = ctx.weight
        tp = ctx.tp
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad_x = grad_weight = gathering = reducing = None
        # Each collective overlaps the matmul that follows it.
        if ctx.gather_input and needs_weight:
            x, gathering = tp.start_gather(x)
        if needs_x:
            grad_x = grad @ weight
            if ctx.gather_input:
                grad_x, reducing = tp.start_sum_scatter(grad_x)
            elif tp.size > 1:
                reducing = tp.start_sum_(grad_x)
        if gathering:
            gathering.wait()
        grad = grad.reshape(-1, grad.shape[-1])
        if needs_weight and hasattr(weight, "main_grad"):
            add_product(weight.main_grad, grad.T, x.reshape(-1, x.shape[-1]))
        elif needs_weight:
            grad_weight = grad.T @ x.reshape(-1, x.shape[-1])
        if reducing:
            reducing.wait()
        return grad_x, grad_weight, _bias_gradient(grad) if needs_bias else None, None, None


def _bias_gradient(grad: Tensor) -> Tensor:
    """The optimizer wants fp32. A GPU widens as it sums, which spares a launch, but a CPU would copy all rows first."""
    return grad.sum(0, dtype=torch.float32 if grad.itemsize == 2 and not grad.is_cpu else None)


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight = weight
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        ids = ctx.saved_tensors[0].flatten().long()
        rows = grad.flatten(0, -2).float()
        # Of these two, each device has one that adds repeated ids in a fixed order.
        if grad.is_cpu:
            ctx.weight.main_grad.index_add_(0, ids, rows)
        else:
            ctx.weight.main_grad.index_put_((ids,), rows, accumulate=True)
        return None, None


class _SumPartials(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, tp: Axis, scatter: bool) -> Tensor:
        ctx.tp = tp
        ctx.scatter = scatter
        if scatter:
            return tp.sum_scatter(partial)
        ctx.mark_dirty(partial)
        return tp.sum_(partial)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.tp.gather(grad) if ctx.scatter else grad, None, None


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, tp: Axis, partial_gradient: bool) -> Tensor:
        ctx.tp = tp
        ctx.partial_gradient = partial_gradient
        return tp.gather(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        tp = ctx.tp
        return tp.sum_scatter(grad) if ctx.partial_gradient else grad.chunk(tp.size)[tp.rank], None, None
