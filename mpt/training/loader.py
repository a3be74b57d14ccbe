"""Brings a run's models in, at its precision and on its layout, and writes the trained one out."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from mpt.data.prompt_encoder import read_chat_template
from mpt.data.tokenizer import Tokenizer
from mpt.errors import UsageError, require
from mpt.models.gpt import GPTModel
from mpt.models.pretrained import Pretrained
from mpt.models.roles import Actor, RewardModel, Role
from mpt.parallel.layout import Layout
from mpt.parallel.weights import PatchedWeights, RandomWeights, WeightSource
from mpt.training.config import RunConfig
from mpt.training.learner import Learner
from mpt.training.runtime import DTYPES, choose_precision, keep_freed_memory
from mpt_kernels.backend import resolve_backend

AnyRole = TypeVar("AnyRole", bound=Role)


class ModelLoader:
    """Making one reads only configs and the tokenizer, so that mistakes show before any weights load."""

    def __init__(self, config: RunConfig, layout: Layout) -> None:
        self.config, self.layout = config, layout
        require(config.model.path, "Set model.path to a hub id or a folder.")
        try:
            self.kernels = resolve_backend(config.kernels, layout.device)
        except ValueError as error:
            raise UsageError(f"kernels={config.kernels}: {error}") from None
        # Nodes can differ in what they support.
        self.precision = layout.world.broadcast_object(choose_precision(config.train.precision, layout.device))
        self.options: dict[str, Any] = {"dtype": DTYPES[self.precision], "kernels": self.kernels}
        self.origin = Pretrained(str(config.model.path))
        self.origin.config.check_tp(layout.tp.size)
        self.tokenizer = Tokenizer.load(self.origin.path)
        self._trained: dict[str, Role] = {}
        if layout.device.type == "cpu":
            keep_freed_memory()

    def companion(self, key: str, path: str | None) -> Pretrained:
        """A model that will be given the main model's token ids."""
        if path is None or path == self.origin.path:
            return self.origin
        other = Pretrained(path)
        other.config.check_tp(self.layout.tp.size)
        require(
            other.config.vocab_size >= self.origin.config.vocab_size
            and self.tokenizer.hf.get_vocab().items() <= Tokenizer.load(path).hf.get_vocab().items(),
            f"{key}={path} has another vocabulary than model.path, whose token ids it would be given.",
        )
        return other

    def fingerprint(self, origin: Pretrained) -> str:
        return "random" if self._is_random(origin) else origin.fingerprint

    def reference(self, actor: Role, origin: Pretrained) -> GPTModel:
        """The frozen model that `actor` is kept close to. `origin` is where its weights come from."""
        return self._build(origin, *self._read(Actor, origin)).requires_grad_(False)

    def trained(
        self, name: str, role: type[AnyRole], origin: Pretrained, lr: float | None, value_head: bool = False
    ) -> tuple[AnyRole, Learner]:
        """`value_head` gives an actor a zeroed score head beside its vocabulary head."""
        scores, weights = self._read(role, origin)
        if value_head:
            weights = PatchedWeights(weights, {"score.weight": RandomWeights(std=0)})
        built = self._trained[name] = role(self._build(origin, scores, weights, value_head), origin)
        learner = Learner(name, built.model, self.config.optim if lr is None else replace(self.config.optim, lr=lr))
        if built.model.dtype not in (torch.float32, self._stored_dtype(origin)):
            # The masters get the digits that the 16-bit weights lost.
            learner.optimizer.load("weight", weights)
        return built, learner

    def describe(self, folder: Path) -> None:
        """Writes what makes a checkpoint exportable by itself: each trained model's configs, and the tokenizer."""
        for name, role in self._trained.items():
            origin = role.origin
            assert origin
            config, family = copy.deepcopy(origin.hf_config), origin.family
            config.architectures = [family.causal_lm_class if role.model.has_vocabulary else family.classifier_class]
            # An export is fp32, unless both the start and the run were of one 16-bit type.
            config.dtype = torch.promote_types(self._stored_dtype(origin), self.options["dtype"])
            origin.save_configs(folder / name, config)
        self.tokenizer.hf.chat_template = read_chat_template(self.config.data) or self.tokenizer.hf.chat_template
        self.tokenizer.save(folder / "tokenizer")

    def _is_random(self, origin: Pretrained) -> bool:
        return self.config.model.random_init and origin is self.origin

    def _stored_dtype(self, origin: Pretrained) -> torch.dtype:
        return self.options["dtype"] if self._is_random(origin) else origin.dtype

    def _read(self, role: type[Role], origin: Pretrained) -> tuple[int, WeightSource]:
        random = RandomWeights(self.config.train.seed, origin.config.init_std)
        if self._is_random(origin):
            return role.scores, random
        if issubclass(role, RewardModel) and not origin.scores:
            return 1, PatchedWeights(origin.weights(scores=1, new_score=True), {"score.weight": random})
        return role.read(origin)

    def _build(self, origin: Pretrained, scores: int, weights: WeightSource, value_head: bool = False) -> GPTModel:
        options = self.options | {"scores": scores, "value_head": value_head, "recompute": self.config.train.recompute}
        return GPTModel(origin.config, self.layout, weights=weights, **options)
