"""Finds the keys with the shortest estimated step among those that fit.

All choices get a rough time. The best of them get their memory scaled from the whole models, and a time from the
trainer's own schedule. Only the winner is built for real, and gives way to the next if it then does not fit.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from mpt.errors import UsageError
from mpt.models.config import GPTConfig
from mpt.planning.choice import Choice
from mpt.planning.job import Grid
from mpt.planning.phases import Moment, resident
from mpt.planning.plan import GENERATORS, MAIN, Grids, Planner, Ranks
from mpt.planning.timing import StepTime

# Matmuls with fewer rows leave a GPU idle, and more gain nothing.
MICROBATCH_TOKENS = (2048, 4096, 8192, 16384)
LONG_SAMPLE_TOKENS = 8192
# Each feature in use must pay for itself by this share of the step, so that of near equals the simplest wins.
FEATURE_PRICE = 0.01
# Answers may grow in training, so room for half as many full-length ones, where not all fit, counts as 7% more time.
CROWDING_EXPONENT = 0.1
FINALISTS = 24
GENERATION_FINALISTS = 6
MOST_GPUS = 1 << 14


class _Candidate(NamedTuple):
    price: float
    choice: Choice


class _Rollout(NamedTuple):
    """A way to generate beside a given training grid."""

    grids: Grids
    offload: bool | None
    generate: float
    moving: float
    crowding: float


def recommend(planner: Planner) -> tuple[Choice, list[Ranks]] | None:
    finalists: list[_Candidate] = []
    for rough, choice in sorted(_Search(planner).candidates(), key=lambda each: each.price):
        # The rough time is seldom above the better one, so the choices that follow are unlikely to win.
        if len(finalists) >= FINALISTS or (finalists and rough > min(each.price for each in finalists)):
            if found := _first_that_fits(planner, finalists):
                return found
            finalists = []
        if _fits(planner, choice, exact=False):
            finalists.append(_Candidate(_priced(planner, choice), choice))
    return _first_that_fits(planner, finalists)


def enough_gpus(planner: Planner) -> tuple[int, Choice] | None:
    """The first doubling of the GPUs, those of `critic.ranks` aside, on which the run fits."""
    if planner.critic_ranks and not _critic_can_fit(planner):
        return None
    gpus = max(1, planner.cluster.gpus - planner.critic_ranks)
    # Start from a power of two, since an odd count may never split.
    gpus = 1 << gpus.bit_length()
    while gpus <= MOST_GPUS:
        cluster = replace(planner.cluster, gpus=gpus + planner.critic_ranks)
        if found := recommend(Planner(planner.job, cluster, like=planner)):
            return cluster.gpus, found[0]
        gpus *= 2
    return None


def _critic_can_fit(planner: Planner) -> bool:
    with contextlib.suppress(UsageError):
        return planner.fits(planner.plan_critic(planner.given._replace(microbatch_tokens=1, recompute=True)))
    return False


def _fits(planner: Planner, choice: Choice, exact: bool) -> list[Ranks] | None:
    # A role with a layout of its own may not split beside this one.
    with contextlib.suppress(UsageError):
        plans = planner.plan(choice, exact)
        return plans if planner.fits(plans) else None
    return None


def _first_that_fits(planner: Planner, finalists: list[_Candidate]) -> tuple[Choice, list[Ranks]] | None:
    if finalists and _fits(planner, planner.given, exact=False):
        # The configured keys stay unless others gain something.
        price = (1 - FEATURE_PRICE) * _priced(planner, planner.given)
        finalists = [_Candidate(price, planner.given), *finalists]
    for _, found in sorted(finalists, key=lambda each: each.price):
        for choice in dict.fromkeys((_with_larger_cache(planner, found), found)):
            if plans := _fits(planner, choice, exact=True):
                return choice, plans
    return None


def _with_larger_cache(planner: Planner, choice: Choice) -> Choice:
    """Where samples wait for the cache, it may take all that the margin leaves."""
    grids = planner.grids(choice)
    if choice.cache_gib or not grids.generation:
        return choice
    # The scaled sizes are a little low.
    gib = math.floor(planner.cache_room(grids, bool(choice.offload)).most / 2**30 - 0.25)
    if gib < 1:
        return choice
    larger = choice._replace(cache_gib=gib)
    return larger if _priced(planner, larger) < _priced(planner, choice) else choice


def _priced(planner: Planner, choice: Choice) -> float:
    grids = planner.grids(choice)
    budget = planner.cache_room(grids, bool(choice.offload)).budget(choice.cache_gib)
    return _price(choice, planner.time(choice).total * _crowding(planner, grids, budget))


def _crowding(planner: Planner, grids: Grids, budget: float) -> float:
    """Without a spread of lengths, the time already has all that a small cache costs."""
    if not (grids.generation and planner.job.spread):
        return 1
    turns = len(planner.job.samples) / max(1, planner.sequences(grids.generation, budget))
    return max(1, turns) ** CROWDING_EXPONENT


def _price(choice: Choice, seconds: float) -> float:
    splits = sum(size > 1 for size in (choice.pp, choice.virtual_stages, choice.ep, choice.cp))
    # Offloading also needs host memory, and a copy of the weights has its CUDA graphs captured again at every step.
    features = splits + choice.recompute + 5 * bool(choice.offload) + 2 * (choice.rollout_tp is not None)
    return seconds * (1 + FEATURE_PRICE * features)


class _Search:
    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self.job = planner.job
        self.given = planner.given
        self.inventory = inventory = planner.inventory(MAIN)
        # These roles take the main layout, which must therefore split them all.
        followers = {id(each.config): each.config for role, each in inventory.models.items() if self._follows(role)}
        self.models = list(followers.values())
        self._rollouts = functools.cache(self._ways_to_generate)
        self._shortlist = functools.cache(self._best_own_grids)
        self._best_own = functools.cache(self._best_own_grid)

    def candidates(self) -> Iterator[_Candidate]:
        for rollout_ranks in self._rollout_rank_counts():
            ranks = self.planner.training_ranks(self.given._replace(rollout_ranks=rollout_ranks))
            for grid in self._grids(ranks, self.models, for_training=True):
                with contextlib.suppress(UsageError):
                    yield from self._on_grid(grid, rollout_ranks)

    def _follows(self, role: str) -> bool:
        return not self.inventory.layout_keys(role)

    def _rollout_rank_counts(self) -> list[int]:
        """A job that sets ranks apart may set another number apart: whole nodes, or on one node single GPUs."""
        given, cluster = self.given.rollout_ranks, self.planner.cluster
        if not given:
            return [0]
        unit = cluster.node_gpus if cluster.gpus > cluster.node_gpus else 1
        shares = (cluster.gpus * quarters // 4 // unit * unit for quarters in (1, 2, 3))
        return [count for count in dict.fromkeys((given, *shares)) if 0 < count < cluster.gpus]

    def _grids(self, ranks: int, models: list[GPTConfig], for_training: bool) -> Iterator[Grid]:
        cluster, layers = self.planner.cluster, self.job.model.num_layers
        mixtures = [model for model in models if model.moe_specs]
        # Shorter samples are better served by smaller micro-batches than by CP.
        tries_cp = for_training and self.job.tokens + self.job.new_tokens > LONG_SAMPLE_TOKENS
        for tp in range(1, cluster.node_gpus + 1):
            try:
                cluster.grid(ranks, tp, 1)
                for model in models:
                    model.check_tp(tp)
            except UsageError:
                continue
            for pp in (pp for pp in range(1, layers + 1) if ranks % (tp * pp) == 0):
                dp = ranks // (tp * pp)
                ep_sizes = _common([model.ep_sizes(tp, dp) for model in mixtures])
                cp_sizes = _common([model.cp_sizes(tp, dp) for model in models if tries_cp])
                # Virtual stages need a pipeline, and at least two layers in each model chunk.
                interleavings = [size for size in (2, 4) if for_training and pp > 1 and layers >= 2 * pp * size]
                for rest in product((1, *interleavings), ep_sizes, cp_sizes):
                    yield Grid(tp, pp, dp, *rest)

    def _on_grid(self, grid: Grid, rollout_ranks: int) -> Iterator[_Candidate]:
        planner = self.planner
        rollouts = self._rollouts(grid._replace(cp=1), rollout_ranks)
        if not rollouts:
            return
        sizes = {size * factor for size in MICROBATCH_TOKENS for factor in (1, grid.cp)}
        for recompute in (False, True):
            seen = set()
            for tokens in (self.given.microbatch_tokens, *sorted(sizes)):
                training = planner.training_seconds(grid, tokens, recompute, rough=True)
                # Sizes that give the same micro-batches are one choice.
                if training in seen:
                    continue
                seen.add(training)
                for grids, offload, generate, moving, crowding in rollouts:
                    splits = grid.tp, grid.pp, grid.virtual_stages, grid.ep, grid.cp
                    generation = *self._rollout_keys(grids), self.given.cache_gib
                    choice = Choice(*splits, tokens, recompute, offload, rollout_ranks, *generation)
                    time = StepTime(generate, *training, moving, planner.is_overlapped(grids))
                    yield _Candidate(_price(choice, time.total * crowding), choice)

    def _rollout_keys(self, grids: Grids) -> tuple[int | None, int | None, int | None]:
        if not (grids.generation and grids.is_copied):
            return None, None, None
        own = grids.generation
        return own.tp, own.pp, own.ep if self.inventory.has_experts["actor"] else None

    def _ways_to_generate(self, grid: Grid, rollout_ranks: int) -> list[_Rollout]:
        """Empty if not even the weights and the optimizer fit this grid."""
        planner = self.planner
        found = []
        sizes = self.inventory.sizes(grid, self.inventory.fullest_stage(self.inventory.trained[0], grid))
        for offload in (False, True) if self.job.is_rl else (None,):
            updating = resident(sizes, Moment("update", self.inventory.trained[0]), bool(offload))
            if sum(updating.values()) > planner.usable:
                continue
            for grids in self._placements(grid, rollout_ranks, bool(offload)):
                budget = planner.cache_room(grids, bool(offload)).budget(self.given.cache_gib)
                if not grids.generation or budget >= planner.sequence_bytes(grids.generation):
                    generate = planner.generation_seconds(grids, budget)
                    moving = planner.moving_seconds(grids, bool(offload))
                    found.append(_Rollout(grids, offload, generate, moving, _crowding(planner, grids, budget)))
        return found

    def _placements(self, grid: Grid, rollout_ranks: int, offload: bool) -> Iterator[Grids]:
        if not self.planner.generates:
            yield Grids(grid)
            return
        if not rollout_ranks:
            yield Grids(grid, grid)
            if self.job.config.rollout.engine != "hybrid_engine":
                return
        idle_gib = 0 if rollout_ranks else math.ceil(self.inventory.idle_bytes(grid, offload) / 2**30)
        own = self._best_own(rollout_ranks or grid.ranks, rollout_ranks > 0, idle_gib)
        if own and (rollout_ranks or (own.tp, own.pp, own.ep) != (grid.tp, grid.pp, grid.ep)):
            yield Grids(grid, own, is_copied=True, is_apart=rollout_ranks > 0)

    def _best_own_grid(self, ranks: int, is_apart: bool, idle_gib: int) -> Grid | None:
        """The fastest layout of its own for generation, beside so many GiB of idle roles."""
        ranked = self._by_speed(self._shortlist(ranks, is_apart), is_apart, idle_gib)
        return ranked[0] if ranked else None

    def _best_own_grids(self, ranks: int, is_apart: bool) -> list[Grid]:
        models = [self.job.model]
        if is_apart:
            models += [model.config for model in self.planner.inventory(GENERATORS).models.values()]
        grids = [grid for grid in self._grids(ranks, models, False) if grid.ep == 1 or self.job.model.moe_specs]
        # The best on an empty GPU may not fit a half-full one.
        crowding = (0,) if is_apart else (0, int(self.planner.cluster.gpu_gib / 2))
        best = (grid for gib in crowding for grid in self._by_speed(grids, is_apart, gib)[:GENERATION_FINALISTS])
        return list(dict.fromkeys(best))

    def _by_speed(self, grids: list[Grid], is_apart: bool, idle_gib: int) -> list[Grid]:
        planner = self.planner
        seconds = {}
        for grid in grids:
            placed = Grids(grid, grid, True, is_apart)
            room = planner.cache_room(placed, False) if is_apart else planner.room_beside(idle_gib * 2**30, placed)
            budget = room.budget(self.given.cache_gib)
            if planner.sequence_bytes(grid) <= budget <= room.most:
                seconds[grid] = planner.generation_seconds(placed, budget) * _crowding(planner, placed, budget)
        return sorted(seconds, key=seconds.__getitem__)


def _common(sizes: list[list[int]]) -> list[int]:
    return sorted(set.intersection(*map(set, sizes))) if sizes else [1]
