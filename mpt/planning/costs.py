"""The seconds that one pipeline stage takes for a pass or a decode step, estimated from the layers' specs.

Matmuls take their FLOPs or the reading of their weights, blended where the two are close. Attention, the small
kernels' memory traffic and the collectives come on top, since none of them overlaps with the matmuls.
"""

import functools
import math
from collections import Counter
from itertools import chain
from typing import NamedTuple

import numpy as np

from mpt.models.footprint import footprint_on
from mpt.models.gpt import GPTModel
from mpt.models.layers import AttentionSpec, DeltaNetSpec, LayerSpec, MoESpec
from mpt.models.layers.block import Block
from mpt.models.layers.spec import KVState
from mpt.models.stages import stage_chunks
from mpt.parallel.layout import Layout
from mpt.planning.hardware import Link
from mpt.planning.job import Cluster, Grid
from mpt.planning.traffic import mixer_sends, sublayer_sends

# These six are fitted to measurements on an H100. docs/planning.md says to which, and gives the errors.
MATMUL_EFFICIENCY = 0.83
"""The share of the best matmul rate that a model's matmuls reach."""
ATTENTION_EFFICIENCY = 0.4
ACTIVATION_TOUCHES = 2.0
"""How often a forward pass reads or writes each value that it makes. A backward pass does so twice as often."""
LAUNCH_SECONDS = 40e-6
"""The host's time per kernel outside a CUDA graph."""
GRAPH_KERNEL_SECONDS = 3e-6
"""The time that a kernel in a CUDA graph takes beyond its work."""
DECODE_TOUCHES = 3.0
"""As `ACTIVATION_TOUCHES`, for the short kernels of a decode step."""

# The kernels of a dense layer were counted on a GPU. The others are read off the code.
LAYER_KERNELS = 12
EXPERT_KERNELS = 8
ADAPTER_KERNELS = 2
DELTA_STEP_KERNELS = 3
DELTA_RULE_KERNELS = 60
# Without tensor cores, which mpt does not use in fp32, an H100's rate is lower by this factor.
FP32_SLOWDOWN = 15
FP32_BYTES = 4


class Work(NamedTuple):
    """A micro-batch, before CP splits it."""

    rows: float
    scored: float
    pairs: float
    """The number of keys that its rows see, all together."""


class PassCost(NamedTuple):
    """The seconds of a pass over some layers, by what they grow with."""

    matmul_per_row: float = 0
    head_per_row: float = 0
    weights: float = 0
    per_pair: float = 0
    per_windowed_pair: float = 0
    other_per_row: float = 0
    latency: float = 0
    launches: float = 0
    """The host's time, which runs beside the GPU's."""
    window: float = 0

    def seconds(self, work: Work) -> float:
        rows, scored, pairs = work
        matmuls = math.hypot(rows * self.matmul_per_row + scored * self.head_per_row, self.weights)
        attention = pairs * self.per_pair + min(pairs, rows * self.window) * self.per_windowed_pair
        return max(self.launches, matmuls + attention + rows * self.other_per_row + self.latency)


class DecodeCost(NamedTuple):
    """The seconds of a decode step on some layers, by what they grow with."""

    matmul_per_row: float = 0
    weights: float = 0
    expert_weights: float = 0
    """For reading all of this rank's experts. A step reads only those that some row has chosen."""
    per_token: float = 0
    per_windowed_token: float = 0
    other_per_row: float = 0
    latency: float = 0
    launches: float = 0


class _Layer(NamedTuple):
    """All that decides a block's cost."""

    spec: LayerSpec
    adapters: int
    has_backward: bool
    trains_weights: bool


class ModelCosts:
    """`model` is whole. Its costs on any grid follow from its specs."""

    def __init__(self, model: GPTModel, cluster: Cluster) -> None:
        self.model = model
        self.cluster = cluster
        self._itemsize = model.dtype.itemsize
        self._flops = cluster.speeds.flops / (FP32_SLOWDOWN if self._itemsize == FP32_BYTES else 1)
        self._bandwidth = cluster.speeds.memory
        self._row_bytes = model.config.hidden_size * self._itemsize
        self._window = max((window for window in model.config.windows if window), default=0)
        self._mixture = next(iter(model.config.moe_specs.values()), None)
        backward_blocks = set(model.backward_blocks)
        layers = [_describe(block, block in backward_blocks) for block in model.blocks]
        self._kinds = list(dict.fromkeys(layers))
        self._kind_at = [self._kinds.index(layer) for layer in layers]
        self._counts = functools.cache(self._count_kinds)
        self._layer_passes = functools.cache(self._passes_by_kind)
        self._layer_steps = functools.cache(self._steps_by_kind)

    def forward(self, grid: Grid) -> list[PassCost]:
        """For each stage."""
        forward, _, _ = self._layer_passes(*self._splits(grid))
        return self._stages(grid, forward, self._head(grid, matmuls=1), directions=1)

    def prefill(self, grid: Grid) -> list[PassCost]:
        """For each stage. Prefill computes no logits."""
        forward, _, _ = self._layer_passes(*self._splits(grid))
        return self._stages(grid, forward, PassCost(), directions=1)

    def update(self, grid: Grid, recompute: bool) -> list[PassCost]:
        """Both passes, for each stage."""
        forward, backward, again = self._layer_passes(*self._splits(grid))
        layers = forward + backward + again if recompute else forward + backward
        trains_head = self.model.has_vocabulary and self.model.head_weight.requires_grad
        return self._stages(grid, layers, self._head(grid, matmuls=3 if trains_head else 2), directions=2)

    def decode_seconds(
        self, grid: Grid, rows: np.ndarray, tokens: np.ndarray, windowed_tokens: np.ndarray, graphs: bool = True
    ) -> np.ndarray:
        """For decode steps of a replica, each with so many rows, which read so many cached tokens."""
        tp, ep, _ = self._splits(grid)
        table = self._counts(grid.pp, grid.virtual_stages) @ self._layer_steps(tp, ep)
        table[-1] += self._decode_head(tp)
        # Each field becomes a column with an entry per stage.
        cost = DecodeCost(*table.T[:, :, None])
        # The batch is cut into a lane for each stage, and each lane reads the weights again.
        lanes = np.clip(rows, 1, grid.pp)
        lane_rows = rows / lanes
        weights = cost.weights
        if self._mixture:
            weights = weights + cost.expert_weights * self._mixture.chosen_share(lane_rows * ep)
        cache = (tokens * cost.per_token + windowed_tokens * cost.per_windowed_token) / lanes
        turns = np.hypot(lane_rows * cost.matmul_per_row, weights) + cache + lane_rows * cost.other_per_row
        turns = turns + cost.latency
        if not graphs:
            turns = np.maximum(turns, cost.launches)
        if grid.pp > 1:
            # The hops lie outside the graphs, so the host issues a send, a receive and a replay for each.
            link = self.cluster.between_stages(grid)
            hop = link.latency + 3 * LAUNCH_SECONDS + lane_rows * self._row_bytes / link.bytes_per_second
            turns = turns + grid.virtual_stages * hop
        return np.maximum(lanes * turns.max(0), turns.sum(0))

    def _splits(self, grid: Grid) -> tuple[int, int, int]:
        return grid.tp, grid.ep if self._mixture else 1, grid.cp

    def _count_kinds(self, pp: int, virtual_stages: int) -> np.ndarray:
        """`[stages, kinds]`: the number of layers."""
        stages = stage_chunks(self.model.config, pp, virtual_stages, self.model.has_vocabulary)
        counts = [Counter(self._kind_at[depth] for depth in chain(*chunks)) for chunks in stages]
        return np.array([[count[kind] for kind in range(len(self._kinds))] for count in counts], float)

    def _stages(self, grid: Grid, layers: np.ndarray, head: PassCost, directions: int) -> list[PassCost]:
        table = self._counts(grid.pp, grid.virtual_stages) @ layers
        table[-1] += head
        if grid.pp > 1:
            link = self.cluster.between_stages(grid)
            hops = directions * grid.virtual_stages
            per_row = hops * self._row_bytes / (grid.tp * grid.cp) / link.bytes_per_second
            table += PassCost(other_per_row=per_row, latency=hops * link.latency, launches=2 * hops * LAUNCH_SECONDS)
        table += PassCost(window=self._window)
        return [PassCost(*row) for row in table.tolist()]

    def _head(self, grid: Grid, matmuls: int) -> PassCost:
        if not self.model.has_vocabulary:
            return PassCost()
        flops = matmuls * self.model.config.head_flops / grid.tp
        return PassCost(
            head_per_row=self._matmul_seconds(flops) / grid.cp,
            weights=self._read_seconds(flops),
            launches=matmuls * LAYER_KERNELS * LAUNCH_SECONDS,
        )

    def _decode_head(self, tp: int) -> DecodeCost:
        config = self.model.config
        flops = config.head_flops / tp
        # The logits are written in fp32, and the sampler reads them.
        logits = 2 * FP32_BYTES * config.vocab_size / tp / self._bandwidth
        latency = 2 * self.cluster.ring(tp, 1).latency if tp > 1 else 0
        matmul = flops / self._flops
        return DecodeCost(
            matmul_per_row=matmul, weights=self._read_seconds(flops), other_per_row=logits, latency=latency
        )

    def _passes_by_kind(self, tp: int, ep: int, cp: int) -> np.ndarray:
        """`[3, kinds, fields]`: a forward pass, a backward pass, and the forward pass that recomputation adds."""
        layout = Grid(tp, dp=math.lcm(ep, cp), ep=ep, cp=cp).layout()
        table = []
        for layer in self._kinds:
            forward = self._pass(layer, layout, is_backward=False)
            if layer.has_backward:
                table.append((forward, self._pass(layer, layout, is_backward=True), forward))
            else:
                table.append((forward, PassCost(), PassCost()))
        return np.array(table).swapaxes(0, 1)

    def _pass(self, layer: _Layer, layout: Layout, is_backward: bool) -> PassCost:
        spec, tp, ep, cp = layer.spec, layout.tp.size, layout.ep.size, layout.cp.size
        factor = 2 if is_backward else 1
        weight_reads = self._read_seconds(sum(_weight_flops(spec, tp, ep)))
        matmuls = 1
        if is_backward and layer.trains_weights:
            matmuls = 2
            # The weights' gradient is added to its fp32 buffer.
            weight_reads *= 1 + 2 * FP32_BYTES / self._itemsize
        per_pair = factor * spec.mixer.flops_per_pair / (tp * cp) / (ATTENTION_EFFICIENCY * self._flops)
        is_windowed = isinstance(spec.mixer, AttentionSpec) and bool(spec.mixer.window)

        per_row = factor * ACTIVATION_TOUCHES * self._activation_seconds(spec, layout)
        links = {"TP": self.cluster.ring(tp, 1), "EP": self.cluster.all_to_all(tp * ep, 1)}
        sends = [
            (links[axis], sent.backward if is_backward else sent.forward)
            for sublayer in spec.sublayers
            for axis, sent in sublayer_sends(sublayer, layout)
        ]
        if cp > 1:
            sends.append((self.cluster.all_to_all(cp, tp), mixer_sends(spec.mixer, layout)))
        sending, latencies = self._sending(sends)
        # A sublayer sends on its way in and on its way out.
        collectives = 2 * len(latencies)
        kernels = factor * _kernels(layer, DELTA_RULE_KERNELS) + collectives
        return PassCost(
            matmul_per_row=self._matmul_seconds(matmuls * spec.flops_per_token / (tp * cp)),
            weights=weight_reads,
            per_pair=0 if is_windowed else per_pair,
            per_windowed_pair=per_pair if is_windowed else 0,
            other_per_row=(per_row + sending) / cp,
            latency=2 * sum(latencies),
            launches=kernels * LAUNCH_SECONDS,
        )

    def _steps_by_kind(self, tp: int, ep: int) -> np.ndarray:
        layout = Grid(tp, dp=ep, ep=ep).layout()
        return np.array([self._step(layer, layout) for layer in self._kinds])

    def _step(self, layer: _Layer, layout: Layout) -> DecodeCost:
        spec, tp, ep = layer.spec, layout.tp.size, layout.ep.size
        links = {"TP": self.cluster.ring(tp, 1), "EP": self.cluster.ring(ep, tp)}
        sends = [(links[axis], sent.sampling) for each in spec.sublayers for axis, sent in sublayer_sends(each, layout)]
        per_row, latencies = self._sending(sends)
        if ep > 1 and isinstance(spec.feed_forward, MoESpec):
            # TP needs one all-reduce, but EP a gather and a scatter.
            latencies.append(links["EP"].latency)
        per_row += DECODE_TOUCHES * self._activation_seconds(spec, layout, with_scratch=False)

        state = spec.mixer.cache_state(tp)
        per_token = 0.0
        if isinstance(state, KVState):
            per_token = 2 * state.kv_heads * state.head_dim * self._itemsize / self._bandwidth
        else:
            # A recurrent state is read and written back.
            per_row += 2 * FP32_BYTES * math.prod(state.shape) / self._bandwidth
        is_windowed = isinstance(state, KVState) and bool(state.window)
        dense, experts = _weight_flops(spec, tp, ep)
        kernels = _kernels(layer, DELTA_STEP_KERNELS)
        return DecodeCost(
            matmul_per_row=spec.flops_per_token / tp / self._flops,
            weights=self._read_seconds(dense),
            expert_weights=self._read_seconds(experts),
            per_token=0 if is_windowed else per_token,
            per_windowed_token=per_token if is_windowed else 0,
            other_per_row=per_row,
            latency=kernels * GRAPH_KERNEL_SECONDS + sum(latencies),
            launches=(kernels + len(latencies)) * LAUNCH_SECONDS,
        )

    def _sending(self, sends: list[tuple[Link, float]]) -> tuple[float, list[float]]:
        """From the hidden rows per token on each link, to the seconds per token and the latency of each link in use."""
        seconds = sum(rows * self._row_bytes / link.bytes_per_second for link, rows in sends)
        return seconds, [link.latency for link, rows in sends if rows]

    def _activation_seconds(self, spec: LayerSpec, layout: Layout, with_scratch: bool = True) -> float:
        """For going once over all that a layer makes for one token."""
        values = 2 * spec.norms_per_sublayer * spec.norm.saved_values(layout.tp.size)
        for sublayer in spec.sublayers:
            footprint = footprint_on(layout, sublayer)
            values += footprint.saved + (footprint.scratch if with_scratch else 0)
        return values * self._itemsize / self._bandwidth

    def _matmul_seconds(self, flops: float) -> float:
        return flops / (MATMUL_EFFICIENCY * self._flops)

    def _read_seconds(self, flops_per_row: float) -> float:
        """For reading the weights of a matmul, which takes two FLOPs per row and weight."""
        return flops_per_row / 2 * self._itemsize / self._bandwidth


def _describe(block: Block, has_backward: bool) -> _Layer:
    adapters = sum(getattr(module, "lora_A", None) is not None for module in block.modules())
    trains_weights = not adapters and any(parameter.requires_grad for parameter in block.parameters())
    return _Layer(block.spec, adapters, has_backward, trains_weights)


def _weight_flops(spec: LayerSpec, tp: int, ep: int) -> tuple[float, float]:
    """The FLOPs of one row through all of a rank's weights: those outside the routed experts, and those inside."""
    moe = spec.feed_forward
    if not isinstance(moe, MoESpec):
        return spec.flops_per_token / tp, 0
    return (spec.flops_per_token - moe.top_k * moe.expert_flops) / tp, moe.experts * moe.expert_flops / (tp * ep)


def _kernels(layer: _Layer, delta_net_kernels: int) -> int:
    kernels = LAYER_KERNELS + ADAPTER_KERNELS * layer.adapters
    if isinstance(layer.spec.feed_forward, MoESpec):
        kernels += EXPERT_KERNELS
    if isinstance(layer.spec.mixer, DeltaNetSpec):
        kernels += delta_net_kernels
    return kernels
