"""The memory per token that a block takes on its rank, from what its specs report."""

from collections.abc import Set

from torch import nn

from mpt.models.gpt import GPTModel
from mpt.models.layers.block import Block
from mpt.models.layers.moe import MoESpec
from mpt.models.layers.spec import Footprint, SublayerSpec
from mpt.parallel.layers import ParallelLinear
from mpt.parallel.layout import Layout


def footprint_on(layout: Layout, spec: SublayerSpec, frozen: Set[str] = frozenset()) -> Footprint:
    """Only experts depend on more of the layout than TP."""
    if isinstance(spec, MoESpec):
        return spec.footprint(layout.tp.size, frozen, layout.ep.size)
    return spec.footprint(layout.tp.size, frozen)


def saved_bytes(model: GPTModel, block: Block) -> float:
    """The bytes that the block keeps for its backward pass, per token of this CP rank."""
    return sum(saved_bytes_by_sublayer(model, block))


def saved_bytes_by_sublayer(model: GPTModel, block: Block) -> list[float]:
    """The shares of `saved_bytes` of the token mixer and of the feed-forward part, each with its norms."""
    tp, cp = model.layout.tp.size, model.layout.cp.size
    shares = []
    for spec, module in zip(block.spec.sublayers, (block.attention, block.mlp), strict=True):
        values = block.spec.norms_per_sublayer * block.spec.norm.saved_values(tp)
        if cp > 1 and module is block.attention:
            values += block.spec.mixer.head_exchange(tp, cp).saved
        frozen: set[str] = set()
        if model.adapter:
            # With an adapter, only the linears that have its factors train. They also keep the result of `lora_A`.
            for name, linear in _linears(module).items():
                if linear.lora_A is None:
                    frozen.add(name)
                else:
                    values += len(linear.lora_A)
        values += footprint_on(model.layout, spec, frozen).saved
        shares.append(values * model.dtype.itemsize)
    return shares


def _linears(sublayer: nn.Module) -> dict[str, ParallelLinear]:
    return {name: module for name, module in sublayer.named_modules() if isinstance(module, ParallelLinear)}
