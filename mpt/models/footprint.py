"""The memory that a token takes in a training pass with the Triton kernels."""

from dataclasses import dataclass

from mpt.models.config import GPTConfig
from mpt.models.gpt import GPTModel
from mpt.parallel.layers import ParallelLinear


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


def saved_by_block(model: GPTModel, widths: Widths) -> float:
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
