"""CPU stand-ins for apex and transformer-engine, with the calling rules of the real ones."""

import contextlib
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn


class FusedAdam(torch.optim.Optimizer):
    """Counts steps in each group, keeps moments that are already there, and needs a weight in every group."""

    def __init__(self, params, lr=1e-3, bias_correction=True, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def step(self):
        for group in self.param_groups:
            assert group["params"]
            step = group["step"] = group.get("step", 0) + 1
            beta1, beta2 = group["betas"]
            for weight in (each for each in group["params"] if each.grad is not None):
                state = self.state[weight]
                if not state:
                    state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
                first = state["exp_avg"].lerp_(weight.grad, 1 - beta1) / (1 - beta1**step)
                second = state["exp_avg_sq"].lerp_(weight.grad**2, 1 - beta2) / (1 - beta2**step)
                weight.data -= group["lr"] * (first / (second.sqrt() + group["eps"]) + group["weight_decay"] * weight)


class _Matmul(torch.autograd.Function):
    """Rounds nothing, so that results can be compared closely."""

    @staticmethod
    def forward(ctx, weight, x, bias, fuses):
        ctx.save_for_backward(x)
        ctx.weight, ctx.fuses = weight, fuses
        return F.linear(x, weight, bias).view(len(x), -1)

    @staticmethod
    def backward(ctx, grad):
        weight_grad = grad.T @ ctx.saved_tensors[0] if ctx.needs_input_grad[0] else None
        if ctx.fuses and weight_grad is not None:
            ctx.weight.main_grad += weight_grad
            weight_grad = None
        return weight_grad, grad @ ctx.weight, grad.sum(0) if ctx.needs_input_grad[2] else None, None


def make_engine():
    te = SimpleNamespace(recipe=None, calls=0, is_fp8_available=lambda return_reason: (True, ""))

    class Linear(nn.Module):
        def __init__(self, inputs, outputs, *, bias, params_dtype, parallel_mode, fuse_wgrad_accumulation, device):
            super().__init__()
            assert parallel_mode is None
            self.fuses, like = fuse_wgrad_accumulation, torch.empty(0, dtype=params_dtype, device=device)
            self.weight = nn.Parameter(like.new_empty(outputs, inputs))
            self.bias, self.use_bias = nn.Parameter(like.new_empty(outputs)) if bias else like, bias

        def forward(self, x):
            assert te.recipe == "current scaling"
            assert not any(size % 16 for size in (*x.shape, *self.weight.shape))
            assert all(each.dtype == x.dtype and each.device == x.device for each in self.parameters())
            te.calls += 1
            return _Matmul.apply(self.weight, x, self.bias if self.use_bias else None, self.fuses)

    te.Linear, te.autocast = Linear, lambda enabled, recipe: mock.patch.object(te, "recipe", enabled and recipe)
    return te


@contextlib.contextmanager
def installed(modules):
    """Unlike `mock.patch.dict`, leaves alone what else is imported meanwhile."""
    before = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]
        sys.modules.update(before)


@contextlib.contextmanager
def engine():
    te, recipes = make_engine(), SimpleNamespace(Float8CurrentScaling=lambda: "current scaling")
    with installed({"transformer_engine.pytorch": te, "transformer_engine.common.recipe": recipes}):
        yield te


def apex():
    return installed({"amp_C": SimpleNamespace(), "apex.optimizers": SimpleNamespace(FusedAdam=FusedAdam)})
