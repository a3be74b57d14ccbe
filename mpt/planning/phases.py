"""Which of a rank's tensors exist in each phase of a step, and what room that leaves for the KV cache."""

from collections.abc import Mapping
from typing import NamedTuple

from mpt.generation.cache import GPU_BUDGET_SHARE, RESIDENT_SHARE
from mpt.planning.activations import forward_bytes, generation_bytes, teacher_bytes, update_bytes
from mpt.planning.holdings import GATHERED, HEAD, SAMPLER, Holdings, Sizes
from mpt.planning.job import Job, Pass
from mpt.planning.traffic import count_passes
from mpt.training.roles import CriticRole, FrozenRewardRole

ACTIVATIONS, CACHE = "activations", "KV cache"
# The rest is left for CUDA's context, NCCL's buffers, CUDA graphs and fragmentation.
USABLE_SHARE = 0.9
# Tests hold the estimate of the activations above four fifths of the truth.
ACTIVATION_MARGIN = 0.25
# CUDA's context and NCCL's buffers are assumed to take this much of what the engine would find free.
CONTEXT_BYTES = 2 << 30

Phase = dict[str, int]
"""Bytes by what takes them."""


class Moment(NamedTuple):
    """A part of a phase in which one role works."""

    phase: str
    role: str | None = None

    @property
    def is_update(self) -> bool:
        return self.phase in ("update", CriticRole.name)


def with_margin(phase: Mapping[str, int]) -> float:
    return sum(phase.values()) + ACTIVATION_MARGIN * phase.get(ACTIVATIONS, 0)


def resident(sizes: Sizes, moment: Moment, offload: bool) -> Phase:
    """The weights, gradients and optimizer state that are on the GPU at this moment."""
    trained = {role for role, kind in sizes if kind == "optimizer"}
    held: Phase = {}
    for (role, kind), size in sizes.items():
        is_working = role == moment.role
        if role == SAMPLER:
            is_rollout = moment.phase in ("generate", "reward")
            is_there = is_rollout or is_working or (kind != GATHERED and not offload)
        elif kind == "gradients":
            is_there = is_working and moment.is_update
        elif kind == "optimizer":
            is_there = not offload or moment.is_update or moment.phase == "load"
        elif kind == GATHERED:
            is_there = is_working
        else:
            is_there = not offload or is_working or role in trained or kind in ("tables", HEAD)
        name = f"{role} {'weights' if kind == GATHERED else kind}"
        held[name] = held.get(name, 0) + size * is_there
    return held


def stage_phases(
    job: Job, held: Holdings, update: Pass, forward: Pass, recompute: bool, offload: bool
) -> dict[str, Phase]:
    """One pipeline stage's phases, without the KV cache. Where roles take turns in a phase, the fullest counts."""
    passing = {Moment("load", role): 0 for role, kind in held.sizes if kind == "weights"}
    if held.sampler:
        passing[Moment("generate")] = prefill_bytes(job, held)
    if (FrozenRewardRole.name, "weights") in held.sizes:
        model = held.models.get(FrozenRewardRole.name)
        passing[Moment("reward", FrozenRewardRole.name)] = forward_bytes(model, forward) if model else 0
    for role, model in held.models.items():
        if role != FrozenRewardRole.name and count_passes(job, role, role in held.trained).scoring:
            passing[Moment("forward", role)] = forward_bytes(model, forward)
    teachers = [held.models[role] for role, kind in held.sizes if kind == HEAD]
    for role in held.trained:
        model = held.models[role]
        taught = max((teacher_bytes(model, teacher, update) for teacher in teachers), default=0)
        phase = "update" if role == held.trained[0] else CriticRole.name
        passing[Moment(phase, role)] = update_bytes(model, update, recompute) + taught

    phases: dict[str, Phase] = {}
    for moment, activations in passing.items():
        phase_sizes = resident(held.sizes, moment, offload) | {ACTIVATIONS: activations}
        phases[moment.phase] = max(phases.get(moment.phase, {}), phase_sizes, key=with_margin)
    return phases


def prefill_bytes(job: Job, held: Holdings) -> int:
    assert held.sampler
    rollout = job.config.rollout
    prompts = -(-rollout.prompts_per_step // held.sampler.layout.dp.size)
    sequences = min(prompts * rollout.samples_per_prompt, rollout.max_batch)
    return generation_bytes(held.sampler, rollout.prefill_tokens, job.tokens, min(prompts, sequences), sequences)


class CacheRoom(NamedTuple):
    """The bytes that a rank can give its KV cache."""

    default: float
    """What the engine takes if `rollout.cache_gib` is not set."""
    most: float
    """What leaves the planner's margin."""

    @staticmethod
    def beside(held: float, activations: float, gpu_bytes: float) -> "CacheRoom":
        most = USABLE_SHARE * gpu_bytes - held - (1 + ACTIVATION_MARGIN) * activations
        return CacheRoom(GPU_BUDGET_SHARE * (gpu_bytes - CONTEXT_BYTES - held), most)

    def budget(self, cache_gib: float | None) -> float:
        """A default budget that would reach into the margin counts only up to it."""
        return cache_gib * 2**30 if cache_gib else min(self.default, self.most - 2**24)

    def keeps(self, cache_bytes: float) -> bool:
        """Whether a cache of this size stays through the first training phase."""
        return cache_bytes <= RESIDENT_SHARE * self.default
