"""apex's `FusedAdam` as the sharded optimizer's update. The state stays mpt's, and so do the checkpoints."""

import importlib
from typing import Any

import torch
from torch import Tensor

from mpt.config.parallel import OptimConfig
from mpt.errors import UsageError, require

USE_TORCH = "Use optim.implementation=torch."


def check_apex(device: torch.device) -> None:
    """Refuses an apex that is missing, or whose updates differ from torch's on a few weights."""
    config = OptimConfig(lr=0.1, beta1=0.8, beta2=0.9, eps=0.01, weight_decay=0.3)
    apex = ApexAdam(config, device)
    weight = torch.linspace(-1, 1, 8, device=device)
    first_moment = torch.zeros_like(weight)
    second_moment = torch.zeros_like(weight)
    expected = weight.clone()
    options: dict[str, Any] = {"lr": config.lr, "weight_decay": config.weight_decay}
    reference = torch.optim.AdamW([expected], betas=(config.beta1, config.beta2), eps=config.eps, **options)
    # The second update shows whether the moments and the count of updates carry over.
    for updates in range(2):
        expected.grad = (weight + updates).cos()
        apex.update([[weight], [expected.grad.clone()], [first_moment], [second_moment]], updates, 1.0, **options)
        reference.step()
    require(
        torch.allclose(weight, expected, rtol=0, atol=1e-5),
        f"optim.implementation=apex: this apex's FusedAdam does not make AdamW's update in a test. {USE_TORCH}",
    )


class ApexAdam:
    def __init__(self, config: OptimConfig, device: torch.device) -> None:
        self.config = config
        self._fused_adam = _import_fused_adam()
        require(_is_gpu(device), f"optim.implementation=apex needs a CUDA device. {USE_TORCH}")

    def update(self, tensors: list[list[Tensor]], updates: int, divisor: float, lr: float, weight_decay: float) -> None:
        """`tensors` are the weights, the gradients and the two moments, after `updates` earlier updates."""
        config = self.config
        # A FusedAdam updates only the weights that it was made with, so each update makes its own.
        group = {"params": tensors[0], "step": updates, "lr": lr, "weight_decay": weight_decay}
        fused = self._fused_adam([group], betas=(config.beta1, config.beta2), eps=config.eps, adam_w_mode=True)
        for weight, gradient, first_moment, second_moment in zip(*tensors, strict=True):
            weight.grad = gradient if divisor == 1 else gradient.div_(divisor)
            fused.state[weight] = {"exp_avg": first_moment, "exp_avg_sq": second_moment}
        fused.step()


def _import_fused_adam() -> Any:
    try:
        # apex can be installed without these kernels, and then fails only at the first update.
        importlib.import_module("amp_C")
        return importlib.import_module("apex.optimizers").FusedAdam
    except (ImportError, OSError, RuntimeError) as error:
        raise UsageError(
            f"optim.implementation=apex needs NVIDIA's apex with its CUDA extensions ({error}). Build it from "
            "github.com/NVIDIA/apex, since PyPI's apex is another project, or use optim.implementation=torch."
        ) from None


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"
