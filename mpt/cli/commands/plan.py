"""`mpt plan`."""

from typing import Annotated

import typer

from mpt.cli.jobs import JOBS, job_of_recipe
from mpt.cli.keyed import Settings, read_settings
from mpt.errors import require, require_choice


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
) -> None:
    """Show a run's memory, traffic and pipeline bubble, and recommend a layout. Needs no weights and no GPU."""
    require(gpu_gib > 0, f"--gpu-gib must be above 0, not {gpu_gib}.")
    job = job or job_of_recipe(settings[0] if settings else "") or "ppo"
    require_choice("--job", job, tuple(JOBS))
    config: object = read_settings(settings, JOBS[job].schema)
    from mpt.planning.job import Cluster, Job
    from mpt.planning.plan import Planner
    from mpt.planning.report import report

    planner = Planner(Job(config, tokens), Cluster(gpus, gpu_gib, node_gpus))
    print(f"{job}: ", end="")
    for line in report(planner):
        print(line)


def add_to(app: typer.Typer) -> None:
    app.command(context_settings={"ignore_unknown_options": True})(plan)
