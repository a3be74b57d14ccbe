"""Memory by phase, and traffic, for one choice of the keys that leave a run's result alone."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from mpt.generation.cache import GPU_BUDGET_SHARE, RESIDENT_SHARE
from mpt.planning.activations import forward_bytes, generation_bytes, update_bytes
from mpt.planning.holdings import Holdings, build_holdings, cache_bytes
from mpt.planning.job import Cluster, Grid, Job, Pass
from mpt.planning.traffic import step_traffic
from mpt.training.roles import FrozenRewardRole, ReferenceRole

# The rest is left for CUDA's context, NCCL's buffers, fragmentation and the estimate's error.
USABLE_SHARE = 0.9
FROZEN_PHASES = {ReferenceRole.name: "forward", FrozenRewardRole.name: "reward"}


class Choice(NamedTuple):
    tp: int
    pp: int
    virtual_stages: int
    ep: int
    cp: int
    microbatch_tokens: int
    recompute: bool
    offload: bool | None
    """Only RL has this key."""

    def keys(self, implied: Collection[str]) -> str:
        """The keys to paste. The `implied` sizes go without saying where they are 1."""
        shown = self._asdict()
        if self.offload is None:
            del shown["offload"]
        for key in implied:
            if shown[key] == 1:
                del shown[key]
        sections = dict(zip(self._fields, 5 * ["parallel"] + 3 * ["train"], strict=True))
        return " ".join(f"{sections[key]}.{key}={value}".lower() for key, value in shown.items())


@dataclass
class Ranks:
    """The main ranks, or those of a critic that is set apart."""

    grid: Grid
    update: Pass
    stages: list[dict[str, dict[str, int]]]
    """For each stage and phase, bytes by what takes them."""
    traffic: dict[str, float]
    """The most bytes that a rank sends in a step, by axis."""
    cache_share: float
    """The KV cache's share of the pages with which no sample would have to wait."""

    @property
    def peak(self) -> int:
        return max(map(stage_peak, self.stages))


def stage_peak(phases: dict[str, dict[str, int]]) -> int:
    return max(sum(sizes.values()) for sizes in phases.values())


class Planner:
    def __init__(self, job: Job, cluster: Cluster) -> None:
        self.job = job
        self.cluster = cluster
        self.usable = USABLE_SHARE * cluster.gpu_gib * 2**30
        self.apart = job.critic.ranks if job.critic else 0
        self.holdings = functools.cache(self._holdings)
        parallel, train = job.config.parallel, job.config.train
        offload = train.offload if job.is_rl else None
        splits = parallel.tp, parallel.pp, parallel.virtual_stages, parallel.ep, parallel.cp
        self.given = Choice(*splits, train.least_microbatch_tokens, train.recompute, offload)

    def grid(self, choice: Choice) -> Grid:
        self.job.model.check_tp(choice.tp)
        ranks = self.cluster.gpus - self.apart
        return self.cluster.grid(ranks, choice.tp, choice.pp, choice.virtual_stages, choice.ep, choice.cp)

    def plan(self, choice: Choice) -> list[Ranks]:
        return [self._ranks(choice, self.grid(choice), False), *self.plan_apart(choice)]

    def plan_apart(self, choice: Choice) -> list[Ranks]:
        critic = self.job.critic
        if not (critic and critic.ranks):
            return []
        return [self._ranks(choice, self.cluster.grid(critic.ranks, critic.tp, critic.pp, cp=critic.cp), True)]

    def fits(self, plans: list[Ranks]) -> bool:
        return all(ranks.peak <= self.usable for ranks in plans)

    def _holdings(self, grid: Grid, is_apart: bool) -> list[Holdings]:
        return [build_holdings(self.job, grid.layout(stage), is_apart) for stage in range(grid.pp)]

    def _ranks(self, choice: Choice, grid: Grid, is_apart: bool) -> Ranks:
        job, holdings = self.job, self.holdings(grid, is_apart)
        update, forward = (job.share(grid, choice.microbatch_tokens, parts) for parts in (job.minibatches, 1))
        stages = [self._phases(held, choice, update, forward) for held in holdings]
        generates = "generate" in stages[0]
        share = self._add_caches(stages, holdings) if generates else 1.0
        sent = [step_traffic(job, held, grid, choice.recompute, generates) for held in holdings]
        return Ranks(grid, update, stages, {axis: max(each[axis] for each in sent) for axis in sent[0]}, share)

    def _add_caches(self, stages: list[dict[str, dict[str, int]]], holdings: list[Holdings]) -> float:
        """Adds the KV cache to the phases in which it exists. Returns the share of its demand that it meets."""
        used = max(sum(phases["generate"].values()) - phases["generate"]["activations"] for phases in stages)
        room = GPU_BUDGET_SHARE * (self.usable - used)
        fixed_gib = self.job.config.rollout.cache_gib
        budget = fixed_gib * 2**30 if fixed_gib else room
        sizes, shares = zip(*(cache_bytes(self.job, held.models["actor"], budget) for held in holdings), strict=True)
        is_resident = max(sizes) <= RESIDENT_SHARE * room
        for phases, size in zip(stages, sizes, strict=True):
            for phase in phases.keys() - {"load"} if is_resident else ["generate"]:
                phases[phase]["KV cache"] = size
        return shares[0]

    def _phases(self, held: Holdings, choice: Choice, update: Pass, forward: Pass) -> dict[str, dict[str, int]]:
        """For each phase of one pipeline stage, the bytes by what takes them."""
        job = self.job
        config = job.config
        passing = {"load": 0}
        if job.is_rl and "actor" in held.models and config.rollout.engine != "remote":
            rows = min(config.rollout.prefill_tokens, job.tokens * config.rollout.prompts_per_step)
            prefill = Pass(1, 1, rows, min(len(job.samples), config.rollout.max_batch))
            passing["generate"] = generation_bytes(held.models["actor"], prefill)
        if (FrozenRewardRole.name, "weights") in held.sizes:
            model = held.models.get(FrozenRewardRole.name)
            passing["reward"] = forward_bytes(model, forward) if model else 0
        if job.is_rl or "reference" in held.models:
            passing["forward"] = max(forward_bytes(model, forward) for model in held.models.values())
        passing["update"] = max(update_bytes(each.model, update, choice.recompute) for each in held.learners)

        def is_present(role: str, kind: str, phase: str) -> bool:
            if kind == "gradients":
                return phase == "update"
            if kind == "gathered weights":
                return phase in ((FROZEN_PHASES[role],) if role in FROZEN_PHASES else ("forward", "update"))
            own_phase = "update" if kind == "optimizer" else FROZEN_PHASES.get(role, phase)
            return not choice.offload or phase in ("load", own_phase)

        return {
            phase: {" ".join(key): size for key, size in held.sizes.items() if is_present(*key, phase)}
            | {"activations": activations}
            for phase, activations in passing.items()
        }
