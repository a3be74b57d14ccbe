"""Brings a run's models in, at its precision and on its layout, and writes the trained one out."""

import copy
import functools
import os
from collections.abc import Set
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from mpt.checkpoint.continuity import FREE_ON_RESUME, definition_of
from mpt.checkpoint.frozen import FrozenBase
from mpt.checkpoint.model_source import can_open, open_model, with_adapter
from mpt.config.rl import RLConfig
from mpt.config.run import RunConfig
from mpt.data.prompt_encoder import read_chat_template
from mpt.data.tokenizer import Tokenizer
from mpt.errors import UsageError, require
from mpt.interop.fp8 import check_fp8, use_fp8
from mpt.models.carried import CarriedRecord
from mpt.models.config import Adapter
from mpt.models.dtypes import DTYPES
from mpt.models.fingerprint import Fingerprint
from mpt.models.gpt import GPTModel
from mpt.models.lora_targets import target_groups
from mpt.models.pretrained import Pretrained
from mpt.models.roles import Actor, RewardModel, RoleModel
from mpt.models.tuning import add_adapter, freeze_below, frozen_weights, starting_point, unfreeze
from mpt.models.vocabulary import VOCABULARY_TABLES
from mpt.parallel.apex_adam import check_apex
from mpt.parallel.layout import Layout
from mpt.parallel.weights import PatchedWeights, RandomWeights, WeightSource
from mpt.reporting.console import Console
from mpt.runtime.devices import choose_kernels, choose_precision, keep_freed_memory
from mpt.training.learner import Learner

AnyRole = TypeVar("AnyRole", bound=RoleModel)


class ModelLoader:
    """The constructor reads only configs and the tokenizer, so that mistakes show before any weights load."""

    home: Layout | None = None
    """The actor's layout, in a loader that `on` has given another."""

    trains = True

    def __init__(self, config: RunConfig, layout: Layout, trains: bool = True) -> None:
        self.trains = trains
        self.config = config
        self.layout = layout
        require(config.model.path, "Set model.path to a hub id or a folder.")
        self.kernels = choose_kernels(config.kernels, layout.device)
        # Nodes can differ in what they support.
        self.precision = layout.job.broadcast_object(choose_precision(config.train.precision, layout.device))
        self.options: dict[str, Any] = {"dtype": DTYPES[self.precision], "kernels": self.kernels}
        if config.optim.implementation == "apex":
            check_apex(layout.device)
        origin = with_adapter(open_model(str(config.model.path), layout.job), config.lora.path)
        self.tokenizer = Tokenizer.load(origin.tokenizer_path)
        self.tokenizer.hf.chat_template = read_chat_template(config.data) or self.tokenizer.hf.chat_template
        self.origin = origin.fitted_to(self.tokenizer)
        if not layout.placement:
            self._check_fits(self.origin)
        # This refuses wrong LoRA keys now. Its result is worked out again for each trained model.
        self._plan(self.origin)
        self._trained: dict[str, RoleModel] = {}
        self.definitions: dict[str, str] = {}
        """For each further model's key, a fingerprint of its files other than the weights."""
        if layout.device.type == "cpu":
            keep_freed_memory()

    def on(self, layout: Layout) -> "ModelLoader":
        """A loader for a frozen model with this layout. What it records, this loader has too."""
        if layout is self.layout:
            return self
        moved = copy.copy(self)
        moved.layout, moved.home = layout, self.layout
        return moved

    def companion(self, key: str, path: str | None, is_loaded: bool = True) -> Pretrained:
        """A model that will be given the main model's token ids. `is_loaded` is false if other ranks will hold it."""
        is_main = path is None or os.path.expanduser(path) == os.path.expanduser(str(self.config.model.path))
        other = self.origin if is_main else open_model(str(path), self.layout.job)
        if is_loaded:
            self._check_fits(other)
        if other is self.origin:
            return other
        other = other.fitted_to(self.tokenizer)
        self.definitions[key] = definition_of(other.path, imported=other.imported)
        require(
            other.config.vocab_size >= self.origin.config.vocab_size
            and self.tokenizer.hf.get_vocab().items() <= Tokenizer.load(other.tokenizer_path).hf.get_vocab().items(),
            f"{key}={path} has another vocabulary than model.path, whose token ids it would be given.",
        )
        return other

    def teacher(self, key: str, path: str) -> Pretrained:
        """A model whose distributions will be compared with the main model's, read into tables of the same size."""
        other = open_model(path, self.layout.job)
        self.definitions[key] = definition_of(other.path, imported=other.imported)
        own, theirs = self.tokenizer.hf.get_vocab(), Tokenizer.load(other.tokenizer_path).hf.get_vocab()
        if differences := own.items() ^ theirs.items():
            token = min(differences, key=lambda entry: entry[::-1])[0]
            raise UsageError(
                f"{key}={path} has another vocabulary than model.path: the token {token!r:.60} has the id "
                f"{theirs.get(token, 'none')} there and {own.get(token, 'none')} in the student's tokenizer. "
                "Choose a teacher with the student's tokenizer."
            )
        # Tables are padded past the tokenizer's last id, and by different amounts.
        return other.with_vocabulary(self.origin.config.vocab_size)

    def weights(self, origin: Pretrained) -> WeightSource:
        """The weights that a language model from `origin` starts with."""
        return self._read(Actor, origin)[1]

    @functools.cached_property
    def reward_origin(self) -> Pretrained | None:
        """`reward.model`, unless only transformers can run it. Every rank reads this while the roles are listed."""
        path = self.config.reward.model if isinstance(self.config, RLConfig) else None
        is_plan = self.layout.device.type == "meta"
        return open_model(path, None if is_plan else self.layout.job) if path and can_open(path) else None

    def fingerprint(self, origin: Pretrained) -> str:
        """Identifies the weights that a model from `origin` starts with. Every rank that holds it calls this."""
        parts = [self._base_fingerprint(origin)]
        if imported := origin.imported:
            parts.append(imported.fingerprint(self.layout.world))
        return Fingerprint.combine(parts)

    def reference(self, actor: RoleModel, origin: Pretrained) -> GPTModel:
        """The frozen model that `actor` is kept close to. With one origin and layout, they share frozen weights."""
        weights = self.weights(origin)
        if origin is actor.origin and not self.home:
            return starting_point(actor.model, weights, keep_adapter=origin.imported is not None)
        model = self._build(origin, 0, weights)
        if imported := origin.imported:
            add_adapter(model, imported.adapter, weights)
        return model.requires_grad_(False)

    def trained(
        self, name: str, role: type[AnyRole], origin: Pretrained, lr: float | None, value_head: bool = False
    ) -> tuple[AnyRole, Learner]:
        """`value_head` gives an actor a zeroed score head beside its vocabulary head."""
        frozen_layers, adapter = self._plan(origin)
        scores, weights = self._read(role, origin)
        if value_head:
            weights = PatchedWeights(weights, {"score.weight": RandomWeights(std=0)})
        # Models from one origin freeze the same weights, and keep one copy of them.
        kin = [other.model for other in self._trained.values() if other.origin is origin]
        shared = frozen_weights(kin[0]) if kin else None
        model = self._build(origin, scores, weights, value_head=value_head, shared=shared)
        if adapter:
            add_adapter(model, adapter, weights)
        elif frozen_layers is not None:
            freeze_below(model, frozen_layers)
        model.added_tokens = len(origin.added_ids)
        if model.frozen_layers is not None:
            unfreeze(model, self._unfrozen(origin))
        self._report_vocabulary(name, model, origin)
        if self.config.train.fp8:
            use_fp8(model)
        end_ids = self._end_ids() if model.has_vocabulary else frozenset[int]()
        carried = None if self._is_random(origin) else CarriedRecord.of(origin)
        built = role(model, origin, end_ids, carried)
        self._trained[name] = built
        optim = self.config.optim if lr is None else replace(self.config.optim, lr=lr)
        if not self.trains:
            # The optimizer then has nothing to keep.
            model.requires_grad_(False)
        learner = Learner(name, model, optim, self._frozen_base(model, origin))
        if model.dtype != torch.float32 and (adapter or model.dtype != self._stored_dtype(origin)):
            # The masters get the digits that the 16-bit weights lost.
            learner.optimizer.load("weight", weights)
        return built, learner

    def describe(self, folder: Path) -> None:
        """Writes what makes a checkpoint exportable by itself: each trained model's configs, and the tokenizer."""
        for name, role in self._trained.items():
            origin = role.origin
            assert origin
            config = copy.deepcopy(origin.hf_config)
            family = origin.family
            config.architectures = [family.causal_lm_class if role.model.has_vocabulary else family.classifier_class]
            # An export is fp32, unless both the start and the run were of one 16-bit type.
            # Even then an adapter's product is too small to survive being added in 16 bits.
            computed = torch.float32 if role.model.adapter else self.options["dtype"]
            config.dtype = torch.promote_types(self._stored_dtype(origin), computed)
            origin.save_configs(folder / name, config, role.end_ids)
            if role.carried:
                role.carried.write(folder / name)
        self.tokenizer.save(folder / "tokenizer")

    def require_same_models(self, checkpoint: Path) -> None:
        """Refuses to resume if the config.json of a trained model now describes another computation."""
        for name, role in self._trained.items():
            saved = asdict(Pretrained(checkpoint / name).config)
            changed = role.model.config.changed_fields(saved, ignored=FREE_ON_RESUME)
            require(
                not changed,
                f"The {name}'s config.json has changed since the checkpoint, in {', '.join(changed)}. "
                "Put it back, or choose another output, with train.init_from to carry on from the checkpoint.",
            )

    def _check_fits(self, origin: Pretrained) -> None:
        origin.config.check_split(self.layout)
        if self.config.train.fp8:
            check_fp8(origin.config, self.layout)

    def _is_random(self, origin: Pretrained) -> bool:
        return self.config.model.random_init and origin is self.origin

    def _stored_dtype(self, origin: Pretrained) -> torch.dtype:
        return self.options["dtype"] if self._is_random(origin) else origin.dtype

    def _base_fingerprint(self, origin: Pretrained) -> str:
        return "random" if self._is_random(origin) else origin.fingerprint(self.layout.world)

    def _plan(self, origin: Pretrained) -> tuple[int | None, Adapter | None]:
        """The blocks that `model.num_layers_unfrozen` freezes, and the adapter."""
        lora = self.config.lora
        unfrozen = self.config.model.num_layers_unfrozen
        layers = origin.config.num_layers
        require(
            (unfrozen or 0) <= layers, f"model.num_layers_unfrozen={unfrozen}, but {origin.path} has {layers} blocks."
        )
        frozen = None if unfrozen is None else layers - unfrozen
        if imported := origin.imported:
            imported.check(lora, frozen or 0)
            return frozen, imported.adapter
        rank = self.origin.imported.adapter.rank if self.origin.imported else lora.rank
        if not rank:
            return frozen, None
        depths = tuple(range(frozen or 0, layers))
        return frozen, Adapter(rank, lora.alpha or rank, target_groups(origin, depths, lora.targets), depths)

    def _unfrozen(self, origin: Pretrained) -> tuple[str, ...]:
        """The tensors that train in full even with LoRA or frozen blocks."""
        imported = origin.imported
        names = set(imported.whole_tensors if imported else ())
        # New rows all start alike, so a model could never tell frozen ones apart.
        if any(token not in self._unread_ids() for token in origin.added_ids):
            names.update(VOCABULARY_TABLES)
        return tuple(sorted(names))

    def _end_ids(self) -> Set[int]:
        """The planner's loader has no tokenizer, and overrides this."""
        return self.tokenizer.end_ids

    def _unread_ids(self) -> set[int | None]:
        """Padding, and the placeholder of an image, for which Gemma 3's text-only models publish no row."""
        hf = self.tokenizer.hf
        return {hf.pad_token_id, getattr(hf, "image_token_id", None)} - set(self.tokenizer.end_ids)

    def _report_vocabulary(self, name: str, model: GPTModel, origin: Pretrained) -> None:
        console = Console(self.layout.world.is_first)
        if added := origin.added_ids:
            console.say(f"The {name}'s vocabulary grows from {added.start:,} to {added.stop:,} tokens")
        if self.trains and model.frozen_layers is not None and set(VOCABULARY_TABLES) & set(self._unfrozen(origin)):
            console.say(f"The {name}'s vocabulary tables train in full, since added tokens or lora.path changed them")

    def _frozen_base(self, model: GPTModel, origin: Pretrained) -> FrozenBase | None:
        if model.frozen_layers is None:
            return None
        is_random = self._is_random(origin)
        seed = self.config.train.seed if is_random else None
        device = self.layout.device.type if is_random else None
        fingerprint = self._base_fingerprint(origin)
        unfrozen = self._unfrozen(origin)
        return FrozenBase(origin.absolute_path, fingerprint, model.frozen_layers, model.adapter, seed, device, unfrozen)

    def _read(self, role: type[RoleModel], origin: Pretrained) -> tuple[int, WeightSource]:
        """Returns the number of outputs of the role's score head, and the source of all its starting weights."""
        random = RandomWeights(self.config.train.seed, origin.config.init_std)
        patches: dict[str, WeightSource] = dict.fromkeys(("lora_A", "lora_B"), random)
        scores = role.scores
        weights: WeightSource
        if self._is_random(origin):
            weights = random
        elif issubclass(role, RewardModel) and not origin.scores:
            weights = origin.weights(scores, new_score=True)
            patches["score.weight"] = random
        else:
            scores, weights = role.read(origin)
        weights = PatchedWeights(weights, patches)
        return scores, origin.imported.over(weights, scores) if origin.imported else weights

    def _build(self, origin: Pretrained, scores: int, weights: WeightSource, **options: Any) -> GPTModel:
        options |= self.options | {"recompute": self.config.train.recompute}
        return GPTModel(origin.config, self.layout, weights=weights, scores=scores, **options)
