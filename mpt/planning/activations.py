"""Estimates of the tensors that a pass makes with the Triton kernels, at their peak, in bytes."""

import math

from mpt.generation.staged_prefill import MOST_RECURRENT_PIECES
from mpt.models.footprint import footprint_on, saved_bytes, saved_bytes_by_sublayer
from mpt.models.gpt import GPTModel
from mpt.models.layers import DeltaNetSpec, MoESpec
from mpt.models.layers.spec import Footprint, RecurrentState, SublayerSpec
from mpt.parallel.layers import padded_vocab_size
from mpt.parallel.one_f_one_b import chunks_in_flight
from mpt.parallel.pipeline import SENDS_IN_FLIGHT
from mpt.planning.job import Pass
from mpt_kernels.head.linear import GPU_CHUNK_ROWS
from mpt_kernels.operands import ceil_div

FP32_BYTES = 4


def forward_bytes(model: GPTModel, batch: Pass, sequence_parallel: bool = True) -> int:
    """Without `sequence_parallel` it is a prefill pass, which CP does not split either."""
    if sequence_parallel:
        batch = batch.on_one_rank(model.layout.cp.size)
    whole_row, own_row = _row_bytes(model)
    residual_row = own_row if sequence_parallel else whole_row
    widest = max((each.forward_peak for each in _footprints(model, batch)), default=0)
    in_block = batch.rows * (4 * residual_row + whole_row + widest * model.dtype.itemsize)
    in_head = (batch.rows + batch.scored) * whole_row + _logit_bytes(model, batch)
    return int(max(in_block, in_head))


def generation_bytes(model: GPTModel, most_rows: int, prompt_tokens: int, prompts: int, sequences: int) -> int:
    """The larger of a prefill pass of up to `most_rows` rows, and a decode step of all `sequences`."""
    states = [block.spec.mixer.cache_state(model.layout.tp.size) for block in model.blocks]
    state_bytes = max(
        (FP32_BYTES * math.prod(each.shape) for each in states if isinstance(each, RecurrentState)), default=0
    )
    pieces = min(prompts, ceil_div(most_rows, prompt_tokens))
    if state_bytes:
        pieces = min(pieces, MOST_RECURRENT_PIECES)
    piece = min(prompt_tokens, most_rows)
    padded = ceil_div(piece, model.config.row_multiple) * model.config.row_multiple
    prefill = Pass(1, min(most_rows, pieces * piece), sequences, padded / piece)
    # Each piece's last state is kept until it is written to the pool.
    prefilling = forward_bytes(model, prefill, sequence_parallel=False) + pieces * state_bytes
    # A group's samples then get their prompt's state, a layer at a time and through a temporary.
    forking = sequences * state_bytes if sequences > prompts else 0

    # In decoding, the experts of a rank get the rows of its whole EP group.
    rows = sequences * model.ep.size
    specs = {block.spec.feed_forward for block in model.blocks}
    footprints = [spec.footprint(model.layout.tp.size, frozenset()) for spec in specs if isinstance(spec, MoESpec)]
    widest = max((each.scratch + each.row_input for each in footprints), default=0)
    decoding = rows * (widest + 2 * model.config.hidden_size) * model.dtype.itemsize
    return max(prefilling, forking, int(decoding))


def update_bytes(model: GPTModel, batch: Pass, recompute: bool) -> int:
    layout = model.layout
    batch = batch.on_one_rank(layout.cp.size)
    virtual_stages = layout.virtual_stages
    _, own_row = _row_bytes(model)
    saved = [saved_bytes(model, block) for block in model.backward_blocks]

    # A block that is recomputed keeps only its input.
    kept_by_blocks = own_row * len(saved) if recompute else sum(saved)
    in_flight = chunks_in_flight(layout.pp.size, layout.pp.rank, virtual_stages, batch.count)
    kept = in_flight * (kept_by_blocks / virtual_stages + own_row)
    if layout.pp.size > 1:
        # Besides those that are being sent, about one tensor has arrived early.
        kept += (SENDS_IN_FLIGHT + 1) * own_row

    in_block = own_row + _sublayer_peak(model, batch, recompute)
    return int(batch.rows * kept + max(batch.rows * in_block, head_bytes(model, batch)))


def teacher_bytes(student: GPTModel, teacher: GPTModel, batch: Pass) -> int:
    """What a divergence over the vocabulary adds to an update: the teacher's hidden rows, and a chunk of its logits."""
    batch = batch.on_one_rank(student.layout.cp.size)
    return batch.scored * _row_bytes(teacher)[0] + _logit_bytes(student, batch)


def _sublayer_peak(model: GPTModel, batch: Pass, recompute: bool) -> float:
    """The most bytes per token that a sublayer's backward pass adds to those that the forward pass kept."""
    itemsize = model.dtype.itemsize
    gathered = 2 * _row_bytes(model)[0] if model.layout.tp.size > 1 else 0
    peak = change = 0.0
    for block in reversed(model.backward_blocks):
        sublayers = list(zip(block.spec.sublayers, saved_bytes_by_sublayer(model, block), strict=True))
        if recompute:
            # The block's input is among what the forward pass kept.
            change = sum(saved for _, saved in sublayers) - _row_bytes(model)[1]
        elif any(block.depth == chunk.stop - 1 for chunk in model.chunks):
            change = 0
        for spec, saved in reversed(sublayers):
            # It holds the gradients of its linears, and under TP the gathered rows. Then it frees what it kept.
            each = _footprint(model, spec, batch)
            own = max((each.column_output + each.scratch) * itemsize, gathered + each.row_input * itemsize)
            peak = max(peak, change + own)
            change -= saved
    return peak


def head_bytes(model: GPTModel, batch: Pass) -> float:
    """The peak of the value head and the vocabulary head, over both passes."""
    if not model.layout.pp.is_last:
        return 0
    whole_row, own_row = _row_bytes(model)
    to_fp32 = FP32_BYTES / model.dtype.itemsize
    total = 0.0
    if model.score is not None:
        total += batch.rows * own_row * (1 + 2 * to_fp32)
    if not model.has_vocabulary:
        return total

    # The head keeps the gradient of the logits for a span of chunks, and then turns it into the weight's gradient.
    span = ceil_div(int(model.config.hidden_size * to_fp32), GPU_CHUNK_ROWS) * GPU_CHUNK_ROWS
    total += _own_vocabulary(model) * min(batch.scored, span) * model.dtype.itemsize
    if batch.scored > span and model.head_weight.requires_grad:
        total += FP32_BYTES * _own_vocabulary(model) * model.head_weight.shape[1]
    scored_rows = batch.scored * whole_row
    total += 2 * scored_rows + batch.rows * own_row
    return total + max(_logit_bytes(model, batch), 2 * to_fp32 * scored_rows)


def _footprint(model: GPTModel, spec: SublayerSpec, batch: Pass) -> Footprint:
    """The delta rule works on whole chunks, so its scratch grows with their padding."""
    footprint = footprint_on(model.layout, spec)
    if not isinstance(spec, DeltaNetSpec):
        return footprint
    forward_scratch = footprint.forward_scratch or 0
    return footprint._replace(
        scratch=footprint.scratch * batch.padding, forward_scratch=forward_scratch * batch.padding
    )


def _footprints(model: GPTModel, batch: Pass) -> list[Footprint]:
    """The footprint of each different sublayer on this rank."""
    specs = {spec for block in model.blocks for spec in block.spec.sublayers}
    return [_footprint(model, spec, batch) for spec in specs]


def _row_bytes(model: GPTModel) -> tuple[int, float]:
    """The bytes per token of the whole hidden state, and of this TP rank's share of it."""
    whole = model.config.hidden_size * model.dtype.itemsize
    return whole, whole / model.layout.tp.size


def _logit_bytes(model: GPTModel, batch: Pass) -> int:
    """The head makes fp32 logits for one chunk of rows at a time."""
    return FP32_BYTES * min(batch.scored, GPU_CHUNK_ROWS) * _own_vocabulary(model)


def _own_vocabulary(model: GPTModel) -> int:
    """The number of logits per row that this rank computes."""
    if not (model.has_vocabulary and model.layout.pp.is_last):
        return 0
    tp = model.layout.tp.size
    return padded_vocab_size(model.config.vocab_size, tp) // tp
