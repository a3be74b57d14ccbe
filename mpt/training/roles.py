"""The models of a job. A role knows where it lives, what of it may leave the device, and what it adds to a step."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from mpt.checkpoint.continuity import definition_of
from mpt.config.distill import DistillConfig
from mpt.config.rl import PPOConfig, RLConfig
from mpt.data.sample import Sample
from mpt.models.gpt import GPTModel
from mpt.models.pretrained import Pretrained
from mpt.models.roles import Actor, Critic, RewardModel
from mpt.models.routing import with_routing
from mpt.models.scoring import Microbatch, forward_scores, per_sample
from mpt.models.teacher import detach_head, hidden_states
from mpt.parallel.layout import Layout
from mpt.parallel.offload import Offload
from mpt.parallel.optimizer import STORED_KINDS
from mpt.parallel.residency import Residency
from mpt.rewards.replica_model import ReplicaRewardModel, weights_fingerprint, without_weights
from mpt.training.learner import Learner
from mpt.training.loader import ModelLoader
from mpt.training.minibatches import schedule_pass


class Role:
    name: str
    model: GPTModel
    learner: Learner | None = None
    """None for a frozen model."""
    reads_tokens = True
    """False for a model that reads text through its own tokenizer, and so takes no part in passes over samples."""
    kept_for_updates: Tensor | None = None
    """What the actor's loss reads of a frozen role. It is no part of `model`, and never leaves the device."""

    def __init__(self, loader: ModelLoader, origin: Pretrained, earlier: Sequence["Role"]) -> None:
        """A subclass loads its model. `earlier` are this rank's roles so far, with which it may share weights."""
        config = loader.config
        self.temperature = config.rollout.temperature if isinstance(config, RLConfig) else 1.0
        self.offload = Offload()
        """A frozen model's weights, or a trained one's optimizer state. It is empty without `train.offload`."""

    def annotate(self, samples: Sequence[Sample], microbatches: Sequence[Microbatch]) -> None:
        """Sets this role's per-token fields of the samples, which `microbatches` hold packed."""

    @property
    def layout(self) -> Layout:
        return self.model.layout

    @property
    def residency(self) -> Residency:
        return self.model.residency

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Inside this, the model's weights are on the device. All ranks that hold the role enter it together."""
        with contextlib.nullcontext() if self.learner else self.offload.fetched(), self.residency.gathered():
            self.residency.wait()
            yield

    def keep_only_shares(self, actor_weights: Sequence[Tensor]) -> None:
        """While it is idle, the role keeps only its DP share of the weights that it does not share with the actor."""
        buckets = self.learner.optimizer.buckets if self.learner else []
        self.residency.keep_only_shares(self.model, self.layout, buckets, spared=actor_weights)

    def start_offloading(self, actor_weights: Sequence[Tensor]) -> None:
        """The weights of trained roles stay on the device, even those that this role shares."""
        weights = self.residency.idle_tensors(self.model)
        if self.learner is None:
            self.offload = Offload(weights, spared=actor_weights)
            self.offload.park()
            return
        buckets = self.learner.optimizer.buckets
        self.offload = Offload((bucket.state[kind] for bucket in buckets for kind in STORED_KINDS), spared=weights)


AnyRole = TypeVar("AnyRole", bound=Role)


class ActorRole(Role):
    name = "actor"

    def __init__(self, loader: ModelLoader, origin: Pretrained, earlier: Sequence[Role]) -> None:
        super().__init__(loader, origin, earlier)
        self.has_value_head = isinstance(loader.config, PPOConfig) and loader.config.critic.on_actor
        self.replays_routes = isinstance(loader.config, RLConfig) and loader.config.algorithm.routing_replay
        self.module, self.learner = loader.trained(self.name, Actor, origin, None, self.has_value_head)
        self.model = self.module.model

    def annotate(self, samples: Sequence[Sample], microbatches: Sequence[Microbatch]) -> None:
        routed = with_routing(self.model, microbatches, self.replays_routes)
        outputs = forward_scores(self.model, routed, self.temperature)
        for sample, logprobs in per_sample(samples, outputs[:, 0]):
            sample.old_logprobs = logprobs
        if self.has_value_head:
            for sample, values in per_sample(samples, outputs[:, 1]):
                sample.values = values


class ReferenceRole(Role):
    name = "reference"

    def __init__(self, loader: ModelLoader, origin: Pretrained, earlier: Sequence[Role]) -> None:
        super().__init__(loader, origin, earlier)
        (actor,) = (role for role in earlier if isinstance(role, ActorRole))
        self.model = loader.reference(actor.module, origin)
        self.fingerprint = loader.fingerprint(origin)

    def annotate(self, samples: Sequence[Sample], microbatches: Sequence[Microbatch]) -> None:
        for sample, logprobs in per_sample(samples, forward_scores(self.model, microbatches, self.temperature)[:, 0]):
            sample.ref_logprobs = logprobs


class TeacherRole(Role):
    """For a divergence over the whole vocabulary, `model` has no head: that is `kept_for_updates`."""

    name = "teacher"

    def __init__(self, loader: ModelLoader, origin: Pretrained, earlier: Sequence[Role]) -> None:
        super().__init__(loader, origin, earlier)
        config = loader.config
        assert isinstance(config, DistillConfig)
        (actor,) = (role for role in earlier if isinstance(role, ActorRole))
        number = sum(isinstance(role, TeacherRole) for role in earlier)
        self.path, self.key = list(config.teacher.keys_by_path().items())[number]
        if number:
            self.name = f"{self.name} {number + 1}"
        self._config = config
        self.model = loader.reference(actor.module, origin)
        self.fingerprint = loader.fingerprint(origin)
        if not config.distill.is_sampled:
            self.kept_for_updates = detach_head(self.model, loader.weights(origin), actor.model.layout)

    def teaches(self, sample: Sample) -> bool:
        return self._config.teacher.path_of(sample.source) == self.path

    def annotate(self, samples: Sequence[Sample], microbatches: Sequence[Microbatch]) -> None:
        if not self._config.distill.is_sampled:
            for sample, hidden in hidden_states(self.model, samples, microbatches):
                sample.teacher_hidden = hidden
            return
        for sample, logprobs in per_sample(samples, forward_scores(self.model, microbatches, self.temperature)[:, 0]):
            sample.teacher_logprobs = logprobs


class CriticRole(Role):
    name = "critic"

    def __init__(self, loader: ModelLoader, origin: Pretrained, earlier: Sequence[Role]) -> None:
        super().__init__(loader, origin, earlier)
        assert isinstance(loader.config, PPOConfig)
        self.module, self.learner = loader.trained(self.name, Critic, origin, loader.config.critic.lr)
        self.model = self.module.model

    def annotate(self, samples: Sequence[Sample], microbatches: Sequence[Microbatch]) -> None:
        for sample, values in per_sample(samples, forward_scores(self.model, microbatches)[:, 0]):
            sample.values = values


class RewardRole(Role):
    """The model that `mpt reward` trains."""

    name = "reward"

    def __init__(self, loader: ModelLoader, origin: Pretrained, earlier: Sequence[Role]) -> None:
        super().__init__(loader, origin, earlier)
        self.module, self.learner = loader.trained(self.name, RewardModel, origin, None)
        self.model = self.module.model


class FrozenRewardRole(Role):
    """`reward.model` in RL. It may be of any architecture, so it opens its own files and does not read `origin`."""

    name = "reward model"
    reads_tokens = False
    model: Any
    """A GPTModel, or a classifier of transformers if mpt does not have the family."""

    def __init__(self, loader: ModelLoader, origin: Pretrained, earlier: Sequence[Role]) -> None:
        super().__init__(loader, origin, earlier)
        config, layout = loader.config, loader.layout
        assert isinstance(config, RLConfig) and config.reward.model
        own = loader.reward_origin
        path = own.path if own else config.reward.model
        self._layout = layout
        self._classifier_residency = Residency()
        if layout.device.type == "meta":
            # A plan opens no tokenizer and no weights.
            self.model = without_weights(path, own, layout, **loader.options)
            return
        tokens = config.train.least_microbatch_tokens
        # The replicas that generate call it. A model that mpt cannot split is whole on each of their ranks.
        home = (loader.home or layout).of("rollout")
        if not own:
            layout = home
        forward = None if layout is home else functools.partial(_outputs_on_own_layout, home=home, tokens=tokens)
        self.module = ReplicaRewardModel(config.reward, layout, tokens, forward, own, **loader.options)
        self.model = self.module.model
        if own and (own.checkpoint or own.imported):
            self.fingerprint: str = loader.fingerprint(own)
        else:
            self.fingerprint = weights_fingerprint(path, layout)
        loader.definitions["reward.model"] = definition_of(
            path, self.module.text.tokenizer, own.imported if own else None
        )

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def residency(self) -> Residency:
        return self.model.residency if isinstance(self.model, GPTModel) else self._classifier_residency

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        if self.residency.flats:
            # Another replica may fail while it generates. A GPU that waited for it could not save the last step.
            self.layout.dp.barrier()
        with super().active():
            yield

    def start_offloading(self, actor_weights: Sequence[Tensor]) -> None:
        # transformers may leave weights mapped from their file, and such storage cannot be resized.
        for weight in self.residency.idle_tensors(self.model):
            weight.data = weight.data.clone()
        super().start_offloading(actor_weights)


def annotate_on_own_layout(role: Role, samples: Sequence[Sample], home: Layout, microbatch_tokens: int) -> None:
    """Runs the role's pass over the samples that the replicas of `home` hold, wherever the role's replicas are."""
    share, shipment = schedule_pass(samples, role.model, microbatch_tokens, home=home)
    with role.active():
        role.annotate(share.samples, share.microbatches(role.model.layout))
    shipment.return_arrays()


def _outputs_on_own_layout(model: GPTModel, samples: list[Sample], home: Layout, tokens: int) -> np.ndarray:
    """`[samples, labels]` from a classifier, for the samples of this replica of `home`."""
    for sample in samples:
        # Each replica has numbered its own from 0.
        sample.group = sample.group * home.dp.size + home.dp.rank
    share, shipment = schedule_pass(samples, model, tokens, home=home)
    outputs = forward_scores(model, share.microbatches(model.layout))
    for sample, row in zip(share.samples, outputs, strict=True):
        sample.values = row
    shipment.return_arrays()
    return np.array([sample.values for sample in samples], np.float32).reshape(-1, outputs.shape[1])


@dataclass(frozen=True)
class RoleSpec:
    kind: type[Role]
    origin: Pretrained
    placement: int = 0
    """The `Layout.placement` of the ranks that hold it."""
    layout: Layout | None = None
    """Its layout on those ranks. None is the loader's."""


class Roles:
    """The roles that this rank holds, loaded."""

    def __init__(self, specs: Sequence[RoleSpec], loader: ModelLoader, offload: bool = False) -> None:
        self.loaded: list[Role] = []
        own_specs = [spec for spec in specs if spec.placement == loader.layout.placement]
        for spec in own_specs:
            role = spec.kind(loader.on(spec.layout or loader.layout), spec.origin, self.loaded)
            self.loaded.append(role)
            # Each role gives up its memory before the next one loads, so that loading does not set the peak.
            actor = self.find(ActorRole)
            actor_weights = list(actor.model.parameters()) if actor else []
            if role is not actor and len(own_specs) > 1:
                role.keep_only_shares(actor_weights)
            if offload:
                role.start_offloading(actor_weights)
            if loader.layout.device.type == "cuda":
                # Otherwise the next role's lasting tensors would be cut out of the freed blocks, and pin them.
                torch.cuda.empty_cache()
        self.all = [role for role in self.loaded if role.reads_tokens]
        """All that can annotate samples."""
        self.trained = [role for role in self.loaded if role.learner]
        self.learners = [role.learner for role in self.loaded if role.learner]

    @property
    def lent_bytes(self) -> int:
        """The most that a scoring pass or an update needs back of what idle roles have freed, activations aside."""
        optimizers = sum(role.offload.nbytes for role in self.trained)
        needs = [
            role.residency.gathered_bytes
            + (role.learner.optimizer.gradient_bytes + optimizers if role.learner else role.offload.nbytes)
            for role in self.loaded
        ]
        return max(needs, default=0)

    def find(self, kind: type[AnyRole]) -> AnyRole | None:
        """None if the job has no such role, or if other ranks hold it."""
        return next((role for role in self.loaded if isinstance(role, kind)), None)

    @contextlib.contextmanager
    def overlapping_gathers(self) -> Iterator[None]:
        """An update's new weights arrive during the next forward pass. Nothing else may read them inside this."""
        with contextlib.ExitStack() as stack:
            for role in self.trained:
                stack.enter_context(role.residency.overlapping())
            yield

    def wait_for_weights(self) -> None:
        """Makes it safe to read any weight inside `overlapping_gathers`."""
        for role in self.trained:
            role.residency.wait()

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Goes round a step's updates. Frozen weights are gathered once for all of them."""
        with self.overlapping_gathers(), contextlib.ExitStack() as stack:
            for role in self.trained:
                stack.enter_context(role.residency.gathered(only_frozen=True))
            yield

    @contextlib.contextmanager
    def optimizers_parked(self) -> Iterator[None]:
        """Gives generation and the frozen models the memory of the optimizers."""
        with contextlib.ExitStack() as stack:
            for role in self.trained:
                stack.enter_context(role.offload.parked())
            yield

    @contextlib.contextmanager
    def optimizers_held(self) -> Iterator[None]:
        """Keeps the optimizers' state on the device, for another thread to save."""
        with contextlib.ExitStack() as stack:
            for role in self.trained:
                stack.enter_context(role.offload.held())
            yield
