"""Where each row's keys and values are, and which rows share a prompt."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

# A stack is the query heads that the kernel serves with one read of a prompt. The short stack runs faster, so it is
# used whenever it holds the heads of enough rows.
SHORT_STACK = 32
TALL_STACK = 64
ENOUGH_ROWS = 8


@dataclass(frozen=True, eq=False)
class PageTables:
    """One decode step's view of the cache, as int32 tensors on its device. Make a new one whenever a value changes.

    Row `b` attends to the first `prompt_lens[b]` tokens of `prompt_pages[b]`, then to the first `own_lens[b]` tokens of
    `own_pages[b]`, of which the last is the query's own. Adjacent rows with one prompt form tiles: see `group_tiles`.
    """

    prompt_pages: Tensor
    """`[rows, any width]`."""
    prompt_lens: Tensor
    """`[rows]`. A length may be 0."""
    own_pages: Tensor
    """`[rows, any width]`."""
    own_lens: Tensor
    """`[rows]`. Each length is at least 1."""
    tile_rows: Tensor
    """`[rows]`, from `group_tiles`."""
    rows_per_tile: int
    plans: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)
    """The reference implementation's gather indices and masks. The step's first layer builds them for the others."""

    def __post_init__(self) -> None:
        rows = len(self.own_lens)
        for name, dims in ("prompt_pages", 2), ("prompt_lens", 1), ("own_pages", 2), ("own_lens", 1), ("tile_rows", 1):
            table = getattr(self, name)
            if table.dim() != dims or len(table) != rows or table.dtype != torch.int32:
                raise ValueError(
                    f"{name} must be a {dims}-D int32 tensor with {rows} rows, not {table.dtype} {list(table.shape)}."
                )
        if self.rows_per_tile < 1:
            raise ValueError(f"rows_per_tile must be at least 1, not {self.rows_per_tile}.")


def rows_per_tile(query_heads: int, kv_heads: int) -> int:
    """How many rows the kernel serves with one read of their prompt."""
    rows = SHORT_STACK * kv_heads // query_heads
    return rows if rows >= ENOUGH_ROWS else max(1, TALL_STACK * kv_heads // query_heads)


def group_tiles(group_ids: np.ndarray, rows_per_tile: int) -> np.ndarray:
    """Cut each run of equal ids into tiles. The result has a tile's row count at its first row, and 0 elsewhere."""
    rows = np.arange(len(group_ids))
    starts_run = np.ones(len(rows), dtype=bool)
    starts_run[1:] = group_ids[1:] != group_ids[:-1]
    place_in_run = rows - np.maximum.accumulate(rows * starts_run)
    first_rows = np.flatnonzero(place_in_run % rows_per_tile == 0)
    tile_rows = np.zeros(len(rows), dtype=np.int32)
    tile_rows[first_rows] = np.diff(first_rows, append=len(rows))
    return tile_rows
