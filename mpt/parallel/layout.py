"""Where a rank stands in the TP x PP x DP grid. Each model is handed its own layout."""

import os
from dataclasses import dataclass, field
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist

from mpt.config.parallel import ParallelConfig
from mpt.errors import require
from mpt.parallel.axis import Axis
from mpt.parallel.rendezvous import join_job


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
    """All ranks that hold the model."""
    job: Axis = field(default_factory=Axis)
    """All ranks, including those that hold other models instead."""
    placement: int = 0
    """0 on the main ranks, and 1 on those that were set apart."""
    virtual_stages: int = 1
    """The chunks of a model on each pipeline rank. A micro-batch goes round the ranks once for each."""

    def starts_model(self, virtual_stage: int) -> bool:
        return virtual_stage == 0 and self.pp.is_first

    def ends_model(self, virtual_stage: int) -> bool:
        return virtual_stage == self.virtual_stages - 1 and self.pp.is_last

    @staticmethod
    def create(
        config: ParallelConfig | None = None,
        device: torch.device | None = None,
        apart: tuple[int, ParallelConfig] | None = None,
    ) -> "Layout":
        """Every rank must call this. `apart` is a number of ranks, taken from the end, and their own grid's config."""
        config = config or ParallelConfig()
        size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
        main = size - apart[0] if apart else size
        require(
            main > 0 and main % (config.tp * config.pp) == 0,
            f"parallel.tp={config.tp} and parallel.pp={config.pp} need a multiple of {config.tp * config.pp} "
            f"processes, but have {max(main, 0)}. Start them with torchrun --nproc-per-node.",
        )
        grids = [np.arange(main).reshape(config.pp, -1, config.tp)]
        if apart:
            _, apart_config = apart
            grids.append(np.arange(main, size).reshape(apart_config.pp, -1, apart_config.tp))
        _check_tp_stays_on_a_node(grids)
        device = device or _claim_device()
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)
        if size == 1:
            return Layout(device)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        timeout = timedelta(seconds=config.timeout)
        join_job(config.timeout)

        def join(rows: list[list[int]]) -> Axis:
            """Makes a group of each row of ranks, and returns the one that this rank is in."""
            rows = [row for row in rows if len(row) > 1]
            if not rows:
                return Axis()
            group, _ = dist.new_subgroups_by_enumeration(rows, timeout=timeout, backend=backend)
            own = next((row for row in rows if dist.get_rank() in row), None)
            return Axis(len(own), own.index(dist.get_rank()), group) if own else Axis()

        tables = list(map(_group_table, grids))
        axes = {name: join([row for table in tables for row in table[name].tolist()]) for name in tables[0]}
        job = join([list(range(size))]) if apart else axes["world"]
        # NCCL needs every rank of a group in its first operation, which a stage-to-stage transfer would not be.
        axes["pp"].sum_(torch.zeros(1, device=device))
        if job.rank >= main:
            return Layout(device, **axes, job=job, placement=1, virtual_stages=apart_config.virtual_stages)
        return Layout(device, **axes, job=job, placement=0, virtual_stages=config.virtual_stages)

    def __str__(self) -> str:
        interleaving = f" ({self.virtual_stages} virtual stages each)" if self.virtual_stages > 1 else ""
        return f"TP {self.tp.size} x PP {self.pp.size}{interleaving} x DP {self.dp.size} on {self.device.type}"


def _claim_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    count = torch.cuda.device_count()
    require(index < count, f"This node runs more processes than its {count} GPUs. Lower --nproc-per-node.")
    return torch.device("cuda", index)


def _group_table(grid: np.ndarray) -> dict[str, np.ndarray]:
    """A row of ranks for each group. TP ranks are adjacent, so that they share a node; stages are furthest apart."""
    pp, dp, tp = grid.shape
    stages = grid.reshape(pp, -1).T
    return {
        "tp": grid.reshape(-1, tp),
        "pp": stages,
        "dp": grid.transpose(0, 2, 1).reshape(-1, dp),
        "replica": grid.transpose(1, 0, 2).reshape(dp, -1),
        "tied": stages[:, sorted({0, pp - 1})],
        "world": grid.reshape(1, -1),
    }


def _check_tp_stays_on_a_node(grids: list[np.ndarray]) -> None:
    if per_node := int(os.environ.get("LOCAL_WORLD_SIZE", 0)):
        for nodes in (grid // per_node for grid in grids):
            require(
                (nodes == nodes[..., :1]).all(),
                f"A TP group of {nodes.shape[2]} ranks would span nodes of {per_node}, and wait on the network in "
                "every layer. Choose a TP size that divides the ranks of a node, and use PP across nodes.",
            )
