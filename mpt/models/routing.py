"""Routing in a pass over samples: replaying the sampler's routes, counting the experts' loads, and balancing them."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpt.data.packing import Pack
from mpt.data.routes import NO_ROUTE
from mpt.errors import require
from mpt.models.batch import upload
from mpt.models.config import GPTConfig
from mpt.models.gpt import GPTModel
from mpt.models.layers.router import Router
from mpt.models.scoring import Microbatch
from mpt.parallel.context import own_run


@dataclass(frozen=True)
class RouteShape:
    """What a model's routes hold for each row."""

    depths: tuple[int, ...]
    """The blocks that have a router. A block's place here is its column in the routes."""
    experts: int
    top_k: int

    @staticmethod
    def of(config: GPTConfig) -> "RouteShape | None":
        """None for a dense model."""
        specs = config.moe_specs
        sizes = {(spec.experts, spec.top_k) for spec in specs.values()}
        require(len(sizes) <= 1, f"All routers of a model need the same number of experts and top_k, not {sizes}.")
        return RouteShape(tuple(specs), *sizes.pop()) if sizes else None

    @property
    def dtype(self) -> torch.dtype:
        return torch.int8 if self.experts <= 128 else torch.int16

    def columns(self, chunks: Sequence[range]) -> list[int]:
        """The columns of a pipeline stage with these model chunks."""
        return [column for column, depth in enumerate(self.depths) if any(depth in chunk for chunk in chunks)]


class Tally:
    """Sums on the device over the rows that this rank routes. The sums of all ranks add up to the batch's."""

    def __init__(self, shape: RouteShape, device: torch.device, counts_all_rows: bool = False) -> None:
        self.counts_all_rows = counts_all_rows
        """Otherwise only scored rows count in the last block, which is then free to skip the others."""
        self.loads = torch.zeros(len(shape.depths), shape.experts, dtype=torch.int64, device=device)
        """How many tokens each expert of each layer got."""
        self.recorded = self.loads.new_zeros(())
        """The number of pairs of a token and a layer that had a recorded route."""
        self.mismatched = self.loads.new_zeros(())
        """For so many of them, the router's own choice was another set of experts."""
        self.balancing_loss = torch.zeros((), dtype=torch.float64, device=device)

    def count_loads(self, column: int, indices: Tensor, users: Tensor) -> None:
        """A row counts once for each of its `users`, the samples that share it."""
        self.loads[column].index_add_(0, indices.flatten(), users[:, None].expand_as(indices).flatten())

    def count_mismatches(self, recorded: Tensor, chosen: Tensor, users: Tensor) -> None:
        counts = users * (recorded[:, 0] != NO_ROUTE)
        is_same = (recorded[:, :, None] == chosen[:, None, :]).any(2).all(1)
        self.recorded += counts.sum()
        self.mismatched += (counts * ~is_same).sum()


@dataclass(frozen=True)
class Balancing:
    """The load-balancing loss is linear in the routers' probabilities, once the whole batch's loads are known."""

    prices: Tensor
    """`[routed layers, experts]`: what a token's probability of each expert adds to the loss."""
    scale: float
    """The loss's coefficient, times any loss scale."""


def with_routing(
    model: GPTModel,
    microbatches: Sequence[Microbatch],
    replays: bool,
    tally: Tally | None = None,
    balancing: Balancing | None = None,
) -> Sequence[Microbatch]:
    """Copies of the micro-batches for one pass of this model. Other models go on routing the originals themselves.

    With `replays`, rows take their samples' recorded routes. `balancing` needs a `tally` that counts all rows.
    """
    shape = RouteShape.of(model.config)
    if shape is None or not (replays or tally):
        return microbatches
    copies = list(map(copy.copy, microbatches))
    for each in copies:
        routing = _PassRouting(model, shape, each.pack, replays, tally, balancing)
        read_rows = None if tally and tally.counts_all_rows else each.batch.read_rows
        each.batch = replace(each.batch, routing=routing, read_rows=read_rows)
    return copies


class _PassRouting:
    """The `Routing` of one micro-batch. Its tensors cover this rank's share of the rows, as its routers do."""

    def __init__(
        self,
        model: GPTModel,
        shape: RouteShape,
        pack: Pack,
        replays: bool,
        tally: Tally | None,
        balancing: Balancing | None,
    ) -> None:
        self._replays = replays
        self._tally = tally
        self._balancing = balancing
        self._columns = {depth: column for column, depth in enumerate(shape.depths)}
        self._recorded = _recorded_by_depth(model, shape, pack)
        self._users = _users_by_depth(model, shape, pack, tally.counts_all_rows) if tally else {}
        self._counted: set[int] = set()

    def route(self, router: Router, logits: Tensor, depth: int, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        recorded = _select(self._recorded[depth], rows) if self._recorded else None
        if self._replays and recorded is not None:
            chosen, _ = router.route(logits.detach())
            indices = torch.where(recorded == NO_ROUTE, chosen, recorded)
            weights = router.weigh(logits, indices)
        else:
            chosen, weights = router.route(logits)
            indices = chosen
        tally = self._tally
        if tally is None:
            return indices, weights

        column = self._columns[depth]
        users = _select(self._users[depth], rows)
        loss = None
        if self._balancing:
            row_losses = (router.probabilities(logits) * self._balancing.prices[column]).sum(1)
            loss = (row_losses * users).sum()
            weights = _WithLoss.apply(weights, loss, self._balancing.scale)
        # Recomputation runs a block a second time.
        if depth not in self._counted:
            self._counted.add(depth)
            tally.count_loads(column, indices, users)
            if recorded is not None:
                tally.count_mismatches(recorded, chosen, users)
            if loss is not None:
                tally.balancing_loss += loss.detach()
        return indices, weights


class _WithLoss(torch.autograd.Function):
    """Passes `values` on, and adds `scale * loss` to the backward pass. So any pipeline stage can have a loss."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, loss: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, grad.new_full((), ctx.scale), None


def _select(values: Tensor, rows: Tensor | None) -> Tensor:
    return values if rows is None else values.index_select(0, rows)


def _own_rows(model: GPTModel, values: np.ndarray) -> np.ndarray:
    """This rank's share of an array that has an entry for each row of a pack. CP splits the rows, and then TP."""
    return own_run(own_run(values, model.layout.cp), model.layout.tp)


def _recorded_by_depth(model: GPTModel, shape: RouteShape, pack: Pack) -> dict[int, Tensor]:
    """`[rows, top_k]` for each routed block of this stage. It is empty if no sample has routes."""
    runs = list(pack.route_runs())
    if not runs:
        return {}
    columns = shape.columns(model.chunks)
    _, first_routes = runs[0]
    packed = np.full((len(pack.ids), len(columns), shape.top_k), NO_ROUTE, first_routes.dtype)
    for row, routes in runs:
        packed[row : row + len(routes)] = routes[:, columns]
    by_layer = upload(np.ascontiguousarray(_own_rows(model, packed).swapaxes(0, 1)), model.layout.device)
    return {shape.depths[column]: by_layer[place] for place, column in enumerate(columns)}


def _users_by_depth(model: GPTModel, shape: RouteShape, pack: Pack, counts_all_rows: bool) -> dict[int, Tensor]:
    """How often each row counts in each routed block."""
    device = model.layout.device
    users = dict.fromkeys(shape.depths, upload(_own_rows(model, pack.row_users()), device))
    if not counts_all_rows:
        is_scored = np.zeros(len(pack.ids), np.int64)
        is_scored[pack.scored_rows] = 1
        users[model.config.num_layers - 1] = upload(_own_rows(model, is_scored), device)
    return users
