"""Training a part of a model: low-rank adapters, or only the top blocks."""

import copy
from collections.abc import Collection

from torch import nn

from mpt.models.config import Adapter
from mpt.models.gpt import GPTModel
from mpt.parallel.layers import ParallelLinear
from mpt.parallel.shards import complete_copied_gradients
from mpt.parallel.weights import WeightSource, fill_weights


def freeze_below(model: GPTModel, depth: int) -> None:
    """Freezes the embeddings, and with them a tied head, and the first `depth` blocks."""
    blocks = [block for block in model.blocks if block.depth < depth]
    for module in (model.embedding, model.project_in, model.embedding_norm, model.positions, *blocks):
        if module is not None:
            module.requires_grad_(False)
    model.frozen_layers = depth
    model.trains_inputs = False


def add_adapter(model: GPTModel, adapter: Adapter, source: WeightSource) -> None:
    """Freezes all but the score head, and gives the adapter's projections their factors from `source`."""
    base = set(model.requires_grad_(False).parameters())
    if model.score is not None:
        model.score.requires_grad_()
    for path, layer in model.layers.named_modules():
        depth, _, name = path.partition(".")
        if isinstance(layer, ParallelLinear) and int(depth) in adapter.layers:
            parent, _, own_name = name.rpartition(".")
            # An adapter names a projection from the block down, and a linear knows only the last word.
            held = {f"{parent}.{projection or own_name}": projection for projection in layer.projections}
            groups = [tuple(held[member] for member in group) for group in adapter.groups if group[0] in held]
            if groups:
                layer.add_factors(adapter.rank, adapter.scale, groups)
                complete_copied_gradients(layer, model.layout.tp)
    fill_weights(model, model.layout, source, skip=base)
    model.adapter = adapter
    model.frozen_layers = min(adapter.layers)
    model.trains_inputs = False


def unfreeze(model: GPTModel, names: Collection[str]) -> None:
    """Lets these vocabulary tables and norms of a partly frozen model train in full, on whichever stage they are."""
    for name, parameter in model.named_parameters():
        if name in names:
            parameter.requires_grad_()
    depths = [int(name.split(".")[1]) for name in names if name.startswith("layers.")]
    model.frozen_layers = min([model.frozen_layers or 0, *depths])
    model.trains_inputs = any(name.startswith("embedding") for name in names)


def share_frozen(model: GPTModel, other: GPTModel) -> None:
    """Keeps one copy of the weights that are frozen in both. The two must come from the same checkpoint."""
    theirs = _frozen(other)
    for name, parameter in _frozen(model).items():
        if name in theirs:
            parameter.data = theirs[name].data


def starting_point(model: GPTModel, source: WeightSource, keep_adapter: bool) -> GPTModel:
    """A frozen language model that shares what `model` has frozen, and reads the rest from `source` again."""
    shared = set(_frozen(model).values())
    start = copy.deepcopy(model, {id(each): each for each in (*shared, model.rotary, model.layout, model.config)})
    start.score = None
    if not keep_adapter:
        start.adapter = None
        for layer in start.modules():
            if isinstance(layer, ParallelLinear):
                layer.remove_factors()
    fill_weights(start, start.layout, source, skip=shared)
    return start.requires_grad_(False)


def _frozen(model: GPTModel) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if not parameter.requires_grad}
