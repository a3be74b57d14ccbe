"""The order of the data: an endless stream of epochs, which depends on nothing but the seed and the weights."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from mpt.data.sources import Sources, require_known_sources
from mpt.errors import require
from mpt.seeds import derive_seed

# A blend repeats its pattern after about this many positions.
_BLEND_PERIOD = 100_000


def epoch_order(size: int, seed: int | None, epoch: int) -> np.ndarray:
    if seed is None:
        return np.arange(size)
    # Unlike Generator, RandomState promises the same numbers in every numpy version, which a resume relies on.
    return np.random.RandomState([*divmod(seed % 2**64, 2**32), epoch]).permutation(size)


class Blend:
    """Interleaves streams by weight. Each one's turns are evenly spaced, so every stretch has the same proportions."""

    def __init__(self, weights: Sequence[float]) -> None:
        shares = np.array(weights) / np.sum(weights)
        self.counts = np.maximum(1, np.rint(shares * _BLEND_PERIOD)).astype(np.int64)
        """Each stream's turns in a period."""
        owners = np.repeat(np.arange(len(shares)), self.counts)
        turns = np.concatenate([np.arange(count) for count in self.counts])
        order = np.argsort((turns + 0.5) / self.counts[owners], kind="stable")
        self._owners = owners[order]
        self._turns = turns[order]

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each position of the blend, the stream whose turn it is, and the position in that stream."""
        periods, places = np.divmod(positions, len(self._owners))
        owners = self._owners[places]
        return owners, periods * self.counts[owners] + self._turns[places]


class Epochs:
    """The rows from 0 to `size`, over and over. Without a seed, every epoch is in that order."""

    def __init__(self, size: int, seed: int | None) -> None:
        self._size = size
        self._order_of = functools.lru_cache(maxsize=4)(functools.partial(epoch_order, size, seed))

    def __len__(self) -> int:
        return self._size

    def rows(self, positions: Sequence[int] | np.ndarray) -> np.ndarray:
        """The rows at these positions, which must rise."""
        epochs, places = np.divmod(np.asarray(positions, np.int64), self._size)
        distinct, starts = np.unique(epochs, return_index=True)
        runs = zip(distinct.tolist(), np.split(places, starts)[1:], strict=True)
        return np.concatenate([places[:0], *(self._order_of(epoch)[run] for epoch, run in runs)])


class Mixture:
    """Draws from each source in proportion to its weight. Every source goes through epochs of its own."""

    def __init__(self, sources: Sources, weights: Mapping[str, float], seed: int | None) -> None:
        require_known_sources("data.weights", weights, sources.names)
        require("" not in sources.names, "With data.weights every row needs a source, but some have no data_source.")
        missing = ", ".join(sorted(set(sources.names) - weights.keys()))
        require(not missing, f"data.weights needs a weight for every source, but lacks {missing:.500}. 0 omits one.")
        names = sorted(name for name in weights if weights[name])
        self._blend = Blend([weights[name] for name in names])
        self._members = [np.flatnonzero(sources.codes == sources.names.index(name)) for name in names]
        self._epochs = [
            Epochs(len(members), None if seed is None else derive_seed(seed, "source", name))
            for name, members in zip(names, self._members, strict=True)
        ]

    def __len__(self) -> int:
        """The number of rows that can be drawn. So many positions count as an epoch of the mixture."""
        return sum(map(len, self._members))

    def rows(self, positions: Sequence[int] | np.ndarray) -> np.ndarray:
        """The rows at these positions, which must rise."""
        owners, places = self._blend.locate(np.asarray(positions, np.int64))
        rows = np.empty(len(owners), np.int64)
        for owner in np.unique(owners).tolist():
            is_own = owners == owner
            rows[is_own] = self._members[owner][self._epochs[owner].rows(places[is_own])]
        return rows


RowOrder = Epochs | Mixture


def row_order(sources: Sources, weights: Mapping[str, float], seed: int | None) -> RowOrder:
    """Without weights, the sources are one set, in which each counts by its size."""
    return Mixture(sources, weights, seed) if weights else Epochs(len(sources.codes), seed)
