"""Log-probs, entropy and their gradient from one rank's logits: the row pass that every form of the head shares."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpt_kernels.vocabulary import Shard

IGNORED = -100


class Scores(NamedTuple):
    """One fp32 value a row in each field. The last two let the gradient rebuild the probabilities."""

    logprobs: Tensor
    entropy: Tensor
    top: Tensor
    mass: Tensor


@dataclass(frozen=True)
class Softmax:
    """The softmax of `(logits + shift) * scale` over all shards. `passes` is the module `twin` or `kernel`."""

    shard: Shard
    scale: float
    passes: ModuleType

    def score(self, logits: Tensor, shift: Tensor | None, targets: Tensor, entropy: bool) -> Scores:
        """Without `entropy`, that field is meaningless."""
        top, mass, moment = self.passes.row_sums(logits, self.shard.real, self.scale, entropy).unbind(1)
        columns = self._columns(targets)
        picked = logits.gather(1, columns.clamp_min(0)[:, None])[:, 0].float()
        if shift is not None:
            top, picked = top + shift, picked + shift
        picked = torch.where(columns >= 0, picked, 0)
        if self.shard.group is not None:
            tops, masses, moments, picks = self.shard.gather(torch.stack([top, mass, moment, picked])).unbind(1)
            top = tops.amax(0)
            drop = (tops - top) * self.scale
            decay = drop.exp()
            mass, moment, picked = (masses * decay).sum(0), ((moments + masses * drop) * decay).sum(0), picks.sum(0)
        log_mass = mass.log()
        logprobs = torch.where(targets == IGNORED, 0, (picked - top) * self.scale - log_mass)
        return Scores(logprobs, log_mass - moment / mass, top, mass)

    def write_gradient(
        self,
        logits: Tensor,
        shift: Tensor | None,
        targets: Tensor,
        scores: Scores,
        d_logprobs: Tensor | None,
        d_entropy: Tensor | None,
        out: Tensor,
    ) -> None:
        """d logprob / dz is `onehot - p`, and d entropy / dz is `-p (log p + entropy)`, with `p = exp(z) / mass`."""
        spike = slope = torch.zeros_like(scores.mass)
        if d_logprobs is not None:
            spike = torch.where(targets == IGNORED, 0, d_logprobs * self.scale)
        base = -spike / scores.mass
        if d_entropy is not None:
            slope = d_entropy * -self.scale / scores.mass
            base += slope * (scores.entropy - scores.mass.log())
        terms = torch.stack([scores.top if shift is None else scores.top - shift, base, slope, spike], dim=1)
        columns = self._columns(targets)
        self.passes.row_gradients(logits, columns, terms, self.shard.real, self.scale, d_entropy is not None, out)

    def _columns(self, targets: Tensor) -> Tensor:
        """Each target's column on this rank, or -1."""
        columns = targets - self.shard.first
        return torch.where((columns >= 0) & (columns < self.shard.real), columns, -1)


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, softmax: Softmax) -> Tensor:
        scores = softmax.score(logits, None, targets, entropy=False)
        ctx.save_for_backward(logits, targets, *scores)
        ctx.softmax = softmax
        return -scores.logprobs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        logits, targets, *scores = ctx.saved_tensors
        d_logits = logits.new_empty(logits.shape)
        ctx.softmax.write_gradient(logits, None, targets, Scores(*scores), -d_loss, None, d_logits)
        return d_logits, None, None
