"""Memory by phase, and traffic, for one choice of the keys that leave a run's result alone."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from mpt.generation.cache import GPU_BUDGET_SHARE, RESIDENT_SHARE
from mpt.planning.activations import forward_bytes, update_bytes
from mpt.planning.holdings import Holdings, build_holdings, cache_bytes
from mpt.planning.job import Cluster, Grid, Job, Pass
from mpt.training.roles import FrozenRewardRole, ReferenceRole

# The rest is left for CUDA's context, NCCL's buffers, fragmentation and the estimate's error.
USABLE_SHARE = 0.9
FROZEN_PHASES = {ReferenceRole.name: "forward", FrozenRewardRole.name: "reward"}


class Choice(NamedTuple):
    tp: int
    pp: int
    virtual_stages: int
    microbatch_tokens: int
    recompute: bool
    offload: bool | None
    """Only RL has this key."""

    def keys(self) -> str:
        sections = 3 * ["parallel"] + 3 * ["train"]
        keyed = zip(sections, self._fields, self, strict=True)
        return " ".join(f"{section}.{key}={value}".lower() for section, key, value in keyed if value is not None)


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
        self.given = Choice(
            parallel.tp, parallel.pp, parallel.virtual_stages, train.least_microbatch_tokens, train.recompute, offload
        )

    def grid(self, choice: Choice) -> Grid:
        self.job.model.check_tp(choice.tp)
        return self.cluster.grid(self.cluster.gpus - self.apart, choice.tp, choice.pp, choice.virtual_stages)

    def plan(self, choice: Choice) -> list[Ranks]:
        return [self._ranks(choice, self.grid(choice), False), *self.plan_apart(choice)]

    def plan_apart(self, choice: Choice) -> list[Ranks]:
        critic = self.job.critic
        if not (critic and critic.ranks):
            return []
        return [self._ranks(choice, self.cluster.grid(critic.ranks, critic.tp, critic.pp), True)]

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
        sent = [self._traffic(held, grid, choice.recompute, generates) for held in holdings]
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
            passing["generate"] = forward_bytes(held.models["actor"], prefill, sequence_parallel=False)
        if (FrozenRewardRole.name, "weights") in held.sizes:
            model = held.models.get(FrozenRewardRole.name)
            passing["reward"] = forward_bytes(model, forward) if model else 0
        if job.is_rl or "reference" in held.models:
            passing["forward"] = max(forward_bytes(model, forward) for model in held.models.values())
        passing["update"] = max(update_bytes(each.model, update, choice.recompute) for each in held.learners)

        def is_present(role: str, kind: str, phase: str) -> bool:
            own_phase = "update" if kind in ("gradients", "optimizer") else FROZEN_PHASES.get(role, phase)
            return not choice.offload or phase in ("load", own_phase)

        return {
            phase: {" ".join(key): size for key, size in held.sizes.items() if is_present(*key, phase)}
            | {"activations": activations}
            for phase, activations in passing.items()
        }

    def _traffic(self, held: Holdings, grid: Grid, recompute: bool, generates: bool) -> dict[str, float]:
        """The bytes that one rank of a pipeline stage sends in a step, by axis."""
        job = self.job
        sent = dict.fromkeys(("TP", "PP", "DP"), 0.0)
        tokens = job.samples.total / grid.dp
        trained = {learner.name for learner in held.learners}
        for role, model in held.models.items():
            hidden_bytes = tokens * model.config.hidden_size * job.dtype.itemsize
            # These count the passes over a step's tokens.
            sampling = int(generates and role == "actor")
            scoring = int(role not in trained or (job.is_rl and model.score is not None))
            training = job.updates // job.minibatches if role in trained else 0

            # A block gathers or scatters the rows 4 times going forward, and 6 times going back.
            backward_moves = 6 + 4 if recompute else 6
            moves = 4 * (sampling + scoring + training) * len(model.layers)
            moves += backward_moves * training * len(model.backward_blocks)
            sent["TP"] += hidden_bytes * moves * (grid.tp - 1) / grid.tp

            onward = grid.virtual_stages - model.layout.pp.is_last
            back = grid.virtual_stages - model.layout.pp.is_first
            # Except in sampling, sequence parallelism leaves each TP rank only its share of the rows to send.
            shared_sends = (scoring + training) * onward + training * back
            sent["PP"] += hidden_bytes * (sampling * onward + shared_sends / grid.tp)
        for learner in held.learners:
            for bucket in learner.optimizer.buckets:
                others_share = 1 - 1 / bucket.axis.size
                sent["DP"] += job.updates * (bucket.gradients.nbytes + bucket.weights.nbytes) * others_share
                if bucket.is_tied and grid.pp > 1:
                    sent["PP"] += job.updates * bucket.state["gradient"].nbytes
        return sent
