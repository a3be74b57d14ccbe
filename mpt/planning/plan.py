"""Memory by phase, traffic and estimated time, for one choice of the keys that leave a run's result alone."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mpt.config.parallel import ParallelConfig
from mpt.errors import UsageError, require
from mpt.parallel.layout import PLACEMENTS
from mpt.planning.choice import Choice
from mpt.planning.holdings import GATHERED, SAMPLER, Holdings, Sizes, build_holdings, build_sampler, cache_bytes
from mpt.planning.inventory import Inventory
from mpt.planning.job import Cluster, Grid, Job, Pass
from mpt.planning.phases import (
    ACTIVATIONS,
    CACHE,
    CONTEXT_BYTES,
    USABLE_SHARE,
    CacheRoom,
    Moment,
    Phase,
    prefill_bytes,
    resident,
    stage_phases,
    with_margin,
)
from mpt.planning.timing import StepTime, Timer
from mpt.planning.traffic import step_traffic
from mpt.runtime.devices import largest_microbatch_tokens

MAIN, CRITIC, GENERATORS = (PLACEMENTS[section] for section in ("parallel", "critic", "rollout"))


class Grids(NamedTuple):
    """Where a choice puts the work."""

    training: Grid
    generation: Grid | None = None
    """None if these GPUs do not generate."""
    is_copied: bool = False
    """Generation reads a copy of the weights, in a layout or on ranks of its own."""
    is_apart: bool = False
    """The ranks that generate do not train."""


@dataclass
class Ranks:
    """The main ranks, or those that are set apart for a critic or for generation."""

    placement: int
    grid: Grid
    update: Pass | None
    stages: list[dict[str, Phase]]
    """For each stage and phase, bytes by what takes them."""
    traffic: dict[str, float] = field(default_factory=dict)
    """The most bytes that a rank sends in a step, by axis."""
    cache_share: float = 1
    """The KV cache's share of the pages with which no sample would have to wait."""
    sequences: int | None = None
    """How many full-length sequences the caches of all replicas have room for, if these ranks generate."""

    @property
    def peak(self) -> int:
        return max(map(stage_peak, self.stages))

    @property
    def peak_with_margin(self) -> float:
        return max(with_margin(phase) for phases in self.stages for phase in phases.values())


def stage_peak(phases: dict[str, Phase]) -> int:
    return max(sum(sizes.values()) for sizes in phases.values())


class Planner:
    def __init__(self, job: Job, cluster: Cluster, like: "Planner | None" = None) -> None:
        """`like` is a planner of the same job on another cluster, whose whole models need not be built again."""
        self.job = job
        self.cluster = cluster
        self.gpu_bytes = cluster.gpu_gib * 2**30
        self.usable = USABLE_SHARE * self.gpu_bytes
        self.critic_ranks = job.critic.ranks if job.critic else 0
        self.generates = job.is_rl and job.config.rollout.engine != "remote"
        self.inventory: Callable[[int], Inventory] = functools.cache(functools.partial(Inventory, job))
        if like:
            self.inventory = like.inventory
        self.timer = functools.cache(lambda placement: Timer(self.inventory(placement), cluster))
        self._built = functools.cache(self._build)
        self._prefill_bytes = functools.cache(self._sampler_activations)

    @functools.cached_property
    def given(self) -> Choice:
        """The configured keys, with the size of micro-batch that the trainer would choose if that is left to it."""
        choice = Choice.of(self.job.config)
        if self.job.config.train.microbatch_tokens or self.critic_ranks:
            return choice
        # The report says why a layout cannot run.
        with contextlib.suppress(UsageError):
            return choice._replace(microbatch_tokens=self._chosen_tokens(self.grids(choice).training))
        return choice

    def training_ranks(self, choice: Choice) -> int:
        return self.cluster.gpus - self.critic_ranks - choice.rollout_ranks

    def grids(self, choice: Choice) -> Grids:
        """Refuses a choice that cannot run."""
        model, ranks = self.job.model, self.training_ranks(choice)
        model.check_tp(choice.tp)
        training = self.cluster.grid(ranks, choice.tp, choice.pp, choice.virtual_stages, choice.ep, choice.cp)
        if not self.generates:
            return Grids(training)
        keys = {
            "ranks": choice.rollout_ranks,
            "tp": choice.rollout_tp,
            "pp": choice.rollout_pp,
            "ep": choice.rollout_ep,
        }
        usual = ParallelConfig(choice.tp, choice.pp, ep=choice.ep)
        own = replace(self.job.config.rollout, **keys).own_layout(usual, ranks)
        if not own:
            return Grids(training, training)
        generation = self.cluster.grid(choice.rollout_ranks or ranks, own.tp, own.pp, ep=own.ep)
        require(own.ep == 1 or model.moe_specs, f"rollout.ep={own.ep} splits experts, but the model has none.")
        model.check_split(replace(generation.layout(), section="rollout"))
        return Grids(training, generation, is_copied=True, is_apart=choice.rollout_ranks > 0)

    def plan(self, choice: Choice, exact: bool = True) -> list[Ranks]:
        """Unless it is `exact`, the memory is scaled from the whole models, and there is no traffic."""
        grids = self.grids(choice)
        plans = [self._ranks(choice, MAIN, grids.training, None if grids.is_apart else grids, exact)]
        if grids.generation and grids.is_apart:
            plans.append(self._ranks(choice, GENERATORS, grids.generation, grids, exact))
        return plans + self.plan_critic(choice, exact)

    def plan_critic(self, choice: Choice, exact: bool = True) -> list[Ranks]:
        """The critic's own ranks, if it has any."""
        grid = self.critic_grid()
        return [self._ranks(choice, CRITIC, grid, None, exact)] if grid else []

    def critic_grid(self) -> Grid | None:
        critic = self.job.critic
        return self.cluster.grid(critic.ranks, critic.tp, critic.pp, cp=critic.cp) if critic and critic.ranks else None

    def fits(self, plans: list[Ranks]) -> bool:
        return all(ranks.peak_with_margin <= self.usable for ranks in plans)

    def time(self, choice: Choice) -> StepTime:
        """An estimate."""
        grids, offload = self.grids(choice), bool(choice.offload)
        score, update = self.training_seconds(grids.training, choice.microbatch_tokens, choice.recompute)
        generate = self.generation_seconds(grids, self.cache_room(grids, offload).budget(choice.cache_gib))
        return StepTime(generate, score, update, self.moving_seconds(grids, offload), self.is_overlapped(grids))

    def is_overlapped(self, grids: Grids) -> bool:
        return grids.is_apart and self.job.config.rollout.max_staleness > 0

    def training_seconds(self, grid: Grid, tokens: int, recompute: bool, rough: bool = False) -> tuple[float, float]:
        """For scoring and for the updates. A critic with its own ranks does both beside the actor."""
        sides = [(self.timer(MAIN), grid)]
        if critic_grid := self.critic_grid():
            sides.append((self.timer(CRITIC), critic_grid))
        score = max(timer.score(own, tokens, rough) for timer, own in sides)
        return score, max(timer.update(own, tokens, recompute, rough) for timer, own in sides)

    def generation_seconds(self, grids: Grids, budget: float) -> float:
        if not grids.generation:
            return 0
        seconds = self.timer(MAIN).generate(grids.generation, budget)
        if grids.is_apart:
            # The reward model is on those ranks.
            seconds += self.timer(GENERATORS).score(grids.generation, self.job.config.train.least_microbatch_tokens)
        return seconds

    def moving_seconds(self, grids: Grids, offload: bool) -> float:
        """For offloading, for gathering the idle roles' weights, and for filling generation's copy."""
        timer = self.timer(MAIN)
        seconds = timer.residency(grids.training, offload)
        if grids.generation and grids.is_copied:
            seconds += timer.transfer(grids.training, grids.generation, grids.is_apart, offload)
        return seconds

    def cache_room(self, grids: Grids, offload: bool) -> CacheRoom:
        """On the fullest rank that generates, from the scaled sizes."""
        if not grids.generation:
            return CacheRoom(0, 0)
        placement, grid = (GENERATORS, grids.generation) if grids.is_apart else (MAIN, grids.training)
        return self.room_beside(self.inventory(placement).idle_bytes(grid, offload), grids)

    def room_beside(self, idle_bytes: float, grids: Grids) -> CacheRoom:
        """`idle_bytes` are those that the roles hold during generation."""
        assert grids.generation
        copy = sum(self.inventory(MAIN).sampler_sizes(grids.generation).values()) if grids.is_copied else 0
        return CacheRoom.beside(idle_bytes + copy, self._prefill_bytes(grids.generation._replace(cp=1)), self.gpu_bytes)

    def sequence_bytes(self, grid: Grid) -> float:
        """What one sample of the full length takes of a rank's cache."""
        shape = self.timer(MAIN).cache_shape(grid.tp, grid.pp, grid.virtual_stages)
        return shape.sequence_bytes(self.job.tokens + self.job.new_tokens)

    def sequences(self, grid: Grid, budget: float) -> int:
        """How many samples of the full length all replicas can run at once, with caches of `budget` bytes."""
        return grid.dp * min(self.job.config.rollout.max_batch, int(max(budget, 0) // self.sequence_bytes(grid)))

    def _chosen_tokens(self, grid: Grid) -> int:
        held = self.inventory(MAIN).holdings(grid, 0)
        # The trainer sets aside what a role takes back in its own phase.
        used = max(sum(resident(held.sizes, Moment("update", role), False).values()) for role in held.trained)
        models = [held.models[role] for role in held.trained]
        free = self.gpu_bytes - CONTEXT_BYTES - used
        return largest_microbatch_tokens(self.job.config.train, models, grid.layout(), free)

    def _sampler_activations(self, grid: Grid) -> int:
        stages = (self.inventory(MAIN).stage_of("actor", grid, stage) for stage in {0, grid.pp - 1})
        return max(prefill_bytes(self.job, Holdings(sampler=stage)) for stage in stages)

    def _build(self, placement: int, grid: Grid) -> list[Holdings]:
        return [build_holdings(self.job, grid.layout(stage), placement) for stage in range(grid.pp)]

    def _holdings(self, placement: int, grid: Grid, grids: Grids | None, exact: bool) -> list[Holdings]:
        """Each stage's, or only those that can be the fullest. `grids` is given if these ranks may generate."""
        inventory = self.inventory(placement)
        if exact:
            holdings = self._built(placement, grid)
        else:
            holdings = [inventory.holdings(grid, stage) for stage in inventory.telling_stages(grid)]
        if not (grids and grids.generation):
            return holdings
        if not grids.is_copied:
            return [replace(held, sampler=held.models["actor"]) for held in holdings]
        # A rank's stage of the copy need not be its stage in training, so each is given the largest.
        actors = self.inventory(MAIN)
        stage = actors.fullest_stage("actor", grids.generation)
        sizes: Sizes = actors.sampler_sizes(grids.generation)
        sampler = actors.stage_of("actor", grids.generation, stage)
        if exact:
            sampler, sizes = build_sampler(actors.models["actor"], grids.generation.layout(stage))
        if grids.is_apart:
            sizes = {(SAMPLER, "weights"): sum(sizes.values())}
        tables = sum(table.nbytes for table in sampler.rotary_tables)
        sizes = sizes | {(SAMPLER, "tables"): tables}
        return [replace(held, sampler=sampler, sizes=held.sizes | sizes) for held in holdings]

    def _ranks(self, choice: Choice, placement: int, grid: Grid, grids: Grids | None, exact: bool) -> Ranks:
        job, holdings = self.job, self._holdings(placement, grid, grids, exact)
        update, forward = (job.share(grid, choice.microbatch_tokens, parts) for parts in (job.minibatches, 1))
        stages = [stage_phases(job, held, update, forward, choice.recompute, bool(choice.offload)) for held in holdings]
        ranks = Ranks(placement, grid, None if placement == GENERATORS else update, stages)
        if grids and grids.generation:
            self._add_caches(ranks, holdings, grids.generation, choice.cache_gib, exact)
        if exact:
            sent = [step_traffic(job, held, grid, choice.recompute) for held in holdings]
            ranks.traffic = {axis: max(each.get(axis, 0) for each in sent) for axis in sent[0]}
        return ranks

    def _add_caches(
        self, ranks: Ranks, holdings: list[Holdings], grid: Grid, cache_gib: float | None, exact: bool
    ) -> None:
        """Adds the KV cache to the phases in which it exists."""
        job, generating = self.job, [phases["generate"] for phases in ranks.stages]
        held = max(sum(phase.values()) - phase[ACTIVATIONS] for phase in generating)
        room = CacheRoom.beside(held, max(phase[ACTIVATIONS] for phase in generating), self.gpu_bytes)
        budget, one = room.budget(cache_gib), self.sequence_bytes(grid)
        max_batch = job.config.rollout.max_batch
        ranks.sequences = self.sequences(grid, budget)
        if exact:
            sizes, ranks.cache_share = cache_bytes(job, [each.sampler for each in holdings if each.sampler], budget)
        else:
            demand = one * min(max_batch, -(-len(job.samples) // grid.dp))
            sizes = [int(max(one, min(budget, demand)))] * len(holdings)
        # Freeing a copy of the weights frees the cache too.
        stays = room.keeps(max(sizes)) and (SAMPLER, GATHERED) not in holdings[0].sizes
        for phases, size in zip(ranks.stages, sizes, strict=True):
            for phase in phases.keys() - {"load"} if stays else ["generate"]:
                phases[phase][CACHE] = size
