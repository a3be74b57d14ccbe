"""Gumbel noise as a pure function of a seed, a position and a counter.

A row's key starts a SplitMix64 stream, and the counter indexes it: block b draws number 2b and token t draws 2t + 1.
"""

import torch
from torch import Tensor

# SplitMix64's constants are written as signed integers, since torch has little arithmetic for unsigned ones.
INCREMENT = 0x9E3779B97F4A7C15 - (1 << 64)
FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - (1 << 64)
SECOND_MULTIPLIER = 0x94D049BB133111EB - (1 << 64)


def row_keys(seeds: Tensor, positions: Tensor) -> Tensor:
    return _mix(_mix(seeds + INCREMENT) + positions.long() * INCREMENT)


def gumbel(keys: Tensor, counters: Tensor) -> Tensor:
    """Gumbel noise in fp64. fp32's 24 bits would cut off the tail that lets a rare token win."""
    bits = _shift_right(_mix(keys + (counters + 1) * INCREMENT), 12)
    uniform = bits.to(torch.float64).add_(0.5).mul_(2.0**-52)
    return uniform.log_().neg_().log_().neg_()


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ _shift_right(bits, 30)) * FIRST_MULTIPLIER
    bits = (bits ^ _shift_right(bits, 27)) * SECOND_MULTIPLIER
    return bits ^ _shift_right(bits, 31)


def _shift_right(bits: Tensor, count: int) -> Tensor:
    """A logical shift. torch's own shift of an int64 copies the sign bit."""
    return (bits >> count) & ((1 << (64 - count)) - 1)
