"""apex's `FusedAdam` as the sharded optimizer's update. The state stays mpt's, and so do the checkpoints."""

import importlib
from typing import Any

import torch
from torch import Tensor

from mpt.errors import UsageError, require
from mpt.parallel.config import OptimConfig


def check_apex(device: torch.device) -> Any:
    """Returns the `FusedAdam` class."""
    try:
        # apex can be installed without these kernels, and then fails only at the first update.
        importlib.import_module("amp_C")
        fused_adam = importlib.import_module("apex.optimizers").FusedAdam
    except (ImportError, OSError, RuntimeError) as error:
        raise UsageError(
            f"optim.implementation=apex needs NVIDIA's apex with its CUDA extensions ({error}). Build it from "
            "github.com/NVIDIA/apex, since PyPI's apex is another project, or use optim.implementation=torch."
        ) from None
    require(device.type == "cuda", "optim.implementation=apex needs a CUDA device. Use optim.implementation=torch.")
    return fused_adam


class ApexAdam:
    def __init__(self, config: OptimConfig, device: torch.device) -> None:
        # Making one copies to the device, so one serves all updates, with its group filled anew for each.
        self.fused = check_apex(device)([{"params": []}], betas=(config.beta1, config.beta2), eps=config.eps)

    def update(self, tensors: list[list[Tensor]], updates: int, divisor: float, lr: float, weight_decay: float) -> None:
        """`tensors` are the weights, the gradients and the two moments, after `updates` earlier updates."""
        self.fused.state.clear()
        for weight, gradient, first_moment, second_moment in zip(*tensors, strict=True):
            weight.grad = gradient if divisor == 1 else gradient.div_(divisor)
            self.fused.state[weight] = {"exp_avg": first_moment, "exp_avg_sq": second_moment}
        self.fused.param_groups[0].update(params=tensors[0], step=updates, lr=lr, weight_decay=weight_decay)
        self.fused.step()
