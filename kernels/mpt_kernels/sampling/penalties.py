"""Penalties on the tokens that a row already has, in plain torch on every backend."""

from typing import NamedTuple

import torch
from torch import Tensor


class Penalties(NamedTuple):
    """Each row's text so far, and its fp32 penalties `[B]`. A row with 0, 0 and 1 keeps its logits."""

    tokens: Tensor
    """`[B, any width]` integer ids by position. The columns after a row's position are ignored."""
    output_starts: Tensor
    """`[B]`: the position of the first token of a row's output."""
    presence: Tensor
    """Is subtracted from the logit of each token in the output."""
    frequency: Tensor
    """Is subtracted once for each time that a token is in the output."""
    repetition: Tensor
    """Divides the positive logits, and multiplies the negative ones, of all tokens in the text. It comes first."""


def penalized(logits: Tensor, positions: Tensor, penalties: Penalties) -> Tensor:
    """A copy of whole rows of logits, with the penalties applied."""
    columns = torch.arange(penalties.tokens.shape[1], device=logits.device)
    in_text = columns <= positions[:, None]
    in_output = in_text & (columns >= penalties.output_starts[:, None])
    # Unused columns repeat the first token. All repeats of a token write the same value, so their order cannot matter.
    tokens = torch.where(in_text, penalties.tokens, penalties.tokens[:, :1]).long()
    all_counts = torch.zeros_like(logits, dtype=torch.int32).scatter_add_(1, tokens, in_output.int())
    counts = all_counts.gather(1, tokens)
    values = logits.gather(1, tokens)
    repetition = penalties.repetition[:, None]
    values = torch.where(values > 0, values / repetition, values * repetition)
    values -= penalties.frequency[:, None] * counts + penalties.presence[:, None] * (counts > 0)
    return logits.scatter(1, tokens, values)
