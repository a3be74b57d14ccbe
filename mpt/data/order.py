"""The order of the data: an endless stream of epochs, which depends on nothing but the seed."""

import functools

import numpy as np


def rows_at(positions: range, size: int, seed: int | None) -> list[int]:
    """The rows at these positions of the stream. Without a seed, every epoch is in the data's own order."""
    places = (divmod(position, size) for position in positions)
    return [row if seed is None else int(_cached_order(size, seed, epoch)[row]) for epoch, row in places]


def epoch_order(size: int, seed: int | None, epoch: int) -> np.ndarray:
    if seed is None:
        return np.arange(size)
    # Unlike Generator, RandomState promises the same numbers in every numpy version, which a resume relies on.
    return np.random.RandomState([*divmod(seed % 2**64, 2**32), epoch]).permutation(size)


_cached_order = functools.lru_cache(maxsize=4)(epoch_order)
