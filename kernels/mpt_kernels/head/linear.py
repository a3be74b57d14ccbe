"""The head's two autograd functions.

Logits exist for one chunk of rows at a time. Their gradient exists for one span at a time, which is a run of chunks.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from mpt_kernels.head.logits import logits_buffer, write_logits
from mpt_kernels.head.softmax import RowStats, Softmax
from mpt_kernels.matmul import add_product
from mpt_kernels.operands import ceil_div

TokenLoss = Callable[[Tensor, Tensor, slice], Tensor]
ChunkLoss = Callable[[slice, Tensor, Tensor | None, Tensor | None], Tensor]
"""From a chunk's rows, logits and shift to its loss. The last argument, if it is a tensor, gets their gradient."""

CPU_CHUNK_ROWS = 256
GPU_CHUNK_ROWS = 2048


class Logprobs(torch.autograd.Function):
    """Takes four matmuls, because the backward pass computes the logits again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, softmax: Softmax, entropy: bool, reduce: bool
    ) -> tuple[Tensor, Tensor]:
        stats = RowStats(*(hidden.new_empty(len(hidden), dtype=torch.float32) for _ in RowStats._fields))
        buffer = chunk_buffer(len(hidden), weight)
        for rows, logits, shift in _chunks(hidden, weight, slice(0, len(hidden)), buffer):
            chunk_stats = softmax.row_stats(logits, shift, targets[rows], entropy)
            for whole, part in zip(stats, chunk_stats, strict=True):
                whole[rows] = part
        ctx.save_for_backward(hidden, weight, targets, *stats)
        ctx.set_materialize_grads(False)
        ctx.softmax = softmax
        ctx.parameter = weight
        ctx.group = softmax.shard.group if reduce else None
        return stats.logprobs, stats.entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_logprobs: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, *stats = ctx.saved_tensors
        d_hidden = hidden.new_empty(hidden.shape) if ctx.needs_input_grad[0] else None
        d_weight = _weight_total(ctx.parameter) if ctx.needs_input_grad[1] else None
        buffer = chunk_buffer(len(hidden), weight)
        for span, d_logits in _spans(len(hidden), weight):
            for rows, logits, shift in _chunks(hidden, weight, span, buffer):
                incoming = [None if d is None else d[rows] for d in (d_logprobs, d_entropy)]
                chunk_stats = RowStats(*(field[rows] for field in stats))
                chunk_targets = targets[rows]
                out = _within(d_logits, span, rows)
                ctx.softmax.write_gradient(logits, shift, chunk_targets, chunk_stats, *incoming, out)
            if d_hidden is not None:
                torch.mm(d_logits, weight, out=d_hidden[span])
            if d_weight is not None:
                add_product(d_weight, d_logits.T, hidden[span])
        return *_finish_backward(ctx, d_hidden, d_weight), None, None, None, None


class Loss(torch.autograd.Function):
    """Takes three matmuls, because the forward pass computes the logits' gradient while the logits exist.

    The last span's share of the weight gradient is computed in the backward pass, straight into its destination. Most
    calls have only one span, and so need no buffer of the weight's size.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, on_chunk: ChunkLoss, group: dist.ProcessGroup | None
    ) -> Tensor:
        loss = hidden.new_zeros((), dtype=torch.float32)
        d_hidden = hidden.new_empty(hidden.shape) if ctx.needs_input_grad[0] else None
        d_weight = last_d_logits = last_hidden = None
        buffer = chunk_buffer(len(hidden), weight)
        for span, d_logits in _spans(len(hidden), weight):
            for rows, logits, shift in _chunks(hidden, weight, span, buffer):
                loss += on_chunk(rows, logits, shift, _within(d_logits, span, rows))
            if d_hidden is not None:
                torch.mm(d_logits, weight, out=d_hidden[span])
            if ctx.needs_input_grad[1] and span.stop == len(hidden):
                last_d_logits, last_hidden = d_logits, hidden[span]
            elif ctx.needs_input_grad[1]:
                if d_weight is None:
                    d_weight = loss.new_zeros(weight.shape)
                add_product(d_weight, d_logits.T, hidden[span])
        ctx.save_for_backward(d_hidden, d_weight, last_d_logits, last_hidden)
        ctx.parameter = weight
        ctx.group = group
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, earlier_spans, last_d_logits, last_hidden = ctx.saved_tensors
        d_weight = _weight_total(ctx.parameter) if ctx.needs_input_grad[1] else None
        if d_weight is not None and earlier_spans is not None:
            d_weight.addcmul_(earlier_spans, d_loss)
        if d_weight is not None and last_hidden is not None:
            add_product(d_weight, last_d_logits.T, _scaled(last_hidden, d_loss))
        if d_hidden is not None:
            d_hidden = _scaled(d_hidden, d_loss)
        return *_finish_backward(ctx, d_hidden, d_weight), None, None


def needs_gradient(hidden: Tensor, weight: Tensor) -> bool:
    return torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)


def summed_loss(hidden: Tensor, weight: Tensor, on_chunk: ChunkLoss, group: dist.ProcessGroup | None) -> Tensor:
    """The sum of the chunks' losses. The gradient of `hidden` is summed over `group`."""
    if needs_gradient(hidden, weight):
        return Loss.apply(hidden, weight, on_chunk, group)
    loss = hidden.new_zeros((), dtype=torch.float32)
    for rows, logits, shift in _chunks(hidden, weight, slice(0, len(hidden)), chunk_buffer(len(hidden), weight)):
        loss += on_chunk(rows, logits, shift, None)
    return loss


def token_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, softmax: Softmax, loss_fn: TokenLoss, reduce: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, and the rows' log-probs and entropy, in a pass that needs a gradient."""
    logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
    entropy = torch.empty_like(logprobs)

    def on_chunk(rows: slice, logits: Tensor, shift: Tensor | None, d_logits: Tensor) -> Tensor:
        stats = softmax.row_stats(logits, shift, targets[rows], entropy=True)
        logprobs[rows], entropy[rows] = stats.logprobs, stats.entropy
        loss, d_logprobs, d_entropy = _differentiate(loss_fn, stats, rows)
        softmax.write_gradient(logits, shift, targets[rows], stats, d_logprobs, d_entropy, d_logits)
        return loss

    return Loss.apply(hidden, weight, on_chunk, softmax.shard.group if reduce else None), logprobs, entropy


def call_loss(loss_fn: TokenLoss, logprobs: Tensor, entropy: Tensor, rows: slice) -> Tensor:
    loss = loss_fn(logprobs, entropy, rows)
    if not isinstance(loss, Tensor) or loss.ndim != 0:
        raise ValueError("loss_fn must return a scalar tensor: the sum over the rows that it is given.")
    return loss.float()


def _differentiate(loss_fn: TokenLoss, stats: RowStats, rows: slice) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The loss, and its gradients for the log-probs and the entropy. A gradient is None if its input is unused."""
    logprobs = stats.logprobs.detach().requires_grad_()
    entropy = stats.entropy.detach().requires_grad_()
    with torch.enable_grad():
        loss = call_loss(loss_fn, logprobs, entropy, rows)
    if not loss.requires_grad:
        return loss, None, None
    d_logprobs, d_entropy = torch.autograd.grad(loss, (logprobs, entropy), allow_unused=True)
    return loss.detach(), d_logprobs, d_entropy


def _chunk_rows(weight: Tensor) -> int:
    return CPU_CHUNK_ROWS if weight.is_cpu else GPU_CHUNK_ROWS


def chunk_buffer(count: int, weight: Tensor) -> Tensor:
    return logits_buffer(min(_chunk_rows(weight), count), weight)


def _chunks(
    hidden: Tensor, weight: Tensor, span: slice, buffer: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """Yields each chunk's rows, logits and shift. Every chunk's logits overwrite `buffer`."""
    step = _chunk_rows(weight)
    for start in range(span.start, span.stop, step):
        rows = slice(start, min(start + step, span.stop))
        logits = buffer[: rows.stop - start]
        shift = write_logits(hidden[rows], weight, logits)
        yield rows, logits, shift


def _spans(count: int, weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yields each span's rows, and a buffer for its logits' gradient. All spans reuse the same buffer.

    Every span costs a pass over the fp32 weight gradient. So spans are long: the buffer is about that gradient's size.
    """
    chunk = _chunk_rows(weight)
    rows_of_equal_size = weight.shape[1] * torch.float32.itemsize // weight.element_size()
    step = ceil_div(rows_of_equal_size, chunk) * chunk
    buffer = weight.new_empty(min(step, count), len(weight))
    for start in range(0, count, step):
        yield slice(start, min(start + step, count)), buffer[: count - start]


def _within(d_logits: Tensor, span: slice, rows: slice) -> Tensor:
    """The part of a span's buffer that belongs to one chunk's rows."""
    return d_logits[rows.start - span.start : rows.stop - span.start]


def _scaled(tensor: Tensor, factor: Tensor) -> Tensor:
    # The product is taken in fp32. Rounding the factor to 16 bits would bias every element in the same direction.
    return (tensor.float() * factor).to(tensor.dtype)


def _weight_total(weight: Tensor) -> Tensor:
    """The fp32 tensor in which the weight's gradient is accumulated."""
    main_grad = getattr(weight, "main_grad", None)
    return main_grad if isinstance(main_grad, Tensor) else weight.new_zeros(weight.shape, dtype=torch.float32)


def _finish_backward(ctx: Any, d_hidden: Tensor | None, d_weight: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Sums the hidden rows' gradient over the ranks, and returns the two gradients that autograd should get."""
    if d_hidden is not None and ctx.group is not None:
        dist.all_reduce(d_hidden, group=ctx.group)
    if d_weight is getattr(ctx.parameter, "main_grad", None):
        return d_hidden, None
    # The gradient stays in fp32 here. Autograd casts it to the weight's `grad_dtype`, which may be fp32 too.
    return d_hidden, d_weight
