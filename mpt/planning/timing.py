"""An estimate of a step's seconds, from the stages' costs, the trainer's schedule and the course of generation."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpt.data.schedule import Lengths
from mpt.generation.cache import KVCache
from mpt.parallel.one_f_one_b import bubble_share, update_length
from mpt.planning.costs import FP32_BYTES, ModelCosts, PassCost, Work
from mpt.planning.inventory import Inventory, Split
from mpt.planning.job import Cluster, Grid, packed_sizes
from mpt.planning.tail import CacheShape, Course, follow, slowest_shares
from mpt.planning.traffic import count_passes

# Adam reads four fp32 values per weight and writes three. The norm and the copy to 16 bits read two more.
OPTIMIZER_BYTES_PER_WEIGHT = 38
# The dearest micro-batches come first and cause the bubble, so only so many rounds of them are simulated.
SIMULATED_ROUNDS = 4
# Budgets within this factor of each other share one simulation.
BUDGET_STEP = 1.02


class StepTime(NamedTuple):
    """Estimated seconds on the ranks that take longest."""

    generate: float = 0
    score: float = 0
    update: float = 0
    weights: float = 0
    """Moving weights and optimizer state between the phases."""
    is_overlapped: bool = False
    """Generation runs beside training, on ranks of its own."""

    @property
    def total(self) -> float:
        training = self.score + self.update
        return self.weights + (max(self.generate, training) if self.is_overlapped else self.generate + training)


class _Run(NamedTuple):
    """The seconds of one pass over all of a replica's micro-batches."""

    length: float
    busy: float
    """Without the pipeline's bubble."""
    last: float
    """Those of the last micro-batch alone."""


class _Totals(NamedTuple):
    """A batch in sum. A unit is what no schedule cuts: a sample, or a preference pair."""

    work: Work
    units: int
    dearest_unit: Work


class Timer:
    """For the roles of one inventory. A `rough` estimate takes the schedule as even, and is a hundred times faster."""

    def __init__(self, inventory: Inventory, cluster: Cluster) -> None:
        self.inventory = inventory
        self.job = job = inventory.job
        self.cluster = cluster
        self.costs = {role: ModelCosts(model, cluster) for role, model in inventory.models.items()}
        self._scorers = [role for role in self.costs if count_passes(job, role, role in inventory.trained).scoring]
        self._totals = functools.cache(self._sum_part)
        self._slowest = functools.cache(self._slowest_stage)
        self._microbatches = functools.cache(self._telling_microbatches)
        self._optimizer = functools.cache(self._optimizer_seconds)
        self._shares = functools.cache(self._slowest_shares)
        self._courses = functools.cache(self._follow)
        self._generation = functools.cache(self._generation_seconds)
        self.cache_shape = functools.cache(self._cache_shape)

    def score(self, grid: Grid, microbatch_tokens: int, rough: bool = False) -> float:
        """The passes without gradients."""
        seconds = 0.0
        for role in self._scorers:
            own = self.inventory.grid_of(role, grid)
            cost = self._slowest(role, own, None)
            seconds += self._run(cost, own, microbatch_tokens, 1, rough, has_backward=False).length
        return seconds

    def update(self, grid: Grid, microbatch_tokens: int, recompute: bool, rough: bool = False) -> float:
        """All of a step's updates."""
        seconds = 0.0
        for role in self.inventory.trained:
            run = self._run(self._slowest(role, grid, recompute), grid, microbatch_tokens, self.job.minibatches, rough)
            reduction, rest = self._optimizer(role, grid)
            # Gradients cross DP during the last backward pass, which takes about two thirds of a micro-batch's time.
            seconds += run.length + max(0, reduction - run.last * 2 / 3) + rest
        return seconds * self.job.updates

    def bubble(self, grid: Grid, microbatch_tokens: int, recompute: bool) -> float:
        """The share of an update's passes for which the slowest stage waits."""
        cost = self._slowest(self.inventory.trained[0], grid, recompute)
        run = self._run(cost, grid, microbatch_tokens, self.job.minibatches, rough=False)
        return max(0, 1 - run.busy / run.length)

    def generate(self, grid: Grid, budget: float) -> float:
        """Until the last replica has ended its answers, with a cache of `budget` bytes on each rank."""
        # With staleness the long answers span several steps, which then share one tail.
        steps = 1 + self.job.config.rollout.max_staleness
        level = math.floor(math.log(max(budget, 1), BUDGET_STEP))
        return self._generation(grid._replace(cp=1), level, steps) / steps

    def residency(self, grid: Grid, offload: bool) -> float:
        """For gathering the idle roles' weights before they score, and for the trips to host memory and back."""
        inventory = self.inventory
        stage = inventory.fullest_stage(inventory.trained[0], grid)
        seconds = sum(
            self._gather(inventory.gathered(role, grid, stage), inventory.grid_of(role, grid)) for role in self._scorers
        )
        if offload:
            sizes = inventory.sizes(grid, stage)
            parked = sum(sizes[role, "optimizer" if role in inventory.trained else "weights"] for role in self.costs)
            seconds += 2 * parked / self.cluster.speeds.host
        return seconds

    def transfer(self, training: Grid, generation: Grid, is_apart: bool, offload: bool) -> float:
        """For filling generation's copy with the weights that train. The slower of a sender and a receiver decides."""
        cluster = self.cluster
        weights = self.inventory.weights("actor", generation, self.inventory.fullest_stage("actor", generation))
        busiest = weights.trained.total * max(1, generation.ranks / training.ranks)
        is_on_every_node = not is_apart and training.pp == 1 and cluster.node_gpus % (training.tp * training.ep) == 0
        link = cluster.speeds.link(1 if is_on_every_node or cluster.gpus <= cluster.node_gpus else 2)
        # The pieces are packed into a buffer, and unpacked from another.
        seconds = busiest / link.bytes_per_second + 4 * weights.trained.total / cluster.speeds.memory
        if offload and not is_apart:
            seconds += 2 * (weights.whole.total - weights.trained.total) / cluster.speeds.host
        return seconds

    def _gather(self, weights: Split, grid: Grid) -> float:
        """For an all-gather or a reduce-scatter over DP that ends or starts with these bytes on each rank."""
        seconds = 0.0
        groups = (weights.dense, grid.dp, grid.tp), (weights.experts, grid.dp // grid.ep, grid.tp * grid.ep)
        for size, ranks, stride in groups:
            if size and ranks > 1:
                link = self.cluster.ring(ranks, stride)
                seconds += link.latency + size * (1 - 1 / ranks) / link.bytes_per_second
        return seconds

    def _run(self, cost: PassCost, grid: Grid, tokens: int, parts: int, rough: bool, has_backward: bool = True) -> _Run:
        if rough:
            return self._even_run(cost, grid, tokens, parts)
        by_rank = [
            [cost.seconds(work) if work.rows else 0.0 for work in works]
            for works in self._microbatches(grid.scheduled, tokens, parts)
        ]
        if grid.ep > 1:
            # The replicas of an EP group wait for each other in every layer.
            by_rank = [np.max(by_rank, axis=0).tolist()]
        return max(_Run(pipeline_seconds(each, grid, has_backward), sum(each), each[-1]) for each in by_rank)

    def _even_run(self, cost: PassCost, grid: Grid, tokens: int, parts: int) -> _Run:
        (rows, scored, pairs), units, dearest_unit = self._totals(parts)
        replicas = grid.dp // grid.cp
        own_units = math.ceil(units / replicas)
        share = 1 / replicas if self.job.spread else own_units / units
        count = min(own_units, max(grid.pp, math.ceil(rows * share / tokens)))
        share /= count
        usual = cost.seconds(Work(rows * share, scored * share, pairs * share))
        dearest = max(usual, cost.seconds(dearest_unit))
        busy = max(count * usual, dearest)
        return _Run(busy + _waiting(dearest, usual if count >= grid.pp else 0, grid), busy, usual)

    def _sum_part(self, parts: int) -> _Totals:
        part = self.job.part(parts)
        units = np.split(np.arange(len(part)), np.flatnonzero(part.is_bound == 0)[1:])
        by_unit = packed_sizes(part, units)
        (whole,) = packed_sizes(part, [np.arange(len(part))]).tolist()
        return _Totals(Work(*whole), len(units), Work(*by_unit[by_unit[:, 2].argmax()].tolist()))

    def _slowest_stage(self, role: str, grid: Grid, recompute: bool | None) -> PassCost:
        """`recompute` is None for a pass without gradients."""
        costs = self.costs[role]
        stages = costs.forward(grid) if recompute is None else costs.update(grid, recompute)
        return max(stages, key=lambda cost: cost.seconds(self._totals(1).work))

    def _telling_microbatches(self, grid: Grid, tokens: int, parts: int) -> list[list[Work]]:
        """Those of the replicas that can be the slowest: the one with the dearest sample, and that with most rows."""
        schedule, part = self.job.schedule(grid, tokens, parts), self.job.part(parts)
        with_most_rows = int(np.argmax([part.own[share].sum() for share in schedule.shares]))
        dearest = [(part.pairs[share].max(initial=0), part.own[share].sum()) for share in schedule.shares]
        ranks = sorted({with_most_rows, dearest.index(max(dearest))})
        return [[Work(*row) for row in packed_sizes(part, schedule.microbatches(rank)).tolist()] for rank in ranks]

    def _optimizer_seconds(self, role: str, grid: Grid) -> tuple[float, float]:
        """For the gradients' reduction, and for the rest of the optimizer's step."""
        stages = (self.inventory.weights(role, grid, stage).trained for stage in self.inventory.telling_stages(grid))
        weights = max(stages, key=sum)
        itemsize = self.job.dtype.itemsize
        gradients = Split(*(size * FP32_BYTES / itemsize for size in weights))
        owned = weights.dp_share(grid) / itemsize
        touched = owned * OPTIMIZER_BYTES_PER_WEIGHT + gradients.total
        return self._gather(gradients, grid), touched / self.cluster.speeds.memory + self._gather(weights, grid)

    def _cache_shape(self, tp: int, pp: int, virtual_stages: int) -> CacheShape:
        return CacheShape.of(KVCache(self.inventory.stage_of("actor", Grid(tp, pp, 1, virtual_stages), 0), None))

    def _slowest_shares(self, replicas: int, steps: int) -> list[Lengths]:
        samples = self.job.samples if steps == 1 else self.job.several_steps(steps)
        return slowest_shares(samples, replicas)

    def _follow(self, replicas: int, shape: CacheShape, level: int, steps: int) -> list[Course]:
        max_batch = self.job.config.rollout.max_batch
        return [follow(share, shape, BUDGET_STEP**level, max_batch) for share in self._shares(replicas, steps)]

    def _generation_seconds(self, grid: Grid, level: int, steps: int) -> float:
        rollout, costs = self.job.config.rollout, self.costs["actor"]
        shape = self.cache_shape(grid.tp, grid.pp, grid.virtual_stages)
        prefill = max(costs.prefill(grid), key=lambda cost: cost.seconds(Work(rollout.prefill_tokens, 0, 0)))

        def seconds(course: Course) -> float:
            each = costs.decode_seconds(grid, course.rows, course.tokens, course.windowed_tokens, rollout.cuda_graphs)
            total = float(each @ course.steps)
            for rows, _, pairs in course.prefills:
                passes = max(grid.pp, math.ceil(rows / rollout.prefill_tokens))
                one = prefill.seconds(Work(rows / passes, 0, pairs / passes))
                total += passes * one + _waiting(one, one, grid)
            return total

        return max(map(seconds, self._courses(grid.dp, shape, level, steps)))


def pipeline_seconds(microbatches: Sequence[float], grid: Grid, has_backward: bool = True) -> float:
    """The length of a pass whose micro-batches take so many seconds on each stage, with the dearest first."""
    busy = sum(microbatches)
    if grid.pp == 1:
        return busy
    dearest, cheapest = max(microbatches), min(microbatches)
    if not has_backward:
        return busy + _waiting(dearest, cheapest, grid)
    if dearest == cheapest:
        return busy / (1 - bubble_share(grid.pp, grid.virtual_stages, len(microbatches)))
    first = microbatches[: SIMULATED_ROUNDS * grid.pp]
    return update_length(grid.pp, grid.virtual_stages, first) + busy - sum(first)


def _waiting(dearest: float, usual: float, grid: Grid) -> float:
    """The dearest micro-batch passes through the other stages too. Virtual stages let the others fill part of that."""
    return (grid.pp - 1) * (dearest - usual * (1 - 1 / grid.virtual_stages))
