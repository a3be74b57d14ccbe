"""The weights that generate: the actor's own, or a copy in another layout, on the same ranks or on others."""

import contextlib
from collections.abc import Callable, Iterator, Set
from typing import NamedTuple

from mpt.config.rl import RLConfig
from mpt.errors import require
from mpt.models.config import Adapter, GPTConfig
from mpt.models.gpt import GPTModel
from mpt.models.roles import Actor
from mpt.models.tuning import add_adapter
from mpt.parallel.layout import Layout
from mpt.parallel.offload import Offload
from mpt.parallel.shards import Shard, model_parts
from mpt.parallel.transfer import Transfer, transfer
from mpt.training.loader import ModelLoader
from mpt.training.rl.handover import Handover
from mpt.training.roles import ActorRole, Roles


class Sampler:
    """Generation reads the training shards in place."""

    def __init__(self, module: Actor | None) -> None:
        self.module = module
        """None on ranks that do not generate."""

    def active(self, free_engine: Callable[[], None] | None) -> contextlib.AbstractContextManager[None]:
        """Inside this, `module` has the actor's present weights. Every rank enters.

        `free_engine` is called at the end if the weights then lose their addresses, which CUDA graphs hold.
        """
        return contextlib.nullcontext()


class _Tuning(NamedTuple):
    adapter: Adapter | None
    frozen: Set[str]
    """The names of the parameters that never change."""


class SamplerCopy(Sampler):
    """What is frozen is sent once, and the rest before each use. The copy computes exactly as the actor does."""

    def __init__(self, config: RLConfig, loader: ModelLoader, roles: Roles, handover: Handover) -> None:
        layout = loader.layout
        self._role = roles.find(ActorRole)
        self._ranks = handover.ranks
        actor = self._role.model if self._role else None
        tuning = self._ranks.broadcast_object(_tuning_of(actor) if actor else None)
        assert tuning
        copy = _empty_model(loader, layout.of("rollout"), tuning.adapter) if handover.generates else None
        super().__init__(Actor(copy) if copy else None)

        def shards(model: GPTModel | None, is_frozen: bool) -> Iterator[Shard]:
            return _shards(model, tuning.frozen, is_frozen) if model else iter(())

        with self._actor_active():
            if tuning.frozen:
                transfer(shards(actor, True), shards(copy, True), self._ranks, layout.device)
            self.transfer = Transfer(shards(actor, False), shards(copy, False), self._ranks, layout.device)
        # Ranks that only generate have no other use for the memory.
        self._offload = _offload_of(copy, tuning, config.train.offload) if copy and actor else None
        if self._offload:
            self._offload.park()

    @contextlib.contextmanager
    def active(self, free_engine: Callable[[], None] | None) -> Iterator[None]:
        # The first rank may still be preparing the output folder, to which the generating ranks will write.
        self._ranks.barrier()
        with contextlib.ExitStack() as stack:
            if self._offload and free_engine:
                stack.enter_context(self._offload.fetched())
                stack.callback(free_engine)
            with self._actor_active():
                self.transfer.run()
            yield

    def _actor_active(self) -> contextlib.AbstractContextManager[None]:
        return self._role.active() if self._role else contextlib.nullcontext()


def build_sampler(config: RLConfig, loader: ModelLoader, roles: Roles, handover: Handover) -> Sampler:
    """Every rank calls this."""
    if handover.is_needed:
        with roles.optimizers_parked():
            return SamplerCopy(config, loader, roles, handover)
    actor = roles.find(ActorRole)
    return Sampler(actor.module if actor else None)


def check_sampler_fits(model: GPTConfig, layout: Layout) -> None:
    """`layout` is this rank's. The check needs no weights."""
    own = layout.of("rollout")
    if own.section == "rollout":
        require(
            own.ep.size == 1 or model.moe_specs, f"rollout.ep={own.ep.size} splits experts, but the model has none."
        )
        model.check_split(own)


class _NoWeights:
    def fill(self, shard: Shard) -> None:
        """The shard keeps its zeros until a transfer fills it."""


def _empty_model(loader: ModelLoader, layout: Layout, adapter: Adapter | None) -> GPTModel:
    model = GPTModel(loader.origin.config, layout, weights=_NoWeights(), **loader.options)
    if adapter:
        add_adapter(model, adapter, _NoWeights())
    return model.requires_grad_(False)


def _tuning_of(actor: GPTModel) -> _Tuning:
    """Without a frozen base, loading a checkpoint also changes what never trains, such as a router's choice bias."""
    if actor.frozen_layers is None:
        return _Tuning(None, frozenset())
    own = [name for name, parameter in actor.named_parameters() if not parameter.requires_grad]
    return _Tuning(actor.adapter, frozenset().union(*actor.layout.pp.gather_objects(own)))


def _shards(model: GPTModel, frozen: Set[str], is_frozen: bool) -> Iterator[Shard]:
    """This rank's shards of the frozen parameters, or of the others."""
    chosen = {parameter for name, parameter in model.named_parameters() if (name in frozen) == is_frozen}
    for part in model_parts(model, model.layout.tp):
        if part.parameter in chosen:
            yield from part.shards(part.parameter.data.view(-1))


def _offload_of(copy: GPTModel, tuning: _Tuning, uses_host: bool) -> Offload | None:
    """Between rollouts, what will be sent again is freed, and with `uses_host` the rest waits in host memory."""
    if tuning.adapter and not uses_host:
        # An adapter is small, and while no weight moves the engine keeps its CUDA graphs.
        return None
    weights = dict(copy.named_parameters())
    frozen = [weight for name, weight in weights.items() if name in tuning.frozen]
    changing = [weight for name, weight in weights.items() if name not in tuning.frozen]
    return Offload(kept=frozen if uses_host else (), zeroed=changing)
