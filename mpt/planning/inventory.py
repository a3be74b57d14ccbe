"""What a rank holds on any grid, scaled from one build of the whole models.

Building each stage of each grid would take the search minutes. This takes every weight as split evenly over TP, so
it is a little low wherever ranks hold copies. The layout that the search chooses is then built for real.
"""

import copy
import functools
from itertools import chain
from typing import NamedTuple

import numpy as np

from mpt.config.parallel import FrozenLayoutKeys, ParallelConfig
from mpt.models.gpt import GPTModel
from mpt.models.stages import stage_chunks
from mpt.parallel.axis import Axis
from mpt.parallel.layout import Layout
from mpt.planning.holdings import GATHERED, HEAD, Holdings, Sizes, build_holdings, sampler_sizes
from mpt.planning.job import Grid, Job
from mpt.planning.phases import Moment, resident

_FIRST_STAGE_MODULES = ("embedding", "project_in", "embedding_norm", "positions")


class Split(NamedTuple):
    """A rank's bytes of some tensors. Those of routed experts are apart, since fewer DP ranks hold copies of them."""

    dense: float
    experts: float

    @property
    def total(self) -> float:
        return self.dense + self.experts

    def dp_share(self, grid: Grid) -> float:
        """What is left on a rank once each tensor is split over the DP ranks that hold it."""
        return (self.dense + self.experts * grid.ep) / grid.dp


class Weights(NamedTuple):
    """A role's weights on one rank."""

    whole: Split
    own: Split
    """Without those that an earlier role holds too."""
    trained: Split


class Inventory:
    """`placement` says which ranks, as in `Layout`."""

    def __init__(self, job: Job, placement: int) -> None:
        self.job = job
        self._whole = build_holdings(job, Grid().layout(), placement, job.unsplit_config)
        self.models = self._whole.models
        self.trained = self._whole.trained
        self.has_experts = {role: bool(model.config.moe_specs) for role, model in self.models.items()}
        self._roles = {role for role, kind in self._whole.sizes if kind == "weights"}
        seen: set[tuple] = set()
        self._by_depth = {role: _bytes_by_depth(model, seen) for role, model in self.models.items()}
        self._by_stage = functools.cache(self._sum_stages)
        self._chunks = functools.cache(self._cut)
        self.grid_of = functools.cache(self._grid_of)
        self.weights = functools.cache(self._weights)
        self.sizes = functools.cache(self._sizes)

    def layout_keys(self, role: str) -> FrozenLayoutKeys | None:
        """The keys that give a frozen role a layout of its own, if any of them is set."""
        section = getattr(self.job.config, role.split()[0], None)
        is_own = isinstance(section, FrozenLayoutKeys) and section.has_own_layout and role not in self.trained
        return section if is_own else None

    def fullest_stage(self, role: str, grid: Grid) -> int:
        return int(self._by_stage(role, grid.pp, grid.virtual_stages)[:, 0].sum(1).argmax())

    def telling_stages(self, grid: Grid) -> list[int]:
        """The stages that can set the peak: the two ends, and the one with the most of the trained model."""
        return sorted({0, grid.pp - 1, *(self.fullest_stage(role, grid) for role in self.trained[:1])})

    def idle_bytes(self, grid: Grid, offload: bool) -> int:
        """The most that the roles hold on a rank during generation."""
        stages = (self.sizes(grid, stage) for stage in self.telling_stages(grid))
        return max(sum(resident(sizes, Moment("generate"), offload).values()) for sizes in stages)

    def sampler_sizes(self, grid: Grid) -> Sizes:
        """Those of the fullest stage of a copy of the actor on this grid."""
        weights = self.weights("actor", grid, self.fullest_stage("actor", grid))
        return sampler_sizes(self.models["actor"], int(weights.whole.total), int(weights.trained.total))

    def gathered(self, role: str, grid: Grid, stage: int) -> Split:
        """The weights of which the role keeps only its DP share while it is idle. `grid` is the main one."""
        if role == "actor" or len(self._roles) == 1:
            return Split(0, 0)
        own_grid, own_stage = self._place(role, grid, stage)
        dense, experts = self._held(role, grid, own_grid, own_stage)
        return Split(dense * (own_grid.dp > 1), experts * (own_grid.dp > own_grid.ep))

    def holdings(self, grid: Grid, stage: int) -> Holdings:
        models = {role: self.stage_of(role, *self._place(role, grid, stage)) for role in self.models}
        return Holdings(models, list(self.trained), sizes=self.sizes(grid, stage))

    def stage_of(self, role: str, grid: Grid, stage: int) -> GPTModel:
        """The whole model posing as one stage. It has the stage's blocks and layout, but its tensors stay whole."""
        whole = self.models[role]
        model = copy.copy(whole)
        layout: Layout = grid.layout(stage)
        chunks = self._chunks(role, grid.pp, grid.virtual_stages)
        layers = {str(depth): whole.layers[str(depth)] for depth in chain(*chunks[stage])}
        vars(model).update(
            layout=layout,
            ep=layout.ep if self.has_experts[role] else Axis(),
            stage_chunks=chunks,
            chunks=chunks[stage],
            _modules=whole._modules | {"layers": layers},
        )
        return model

    def _sizes(self, grid: Grid, stage: int) -> Sizes:
        sizes = dict(self._whole.sizes)
        for role in self._roles - self.models.keys():
            # A classifier that transformers runs is whole on every rank that uses it.
            if grid.dp > 1 and len(self._roles) > 1:
                sizes[role, GATHERED] = sizes[role, "weights"]
                sizes[role, "weights"] //= grid.dp
        for role in self.models:
            own_grid, own_stage = self._place(role, grid, stage)
            held, gathered = self._held(role, grid, own_grid, own_stage), self.gathered(role, grid, stage)
            sizes[role, "weights"] = int(held.total - gathered.total + gathered.dp_share(own_grid))
            sizes[role, GATHERED] = int(gathered.total)
            if (head := sizes.pop((role, HEAD), 0)) and stage == grid.pp - 1:
                sizes[role, HEAD] = head // grid.tp
            if role in self.trained:
                trained = self.weights(role, grid, stage).trained
                everything = self._by_depth[role][:, Weights._fields.index("trained")].sum()
                sizes[role, "gradients"] = int(sizes[role, "gradients"] * trained.total / everything)
                sizes[role, "optimizer"] = int(sizes[role, "optimizer"] * trained.dp_share(grid) / everything)
        return sizes

    def _held(self, role: str, grid: Grid, own_grid: Grid, own_stage: int) -> Split:
        """A role with a layout of its own shares no weights."""
        weights = self.weights(role, own_grid, own_stage)
        return weights.own if own_grid == grid else weights.whole

    def _grid_of(self, role: str, grid: Grid) -> Grid:
        keys = self.layout_keys(role)
        if not keys:
            return grid
        usual = ParallelConfig(grid.tp, grid.pp, ep=grid.ep, cp=grid.cp)
        sizes = keys.sizes(role.split()[0], usual, grid.ranks, self.has_experts[role])
        return Grid.of(sizes, grid.ranks) if sizes else grid

    def _place(self, role: str, grid: Grid, stage: int) -> tuple[Grid, int]:
        """A role's own grid, and its stage beside this one of the main grid. The two last stages go together."""
        own = self.grid_of(role, grid)
        return own, own.pp - 1 if stage == grid.pp - 1 else stage * own.pp // grid.pp

    def _weights(self, role: str, grid: Grid, stage: int) -> Weights:
        columns = self._by_stage(role, grid.pp, grid.virtual_stages)[stage].tolist()
        return Weights(*(Split(dense / grid.tp, experts / (grid.tp * grid.ep)) for dense, experts in columns))

    def _cut(self, role: str, pp: int, virtual_stages: int) -> list[list[range]]:
        model = self.models[role]
        return stage_chunks(model.config, pp, virtual_stages, model.has_vocabulary)

    def _sum_stages(self, role: str, pp: int, virtual_stages: int) -> np.ndarray:
        table = self._by_depth[role]
        stages = np.stack([table[list(chain(*chunks))].sum(0) for chunks in self._chunks(role, pp, virtual_stages)])
        first, last = table[-2:]
        stages[0] += first
        stages[-1] += last
        if pp > 1 and self.models[role].is_tied:
            stages[-1] += first
        return stages


def _bytes_by_depth(model: GPTModel, seen: set[tuple]) -> np.ndarray:
    """`[blocks + 2, fields of Weights, fields of Split]`. The last two rows are for what only an end stage has."""
    table = np.zeros((model.config.num_layers + 2, len(Weights._fields), len(Split._fields)))
    for name, parameter in model.named_parameters():
        module, *rest = name.split(".")
        end_row = -2 if module in _FIRST_STAGE_MODULES else -1
        row = int(rest[0]) if module == "layers" else end_row
        place = parameter.untyped_storage(), parameter.storage_offset()
        counts = True, place not in seen, parameter.requires_grad
        table[row, :, int("experts" in rest)] += parameter.nbytes * np.array(counts)
        seen.add(place)
    return table
