"""A model with its optimizer: one update from micro-batches and a loss, on any layout."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from torch import Tensor

from mpt.algorithms.losses import LossResult
from mpt.checkpoint.frozen import FrozenBase, require_same_base
from mpt.checkpoint.reading import Checkpoint
from mpt.config.parallel import OptimConfig, RunLength
from mpt.models.gpt import GPTModel
from mpt.models.layers.router import is_choice_bias
from mpt.models.scoring import Microbatch
from mpt.models.vocabulary import SavedWithoutAddedTokens
from mpt.parallel.optimizer import STORED_KINDS, Counters, ShardedAdam
from mpt.parallel.pipeline import run_backward
from mpt.parallel.weights import fill_weights, unique_weights
from mpt.reporting.metrics import Metrics, NamedSums
from mpt.training.throughput import FLOPS, pass_flops

_PADDING, _ROWS = "perf/padding_rows", "perf/rows"

Objective = Callable[[GPTModel, Microbatch, Tensor], LossResult]
"""From the last stage's hidden rows to a micro-batch's share of the loss and of each metric.

With CP, the shares of a group's ranks must add up to the micro-batch's.
"""


def add_shares(totals: dict[str, Any], shares: Mapping[str, Tensor | float]) -> None:
    """Adds shares of metrics to their totals, without keeping a graph or waiting for the device."""
    for name, share in shares.items():
        totals[name] = totals.get(name, 0) + (share.detach() if isinstance(share, Tensor) else share)


class Learner:
    def __init__(self, name: str, model: GPTModel, config: OptimConfig, base: FrozenBase | None = None) -> None:
        """`base` says where the weights that do not train, and that checkpoints leave out, come from."""
        self.name, self.model, self.config, self.base = name, model, config, base
        self.optimizer = ShardedAdam(model, model.layout, config, model.tied_weight, releases_gradients=True)
        self.run_length: Callable[[], RunLength | None] = lambda: None
        """A trainer sets this, for a learning rate that follows the run's length."""
        self._world_sums = NamedSums(model.layout.world)

    def update(
        self,
        microbatches: Sequence[Microbatch],
        objective: Objective,
        step: int,
        without_gradient: Sequence[Microbatch] = (),
    ) -> Metrics:
        """Returns the loss, its metrics, the gradient norm and the learning rate, the same on every rank.

        The micro-batches in `without_gradient` count only in the metrics.
        """
        lr = self.config.lr * self.config.rate_factor(step, self.run_length())
        shares = self._forward(without_gradient, objective)
        add_shares(shares, self.backward(microbatches, objective))
        norm = self.optimizer.step(lr)
        metrics: Metrics = {"grad_norm": norm, "lr": lr}
        if self.optimizer.scales_loss:
            metrics |= {"loss_scale": self.optimizer.counters.loss_scale, "skipped": norm is None}
        metrics |= self._metrics_of_all_ranks(shares, microbatches, without_gradient)
        return {name if "/" in name else f"{self.name}/{name}": value for name, value in metrics.items()}

    def backward(self, microbatches: Sequence[Microbatch], objective: Objective) -> dict[str, Tensor | float]:
        """Accumulates gradients without waiting for the device. The last stage returns its shares of the metrics."""
        model = self.model
        shares: dict[str, Any] = {}

        def stage(index: int, virtual_stage: int, incoming: Tensor | None) -> Tensor:
            if model.layout.pp.size == 1 or model.trains_earlier_chunks(virtual_stage):
                return run(index, virtual_stage, incoming)
            # No backward pass runs through frozen blocks, but the schedule still needs a gradient for each input.
            if incoming is None:
                return run(index, virtual_stage, None).requires_grad_()
            return run(index, virtual_stage, incoming.detach()) + incoming[:0].sum()

        def run(index: int, virtual_stage: int, incoming: Tensor | None) -> Tensor:
            hidden = model.run_stage(microbatches[index].batch, incoming, virtual_stage)
            if not model.layout.ends_model(virtual_stage):
                return hidden
            loss, metrics = objective(model, microbatches[index], hidden)
            add_shares(shares, {"loss": loss, **metrics})
            return loss * self.optimizer.counters.loss_scale

        self.optimizer.expect_backward(len(microbatches))
        shapes = [model.activation_shape(microbatch.batch) for microbatch in microbatches]
        with model.residency.overlapping(), model.residency.gathered():
            run_backward(stage, shapes, model.dtype, model.layout)
        return shares

    def _forward(self, microbatches: Sequence[Microbatch], objective: Objective) -> dict[str, Tensor | float]:
        """The last stage returns its shares of the metrics."""
        shares: dict[str, Any] = {}

        def head(index: int, hidden: Tensor) -> Tensor:
            loss, metrics = objective(self.model, microbatches[index], hidden)
            add_shares(shares, {"loss": loss, **metrics})
            return loss

        if microbatches:
            self.model.run_batches([microbatch.batch for microbatch in microbatches], head, as_in_training=True)
        return shares

    def _metrics_of_all_ranks(
        self,
        shares: dict[str, Tensor | float],
        microbatches: Sequence[Microbatch],
        without_gradient: Sequence[Microbatch],
    ) -> Metrics:
        layout = self.model.layout
        # The ranks of a TP group all hold the same shares.
        own = {name: float(share) for name, share in shares.items()} if layout.tp.is_first else {}
        own[_PADDING] = sum(microbatch.padding for microbatch in (*microbatches, *without_gradient))
        own[_ROWS] = sum(len(microbatch.pack.ids) for microbatch in (*microbatches, *without_gradient))
        if layout.replica.is_first and layout.cp.is_first:
            own[FLOPS] = self._model_flops(microbatches, without_gradient)
        totals = self._world_sums(own)
        padding_share = totals.pop(_PADDING) / totals.pop(_ROWS)
        return {**totals, "perf/padding_share": padding_share}

    def _model_flops(self, microbatches: Sequence[Microbatch], without_gradient: Sequence[Microbatch]) -> int:
        """A backward pass costs two forward passes, less the gradients of a frozen base. Recomputation is left out."""
        config, has_vocabulary = self.model.config, self.model.has_vocabulary
        weight_passes = 2 if self.base else 3
        total = sum(sum(pass_flops(config, each.pack, has_vocabulary)) for each in without_gradient)
        for microbatch in microbatches:
            in_weights, in_attention = pass_flops(config, microbatch.pack, has_vocabulary)
            total += weight_passes * in_weights + 3 * in_attention
        return total

    def tensors(self) -> Mapping[str, Any]:
        groups = {kind: self.optimizer.shards(kind) for kind in STORED_KINDS}
        if self._saves_fixed_weights:
            weights = unique_weights(self.model, self.model.layout, self.model.tied_weight)
            fixed = (shard for shard in weights if is_choice_bias(shard.name))
            groups["weight"] = itertools.chain(groups["weight"], fixed)
        return {f"{self.name}.{kind}": shards for kind, shards in groups.items()}

    @property
    def _saves_fixed_weights(self) -> bool:
        """The optimizer has no copy of a router's choice bias. Without a frozen base, only the checkpoint holds it."""
        return self.base is None and any(moe.router.choice_bias for moe in self.model.config.moe_specs.values())

    def state(self) -> dict[str, Any]:
        return asdict(self.optimizer.counters) | ({"base": asdict(self.base)} if self.base else {})

    def restore(self, checkpoint: Checkpoint) -> None:
        state = dict(checkpoint.state["optimizers"][self.name])
        require_same_base(self.name, FrozenBase.from_json(state.pop("base", None)), self.base)
        for kind in STORED_KINDS:
            saved = checkpoint.tensors(f"{self.name}.{kind}")
            self.optimizer.load(kind, SavedWithoutAddedTokens(saved, self.model))
        if self._saves_fixed_weights:
            trained = {weight for weight in self.model.parameters() if weight.requires_grad}
            fill_weights(self.model, self.model.layout, checkpoint.tensors(f"{self.name}.weight"), skip=trained)
        counters = Counters(**state)
        # A run forked into or out of fp16 starts its loss scale anew.
        if not (self.optimizer.scales_loss and counters.loss_scale > 1):
            counters.loss_scale = self.optimizer.counters.loss_scale
        self.optimizer.counters = counters
