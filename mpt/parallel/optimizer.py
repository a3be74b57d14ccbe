"""AdamW with fp32 gradients, masters and moments, its state sharded over each parameter's reduction axis."""

import functools
import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.adamw import adamw

from mpt.config.parallel import OptimConfig
from mpt.errors import UsageError
from mpt.parallel.apex_adam import ApexAdam
from mpt.parallel.buckets import Bucket, make_buckets
from mpt.parallel.layout import Layout
from mpt.parallel.residency import Residency
from mpt.parallel.shards import Part, Shard, model_parts, sum_copies
from mpt.parallel.weights import WeightSource

STORED_KINDS = ("weight", "exp_avg", "exp_avg_sq")
INITIAL_FP16_SCALE = 2.0**16
SCALE_GROWTH_INTERVAL = 1000
SCALE_HYSTERESIS = 2


@dataclass
class Counters:
    """The optimizer's state apart from its tensors."""

    updates: int = 0
    loss_scale: float = 1.0
    overflows: int = 0
    updates_at_scale: int = 0


class TorchAdam:
    def __init__(self, config: OptimConfig, device: torch.device) -> None:
        self.config = config
        self.device = device

    def update(self, tensors: list[list[Tensor]], updates: int, divisor: float, lr: float, weight_decay: float) -> None:
        """`tensors` are the weights, the gradients and the two moments, after `updates` earlier updates."""
        weights, gradients, first_moments, second_moments = tensors
        steps = list(torch.full((len(weights),), float(updates), device=self.device))
        adamw(
            *(weights, gradients, first_moments, second_moments, [], steps),
            fused=True,
            grad_scale=None if divisor == 1 else torch.full((), divisor, device=self.device),
            lr=lr,
            beta1=self.config.beta1,
            beta2=self.config.beta2,
            eps=self.config.eps,
            weight_decay=weight_decay,
            amsgrad=False,
            maximize=False,
        )


class ShardedAdam:
    """For a model that trains with sequence parallelism, where every copy of a weight sees part of its gradient.

    An update is `expect_backward(n)`, n backward passes of losses times `counters.loss_scale`, and `step`.
    Gradients are summed over DP, or over the axis that their `Part` names, so each loss must already be divided by a
    global count. With `releases_gradients`, they exist only from `expect_backward` to `step`.
    """

    def __init__(
        self,
        model: nn.Module,
        layout: Layout,
        config: OptimConfig,
        tied: nn.Parameter | None = None,
        releases_gradients: bool = False,
    ) -> None:
        self.layout = layout
        self.config = config
        self.tied = tied
        implementation = ApexAdam if config.implementation == "apex" else TorchAdam
        self._adam = implementation(config, layout.device)
        parts = [part for part in model_parts(model, layout.tp) if part.parameter.requires_grad]
        self.buckets = make_buckets(parts, tied, layout)
        self._shared_buckets = [bucket for bucket in self.buckets if bucket.axis.size > 1]
        """The buckets that need collectives, because other ranks hold the same weights."""
        self._residency: Residency = getattr(model, "residency", None) or Residency()
        self._releases_gradients = releases_gradients
        self._holds_gradients = False
        if not releases_gradients:
            self.hold_gradients()
        self.scales_loss = getattr(model, "dtype", None) == torch.float16
        self.counters = Counters(loss_scale=INITIAL_FP16_SCALE if self.scales_loss else 1.0)
        self.writes_begun = 0
        """Counts each change to the weights or moments before it starts, so an unchanged count means intact state."""
        self._awaited: list[int] = []
        """For each shared bucket, the number of gradients that are still to come in this update."""
        self._reductions: list[dist.Work] = []
        # Hooks on these nodes also fire for a gradient that went straight into `main_grad`.
        self._accumulators = []
        for index, bucket in enumerate(self._shared_buckets):
            for parameter in bucket.starts:
                node = torch.autograd.graph.get_gradient_edge(parameter).node
                node.register_hook(functools.partial(ShardedAdam._count_gradient, weakref.proxy(self), index))
                self._accumulators.append(node)

    @property
    def gradient_bytes(self) -> int:
        return sum(bucket.gradients.nbytes for bucket in self.buckets)

    def hold_gradients(self) -> None:
        if not self._holds_gradients:
            for bucket in self.buckets:
                bucket.hold_gradients()
            self._holds_gradients = True

    def expect_backward(self, passes: int) -> None:
        """Lets each bucket's reduction start as soon as the last pass has finished with it."""
        self.hold_gradients()
        self._awaited = [passes * len(bucket.starts) for bucket in self._shared_buckets]

    def step(self, lr: float) -> float | None:
        """Returns the global gradient norm before clipping, or None if all ranks skipped an fp16 overflow."""
        norm = self.finish_gradients()
        if math.isfinite(norm):
            self._apply(lr, norm)
        self.zero_gradients()
        if not math.isfinite(norm) and self.counters.loss_scale <= 1:
            advice = "Use train.precision=bf16" if self.scales_loss else "Check the loss, or lower optim.lr"
            raise UsageError(f"The gradient is {norm}; the weights were left as they were. {advice}.")
        if self.scales_loss:
            self._adjust_scale(math.isfinite(norm))
        return norm if math.isfinite(norm) else None

    def zero_gradients(self) -> None:
        if not self._holds_gradients:
            return
        # After a backward pass that failed, a reduction may still be writing to its buffer.
        self._holds_gradients = not self._releases_gradients or bool(self._reductions)
        for bucket in self.buckets:
            if self._holds_gradients:
                bucket.gradients.zero_()
            else:
                bucket.release_gradients()

    def finish_gradients(self) -> float:
        """Completes the owned gradients across reduction axes, TP copies and tied stages. Returns their global norm."""
        self.hold_gradients()
        self._awaited = [0] * len(self._shared_buckets)
        self._start_reductions()
        for reduction in self._reductions:
            reduction.wait()
        # Zeros left in `_awaited` would let the next backward pass reduce buckets that it has not finished.
        self._awaited = []
        self._reductions = []
        sum_copies([(view, part.copies) for view, part in self._owned_gradients], self.layout.tp)
        for bucket in self.buckets:
            if bucket.is_tied:
                self.layout.tied.sum_(bucket.state["gradient"])
        total = torch.zeros((), dtype=torch.float64, device=self.layout.device)
        if unique := [view for view, part in self._owned_gradients if part.is_original(self.layout, self.tied)]:
            total += _sum_of_squares(unique)
        return math.sqrt(self.layout.world.sum_(total).item()) / self.counters.loss_scale

    def shards(self, kind: str) -> Iterator[Shard]:
        """This rank's share of "weight", "gradient" or a moment. The world's shares hold each element once."""
        assert kind != "gradient" or self._holds_gradients, "Gradients exist only during an update."
        for bucket, part in self._unique_parts():
            yield from bucket.owned_shards(part, kind)

    def load(self, kind: str, source: WeightSource) -> None:
        self._begin_write()
        for bucket in self.buckets:
            for part in bucket.parts:
                for shard in bucket.owned_shards(part, kind):
                    source.fill(shard)
        if kind == "weight":
            self._publish_weights()
            self._residency.wait()

    @functools.cached_property
    def _owned_gradients(self) -> list[tuple[Tensor, Part]]:
        """Views can be made only while the buffers exist, but they stay valid for every later update."""
        owned = [(bucket.owned_gradient(part), part) for bucket in self.buckets for part in bucket.parts]
        return [(view, part) for view, part in owned if len(view)]

    def _begin_write(self) -> None:
        # A gather that no forward pass has waited for may still be reading the owned weights.
        self._residency.wait()
        self.writes_begun += 1

    def _unique_parts(self) -> Iterator[tuple[Bucket, Part]]:
        for bucket in self.buckets:
            yield from ((bucket, part) for part in bucket.parts if part.is_original(self.layout, self.tied))

    def _count_gradient(self, index: int, *_: Any) -> None:
        if self._awaited:
            self._awaited[index] -= 1
            self._start_reductions()

    def _start_reductions(self) -> None:
        # They start strictly in bucket order, which is the same on every rank.
        for index in range(len(self._reductions), len(self._shared_buckets)):
            if self._awaited[index]:
                return
            bucket = self._shared_buckets[index]
            _, reduction = bucket.axis.start_sum_scatter(bucket.gradients, bucket.state["gradient"])
            self._reductions.append(reduction)

    def _apply(self, lr: float, norm: float) -> None:
        self._begin_write()
        clipping = max(1.0, norm / (self.config.clip_norm or math.inf))
        divisor = self.counters.loss_scale * clipping
        decayed = [slice(bucket.decayed) for bucket in self.buckets]
        undecayed = [slice(bucket.decayed, None) for bucket in self.buckets]
        for spans, weight_decay in ((decayed, self.config.weight_decay), (undecayed, 0.0)):
            tensors = [self._state_views(kind, spans) for kind in ("weight", "gradient", "exp_avg", "exp_avg_sq")]
            if tensors[0]:
                self._adam.update(tensors, self.counters.updates, divisor, lr, weight_decay)
        self.counters.updates += 1
        self._publish_weights()

    def _state_views(self, kind: str, spans: list[slice]) -> list[Tensor]:
        """A span of each bucket's owned state, with the empty ones left out."""
        views = [bucket.state[kind][span] for bucket, span in zip(self.buckets, spans, strict=True)]
        return [view for view in views if len(view)]

    def _publish_weights(self) -> None:
        """Rounds the owned masters into the model's weights, and gathers the other ranks' shares."""
        for bucket in self.buckets:
            if bucket.share.dtype != torch.float32:
                bucket.share.copy_(bucket.state["weight"])
        # The next forward pass needs the last bucket first. An idle model gathers when it is next used.
        self._residency.gather(bucket for bucket in reversed(self._shared_buckets) if bucket.is_whole)

    def _adjust_scale(self, was_finite: bool) -> None:
        counters = self.counters
        if was_finite:
            counters.updates_at_scale += 1
            if counters.updates_at_scale == SCALE_GROWTH_INTERVAL:
                counters.loss_scale *= 2
                counters.overflows = 0
                counters.updates_at_scale = 0
        else:
            counters.updates_at_scale = 0
            counters.overflows += 1
            if counters.overflows >= SCALE_HYSTERESIS:
                counters.loss_scale /= 2


def _sum_of_squares(tensors: list[Tensor]) -> Tensor:
    if not tensors[0].is_cpu:
        return nn.utils.get_total_norm(tensors).double().square()
    # torch's CPU norm adds in one long fp32 chain, which is 0.3% off on an embedding table.
    return torch.stack([piece @ piece for tensor in tensors for piece in tensor.split(1 << 20)]).double().sum()
