"""Tile sizes and launches for the Triton attention kernels."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from mpt_kernels import backend
from mpt_kernels.attention import kernel
from mpt_kernels.attention.plan import AttentionPlan
from mpt_kernels.attention.schedule import Schedule, schedule_by_key, schedule_by_query
from mpt_kernels.operands import ceil_div, power_of_two

MAX_BLOCK = 128
MAX_HEAD_SIZE = 256
# A large GPU runs about this many programs at once. It is fixed, so that the order of sums does not depend on the card.
CONCURRENT_PROGRAMS = 256


class TileConfig(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None
    """A limit on the registers per thread, which lets one more program fit on a multiprocessor."""


# Each table maps a largest head size to the tiles of the forward, query-gradient and key-gradient kernels.
# Hopper's tiles for heads up to 128 were timed on an H100. The others come from the compiler's counts of registers and
# shared memory.
HOPPER_TILES = {
    64: (TileConfig(64, 64, 4, 2, 128), TileConfig(64, 32, 4, 3), TileConfig(64, 64, 4, 3)),
    128: (TileConfig(64, 64, 4, 3), TileConfig(128, 64, 8, 3), TileConfig(64, 128, 8, 4)),
    256: (TileConfig(128, 32, 8, 2), TileConfig(128, 16, 8, 2), TileConfig(32, 32, 8, 2)),
}
# These fit the 99 KB of shared memory that consumer cards have.
AMPERE_TILES = {
    64: (TileConfig(64, 32, 4, 3), TileConfig(64, 32, 4, 3), TileConfig(32, 64, 4, 3)),
    128: (TileConfig(128, 32, 8, 3), TileConfig(64, 32, 4, 3), TileConfig(32, 64, 8, 2)),
    256: (TileConfig(32, 32, 8, 2), TileConfig(32, 32, 8, 2), TileConfig(16, 32, 8, 2)),
}
FP32_TILES = {
    64: (TileConfig(32, 32, 4, 2),) * 3,
    128: (TileConfig(32, 16, 4, 2), TileConfig(32, 16, 4, 2), TileConfig(16, 32, 4, 2)),
    256: (TileConfig(16, 16, 8, 1),) * 3,
}


class _Launcher:
    """What the three kernels' launches have in common."""

    def __init__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        plan: AttentionPlan,
        scale: float,
        slopes: torch.Tensor | None,
        window: int | None,
    ) -> None:
        self.plan, self.window = plan, window
        _, heads, size = q.shape
        if q.dtype == torch.float32:
            table = FP32_TILES
        else:
            table = HOPPER_TILES if backend.cuda_capability(q.device) == 90 else AMPERE_TILES
        block_d = max(16, power_of_two(size))
        self.forward_tile, self.query_tile, self.key_tile = table[max(block_d, 64)]
        self.operands = [value for x in (q, k, v) for value in (x, x.stride(0), x.stride(1))]
        self.common: dict[str, Any] = {
            "end": plan.device_end,
            "positions": plan.device_positions,
            "num_keys": plan.num_keys,
            "slopes": slopes,
            "window": window,
            "scale": scale,
            "HEADS": heads,
            "GROUP": heads // k.shape[1],
            "D": size,
            "BLOCK_D": block_d,
        }
        # With ALiBi or fp32, the assembler would spill registers to fit one more program. The highest limit stops that.
        self.registers = 255 if slopes is not None or q.dtype == torch.float32 else None

    def schedule(self, build: Callable[..., Schedule], tile: TileConfig) -> Schedule:
        return self.plan.derive(build, tile.queries, tile.keys, self.window)

    def run(
        self, function: Any, tile: TileConfig, schedule: Schedule, per_tile: int, *tensors: Any, **rest: int
    ) -> None:
        with torch.cuda.device_of(schedule.programs):  # Triton launches on the current device.
            function[(len(schedule.programs) * per_tile,)](
                *self.operands,
                *tensors,
                programs=schedule.programs,
                runs=schedule.runs,
                BLOCK_Q=tile.queries,
                BLOCK_K=tile.keys,
                num_warps=tile.warps,
                num_stages=tile.stages,
                maxnreg=self.registers or tile.registers,
                enable_fp_fusion=True,  # Scaling a score and subtracting the row's maximum become one instruction.
                **self.common,
                **rest,
            )


def _check_supported(q: torch.Tensor) -> None:
    if q.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise ValueError(f"Triton attention takes float16, bfloat16 or float32, got {q.dtype}: use the torch kernels.")
    if q.dtype == torch.bfloat16 and q.device.type == "cpu":
        raise ValueError("Triton's interpreter multiplies bfloat16 wrongly: use float16, float32 or the torch kernels.")
    if q.shape[2] > MAX_HEAD_SIZE:
        raise ValueError(
            f"Triton attention takes heads up to {MAX_HEAD_SIZE}, got {q.shape[2]}: use the torch kernels."
        )


def _addressable(x: torch.Tensor) -> torch.Tensor:
    """The kernels need adjacent columns, and offsets within one tile that fit 32 bits."""
    return x if x.stride(2) == 1 and x.stride(0) * MAX_BLOCK < 2**31 else x.contiguous()


def _group_splits(schedule: Schedule, kv_heads: int, group: int) -> int:
    """The number of programs among which a KV head's query heads are divided. It divides `group`.

    A shared prompt has few key tiles, and they hold most of the work. If they were not divided, their programs would
    still be running while the rest of the GPU is idle.
    """
    needed = schedule.longest * CONCURRENT_PROGRAMS / (schedule.total * kv_heads)
    for splits in range(1, group):
        if group % splits == 0 and splits >= needed:
            return splits
    return group


def _sink_gradient(sinks: torch.Tensor, lse: torch.Tensor, delta: torch.Tensor) -> torch.Tensor:
    """A sink has no value, so raising it only shrinks each row's output, in proportion to the sink's probability."""
    probabilities = torch.exp2(sinks.float()[:, None] * math.log2(math.e) - lse)
    return -(probabilities * delta).sum(1)


class TritonAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None, *settings: Any
    ) -> torch.Tensor:
        _check_supported(q)
        q, k, v = _addressable(q), _addressable(k), _addressable(v)
        rows, heads, _ = q.shape
        out = q.new_empty(q.shape)
        # `lse` and `delta` are padded to whole tiles with zeros, so that the backward kernels read them without masks.
        allocate = q.new_zeros if any(ctx.needs_input_grad) else q.new_empty
        lse, delta = allocate((2, heads, ceil_div(rows, MAX_BLOCK) * MAX_BLOCK), dtype=torch.float32).unbind()
        if rows:
            launcher = _Launcher(q, k, v, *settings)
            tile = launcher.forward_tile
            schedule = launcher.schedule(schedule_by_query, tile)
            tensors = (out, lse, lse.stride(0), None if sinks is None else sinks.contiguous())
            first_query = launcher.plan.first_query
            launcher.run(kernel.attention_forward, tile, schedule, heads, *tensors, first_query=first_query)
        ctx.save_for_backward(q, k, v, sinks, out, lse, delta)
        ctx.settings = settings
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        q, k, v, sinks, out, lse, delta = ctx.saved_tensors
        launcher = _Launcher(q, k, v, *ctx.settings)
        launcher.plan.require_backward()
        rows, heads, size = q.shape
        kv_heads = k.shape[1]
        grad_q = q.new_empty(q.shape)
        if not rows:
            grad_sinks = None if sinks is None else torch.zeros_like(sinks)
            return grad_q, torch.zeros_like(k), torch.zeros_like(v), grad_sinks, None, None, None, None
        grad_out = grad_out.contiguous()
        statistics = (delta, lse, lse.stride(0))

        tile = launcher.query_tile
        schedule = launcher.schedule(schedule_by_query, tile)
        launcher.run(kernel.attention_backward_queries, tile, schedule, heads, out, grad_out, grad_q, *statistics)

        tile = launcher.key_tile
        schedule = launcher.schedule(schedule_by_key, tile)
        splits = _group_splits(schedule, kv_heads, heads // kv_heads)
        parts = kv_heads * splits
        partial = k.new_empty((2, rows, kv_heads, splits, size))
        tensors = (grad_out, *partial.unbind(), *statistics)
        launcher.run(kernel.attention_backward_keys, tile, schedule, parts, *tensors, heads_per_program=heads // parts)
        grad_k, grad_v = (partial.sum(3) if splits > 1 else partial.squeeze(3)).unbind()
        grad_sinks = _sink_gradient(sinks, lse[:, :rows], delta[:, :rows]) if ctx.needs_input_grad[3] else None
        return grad_q, grad_k, grad_v, grad_sinks, None, None, None, None
