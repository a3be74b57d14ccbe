"""Pools that hold one recurrent state per slot. In decoding each row names its slot, or a negative one to sit out."""

import numpy as np
import torch
from torch import Tensor


def check_pool(pool: Tensor, name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    if (pool.shape[1:], pool.dtype, pool.device) != (shape, dtype, device) or not pool.is_contiguous():
        raise ValueError(
            f"{name} must be contiguous {dtype} [slots, {', '.join(map(str, shape))}] on {device}, "
            f"not {pool.dtype} {list(pool.shape)} on {pool.device}."
        )


def check_slots(slots: Tensor, sources: Tensor | None, rows: Tensor) -> None:
    for name, each in {"slots": slots, "sources": slots if sources is None else sources}.items():
        if each.shape != rows.shape[:1] or each.dtype not in (torch.int32, torch.int64) or each.device != rows.device:
            raise ValueError(
                f"{name} must be int32 or int64 [{len(rows)}] on {rows.device}, "
                f"not {each.dtype} {list(each.shape)} on {each.device}."
            )


def read_slots(pool: Tensor, slots: Tensor) -> Tensor:
    """A copy of each row's state. An idle row gets that of slot 0."""
    return pool.index_select(0, slots.clamp(min=0))


def write_slots(pool: Tensor, slots: Tensor, states: Tensor) -> None:
    """Stores the states of the rows that are not idle, without the host learning which those are."""
    if not len(slots):
        return
    is_live = slots >= 0
    # An idle row repeats the first live row's write. If no row is live, all write back what slot 0 holds.
    first = is_live.int().argmax(0, keepdim=True)
    spare_slot = slots[first].clamp(min=0)
    spare_state = select_rows(is_live[first], states[first], pool[spare_slot])
    pool.index_copy_(0, torch.where(is_live, slots, spare_slot).long(), select_rows(is_live, states, spare_state))


def slot_runs(slots: Tensor) -> tuple[Tensor, list[slice]]:
    """The rows that are not idle, in the order of their slots, and those slots as runs. It reads them on the host."""
    numbers = slots.numpy(force=True)
    rows = numbers.argsort()[np.count_nonzero(numbers < 0) :]
    runs = np.split(numbers[rows], np.flatnonzero(np.diff(numbers[rows]) != 1) + 1)
    return torch.from_numpy(rows).to(slots.device), [slice(run[0], run[-1] + 1) for run in runs if len(run)]


def select_rows(condition: Tensor, chosen: Tensor, other: Tensor | float) -> Tensor:
    """`torch.where`, for a condition that has only the leading dimensions."""
    return torch.where(condition[(..., *[None] * (chosen.dim() - condition.dim()))], chosen, other)
