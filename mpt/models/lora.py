"""LoRA for any torch module."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpt.errors import require
from mpt.models.config import PROJECTIONS, Adapter
from mpt.models.gpt import GPTModel
from mpt.models.tuning import add_adapter
from mpt.parallel.functions import add_low_rank
from mpt.parallel.weights import RandomWeights


class LoraLinear(nn.Module):
    """A frozen `weight` `[out, in]` and `bias`, plus `alpha / rank * lora_B @ lora_A`. alpha defaults to the rank."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None, rank: int, alpha: float | None = None) -> None:
        super().__init__()
        require(rank > 0, f"A LoRA rank must be above 0, not {rank}.")
        self.weight, self.bias, self.scale = weight, bias, (alpha or rank) / rank
        self.requires_grad_(False)
        self.out_features, self.in_features = weight.shape
        bound = 1 / math.sqrt(self.in_features)
        self.lora_A = nn.Parameter(weight.new_empty(rank, self.in_features).uniform_(-bound, bound))
        self.lora_B = nn.Parameter(weight.new_zeros(self.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features)
        base, low = F.linear(rows, self.weight, self.bias), F.linear(rows, self.lora_A)
        return add_low_rank(base, low, self.lora_B.to(low.dtype), self.scale).view(*x.shape[:-1], self.out_features)


def convert_to_lora_module(module: nn.Module, rank: int, alpha: float | None = None) -> nn.Module:
    """Swaps the linear layers in `module` for `LoraLinear`. A `GPTModel` keeps its own, which take factors too."""
    from transformers.pytorch_utils import Conv1D

    require(rank > 0, f"A LoRA rank must be above 0, not {rank}.")
    # A subclass may have a forward pass of its own, or a parent that only reads its weight.
    if type(module) in (nn.Linear, Conv1D):
        layer: Any = module
        weight = nn.Parameter(layer.weight.T) if type(module) is Conv1D else layer.weight
        return LoraLinear(weight, layer.bias, rank, alpha)
    if isinstance(module, GPTModel):
        require(not module.adapter, "This model already has an adapter.")
        groups, layers = tuple((name,) for name in PROJECTIONS), tuple(range(module.config.num_layers))
        seed = module.layout.world.broadcast_object(int(torch.randint(1 << 31, ())))
        add_adapter(module, Adapter(rank, alpha or rank, groups, layers), RandomWeights(seed))
        return module
    for name, child in module.named_children():
        setattr(module, name, convert_to_lora_module(child, rank, alpha))
    return module
