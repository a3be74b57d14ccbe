"""A plan as text."""

from collections.abc import Iterator

from mpt.errors import UsageError
from mpt.parallel.layout import describe_dp
from mpt.planning.plan import USABLE_SHARE, Planner, Ranks, stage_peak
from mpt.planning.search import enough_gpus, recommend

GIB = 2**30


def report(planner: Planner) -> Iterator[str]:
    job, cluster = planner.job, planner.cluster
    lengths = f"{job.tokens:,} prompt and {job.new_tokens:,} new" if job.is_rl else f"{job.tokens:,}"
    precision = str(job.dtype).removeprefix("torch.")
    # A pasted recommendation must be able to undo a configured parallel.ep or parallel.cp.
    matters = {"ep": bool(job.model.moe_specs) or planner.given.ep > 1, "cp": planner.given.cp > 1}
    implied = [key for key, is_shown in matters.items() if not is_shown]
    yield f"{job.config.model.path} in {precision} on {cluster.gpus} x {cluster.gpu_gib:g} GiB"
    yield f"{len(job.samples):,} samples a step, each of {lengths} tokens (see --tokens)"
    yield f"\nAs configured: {planner.given.keys(implied)}"
    try:
        plans = planner.plan(planner.given)
    except UsageError as error:
        yield f"This cannot run. {error}"
    else:
        yield from _describe(planner, plans)
    if found := recommend(planner):
        yield f"\nRecommended: {found[0].keys(implied)}"
        yield from ["That is the configured layout."] if found[0] == planner.given else _describe(planner, found[1])
        return
    yield "\nNo layout fits these GPUs."
    if enough := enough_gpus(planner):
        yield f"It fits {enough[0]} of them, with {enough[1].keys(implied)}"
    keys = {
        "lora.rank=16": not job.config.lora.rank,
        "critic.on_actor=true": job.critic and not job.critic.on_actor and not planner.apart,
        "more critic.ranks, critic.tp or critic.pp": planner.apart,
        "algorithm.kl_coef=0": job.is_rl and job.config.algorithm.kl_coef,
        "shorter samples": True,
    }
    yield f"These need less memory: {'; '.join(key for key, helps in keys.items() if helps)}."


def _describe(planner: Planner, plans: list[Ranks]) -> Iterator[str]:
    for title, ranks in zip(("", "The critic's ranks: "), plans, strict=False):
        grid, phases = ranks.grid, max(ranks.stages, key=stage_peak)
        yield f"{title}TP {grid.tp} x PP {grid.pp} x {describe_dp(grid.dp, grid.ep, grid.cp)}"
        heading = f"GiB a rank, stage {ranks.stages.index(phases)}" if grid.pp > 1 else "GiB a rank"
        yield f"  {heading:22}" + "".join(f"{phase:>10}" for phase in phases)
        table = [sizes | {"total": sum(sizes.values())} for sizes in phases.values()]
        for name in (*(name for name in table[0] if name != "total"), "KV cache", "total"):
            if any(row := [sizes.get(name, 0) for sizes in table]):
                yield f"  {name:22}" + "".join(f"{size / GIB:10.2f}" if size else f"{'-':>10}" for size in row)
        if grid.pp > 1:
            yield f"  Peak GiB by stage: {', '.join(f'{stage_peak(each) / GIB:.1f}' for each in ranks.stages)}"
        if ranks.cache_share < 1:
            yield f"  The KV cache holds {ranks.cache_share:.0%} of a full batch; the other samples wait their turn."
        yield f"  GiB that a rank sends in a step: {', '.join(f'{k} {v / GIB:,.1f}' for k, v in ranks.traffic.items())}"
        update = ranks.update
        yield f"  Micro-batches an update: {update.count} of {update.rows:,} tokens. Bubble: {update.bubble(grid):.0%}"
    verdict = "Fits" if planner.fits(plans) else "Does not fit"
    peak = max(ranks.peak for ranks in plans)
    yield f"{verdict}: the peak is {peak / GIB:.1f} GiB, and {USABLE_SHARE:.0%} of a GPU is {planner.usable / GIB:.1f}."
