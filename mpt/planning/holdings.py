"""What a rank holds for the whole run: the trainer's own models and optimizers, built on the meta device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpt.checkpoint.model_source import with_adapter
from mpt.config.generation import EngineConfig
from mpt.generation.engine import Engine
from mpt.models.gpt import GPTModel
from mpt.models.pretrained import Pretrained
from mpt.models.tuning import add_adapter
from mpt.parallel.buckets import FlatWeights
from mpt.parallel.layout import Layout
from mpt.parallel.weights import RandomWeights
from mpt.planning.job import Job
from mpt.training.learner import Learner
from mpt.training.loader import ModelLoader
from mpt.training.role_specs import role_specs
from mpt.training.roles import Roles

SAMPLER = "rollout"
"""Stands in the place of a role for generation's copy of the weights."""
GATHERED = "gathered weights"
"""The kind of the weights that exist only in their role's own phase."""
HEAD = "head"
"""The kind of a teacher's vocabulary head, which lies beside the student's and never leaves the GPU."""

Sizes = dict[tuple[str, str], int]
"""Bytes by role and kind. What roles share counts for the first of them."""


class _ShapeLoader(ModelLoader):
    """Opens no tokenizer and no weights: on the meta device, random ones cost nothing."""

    def __init__(self, job: Job, layout: Layout, config: Any) -> None:
        self._job = job
        # These two need a GPU, and keep the same tensors.
        train, optim = replace(config.train, fp8=False), replace(config.optim, implementation="torch")
        self.config, self.layout = replace(config, train=train, optim=optim), layout
        self.options, self._trained = {"dtype": job.dtype}, {}
        self.origin = with_adapter(job.origin(config.model.path), config.lora.path)

    def companion(self, key: str, path: str | None, is_loaded: bool = True) -> Pretrained:
        return self.origin if path in (None, self.config.model.path) else self._job.origin(path)

    def teacher(self, key: str, path: str) -> Pretrained:
        return self._job.origin(path).with_vocabulary(self.origin.config.vocab_size)

    def fingerprint(self, origin: Pretrained) -> str:
        return "planned"

    def _end_ids(self) -> set[int]:
        return set()

    def _unread_ids(self) -> set[int | None]:
        return set()

    def _report_vocabulary(self, name: str, model: GPTModel, origin: Pretrained) -> None:
        """A plan prints only its own report."""

    def _is_random(self, origin: Pretrained) -> bool:
        return True


@dataclass
class Holdings:
    models: dict[str, GPTModel] = field(default_factory=dict)
    trained: list[str] = field(default_factory=list)
    """The roles that have a learner."""
    learners: list[Learner] = field(default_factory=list)
    sizes: Sizes = field(default_factory=dict)
    sampler: GPTModel | None = None
    """The model that generates on this rank."""
    _seen: set[torch.UntypedStorage] = field(default_factory=set)

    def add(self, role: str, model: nn.Module, learner: Learner | None, flats: Sequence[FlatWeights]) -> None:
        self._count(role, GATHERED, (flat.weights for flat in flats))
        self._count(role, "weights", [*model.parameters(), *(flat.share for flat in flats)])
        if isinstance(model, GPTModel):
            self.models[role] = model
            self._count("rotary", "tables", model.rotary_tables)
        if learner:
            self.trained.append(role)
            self.learners.append(learner)
            buckets = learner.optimizer.buckets
            self._count(role, "gradients", (bucket.gradients for bucket in buckets))
            self._count(role, "optimizer", (tensor for bucket in buckets for tensor in bucket.state.values()))

    def _count(self, role: str, kind: str, tensors: Iterable[Tensor]) -> None:
        new = {tensor.untyped_storage() for tensor in tensors} - self._seen
        self._seen |= new
        if new or kind != GATHERED:
            self.sizes[role, kind] = self.sizes.get((role, kind), 0) + sum(storage.nbytes() for storage in new)


def build_holdings(job: Job, layout: Layout, placement: int = 0, config: Any = None) -> Holdings:
    """`placement` says which ranks, as in `Layout`. `config` takes the place of the job's."""
    config = config or job.config
    loader, held = _ShapeLoader(job, replace(layout, placement=placement), config), Holdings()
    for role in Roles(role_specs(config, loader), loader).loaded:
        held.add(role.name, role.model, role.learner, role.residency.flats)
        if role.kept_for_updates is not None:
            held.sizes[role.name, HEAD] = role.kept_for_updates.nbytes
    return held


def build_sampler(actor: GPTModel, layout: Layout) -> tuple[GPTModel, Sizes]:
    """One stage of generation's copy of the whole `actor`."""
    copy = GPTModel(actor.config, layout, dtype=actor.dtype)
    if actor.adapter:
        add_adapter(copy, actor.adapter, RandomWeights())
    frozen = {name for name, parameter in actor.named_parameters() if not parameter.requires_grad}
    weights = dict(copy.named_parameters())
    trained = sum(weight.nbytes for name, weight in weights.items() if name not in frozen)
    return copy, sampler_sizes(actor, sum(weight.nbytes for weight in weights.values()), trained)


def sampler_sizes(actor: GPTModel, weights: int, trained: int) -> Sizes:
    """Between rollouts, the copy frees the weights that will be sent again, unless those are only an adapter."""
    if actor.adapter:
        return {(SAMPLER, "weights"): weights}
    return {(SAMPLER, "weights"): weights - trained, (SAMPLER, GATHERED): trained}


def cache_bytes(job: Job, stages: Sequence[GPTModel], budget: float) -> tuple[list[int], float]:
    """Each stage's cache within `budget` bytes, and the share of the engine's demand that the caches meet."""
    # An engine lists its millions of pages, so stages with the same layers share one.
    layers = [tuple(block.spec for block in stage.blocks) for stage in stages]
    caches = {key: _stage_cache(job, stage, budget) for key, stage in dict(zip(layers, stages, strict=True)).items()}
    return [caches[key][0] for key in layers], min(share for _, share in caches.values())


def _stage_cache(job: Job, actor: GPTModel, budget: float) -> tuple[int, float]:
    rollout = job.config.rollout
    engine = Engine(actor, config=EngineConfig(cache_gib=2**20, max_batch=rollout.max_batch))
    prompts = min(-(-rollout.prompts_per_step // actor.layout.dp.size), rollout.max_batch)
    for prompt in range(prompts):
        ids = np.resize(divmod(prompt, actor.config.vocab_size), job.tokens)
        engine.add(ids, rollout.sampling(stop=()), 0)
    cache, scheduler = engine.cache, engine.scheduler
    # No budget is less than one sample needs.
    cache.budget_gib = max(budget, cache.least_bytes(scheduler.waiting[0].most_pages)) / 2**30
    scheduler.reserve()
    share = min(min(1, pool.capacity / demand) for pool, demand in scheduler.demands().items())
    return sum(tensor.nbytes for layer in cache.layers for tensor in layer), share
