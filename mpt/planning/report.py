"""A plan as text."""

from collections.abc import Iterator

from mpt.errors import UsageError
from mpt.parallel.layout import describe_dp
from mpt.planning.choice import Choice
from mpt.planning.job import Grid
from mpt.planning.phases import CACHE, USABLE_SHARE
from mpt.planning.plan import CRITIC, GENERATORS, MAIN, Planner, Ranks, stage_peak
from mpt.planning.search import enough_gpus, recommend

GIB = 2**30
TITLES = {MAIN: "", CRITIC: "The critic's ranks: ", GENERATORS: "The ranks that generate: "}


def report(planner: Planner) -> Iterator[str]:
    job, cluster = planner.job, planner.cluster
    precision = str(job.dtype).removeprefix("torch.")
    # A pasted recommendation must be able to undo whatever is configured.
    shown = planner.given.unusual | ({"ep"} if job.model.moe_specs else set())
    yield f"{job.config.model.path} in {precision} on {cluster.gpus} x {cluster.gpu_gib:g} GiB"
    yield from _samples(planner)
    yield f"\nAs configured: {planner.given.keys(shown)}"
    try:
        plans = planner.plan(planner.given)
    except UsageError as error:
        yield f"This cannot run. {error}"
    else:
        yield from _describe(planner, planner.given, plans)
    if found := recommend(planner):
        yield f"\nRecommended: {found[0].keys(shown)}"
        yield from ["That is the configured layout."] if found[0] == planner.given else _describe(planner, *found)
    else:
        yield from _advice(planner, shown)
    yield "\nTimes are the planner's estimates, not measurements. They leave out reward functions, tools and saving."
    if cluster.gpus > 1:
        yield "Estimates for several GPUs have never been checked against a run."
    yield f"They assume: {cluster.speeds.options()}"


def _samples(planner: Planner) -> Iterator[str]:
    job = planner.job
    lengths = f"{job.tokens:,} prompt and {job.new_tokens:,} new" if job.is_rl else f"{job.tokens:,}"
    yield f"{len(job.samples):,} samples a step, each of up to {lengths} tokens (see --tokens)"
    subject = "answers" if job.is_rl else "examples"
    if job.spread:
        own = job.samples.own
        at_limit = (own == job.longest.own).mean()
        yield (
            f"Times assume {subject} with a median of {job.spread.median:,} tokens and a mean of {own.mean():,.0f}; "
            f"{at_limit:.0%} reach the limit (see --spread). Memory assumes that all do."
        )
    elif job.is_rl:
        yield f"Times and memory assume that all {subject} reach the limit (see --median-tokens)."


def _advice(planner: Planner, shown: set[str]) -> Iterator[str]:
    job = planner.job
    yield "\nNo layout fits these GPUs."
    if enough := enough_gpus(planner):
        yield f"It fits {enough[0]} of them, with {enough[1].keys(shown)}"
    keys = {
        "lora.rank=16": not job.config.lora.rank,
        "critic.on_actor=true": job.critic and not job.critic.on_actor and not planner.critic_ranks,
        "more critic.ranks, critic.tp or critic.pp": planner.critic_ranks,
        "a lower rollout.cache_gib": planner.given.cache_gib,
        "algorithm.kl_coef=0": job.is_rl and job.config.algorithm.kl_coef,
        "shorter samples": True,
    }
    yield f"These need less memory: {'; '.join(key for key, helps in keys.items() if helps)}."


def _describe(planner: Planner, choice: Choice, plans: list[Ranks]) -> Iterator[str]:
    grids = planner.grids(choice)
    for ranks in plans:
        yield TITLES[ranks.placement] + _name(ranks.grid)
        yield from _memory_table(ranks)
        if grids.generation and ranks.sequences is not None:
            if grids.is_copied and not grids.is_apart:
                yield f"  Generation runs on {_name(grids.generation)}, with a copy of the weights."
            yield f"  All KV caches together have room for {ranks.sequences:,} sequences of the full length."
        if ranks.cache_share < 1:
            yield f"  The KV cache holds {ranks.cache_share:.0%} of a full batch; the other samples wait their turn."
        yield f"  GiB that a rank sends in a step: {', '.join(f'{k} {v / GIB:,.1f}' for k, v in ranks.traffic.items())}"
        if update := ranks.update:
            bubble = planner.timer(ranks.placement).bubble(ranks.grid, choice.microbatch_tokens, choice.recompute)
            yield f"  Micro-batches an update: {update.count} of {update.rows:,} tokens. Bubble: {bubble:.0%}"
    fits = planner.fits(plans)
    peak = max(ranks.peak for ranks in plans) / GIB
    with_margin = max(ranks.peak_with_margin for ranks in plans) / GIB
    yield (
        f"{'Fits' if fits else 'Does not fit'}: the peak is {peak:.1f} GiB, and {USABLE_SHARE:.0%} of a GPU is "
        f"{planner.usable / GIB:.1f}. With the margin for the estimate's error, the peak is {with_margin:.1f}."
    )
    if fits:
        yield _time(planner, choice)


def _memory_table(ranks: Ranks) -> Iterator[str]:
    phases = max(ranks.stages, key=stage_peak)
    heading = f"GiB a rank, stage {ranks.stages.index(phases)}" if ranks.grid.pp > 1 else "GiB a rank"
    yield f"  {heading:22}" + "".join(f"{phase:>10}" for phase in phases)
    table = [sizes | {"total": sum(sizes.values())} for sizes in phases.values()]
    for name in (*(name for name in table[0] if name not in (CACHE, "total")), CACHE, "total"):
        if any(row := [sizes.get(name, 0) for sizes in table]):
            yield f"  {name:22}" + "".join(f"{size / GIB:10.2f}" if size else f"{'-':>10}" for size in row)
    if ranks.grid.pp > 1:
        yield f"  Peak GiB by stage: {', '.join(f'{stage_peak(each) / GIB:.1f}' for each in ranks.stages)}"


def _time(planner: Planner, choice: Choice) -> str:
    time = planner.time(choice)
    parts = {"generate": time.generate, "score": time.score, "update": time.update, "move weights": time.weights}
    listed = ", ".join(f"{name} {_seconds(seconds)}" for name, seconds in parts.items() if seconds)
    line = f"Estimated step: {_seconds(time.total)} ({listed})."
    if time.is_overlapped:
        return f"{line} Generation runs beside training."
    if planner.job.is_rl and not planner.generates:
        return f"{line} Generation on the servers is not included."
    return line


def _seconds(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def _name(grid: Grid) -> str:
    return f"TP {grid.tp} x PP {grid.pp} x {describe_dp(grid.dp, grid.ep, grid.cp)}"
