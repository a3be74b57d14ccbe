"""Runs a decode step's linears as skinny matmuls, with the ops around them fused in, where that is chosen."""

import os
from dataclasses import dataclass

import torch
from torch import Tensor

from mpt.errors import require_choice
from mpt.models.batch import TokenBatch
from mpt.models.layers.norm import Norm, add_and_norm
from mpt.parallel.layers import ColumnParallelLinear, ParallelLinear, RowParallelLinear
from mpt_kernels.activation import swiglu
from mpt_kernels.backend import Backend
from mpt_kernels.skinny import InputNorm, Problem, measured_tilings, skinny_linear

MODE_VARIABLE = "MPT_SKINNY_MATMULS"
MODES = ("auto", "on", "off")


@dataclass(frozen=True)
class SkinnyMatmuls:
    """A linear that is not chosen runs as it does in any other pass."""

    kernels: Backend
    only_measured: bool
    """Chooses only the problems on which this kind of GPU has shown the kernel faster."""

    @staticmethod
    def choose(device: torch.device, dtype: torch.dtype, kernels: Backend) -> "SkinnyMatmuls | None":
        """None if no linear would be chosen."""
        mode = os.environ.get(MODE_VARIABLE) or "auto"
        require_choice(MODE_VARIABLE, mode, MODES)
        if mode == "on":
            return SkinnyMatmuls(kernels, only_measured=False)
        if mode == "auto" and kernels != "torch" and measured_tilings(device, dtype):
            return SkinnyMatmuls(kernels, only_measured=True)
        return None

    @staticmethod
    def can_run(batch: TokenBatch) -> bool:
        return batch.is_decoding and not batch.sequence_parallel and not torch.is_grad_enabled()

    def column(
        self, linear: ColumnParallelLinear, norm: Norm | None, x: Tensor, residual: Tensor | None, gated: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Returns `linear` of the norm of `x + residual`, and that sum. With `gated`, SwiGLU follows the linear."""
        has_rms_norm = norm is not None and norm.spec.rms
        is_chosen = self._is_chosen(linear, x, has_rms_norm, gated)
        if is_chosen and norm is not None and has_rms_norm:
            fused_norm = InputNorm(residual, norm.stored_gain, norm.spec.eps, norm.spec.zero_centered)
            return self._multiply(linear, x, linear.bias, fused_norm, gated)
        x, total = add_and_norm(norm, x, residual)
        if is_chosen:
            return self._multiply(linear, x, linear.bias, None, gated)[0], total
        return swiglu(linear(x), backend=self.kernels) if gated else linear(x), total

    def row(self, linear: RowParallelLinear, x: Tensor) -> Tensor:
        if not self._is_chosen(linear, x, has_norm=False, gated=False):
            return linear(x)
        if linear.tp.size == 1:
            return self._multiply(linear, x, linear.bias)[0]
        return linear.complete(self._multiply(linear, x, None)[0], sequence_parallel=False)

    def _is_chosen(self, linear: ParallelLinear, x: Tensor, has_norm: bool, gated: bool) -> bool:
        outputs, inputs = linear.weight.shape
        rank = 0 if linear.lora_B is None else linear.lora_B.shape[1]
        problem = Problem(len(x), outputs, inputs, has_norm, gated, rank)
        if not problem.is_skinny:
            return False
        return not self.only_measured or problem.bucket in measured_tilings(x.device, x.dtype)

    def _multiply(
        self, linear: ParallelLinear, x: Tensor, bias: Tensor | None, norm: InputNorm | None = None, gated: bool = False
    ) -> tuple[Tensor, Tensor]:
        return skinny_linear(x, linear.weight, bias, norm=norm, lora=linear.low_rank, gated=gated, backend=self.kernels)
