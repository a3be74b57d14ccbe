"""Estimates of the tensors that a pass makes with the Triton kernels, at their peak, in bytes."""

from dataclasses import dataclass

from mpt.models.config import GPTConfig
from mpt.models.gpt import GPTModel
from mpt.parallel.layers import ParallelLinear, padded_vocab_size
from mpt.parallel.pipeline import schedule_calls
from mpt.planning.job import Pass
from mpt_kernels.head.linear import GPU_CHUNK_ROWS


@dataclass(frozen=True)
class Widths:
    """Bytes a token on one rank."""

    whole: int
    """The hidden state, gathered from the TP ranks."""
    own: float
    """This rank's share of it."""
    queries: float
    keys: float
    mlp: float
    up: float

    @staticmethod
    def of(config: GPTConfig, tp: int, itemsize: int) -> "Widths":
        whole, head, mlp = config.hidden_size * itemsize, config.head_dim * itemsize, config.ffn_size * itemsize / tp
        queries, keys = config.num_heads / tp * head, max(1, config.kv_heads / tp) * head
        return Widths(whole, whole / tp, queries, keys, mlp, mlp * (1 + config.gated_mlp))


def forward_bytes(model: GPTModel, batch: Pass, sequence_parallel: bool = True) -> int:
    widths = Widths.of(model.config, model.layout.tp.size, model.dtype.itemsize)
    stream = widths.own if sequence_parallel else widths.whole
    block = batch.rows * (4 * stream + widths.whole + widths.up + widths.mlp)
    head = batch.scored * widths.whole + 4 * min(batch.scored, GPU_CHUNK_ROWS) * _vocabulary(model)
    return int(max(block, head + batch.rows * widths.whole))


def update_bytes(model: GPTModel, batch: Pass, recompute: bool) -> int:
    layout, pp, laps = model.layout, model.layout.pp, model.layout.virtual_stages
    widths = Widths.of(model.config, layout.tp.size, model.dtype.itemsize)
    saved = _saved_by_block(model, widths)
    layers = sum(int(depth) >= (model.frozen_layers or 0) for depth in model.layers)
    call = max(map(len, schedule_calls(batch.count, layout)))
    # Passes of a chunk that torch's schedules have run forward before their first backward pass.
    ahead = min(call * laps, pp.size - pp.rank if laps == 1 else (laps - 1) * pp.size + 2 * (pp.size - pp.rank) - 1)
    kept = ahead * (layers / laps * (2 * widths.own if recompute else saved) + widths.own)
    # A buffer for all that a call receives. The interleaved schedule also holds all that it has sent.
    kept += call * (2 * laps - pp.is_first - pp.is_last) * min(laps, 2) * widths.own
    gathered = 2 * widths.whole if layout.tp.size > 1 else 0
    block = saved * recompute + max(widths.up, gathered + widths.mlp) + widths.own
    return int(batch.rows * kept + max(batch.rows * block, _head_bytes(model, batch, widths)))


def _saved_by_block(model: GPTModel, widths: Widths) -> float:
    config = model.config
    # Each norm's input and result; attention's inputs and result; the activation's input and result.
    saved = 4 * widths.own + 2 * (widths.queries + widths.keys) + widths.up + widths.mlp
    if config.qk_norm:
        saved += widths.queries + 2 * widths.keys
    if config.activation == "relu":
        saved -= widths.mlp
    if model.adapter and model.layers:
        block = list(model.layers.values())[-1]
        linears = [each for each in block.modules() if isinstance(each, ParallelLinear)]
        saved += sum(len(each.lora_groups) for each in linears) * model.adapter.rank * model.dtype.itemsize
        # A frozen linear with no factors keeps no input.
        inputs = (widths.own, 0, widths.own, widths.mlp * (config.activation != "relu"))
        saved -= sum(size for each, size in zip(linears, inputs, strict=True) if not each.lora_groups)
    return saved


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
