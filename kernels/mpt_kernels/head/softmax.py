"""Computes log-probs, entropy and their gradient from one rank's logits. Every form of the head uses this."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpt_kernels.vocabulary import VocabShard

IGNORED = -100


class RowStats(NamedTuple):
    """Each field holds one fp32 value per row. The gradient rebuilds the probabilities from `top` and `mass`."""

    logprobs: Tensor
    entropy: Tensor
    top: Tensor
    """The largest logit."""
    mass: Tensor
    """The softmax's denominator: the sum of `exp((logit - top) * scale)`."""


@dataclass(frozen=True)
class Softmax:
    """The softmax of `(logits + shift) * scale` over all shards. `passes` is the module `reference` or `kernel`."""

    shard: VocabShard
    scale: float
    passes: ModuleType

    def row_stats(self, logits: Tensor, shift: Tensor | None, targets: Tensor, entropy: bool) -> RowStats:
        """The statistics of each row over the whole vocabulary. Unless `entropy` is set, that field is meaningless."""
        top, mass, moment = self.passes.row_sums(logits, self.shard.real, self.scale, entropy).unbind(1)
        columns = self._columns(targets)
        picked = logits.gather(1, columns.clamp_min(0)[:, None])[:, 0].float()
        if shift is not None:
            top, picked = top + shift, picked + shift
        picked = torch.where(columns >= 0, picked, 0)
        if self.shard.group is not None:
            tops, masses, moments, picks = self.shard.gather(torch.stack([top, mass, moment, picked])).unbind(1)
            # Each rank's sums are relative to its own top logit. They are rescaled to the overall top before adding.
            top = tops.amax(0)
            drop = (tops - top) * self.scale
            decay = drop.exp()
            mass = (masses * decay).sum(0)
            moment = ((moments + masses * drop) * decay).sum(0)
            picked = picks.sum(0)
        log_mass = mass.log()
        logprobs = torch.where(targets == IGNORED, 0, (picked - top) * self.scale - log_mass)
        return RowStats(logprobs, log_mass - moment / mass, top, mass)

    def write_gradient(
        self,
        logits: Tensor,
        shift: Tensor | None,
        targets: Tensor,
        stats: RowStats,
        d_logprobs: Tensor | None,
        d_entropy: Tensor | None,
        out: Tensor,
    ) -> None:
        """Writes the logits' gradient to `out`.

        With `p = exp(z) / mass`, d logprob / dz is `onehot - p`, and d entropy / dz is `-p (log p + entropy)`. Their
        weighted sum has the form `exp(z) (base + slope z) + spike onehot`, with three numbers per row.
        """
        spike = slope = torch.zeros_like(stats.mass)
        if d_logprobs is not None:
            spike = torch.where(targets == IGNORED, 0, d_logprobs * self.scale)
        base = -spike / stats.mass
        if d_entropy is not None:
            slope = d_entropy * -self.scale / stats.mass
            base += slope * (stats.entropy - stats.mass.log())
        top = stats.top if shift is None else stats.top - shift
        terms = torch.stack([top, base, slope, spike], dim=1)
        columns = self._columns(targets)
        self.passes.row_gradients(logits, columns, terms, self.shard.real, self.scale, d_entropy is not None, out)

    def _columns(self, targets: Tensor) -> Tensor:
        """Each target's column on this rank, or -1 if the target is ignored or another rank holds it."""
        columns = targets - self.shard.first
        return torch.where((columns >= 0) & (columns < self.shard.real), columns, -1)


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, softmax: Softmax) -> Tensor:
        stats = softmax.row_stats(logits, None, targets, entropy=False)
        ctx.save_for_backward(logits, targets, *stats)
        ctx.softmax = softmax
        return -stats.logprobs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        logits, targets, *stats = ctx.saved_tensors
        d_logits = logits.new_empty(logits.shape)
        ctx.softmax.write_gradient(logits, None, targets, RowStats(*stats), -d_loss, None, d_logits)
        return d_logits, None, None
