"""The records that the experts' entry point, passes and backends share."""

from typing import NamedTuple

import torch
from torch import Tensor


class ExpertLinear(NamedTuple):
    """One linear layer of each of E experts. Every tensor holds the experts' parts one after another.

    Expert e computes `x @ (weight[e] + lora_scale * lora_b[e] @ lora_a[e]).T + bias[e]`. PEFT's `lora_A` for a fused
    expert parameter is `lora_a`, and its `lora_B` is `lora_b.view(E, out, rank).permute(1, 2, 0).flatten(1)`.
    """

    weight: Tensor
    """`[E * out, in]`."""
    bias: Tensor | None = None
    """`[E * out]`."""
    lora_a: Tensor | None = None
    """`[E * rank, in]`."""
    lora_b: Tensor | None = None
    """`[E * out, rank]`."""
    lora_scale: float = 1.0

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.weight, self.bias, self.lora_a, self.lora_b


class ClampedGLU(NamedTuple):
    """gpt-oss's activation, `gate * sigmoid(alpha * gate) * (up + 1)`.

    First `gate` is clamped from above at `limit`, and `up` from both sides.
    """

    alpha: float = 1.702
    limit: float = 7.0


class Pairs(NamedTuple):
    """The pairs of a token and one of this rank's experts, in order of expert and then of token.

    A pair's id is `token * top_k + slot`. Its row is its place in this order, and in every buffer between the matmuls.
    """

    ids: Tensor
    """The pair in each row. Rows from `offsets[-1]` on are spare: nothing reads or writes them in any buffer."""
    offsets: Tensor
    """`[E + 1]`: each expert's first row, and then the number of rows in use."""
    rows: Tensor
    """`[tokens, top_k]`: each pair's row, or -1 if its expert is not here."""
    used_share: float = 1.0
    """The share of the rows that even routing would use. It only guides the choice of a tile."""

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.ids, self.offsets, self.rows

    @property
    def experts(self) -> int:
        return self.offsets.shape[0] - 1

    @property
    def top_k(self) -> int:
        return self.rows.shape[1]


class Product(NamedTuple):
    """Each row of `inputs` times its expert's matrix."""

    inputs: Tensor
    matrices: Tensor
    """`[E * out, in]`, as in a linear layer, or `[E * in, out]` with `backward`."""
    by_token: bool = False
    """Whether `inputs` has a row for each token, which must be gathered, rather than for each pair."""
    backward: bool = False

    def width(self, experts: int) -> int:
        return self.matrices.shape[1] if self.backward else self.matrices.shape[0] // experts


def sort_pairs(indices: Tensor, first_expert: int, experts: int, capacity: int) -> Pairs:
    """Sorts the pairs into `capacity` rows, with no host sync. A pair that does not fit gets a row past the last."""
    local = indices.flatten().int() - first_expert
    is_local = (local >= 0) & (local < experts)
    keys, ids = local.where(is_local, experts).sort(stable=True)
    bounds = torch.arange(experts + 1, dtype=torch.int32, device=indices.device)
    offsets = torch.searchsorted(keys, bounds, out_int32=True).clamp_(max=capacity)
    places = torch.arange(len(ids), dtype=torch.int32, device=indices.device)
    rows = torch.empty_like(places).scatter_(0, ids, places).where(is_local, -1)
    return Pairs(ids[:capacity].int(), offsets, rows.view(indices.shape))
