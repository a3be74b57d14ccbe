"""The training commands."""

from typing import Annotated

import typer

import mpt
from mpt.cli.jobs import JOBS, JobKind
from mpt.cli.keyed import Settings, listing_keys, read_settings
from mpt.config.run import RunConfig
from mpt.errors import require

DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Check the keys, model and data, and show an example. Do not train.")
]


def run_job(kind: JobKind, config: RunConfig, dry_run: bool) -> None:
    """What can be checked without torch is checked before it loads."""
    from mpt.checkpoint.output import Output

    require(config.model.path, "Set model.path to a hub id or a folder, or name a recipe: mpt recipes lists them.")
    Output(config).check()
    from mpt.parallel.rendezvous import join_job
    from mpt.runtime.watchdog import SLOW_FACTOR, watched

    build = getattr(mpt, kind.trainer)
    join_job(SLOW_FACTOR * config.parallel.timeout)
    with watched(config.parallel.timeout, lambda: ("load", 0)):
        trainer = build(config)
        if dry_run:
            trainer.rehearse()
        trainer.layout.job.barrier()
    if dry_run:
        for line in trainer.preview():
            trainer.console.say(line)
        trainer.console.say("The dry run found no problem. It did not generate, score or train.")
    else:
        trainer.train(keep_rows=False)
    trainer.close()


def add_to(app: typer.Typer) -> None:
    def add(name: str, kind: JobKind) -> None:
        text = f"{kind.help}\n\nThe same command again resumes the run. To try it: mpt {name} {kind.recipe}"

        @app.command(name, cls=listing_keys(kind.schema), help=text)
        def command(settings: Settings = None, dry_run: DryRun = False) -> None:
            run_job(kind, read_settings(settings, kind.schema), dry_run)

    for name, kind in JOBS.items():
        add(name, kind)
