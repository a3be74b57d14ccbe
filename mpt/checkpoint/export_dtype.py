"""Chooses an export's type, by how much of the training survives rounding to it.

A checkpoint holds fp32 masters. An update far below a weight's last 16-bit digit is lost when the master is rounded.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mpt.checkpoint.saved_model import SavedModel
from mpt.errors import UsageError
from mpt.models.dtypes import DTYPES
from mpt.models.export import MergedWeights
from mpt.parallel.axis import Axis
from mpt.parallel.layers import ALONE
from mpt.parallel.nodes import sharing_errors
from mpt.parallel.shards import Shard
from mpt.parallel.weights import WeightSource

LEAST_KEPT_SHARE = 0.9
SAMPLED_WEIGHTS = 1 << 24
"""A larger model is measured on about this many weights, an equal share of each tensor's rows."""


class ExportDtype(NamedTuple):
    dtype: torch.dtype
    report: str


def choose_dtype(saved: SavedModel, requested: str, ranks: Axis = ALONE) -> ExportDtype:
    """`auto` is the 16-bit type of the start and the run, if they share one and it keeps enough. Otherwise, fp32."""
    names = {dtype: name for name, dtype in DTYPES.items()}
    name = names.get(saved.dtype, "fp32") if requested == "auto" else requested
    lossless = "The export is in fp32, which keeps all of the update."
    if name == "fp32":
        return ExportDtype(torch.float32, lossless)
    try:
        share = kept_share(saved, DTYPES[name], ranks)
    except UsageError as error:
        unknown = f"How much of the update {name} keeps is unknown: {error}"
        if requested == "auto":
            return ExportDtype(torch.float32, f"{lossless} {unknown}")
        return ExportDtype(DTYPES[name], f"The export is in {name}. {unknown}")
    percent = math.floor(100 * share)
    report = f"The export is in {name}, which keeps {percent}% of the update."
    if share >= LEAST_KEPT_SHARE:
        return ExportDtype(DTYPES[name], report)
    if requested == "auto":
        return ExportDtype(torch.float32, f"{lossless} {name} would keep {percent}%.")
    return ExportDtype(DTYPES[name], f"Warning: {report} fp32 would keep all of it.")


def kept_share(saved: SavedModel, dtype: torch.dtype, ranks: Axis = ALONE) -> float:
    """One minus the norm of the rounding error over the norm of the update, and at least 0. All of `ranks` call it."""
    with sharing_errors(ranks):
        own = list(_squared_distances(saved, dtype, ranks))
    # An exact sum is the same however the tensors were shared out.
    distances = ranks.reduce_objects(own, lambda shares: list(itertools.chain(*shares)))
    error = math.fsum(each for each, _ in distances)
    update = math.fsum(each for _, each in distances)
    if not error:
        return 1.0
    return 1 - math.sqrt(error / update) if error < update else 0.0


def _squared_distances(saved: SavedModel, dtype: torch.dtype, ranks: Axis) -> Iterator[tuple[float, float]]:
    """The rounding error and the update of each of this rank's tensors."""
    start, shapes = saved.starting_weights()
    stride = math.ceil(sum(map(math.prod, shapes.values())) / SAMPLED_WEIGHTS)
    for name, shape in list(shapes.items())[ranks.rank :: ranks.size]:
        count = math.ceil(shape[0] / stride)
        first = (shape[0] - count) // 2
        rows = range(first, first + count)
        trained = _trained_rows(saved.weights, name, rows)
        # A random start was rounded to the run's type before it trained.
        initial = _read_rows(start, name, shape, rows).to(saved.dtype)
        yield _squared_distance(trained.to(dtype), trained), _squared_distance(initial, trained)


def _trained_rows(weights: MergedWeights, name: str, rows: range) -> Tensor:
    if name in weights.trained.shapes:
        return _read_rows(weights.trained, name, weights.shapes[name], rows)
    return weights.whole(name)[rows.start : rows.stop]


def _read_rows(source: WeightSource, name: str, shape: tuple[int, ...], rows: range) -> Tensor:
    columns = shape[1:]
    shard = Shard(name, shape, (rows.start, *(0 for _ in columns)), torch.empty(len(rows), *columns))
    source.fill(shard)
    return shard.data


def _squared_distance(one: Tensor, other: Tensor) -> float:
    return float((one.double() - other.double()).square().sum())
