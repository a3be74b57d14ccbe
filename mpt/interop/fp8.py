"""transformer-engine's FP8 matmuls in the blocks' linears, for passes that compute gradients.

Its `Linear` holds no weight and does no communication here: each call lends it mpt's parameters. Current scaling keeps
no history, so checkpoints gain no state and a recomputed block gives the same result.
"""

import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mpt.errors import UsageError, require
from mpt.models.config import GPTConfig
from mpt.models.gpt import GPTModel
from mpt.parallel.layers import ColumnParallelLinear, Matmul, ParallelLinear
from mpt.parallel.layout import Layout

# Every dimension of an FP8 matmul is a multiple of this.
ALIGNMENT = 16


def check_fp8(config: GPTConfig, layout: Layout) -> None:
    """Refuses a machine or a model that cannot train in FP8. It needs no weights, so it can run before they load."""
    require(not config.moe_specs, "train.fp8=true does not support a mixture of experts. Remove that key.")
    te, _ = _import_engine()
    is_capable = False
    reason = "This is a CPU."
    if _is_gpu(layout):
        is_capable, reason = te.is_fp8_available(return_reason=True)
    require(is_capable, f"train.fp8=true needs a GPU with FP8, such as Ada or Hopper. {reason}")
    tp = layout.tp.size
    sizes = [("hidden size", config.hidden_size)]
    for layer in config.layers:
        for sublayer in layer.sublayers:
            sizes += sublayer.matmul_sizes(tp).items()
    for name, size in sizes:
        require(
            size % ALIGNMENT == 0,
            f"train.fp8=true needs multiples of {ALIGNMENT}, but at parallel.tp={tp} a rank's {name} is {size}.",
        )


def use_fp8(model: GPTModel) -> None:
    """For a model that passed `check_fp8` and that `ShardedAdam` will train: weight gradients go to `main_grad`."""
    for layer in model.layers.modules():
        if isinstance(layer, ParallelLinear):
            # A row-parallel linear adds its bias after the sum over TP.
            has_bias = isinstance(layer, ColumnParallelLinear) and layer.bias is not None
            layer.training_matmul = _make_matmul(layer.weight, has_bias)


def _make_matmul(like: Tensor, has_bias: bool) -> Matmul:
    """Returns a closure, so that transformer-engine's module stays out of the model's parameters and copies."""
    te, recipes = _import_engine()
    rows, columns = like.shape
    recipe = recipes.Float8CurrentScaling()
    options = {"bias": has_bias, "params_dtype": like.dtype, "parallel_mode": None, "fuse_wgrad_accumulation": True}
    linear = te.Linear(columns, rows, device="meta", **options)

    def matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        lent = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
        extra = -len(x) % ALIGNMENT if len(x) else ALIGNMENT  # The last block can have no rows.
        with te.autocast(enabled=True, recipe=recipe):
            output = torch.func.functional_call(linear, lent, F.pad(x, (0, 0, 0, extra)) if extra else x)
        return output[: len(x)] if extra else output

    return matmul


def _is_gpu(layout: Layout) -> bool:
    return layout.device.type == "cuda"


def _import_engine() -> tuple[Any, Any]:
    try:
        te = importlib.import_module("transformer_engine.pytorch")
        recipes = importlib.import_module("transformer_engine.common.recipe")
    # It asserts that its three packages have one version.
    except (ImportError, OSError, RuntimeError, AssertionError) as error:
        raise UsageError(f"train.fp8=true needs transformer-engine[pytorch], which did not load: {error}") from None
    require(hasattr(te, "autocast"), "train.fp8=true needs a newer transformer-engine, one that has te.autocast.")
    return te, recipes
