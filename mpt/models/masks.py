"""Padded batches, and their conversion to packed rows."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mpt.errors import require
from mpt.models.batch import TokenBatch, upload
from mpt.models.config import GPTConfig
from mpt.parallel.layout import Layout


def get_ltor_masks_and_position_ids(
    tokens: Tensor, eod_token: int, reset_position_ids: bool, reset_attention_mask: bool, eod_mask_loss: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """For tokens `[B, S]`: an attention mask where True blocks, a loss mask and positions.

    The attention mask is `[1, 1, S, S]`, or `[B, 1, S, S]` with its reset. An EOD belongs to the document it ends.
    """
    steps = torch.arange(tokens.shape[1], device=tokens.device)
    is_eod = tokens == eod_token
    document_starts = (is_eod.roll(1, dims=1) * steps).cummax(dim=1).values
    blocked = (steps > steps[:, None])[None, None]
    if reset_attention_mask:
        blocked = blocked | (steps < document_starts[:, None, :, None])
    loss_mask = (~is_eod if eod_mask_loss else torch.ones_like(is_eod)).float()
    positions = steps - document_starts if reset_position_ids else steps.repeat(len(tokens), 1)
    return blocked, loss_mask, positions


@dataclass(frozen=True)
class PaddedBatch:
    """A `[B, S]` batch whose `kept` tokens are the first rows of `batch`."""

    batch: TokenBatch
    kept: Tensor
    count: int

    @staticmethod
    def pack(
        tokens: Tensor, positions: Tensor | None, mask: Tensor | None, config: GPTConfig, layout: Layout
    ) -> "PaddedBatch":
        """`mask` is `[B, S]` with 1 on real tokens, or `[B or 1, 1, S, S]` with True where attention is blocked."""
        require(tokens.ndim == 2, f"Token ids must be 2-D, not {tuple(tokens.shape)}.")
        kept = np.ones(tokens.shape, bool)
        if mask is not None and mask.ndim == 4:
            sequence_starts = np.arange(len(tokens))[:, None] * tokens.shape[1]
            end = (sequence_starts + _ends_of_dense_mask(mask, *tokens.shape)).ravel()
        else:
            if mask is not None:
                require(mask.shape == tokens.shape, "The attention mask's shape does not match that of the token ids.")
                require(((mask == 0) | (mask == 1)).all(), "The attention mask may hold only 0 and 1.")
                kept = mask.bool().cpu().numpy()
            lengths = kept.sum(1)
            end = np.repeat(lengths.cumsum(), lengths)
        ids = tokens.cpu().numpy()[kept]
        padded_positions = kept.cumsum(1) - 1 if positions is None else positions.expand_as(tokens).cpu().numpy()
        kept_positions = padded_positions[kept]
        require(((ids >= 0) & (ids < config.vocab_size)).all(), f"Token ids must be in [0, {config.vocab_size}).")
        limit = config.max_positions
        require(((kept_positions >= 0) & (kept_positions < limit)).all(), f"This model has only {limit} positions.")

        # Sequence parallelism needs a multiple of TP rows. Each added row attends only to itself.
        filler = -len(ids) % layout.tp.size
        end = np.concatenate((end, len(ids) + 1 + np.arange(filler)))
        batch = TokenBatch.packed(np.pad(ids, (0, filler)), np.pad(kept_positions, (0, filler)), end, layout.device)
        return PaddedBatch(batch, upload(kept, layout.device), len(ids))

    def unpack(self, rows: Tensor) -> Tensor:
        """`[B, S, ...]`, with zeros at the masked tokens."""
        return rows.new_zeros(*self.kept.shape, *rows.shape[1:]).index_put_((self.kept,), rows[: self.count])


def _ends_of_dense_mask(blocked: Tensor, batch_size: int, length: int) -> np.ndarray:
    require(
        blocked.dtype == torch.bool and blocked.shape in ((1, 1, length, length), (batch_size, 1, length, length)),
        f"A dense attention mask must be bool [1 or {batch_size}, 1, {length}, {length}], where True blocks.",
    )
    visible = ~blocked[:, 0]
    steps = torch.arange(length, device=blocked.device)
    end = steps + visible.sum(dim=1)
    require(
        (end > steps).all() and torch.equal(visible, (steps <= steps[:, None]) & (steps[:, None] < end[:, None])),
        "This attention mask cannot be packed: each key must be visible (False) to one unbroken run of queries "
        "that starts with its own.",
    )
    return end.cpu().numpy()
