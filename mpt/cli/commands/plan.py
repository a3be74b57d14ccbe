"""`mpt plan`."""

import contextlib
import gc
import math
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from mpt.cli.eval_settings import job_of_source
from mpt.cli.jobs import JOBS
from mpt.cli.keyed import Settings, read_settings
from mpt.errors import require, require_choice
from mpt.planning.hardware import Speeds

OBJECTS_PER_COLLECTION = 200_000


def _speed(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Hardware that the time estimates assume")


def plan(
    gpus: Annotated[int, typer.Option(min=1, help="GPUs in all.")],
    gpu_gib: Annotated[float, typer.Option(help="Memory of each.")],
    settings: Settings = None,
    job: Annotated[str | None, typer.Option(help=f"{', '.join(JOBS)}. By default the recipe's, or ppo.")] = None,
    node_gpus: Annotated[int, typer.Option(min=1, help="GPUs a node.")] = 8,
    tokens: Annotated[
        int | None,
        typer.Option(min=1, help="Length of a prompt in RL, or of an example. By default the data's limit, or 512."),
    ] = None,
    median_tokens: Annotated[
        int | None,
        typer.Option(min=1, help="Median length of an answer in RL, or of an example. By default all reach the limit."),
    ] = None,
    spread: Annotated[
        float | None, typer.Option(help="Standard deviation of the logarithm of those lengths. By default 1.")
    ] = None,
    tflops: Annotated[float, _speed("TFLOP/s of a GPU in a large 16-bit matmul.")] = Speeds.tflops,
    memory_gbs: Annotated[float, _speed("GB/s of a GPU's memory in a large copy.")] = Speeds.memory_gbs,
    node_gbs: Annotated[float, _speed("GB/s that a GPU sends within its node.")] = Speeds.node_gbs,
    network_gbs: Annotated[float, _speed("GB/s that a GPU sends to other nodes.")] = Speeds.network_gbs,
    host_gbs: Annotated[float, _speed("GB/s between a GPU and the host's memory.")] = Speeds.host_gbs,
    node_latency_us: Annotated[float, _speed("Microseconds for a small collective.")] = Speeds.node_latency_us,
    network_latency_us: Annotated[float, _speed("The same between two nodes.")] = Speeds.network_latency_us,
) -> None:
    """Estimate a run's memory and step time, and recommend a layout. Needs no weights and no GPU."""
    require(0 < gpu_gib < math.inf, f"--gpu-gib must be above 0 and finite, not {gpu_gib}.")
    require(median_tokens or spread is None, "--spread needs --median-tokens.")
    speeds = Speeds(tflops, memory_gbs, node_gbs, network_gbs, host_gbs, node_latency_us, network_latency_us)
    job = job or job_of_source((settings or [])[:1]) or "ppo"
    require_choice("--job", job, tuple(JOBS))
    config: object = read_settings(settings, JOBS[job].schema)
    with _collecting_seldom():
        from mpt.planning.job import Cluster, Job, Spread
        from mpt.planning.plan import Planner
        from mpt.planning.report import report

        lengths = Spread(median_tokens, Spread.sigma if spread is None else spread) if median_tokens else None
        planner = Planner(Job(config, tokens, lengths), Cluster(gpus, gpu_gib, node_gpus, speeds))
        print(f"{job}: ", end="")
        for line in report(planner):
            print(line)


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """The imports and the search make many objects that last, which the garbage collector would scan many times."""
    usual = gc.get_threshold()
    gc.set_threshold(OBJECTS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def add_to(app: typer.Typer) -> None:
    app.command(context_settings={"ignore_unknown_options": True})(plan)
