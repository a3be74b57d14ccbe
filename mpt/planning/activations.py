"""Estimates of the tensors that a pass makes with the Triton kernels, at their peak, in bytes."""

from mpt.models.footprint import Widths, saved_by_block
from mpt.models.gpt import GPTModel
from mpt.parallel.layers import padded_vocab_size
from mpt.parallel.pipeline import schedule_calls
from mpt.planning.job import Pass
from mpt_kernels.head.linear import GPU_CHUNK_ROWS


def forward_bytes(model: GPTModel, batch: Pass, sequence_parallel: bool = True) -> int:
    widths = Widths.of(model.config, model.layout.tp.size, model.dtype.itemsize)
    stream = widths.own if sequence_parallel else widths.whole
    block = batch.rows * (4 * stream + widths.whole + widths.up + widths.mlp)
    head = batch.scored * widths.whole + 4 * min(batch.scored, GPU_CHUNK_ROWS) * _vocabulary(model)
    return int(max(block, head + batch.rows * widths.whole))


def update_bytes(model: GPTModel, batch: Pass, recompute: bool) -> int:
    layout, pp, laps = model.layout, model.layout.pp, model.layout.virtual_stages
    widths = Widths.of(model.config, layout.tp.size, model.dtype.itemsize)
    saved = saved_by_block(model, widths)
    layers = model.backward_layers
    call = max(map(len, schedule_calls(batch.count, layout)))
    # Passes of a chunk that torch's schedules have run forward before their first backward pass.
    ahead = min(call * laps, pp.size - pp.rank if laps == 1 else (laps - 1) * pp.size + 2 * (pp.size - pp.rank) - 1)
    kept = ahead * (layers / laps * (2 * widths.own if recompute else saved) + widths.own)
    # A buffer for all that a call receives. The interleaved schedule also holds all that it has sent.
    kept += call * (2 * laps - pp.is_first - pp.is_last) * min(laps, 2) * widths.own
    gathered = 2 * widths.whole if layout.tp.size > 1 else 0
    block = saved * recompute + max(widths.up, gathered + widths.mlp) + widths.own
    return int(batch.rows * kept + max(batch.rows * block, _head_bytes(model, batch, widths)))


def _head_bytes(model: GPTModel, batch: Pass, widths: Widths) -> float:
    if not model.layout.pp.is_last:
        return 0
    in_fp32 = 4 / model.dtype.itemsize
    values = batch.rows * widths.own * (1 + 2 * in_fp32) * (model.score is not None)
    if not (columns := _vocabulary(model)):
        return values
    # The logits of a chunk, their gradient for a span of chunks, and the weight's gradient from earlier spans.
    span = -(-int(model.config.hidden_size * in_fp32) // GPU_CHUNK_ROWS) * GPU_CHUNK_ROWS
    head = columns * min(batch.scored, span) * model.dtype.itemsize
    head += 4 * model.head_weight.numel() * (batch.scored > span and model.head_weight.requires_grad)
    logits, rows = 4 * columns * min(batch.scored, GPU_CHUNK_ROWS), batch.scored * widths.whole
    return values + head + 2 * rows + batch.rows * widths.own + max(logits, 2 * in_fp32 * rows)


def _vocabulary(model: GPTModel) -> int:
    tp = model.layout.tp.size
    return (
        padded_vocab_size(model.config.vocab_size, tp) // tp if model.has_vocabulary and model.layout.pp.is_last else 0
    )
