"""The kinds of layer. Each file holds a frozen spec and the module that the spec builds."""

from mpt.models.layers.attention import AttentionSpec
from mpt.models.layers.block import LayerSpec
from mpt.models.layers.delta_net import DeltaNetSpec
from mpt.models.layers.mlp import MLPSpec
from mpt.models.layers.moe import MoESpec
from mpt.models.layers.norm import NormSpec
from mpt.models.layers.router import RouterSpec

__all__ = ["AttentionSpec", "DeltaNetSpec", "LayerSpec", "MLPSpec", "MoESpec", "NormSpec", "RouterSpec"]
