"""ColossalChat's losses and helpers, on padded `[B, S]` tensors and whole logits.

With a mask, a loss is the mean over sequences of each one's masked mean.
"""

import torch
from torch import Tensor, nn

from mpt.algorithms.losses import bounded_log_ratio, clipped_surrogate, kl_estimate, value_errors
from mpt.algorithms.preferences import pairwise_loss
from mpt.errors import require
from mpt_kernels.head import IGNORED, cross_entropy


def masked_mean(tensor: Tensor, mask: Tensor | None, dim: int = 1) -> Tensor:
    """The mean of the unmasked entries, or 0 if there are none. Masked entries have no effect, even NaN or inf."""
    if mask is None:
        return tensor.mean(dim)
    return tensor.masked_fill(mask == 0, 0).sum(dim) / (mask != 0).sum(dim).clamp(min=1)


def calc_action_log_probs(logits: Tensor, sequences: Tensor, num_actions: int) -> Tensor:
    """fp32 `[B, num_actions]`: the log-probs of the last tokens of `sequences`."""
    require(0 < num_actions < sequences.shape[1], f"num_actions must be from 1 to {sequences.shape[1] - 1}.")
    return -cross_entropy(logits[:, -num_actions - 1 : -1], sequences[:, -num_actions:])


def compute_reward(
    score: Tensor | float, kl_coef: float, log_probs: Tensor, log_probs_base: Tensor, action_mask: Tensor | None = None
) -> Tensor:
    """`[B]`: the score minus `kl_coef` times the mean of the k3 KL estimate."""
    return score - kl_coef * masked_mean(kl_estimate(log_probs, log_probs_base), action_mask)


class GPTLMLoss(nn.Module):
    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Each position predicts the next label. The mean leaves out labels of -100."""
        targets = labels[..., 1:]
        losses = cross_entropy(logits[..., :-1, :], targets)
        return masked_mean(losses.flatten(), targets.flatten() != IGNORED, dim=0)


class PolicyLoss(nn.Module):
    def __init__(self, clip_eps: float = 0.2) -> None:
        super().__init__()
        self.clip_eps = clip_eps

    def forward(
        self, log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, action_mask: Tensor | None = None
    ) -> Tensor:
        """`advantages` holds one value per token, or one per sequence."""
        ratio = bounded_log_ratio(log_probs, old_log_probs).exp()
        losses = clipped_surrogate(ratio, _along_rows(advantages, ratio), self.clip_eps)
        return _mean(losses, action_mask)


class ValueLoss(nn.Module):
    def __init__(self, clip_eps: float = 0.4) -> None:
        super().__init__()
        self.clip_eps = clip_eps

    def forward(self, values: Tensor, old_values: Tensor, reward: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """`reward` is the target of the values. It holds one target per value, or one per sequence."""
        errors = value_errors(values, old_values, _along_rows(reward, values), self.clip_eps)
        return _mean(errors, action_mask)


class LogSigLoss(nn.Module):
    def forward(self, chosen_reward: Tensor, reject_reward: Tensor) -> Tensor:
        return pairwise_loss(chosen_reward.float() - reject_reward.float()).mean()


# The two losses are the same, because -log sigmoid(x) equals log(1 + exp(-x)).
LogExpLoss = LogSigLoss


def _along_rows(values: Tensor, like: Tensor) -> Tensor:
    """Makes one value per sequence broadcast over that sequence's tokens."""
    return values[:, None] if values.ndim == 1 and like.ndim == 2 else values


def _mean(losses: Tensor, mask: Tensor | None) -> Tensor:
    if mask is not None and losses.ndim != 1:
        losses = masked_mean(losses, mask)
    return torch.mean(losses)
