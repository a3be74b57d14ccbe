"""An update of a mixture of experts: with replayed routes, the load-balancing loss and the routing metrics."""

from collections.abc import Sequence

import torch

from mpt.models.batch import upload
from mpt.models.gpt import GPTModel
from mpt.models.routing import Balancing, RouteShape, Tally, with_routing
from mpt.models.scoring import Microbatch
from mpt.parallel.axis import Axis
from mpt.reporting.metrics import Metrics
from mpt.training.learner import Learner, Objective

ROUTE_MISMATCH = "moe/route_mismatch"


def routed_update(
    learner: Learner,
    microbatches: Sequence[Microbatch],
    objective: Objective,
    step: int,
    *,
    replays: bool = False,
    balancing_coef: float = 0.0,
    without_gradient: Sequence[Microbatch] = (),
) -> Metrics:
    """Runs `Learner.update` and returns its metrics. For a dense model it does nothing else."""
    model = learner.model
    shape = RouteShape.of(model.config)
    if shape is None:
        return learner.update(microbatches, objective, step, without_gradient)
    balancing = None
    if balancing_coef:
        scale = balancing_coef * learner.optimizer.counters.loss_scale
        balancing = Balancing(_balancing_prices(model, shape, microbatches), scale)
    tally = Tally(shape, model.layout.device, counts_all_rows=balancing is not None)
    routed = with_routing(model, microbatches, replays, tally, balancing)
    metrics = learner.update(routed, objective, step, with_routing(model, without_gradient, replays, tally))
    return metrics | _routing_metrics(tally, model.layout.world, has_loss=balancing is not None)


def _balancing_prices(model: GPTModel, shape: RouteShape, microbatches: Sequence[Microbatch]) -> torch.Tensor:
    """Counts the whole batch's loads in a forward pass. Loads per micro-batch would make the loss depend on the layout.

    A layer's loss is `experts * sum(load / tokens * mean probability)`, and the model's is the mean over its layers.
    """
    tally = Tally(shape, model.layout.device, counts_all_rows=True)
    counted = with_routing(model, microbatches, replays=False, tally=tally)
    model.run_batches([microbatch.batch for microbatch in counted], lambda _, hidden: hidden.new_empty(0))
    loads = model.layout.world.sum_(tally.loads.cpu()).double()
    tokens = (loads.sum(1, keepdim=True) / shape.top_k).clamp(min=1)
    prices = shape.experts * loads / tokens**2 / len(shape.depths)
    return upload(prices.float().numpy(), model.layout.device)


def _routing_metrics(tally: Tally, world: Axis, has_loss: bool) -> Metrics:
    own = (tally.recorded, tally.mismatched, tally.balancing_loss, tally.loads)
    totals = world.sum_(torch.cat([each.double().flatten() for each in own]).cpu())
    recorded, mismatched, loss = totals[:3].tolist()
    loads = totals[3:].view_as(tally.loads)
    metrics: Metrics = {"moe/load_imbalance": None}
    # A batch can have no token at all.
    if loads.any():
        metrics["moe/load_imbalance"] = (loads.amax(1) / loads.mean(1)).mean().item()
    if recorded:
        metrics[ROUTE_MISMATCH] = mismatched / recorded
    if has_loss:
        metrics["moe/load_balancing_loss"] = loss
    return metrics
