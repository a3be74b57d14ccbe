"""Training a part of a model: LoRA, for a `GPTModel` or any other module, and frozen layers."""

import copy
import math
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpt.errors import require
from mpt.models.config import EXPERTS_DOWN, EXPERTS_GATE_UP, PROJECTIONS, Adapter
from mpt.models.gpt import GPTModel
from mpt.parallel.experts import GroupedLinear
from mpt.parallel.functions import add_low_rank
from mpt.parallel.layers import ParallelLinear
from mpt.parallel.shards import complete_copied_gradients
from mpt.parallel.weights import RandomWeights, WeightSource, fill_weights


def add_adapter(model: GPTModel, adapter: Adapter, source: WeightSource) -> None:
    """Freezes all but the score head, and gives the adapter's projections their LoRA factors from `source`."""
    model.requires_grad_(False)
    base_parameters = set(model.parameters())
    if model.score is not None:
        model.score.requires_grad_()
    for path, layer in model.layers.named_modules():
        depth, _, name = path.partition(".")
        if isinstance(layer, ParallelLinear) and int(depth) in adapter.layers:
            groups = _groups_in_linear(adapter, name, layer)
            if groups:
                layer.add_factors(adapter.rank, adapter.scale, groups)
                complete_copied_gradients(layer, model.layout.tp)
        elif isinstance(layer, GroupedLinear) and int(depth) in adapter.layers:
            group = tuple(f"{name.rpartition('.')[0]}.{projection}" for projection in layer.projections)
            if group in adapter.groups:
                layer.add_factors(adapter.rank_of(group), adapter.scale)
    fill_weights(model, model.layout, source, skip=base_parameters)
    model.adapter = adapter
    model.frozen_layers = min(adapter.layers)
    model.trains_inputs = False


def remove_adapter(model: GPTModel) -> None:
    """Drops any LoRA factors. What was frozen stays so."""
    model.adapter = None
    for layer in model.modules():
        if isinstance(layer, ParallelLinear | GroupedLinear):
            layer.remove_factors()


def _groups_in_linear(adapter: Adapter, name: str, linear: ParallelLinear) -> list[tuple[str, ...]]:
    """The adapter's groups that the linear `name` holds. What the adapter calls `attention.query`, it calls `query`."""
    sublayer, _, own_name = name.rpartition(".")
    local_names = {f"{sublayer}.{projection or own_name}": projection for projection in linear.projections}
    return [tuple(local_names[member] for member in group) for group in adapter.groups if group[0] in local_names]


class LoraLinear(nn.Module):
    """A frozen `weight` `[out, in]` and `bias`, plus `alpha / rank * lora_B @ lora_A`. alpha defaults to the rank."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None, rank: int, alpha: float | None = None) -> None:
        super().__init__()
        require(rank > 0, f"A LoRA rank must be above 0, not {rank}.")
        self.weight = weight
        self.bias = bias
        self.scale = (alpha or rank) / rank
        self.requires_grad_(False)
        self.out_features, self.in_features = weight.shape
        bound = 1 / math.sqrt(self.in_features)
        self.lora_A = nn.Parameter(weight.new_empty(rank, self.in_features).uniform_(-bound, bound))
        self.lora_B = nn.Parameter(weight.new_zeros(self.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features)
        base = F.linear(rows, self.weight, self.bias)
        low_rank = F.linear(rows, self.lora_A)
        output = add_low_rank(base, low_rank, self.lora_B.to(low_rank.dtype), self.scale)
        return output.view(*x.shape[:-1], self.out_features)


def convert_to_lora_module(module: nn.Module, rank: int, alpha: float | None = None) -> nn.Module:
    """Swaps the linear layers in `module` for `LoraLinear`. A `GPTModel` keeps its own, which take factors too."""
    from transformers.pytorch_utils import Conv1D

    require(rank > 0, f"A LoRA rank must be above 0, not {rank}.")
    # Subclasses are left alone: one may have a forward pass of its own, or a parent that only reads its weight.
    if type(module) in (nn.Linear, Conv1D):
        layer: Any = module
        weight = nn.Parameter(layer.weight.T) if type(module) is Conv1D else layer.weight
        return LoraLinear(weight, layer.bias, rank, alpha)
    if isinstance(module, GPTModel):
        require(not module.adapter, "This model already has an adapter.")
        groups = (*((name,) for name in PROJECTIONS), EXPERTS_GATE_UP, EXPERTS_DOWN)
        layers = tuple(range(module.config.num_layers))
        seed = module.layout.world.broadcast_object(int(torch.randint(1 << 31, ())))
        add_adapter(module, Adapter(rank, alpha or rank, groups, layers), RandomWeights(seed))
        return module
    for name, child in module.named_children():
        setattr(module, name, convert_to_lora_module(child, rank, alpha))
    return module


def freeze_below(model: GPTModel, depth: int) -> None:
    """Freezes the embeddings, and with them a tied head, and the first `depth` blocks."""
    blocks = [block for block in model.blocks if block.depth < depth]
    for module in (model.embedding, model.project_in, model.embedding_norm, model.positions, *blocks):
        if module is not None:
            module.requires_grad_(False)
    model.frozen_layers = depth
    model.trains_inputs = False


def unfreeze(model: GPTModel, names: Collection[str]) -> None:
    """Lets these embeddings, heads and norms of a partly frozen model train in full, on whichever stage they are."""
    for name, parameter in model.named_parameters():
        if name in names:
            parameter.requires_grad_()
    depths = [int(name.split(".")[1]) for name in names if name.startswith("layers.")]
    model.frozen_layers = min([model.frozen_layers or 0, *depths])
    model.trains_inputs = any(name.startswith("embedding") for name in names)


def starting_point(model: GPTModel, source: WeightSource, keep_adapter: bool) -> GPTModel:
    """A frozen language model that shares what `model` has frozen, and reads the rest from `source` again."""
    shared = set(frozen_weights(model).values())
    # `deepcopy` does not copy what is in its memo already.
    memo = {id(each): each for each in (*shared, *model.rotary_tables, model.layout, model.config)}
    start = copy.deepcopy(model, memo)
    start.score = None
    if not keep_adapter:
        remove_adapter(start)
    fill_weights(start, start.layout, source, skip=shared)
    return start.requires_grad_(False)


def frozen_weights(model: GPTModel) -> dict[str, nn.Parameter]:
    """The weights that another model from the same checkpoint may share."""
    # A model that trains in full shares nothing, not even a router's fixed bias, which a checkpoint may replace.
    if model.frozen_layers is None:
        return {}
    return {name: parameter for name, parameter in model.named_parameters() if not parameter.requires_grad}
