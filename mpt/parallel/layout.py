"""Where a rank stands in the TP x PP x DP grid. Each model is handed its own layout."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from mpt.config.parallel import ParallelConfig
from mpt.errors import require
from mpt.parallel.axis import Axis
from mpt.parallel.rendezvous import connection_limit, join_job

PLACEMENTS = {"parallel": 0, "critic": 1, "rollout": 2}
"""Each section of keys that can describe some of a job's ranks, with the `Layout.placement` of those ranks."""
MOST_NEIGHBOURS = 8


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
    """0 on the main ranks, 1 on a critic's own, and 2 on those that only generate."""
    virtual_stages: int = 1
    """The chunks of a model on each pipeline rank. A micro-batch goes round the ranks once for each."""
    ep: Axis = field(default_factory=Axis)
    """Adjacent DP ranks that hold different experts. They must run every pass of a mixture of experts together."""
    across_ep: Axis = field(default_factory=Axis)
    """Set only with EP. Read it through `expert_dp`."""
    tp_and_ep: Axis = field(default_factory=Axis)
    """Set only with both TP and EP. Read it through `expert_ranks`."""
    cp: Axis = field(default_factory=Axis)
    """Adjacent DP ranks that have the same micro-batches, and split their rows. In all else they are replicas."""
    neighbours: Axis = field(default_factory=Axis)
    """Up to `MOST_NEIGHBOURS` adjacent DP ranks, which share the work of a rollout. Only their hosts talk."""
    section: str = "parallel"
    """The section of the keys that set these sizes, for error messages."""
    others: tuple["Layout", ...] = ()
    """Further layouts of the same `world`, from `with_other`."""

    def of(self, section: str) -> "Layout":
        """The layout of these same ranks that the keys of `section` describe, or this one if they describe none."""
        return next((other for other in self.others if other.section == section), self)

    def axes(self) -> Iterator[Axis]:
        """All of this layout's axes, and those of the others."""
        for layout in (self, *self.others):
            yield from (value for value in vars(layout).values() if isinstance(value, Axis))

    @property
    def cp_groups(self) -> Axis:
        """The CP groups, between which a batch's samples are split. It only counts them, and cannot communicate."""
        return Axis(self.dp.size // self.cp.size, self.dp.rank // self.cp.size)

    @property
    def expert_ranks(self) -> Axis:
        """The TP x EP ranks over which a layer's experts are split."""
        if self.ep.size == 1:
            return self.tp
        return self.ep if self.tp.size == 1 else self.tp_and_ep

    @property
    def expert_dp(self) -> Axis:
        """The DP ranks that hold the same experts as this one."""
        return self.dp if self.ep.size == 1 else self.across_ep

    def starts_model(self, virtual_stage: int) -> bool:
        return virtual_stage == 0 and self.pp.is_first

    def ends_model(self, virtual_stage: int) -> bool:
        return virtual_stage == self.virtual_stages - 1 and self.pp.is_last

    @staticmethod
    def create(
        config: ParallelConfig | None = None,
        device: torch.device | None = None,
        apart: tuple[int, ParallelConfig] | None = None,
        apart_section: str = "critic",
    ) -> "Layout":
        """Every rank must call this. `apart` is a number of ranks, taken from the end, and their own grid's config.

        `apart_section` says what those ranks are for: "critic" or "rollout".
        """
        config = config or ParallelConfig()
        size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
        main = size - apart[0] if apart else size
        set_apart = f" besides {apart_section}.ranks={apart[0]}" if apart else ""
        require(
            main > 0 and main % (config.tp * config.pp) == 0,
            f"parallel.tp={config.tp} and parallel.pp={config.pp} need a multiple of {config.tp * config.pp} "
            f"processes, but have {max(main, 0)}{set_apart}. Start them with torchrun --nproc-per-node.",
        )
        configs = [config]
        grids = [_grid(np.arange(main), config)]
        if apart:
            _, apart_config = apart
            configs.append(apart_config)
            grids.append(_grid(np.arange(main, size), apart_config))
        _check_tp_stays_on_a_node(grids)
        device = device or _claim_device()
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)
        if size == 1:
            return Layout(device)
        join_job(config.timeout)
        tables = [_group_table(grid, each.cp) for grid, each in zip(grids, configs, strict=True)]
        axes = _join_all(tables, device, config.timeout)
        job = _join([list(range(size))], device, config.timeout) if apart else axes["world"]
        layout = Layout(device, **axes, job=job, virtual_stages=config.virtual_stages)
        if job.rank < main:
            return layout
        placement = PLACEMENTS[apart_section]
        return replace(layout, placement=placement, section=apart_section, virtual_stages=apart_config.virtual_stages)

    def with_other(self, section: str, config: ParallelConfig, main_ranks: int) -> "Layout":
        """Arranges the main ranks, the job's first `main_ranks`, in a further way. `of(section)` gives that layout.

        Every rank of the job calls this. Those that are set apart get no further layout.
        """
        grid = _grid(np.arange(main_ranks), config)
        _check_tp_stays_on_a_node([grid])
        table = _group_table(grid, config.cp)
        del table["world"]
        axes = _join_all([table], self.device, config.timeout)
        axes.update(world=self.world, job=self.job)
        other = Layout(self.device, **axes, virtual_stages=config.virtual_stages, section=section)
        return self if self.placement else replace(self, others=(*self.others, other))

    def __str__(self) -> str:
        interleaving = f" ({self.virtual_stages} virtual stages each)" if self.virtual_stages > 1 else ""
        replicas = describe_dp(self.dp.size, self.ep.size, self.cp.size)
        return f"TP {self.tp.size} x PP {self.pp.size}{interleaving} x {replicas} on {self.device.type}"


def describe_dp(dp: int, ep: int, cp: int) -> str:
    groups = ", ".join(f"{name} {size}" for name, size in (("EP", ep), ("CP", cp)) if size > 1)
    return f"DP {dp} ({groups})" if groups else f"DP {dp}"


def check_groups_divide(dp: int, ep: int, cp: int) -> None:
    divisors = ", ".join(str(size) for size in range(1, dp + 1) if dp % size == 0)
    for key, size in (("ep", ep), ("cp", cp)):
        require(
            dp % size == 0,
            f"parallel.{key}={size} must divide the {dp} data-parallel ranks that parallel.tp and parallel.pp leave. "
            f"These do: {divisors}.",
        )


def _join_all(tables: Sequence[dict[str, np.ndarray]], device: torch.device, timeout: float) -> dict[str, Any]:
    """This rank's axis of each name. The tables are of different ranks."""
    rows = {name: [row for table in tables for row in table[name].tolist()] for name in tables[0]}
    rows["neighbours"] = [run for row in rows["dp"] for run in _even_runs(row, MOST_NEIGHBOURS)]
    axes = {name: _join(rows[name], device, timeout) for name in rows}
    # NCCL needs every rank of a group in its first operation, which a stage-to-stage transfer would not be.
    axes["pp"].sum_(torch.zeros(1, device=device))
    return axes


def _even_runs(ranks: list[int], longest: int) -> list[list[int]]:
    return [run.tolist() for run in np.array_split(ranks, math.ceil(len(ranks) / longest))]


def _join(rows: list[list[int]], device: torch.device, timeout: float) -> Axis:
    """Makes a group of each row of ranks, and returns the one that this rank is in."""
    rows = [row for row in rows if len(row) > 1]
    if not rows:
        return Axis()
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    limit = timedelta(seconds=timeout)
    group, _ = dist.new_subgroups_by_enumeration(rows, timeout=connection_limit(limit), backend=backend)
    own = next((row for row in rows if dist.get_rank() in row), None)
    if not own:
        return Axis()
    if connection_limit(limit) != limit:
        group.set_timeout(limit)
    return Axis(len(own), own.index(dist.get_rank()), group)


def _claim_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    count = torch.cuda.device_count()
    require(index < count, f"This node runs more processes than its {count} GPUs. Lower --nproc-per-node.")
    return torch.device("cuda", index)


def _grid(ranks: np.ndarray, config: ParallelConfig) -> np.ndarray:
    """The ranks as `[PP, DP / EP, EP, TP]`. TP ranks are adjacent, so that they share a node, and EP ranks are next."""
    check_groups_divide(len(ranks) // (config.tp * config.pp), config.ep, config.cp)
    return ranks.reshape(config.pp, -1, config.ep, config.tp)


def _group_table(grid: np.ndarray, cp: int) -> dict[str, np.ndarray]:
    """A row of ranks for each group."""
    pp, ep_groups, ep, tp = grid.shape
    dp = ep_groups * ep
    by_replica = grid.reshape(pp, dp, tp)
    stages = grid.reshape(pp, -1).T
    return {
        "tp": grid.reshape(-1, tp),
        "pp": stages,
        "dp": by_replica.transpose(0, 2, 1).reshape(-1, dp),
        "replica": by_replica.transpose(1, 0, 2).reshape(dp, -1),
        "tied": stages[:, sorted({0, pp - 1})],
        "world": grid.reshape(1, -1),
        "ep": grid.transpose(0, 1, 3, 2).reshape(-1, ep),
        "cp": by_replica.transpose(0, 2, 1).reshape(-1, cp),
        # These two are left out where they would repeat another kind of group, since each costs NCCL memory.
        "across_ep": grid.transpose(0, 2, 3, 1).reshape(-1, ep_groups if ep > 1 else 1),
        "tp_and_ep": grid.reshape(-1, ep * tp if min(ep, tp) > 1 else 1),
    }


def _check_tp_stays_on_a_node(grids: list[np.ndarray]) -> None:
    if per_node := int(os.environ.get("LOCAL_WORLD_SIZE", 0)):
        for nodes in (grid // per_node for grid in grids):
            require(
                (nodes == nodes[..., :1]).all(),
                f"A TP group of {nodes.shape[-1]} ranks would span nodes of {per_node}, and wait on the network in "
                "every layer. Choose a TP size that divides the ranks of a node, and use PP across nodes.",
            )
