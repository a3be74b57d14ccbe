"""Finds the layout that fits and wastes least."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, product

from mpt.errors import UsageError
from mpt.models.stages import stage_chunks
from mpt.planning.activations import update_bytes
from mpt.planning.job import Grid, Pass
from mpt.planning.plan import Choice, Planner, Ranks

# Matmuls with fewer rows leave a GPU idle.
FEWEST_MICROBATCH_TOKENS = 2048
LONG_SAMPLE_TOKENS = 8192
RECOMPUTE_COST = 4 / 3
MOST_GPUS = 1 << 14


def recommend(planner: Planner) -> tuple[Choice, list[Ranks]] | None:
    """Prefers the least waste, and then the simplest choice."""

    # Many choices have the same micro-batches, and an estimate asks every layer.
    @functools.cache
    def activations(update: Pass, recompute: bool) -> int:
        (whole,) = planner.holdings(Grid(), False)
        return update_bytes(whole.learners[0].model, update, recompute)

    ranked = []
    for choice in _choices(planner):
        with contextlib.suppress(UsageError):
            grid = planner.grid(choice)
            if _least_bytes(planner, choice, grid, activations) <= planner.usable:
                ranked.append((round(_waste(planner, choice, grid), 1), _complexity(planner, choice), choice))
    for *_, choice in sorted(ranked):
        # The other models may not split as the actor does.
        with contextlib.suppress(UsageError):
            if planner.fits(planner.plan_apart(choice)) and planner.fits(plans := planner.plan(choice)):
                return choice, plans
    return None


def _complexity(planner: Planner, choice: Choice) -> tuple[int, ...]:
    """What to avoid, with the worst first."""
    cluster = planner.cluster
    # With an EP or a CP group on several nodes, rows cross the network in every layer.
    is_uneven = any(cluster.node_gpus % (choice.tp * size) for size in (choice.ep, choice.cp))
    spans_nodes = cluster.gpus > cluster.node_gpus and is_uneven
    per_microbatch = choice.tp * choice.pp * choice.cp
    return (
        bool(choice.offload),
        spans_nodes,
        per_microbatch,
        choice.cp,
        choice.virtual_stages,
        choice.ep,
        -choice.microbatch_tokens,
    )


def enough_gpus(planner: Planner) -> tuple[int, Choice] | None:
    """The first doubling of the GPUs, those of `critic.ranks` aside, on which the run fits."""
    if planner.apart and not _critic_can_fit(planner):
        return None
    gpus = max(1, planner.cluster.gpus - planner.apart)
    # Start from a power of two, since an odd count may never split.
    gpus = 1 << gpus.bit_length()
    while gpus <= MOST_GPUS:
        if found := recommend(Planner(planner.job, replace(planner.cluster, gpus=gpus + planner.apart))):
            return gpus + planner.apart, found[0]
        gpus *= 2
    return None


def _critic_can_fit(planner: Planner) -> bool:
    with contextlib.suppress(UsageError):
        return planner.fits(planner.plan_apart(planner.given._replace(microbatch_tokens=1, recompute=True)))
    return False


def _choices(planner: Planner) -> Iterator[Choice]:
    model = planner.job.model
    layers = model.num_layers
    gpus = planner.cluster.gpus - planner.apart
    given = planner.given.microbatch_tokens
    smaller = [given // divisor for divisor in (2, 4, 8) if given // divisor >= FEWEST_MICROBATCH_TOKENS]
    offloads = [False, True] if planner.job.is_rl else [None]
    # Shorter samples are better served by smaller micro-batches than by CP.
    has_long_samples = planner.job.tokens + planner.job.new_tokens > max(given, LONG_SAMPLE_TOKENS)
    for tp, pp, virtual_stages in product(range(1, planner.cluster.node_gpus + 1), range(1, layers + 1), (1, 2, 4)):
        if gpus % (tp * pp):
            continue
        # Virtual stages need a pipeline, and at least two layers in each model chunk.
        if virtual_stages > 1 and (pp == 1 or layers < 2 * pp * virtual_stages):
            continue
        dp = gpus // (tp * pp)
        ep_sizes = model.ep_sizes(tp, dp) if model.moe_specs else [1]
        cp_sizes = model.cp_sizes(tp, dp) if has_long_samples else [1]
        for rest in product(ep_sizes, cp_sizes, [given, *smaller], (False, True), offloads):
            yield Choice(tp, pp, virtual_stages, *rest)


def _least_bytes(planner: Planner, choice: Choice, grid: Grid, activations: Callable[[Pass, bool], int]) -> float:
    """A perfect split of one process's needs, which rules most layouts out without building them."""
    job = planner.job
    (whole,) = planner.holdings(Grid(), False)
    # This takes all weights for experts, which most are wherever EP is of use.
    held = sum(size / (grid.dp if kind == "optimizer" else grid.ep) for (_, kind), size in whole.sizes.items())
    update = job.share(grid, choice.microbatch_tokens, job.minibatches)
    passing = activations(update.on_one_rank(grid.cp), choice.recompute)
    return (max(held, passing) if choice.offload else held + passing) / (grid.tp * grid.pp)


def _waste(planner: Planner, choice: Choice, grid: Grid) -> float:
    """An update's length on the busiest rank, over that of a perfectly even split with nothing computed twice."""
    job, model = planner.job, planner.job.model
    update = job.share(grid, choice.microbatch_tokens, job.minibatches)
    costs = [
        sum(model.layers[depth].flops_per_token for depth in chain(*chunks))
        for chunks in stage_chunks(model, grid.pp, grid.virtual_stages)
    ]
    costs[-1] += model.head_flops
    rows = update.rows * update.filled * (grid.dp // grid.cp) * job.minibatches / job.samples.total
    imbalance = max(costs) * grid.pp / sum(costs)
    repeated = RECOMPUTE_COST if choice.recompute else 1
    return rows * imbalance * repeated / (1 - update.bubble(grid))
