"""The divergence between a student's and a teacher's distributions, from one chunk of both heads' logits at a time.

Below, p is the student's distribution, q the teacher's, and m the mixture `(1 - beta) p + beta q`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from mpt_kernels.head.linear import chunk_buffer, summed_loss
from mpt_kernels.head.logits import write_logits
from mpt_kernels.head.softmax import IGNORED, RowStats, Softmax


@dataclass(frozen=True)
class Divergence:
    softmax: Softmax
    beta: float

    def of_rows(
        self, hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, reduce: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The sum over the rows, and each row's reverse KL and entropy."""
        reverse_kl = hidden.new_empty(len(hidden), dtype=torch.float32)
        entropy = torch.empty_like(reverse_kl)
        buffer = chunk_buffer(len(hidden), teacher_weight)

        def on_chunk(rows: slice, logits: Tensor, shift: Tensor | None, d_logits: Tensor | None) -> Tensor:
            teacher = buffer[: len(logits)]
            teacher_shift = write_logits(teacher_hidden[rows], teacher_weight, teacher)
            student_stats = self._stats(logits, shift, entropy=True)
            teacher_stats = self._stats(teacher, teacher_shift, entropy=False)
            terms = torch.stack([*_normaliser(student_stats, shift), *_normaliser(teacher_stats, teacher_shift)], dim=1)
            divergences, reverse_kl[rows] = self._compare(logits, teacher, terms, d_logits)
            entropy[rows] = student_stats.entropy
            return divergences.sum()

        group = self.softmax.shard.group if reduce else None
        return summed_loss(hidden, weight, on_chunk, group), reverse_kl, entropy

    def _stats(self, logits: Tensor, shift: Tensor | None, entropy: bool) -> RowStats:
        no_targets = torch.full((len(logits),), IGNORED, device=logits.device)
        return self.softmax.row_stats(logits, shift, no_targets, entropy)

    def _compare(self, logits: Tensor, teacher: Tensor, terms: Tensor, out: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each row's divergence and its reverse KL. The gradient of the student's logits goes to `out`."""
        shard, passes, beta = self.softmax.shard, self.softmax.passes, self.beta
        arguments = (shard.real, self.softmax.scale, beta)
        sums = shard.gather(passes.divergence_sums(logits, teacher, terms, *arguments)).sum(0)
        reverse_kl, student_to_mixture, teacher_to_mixture = sums.unbind(1)
        if out is not None:
            passes.divergence_gradients(logits, teacher, terms, student_to_mixture.contiguous(), *arguments, out)
        # The general form is zero at both ends, where the convention is to take the plain KL.
        if beta == 0:
            return teacher_to_mixture, reverse_kl
        if beta == 1:
            return reverse_kl, reverse_kl
        return (1 - beta) * student_to_mixture + beta * teacher_to_mixture, reverse_kl


def _normaliser(stats: RowStats, shift: Tensor | None) -> tuple[Tensor, Tensor]:
    """`top` and `log_mass`, with which a log-prob is `(logit - top) * scale - log_mass`."""
    return stats.top if shift is None else stats.top - shift, stats.mass.log()
