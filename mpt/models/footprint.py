"""The memory per token that a block takes on its rank, from what its specs report."""

from torch import nn

from mpt.models.gpt import GPTModel
from mpt.models.layers.block import Block
from mpt.models.layers.spec import Footprint
from mpt.parallel.layers import ParallelLinear


def sublayer_footprints(model: GPTModel, block: Block) -> list[Footprint]:
    tp = model.layout.tp.size
    return [
        block.spec.mixer.footprint(tp, _frozen_linears(model, block.attention)),
        block.spec.feed_forward.footprint(tp, _frozen_linears(model, block.mlp)),
    ]


def saved_bytes(model: GPTModel, block: Block) -> float:
    """The bytes per token that the block keeps for its backward pass."""
    norm_input = block.spec.norm.saved_values(model.layout.tp.size)
    values = sum(norm_input + footprint.saved for footprint in sublayer_footprints(model, block))
    for linear in block.modules():
        if isinstance(linear, ParallelLinear) and linear.lora_A is not None:
            values += len(linear.lora_A)
    return values * model.dtype.itemsize


def _frozen_linears(model: GPTModel, sublayer: nn.Module) -> set[str]:
    """With an adapter, only the linears that have its factors train."""
    if not model.adapter:
        return set()
    linears = {name: module for name, module in sublayer.named_modules() if isinstance(module, ParallelLinear)}
    return {name for name, linear in linears.items() if not linear.lora_groups}
