"""The tables of rotary position embeddings."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mpt.errors import require

MAX_ROTARY_VALUES = 1 << 29
ROTARY_BLOCK = 1 << 16


@dataclass(frozen=True)
class RotarySpec:
    frequencies: tuple[float, ...]
    """Radians per position, for each rotated pair of a head's features."""
    amplitude: float = 1.0

    def check(self, positions: int, head_dim: int) -> None:
        require(head_dim % 2 == 0, f"Rotary embeddings need an even head size, not {head_dim}.")
        is_finite = all(map(math.isfinite, (*self.frequencies, self.amplitude)))
        require(is_finite, "The model's rope parameters give frequencies that are not finite.")
        require(
            positions * head_dim <= MAX_ROTARY_VALUES,
            f"A rotary table of {positions:,} positions x {head_dim} features is over the limit of "
            f"{MAX_ROTARY_VALUES:,} values. Lower max_position_embeddings or the rope factor in config.json.",
        )

    def table(self, positions: int, device: torch.device) -> Tensor:
        """Each position's cosines and then its sines, in fp32."""
        frequencies = torch.tensor(self.frequencies, dtype=torch.float64, device=device)
        table = torch.empty(positions, 2 * len(frequencies), dtype=torch.float32, device=device)
        if table.is_meta:
            # Arithmetic on the meta device imports torch's compiler, which would add a second to each plan.
            return table
        # It is filled in blocks, since the fp64 steps of a long context would take six times the table's memory.
        for start in range(0, len(table), ROTARY_BLOCK):
            block = table[start : start + ROTARY_BLOCK]
            angles = torch.arange(start, start + len(block), dtype=torch.float64, device=device)[:, None] * frequencies
            block.copy_(torch.cat((angles.cos(), angles.sin()), dim=1) * self.amplitude)
        return table
