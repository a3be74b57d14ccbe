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
from mpt.models.roles import Actor, Role
from mpt.parallel.layout import Layout
from mpt.parallel.weights import RandomWeights, WeightSource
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
        self._trained: dict[str, Pretrained] = {}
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
        return self._build(Actor, origin)[0].model.requires_grad_(False)

    def trained(self, name: str, role: type[AnyRole], origin: Pretrained, lr: float | None) -> tuple[AnyRole, Learner]:
        built, weights = self._build(role, origin)
        self._trained[name] = origin
        learner = Learner(name, built.model, self.config.optim if lr is None else replace(self.config.optim, lr=lr))
        if built.model.dtype not in (torch.float32, self._stored_dtype(origin)):
            # The masters get the digits that the 16-bit weights lost.
            learner.optimizer.load("weight", weights)
        return built, learner

    def describe(self, folder: Path) -> None:
        """Writes what makes a checkpoint exportable by itself: each trained model's configs, and the tokenizer."""
        for name, origin in self._trained.items():
            config = copy.deepcopy(origin.hf_config)
            # An export is fp32, unless both the start and the run were of one 16-bit type.
            config.dtype = torch.promote_types(self._stored_dtype(origin), self.options["dtype"])
            origin.save_configs(folder / name, config)
        self.tokenizer.hf.chat_template = read_chat_template(self.config.data) or self.tokenizer.hf.chat_template
        self.tokenizer.save(folder / "tokenizer")

    def _is_random(self, origin: Pretrained) -> bool:
        return self.config.model.random_init and origin is self.origin

    def _stored_dtype(self, origin: Pretrained) -> torch.dtype:
        return self.options["dtype"] if self._is_random(origin) else origin.dtype

    def _build(self, role: type[AnyRole], origin: Pretrained) -> tuple[AnyRole, WeightSource]:
        weights: WeightSource
        if self._is_random(origin):
            scores, weights = role.scores, RandomWeights(self.config.train.seed, origin.config.init_std)
        else:
            scores, weights = role.read(origin)
        recompute = self.config.train.recompute
        model = GPTModel(
            origin.config, self.layout, weights=weights, scores=scores, recompute=recompute, **self.options
        )
        return role(model, origin), weights
