"""Where a rank stands in the TP x PP x DP grid. Each model is handed its own layout."""

import os
from dataclasses import dataclass, field
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist

from mpt.errors import require
from mpt.parallel.axis import Axis
from mpt.parallel.config import ParallelConfig


@dataclass(frozen=True)
class Layout:
    """`Layout()` is one process on the CPU; `Layout.create` joins a torchrun job."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    tp: Axis = field(default_factory=Axis)
    pp: Axis = field(default_factory=Axis)
    dp: Axis = field(default_factory=Axis)
    replica: Axis = field(default_factory=Axis)
    """The TP x PP ranks that hold one copy of a model."""
    tied: Axis = field(default_factory=Axis)
    """The first and the last stage, which both hold tied embeddings."""
    world: Axis = field(default_factory=Axis)

    @staticmethod
    def create(config: ParallelConfig | None = None, device: torch.device | None = None) -> "Layout":
        """Every rank must call this. TP ranks are adjacent, so that they share a node; stages are furthest apart."""
        config = config or ParallelConfig()
        timeout = timedelta(seconds=config.timeout)
        size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
        require(
            size % (config.tp * config.pp) == 0,
            f"parallel.tp={config.tp} and parallel.pp={config.pp} need a multiple of {config.tp * config.pp} "
            f"processes, but there are {size}. Start them with torchrun --nproc-per-node.",
        )
        device = device or _claim_device()
        if size == 1:
            return Layout(device)
        if not dist.is_initialized():
            dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=timeout)

        grid = np.arange(size).reshape(config.pp, -1, config.tp)
        stages = grid.reshape(config.pp, -1).T
        layout = Layout(
            device,
            tp=_join(grid.reshape(-1, config.tp), device, timeout),
            pp=_join(stages, device, timeout),
            dp=_join(grid.transpose(0, 2, 1).reshape(-1, grid.shape[1]), device, timeout),
            replica=_join(grid.transpose(1, 0, 2).reshape(grid.shape[1], -1), device, timeout),
            tied=_join(stages[:, sorted({0, config.pp - 1})], device, timeout),
            world=_join(grid.reshape(1, -1), device, timeout),
        )
        # NCCL needs every rank of a group in its first operation, which a stage-to-stage transfer would not be.
        layout.pp.sum_(torch.zeros(1, device=device))
        return layout

    def __str__(self) -> str:
        return f"TP {self.tp.size} x PP {self.pp.size} x DP {self.dp.size} on {self.device.type}"


def _claim_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())), torch.cuda.device_count()
    require(index < count, f"This node runs more processes than its {count} GPUs. Lower --nproc-per-node.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _join(rows: np.ndarray, device: torch.device, timeout: timedelta) -> Axis:
    """Makes a group of each row of ranks, and returns the one that this rank is in."""
    if rows.shape[1] == 1:
        return Axis()
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    group, _ = dist.new_subgroups_by_enumeration(rows.tolist(), timeout=timeout, backend=backend)
    return Axis(rows.shape[1], dist.get_rank(group), group) if dist.get_rank() in rows else Axis()
