"""The `mpt` command. Heavy imports wait until the config is known to be right."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from mpt.cli.failure import ending_the_job_on_failure
from mpt.errors import require
from mpt.training.config import PPOConfig
from mpt.training.schema import schema_keys

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False, no_args_is_help=True)
Settings = Annotated[
    list[str] | None, typer.Argument(metavar="[RECIPE | FILE.yaml] [KEY=VALUE]...", show_default=False)
]


@app.callback()
def commands() -> None:
    """Model-parallel RLHF. For several processes: torchrun --nproc-per-node N -m mpt COMMAND ..."""


def _listing_keys(schema: type) -> type[typer.core.TyperCommand]:
    class Command(typer.core.TyperCommand):
        def format_epilog(self, ctx: Any, formatter: Any) -> None:
            with formatter.section("Keys, with their defaults"):
                formatter.write_dl(
                    [(f"{name}={key.default_text}", key.meaning) for name, key in schema_keys(schema).items()], 36
                )

    return Command


def _split(settings: Sequence[str] | None) -> tuple[str | None, Sequence[str]]:
    if settings and ("=" not in settings[0] or Path(settings[0]).is_file()):
        return settings[0], settings[1:]
    return None, settings or ()


@app.command(cls=_listing_keys(PPOConfig))
def ppo(settings: Settings = None) -> None:
    """Train a model with PPO. The same command again resumes the run. To try it: mpt ppo sentiment"""
    from mpt.training.output import Output
    from mpt.training.settings import load_config

    config: PPOConfig = load_config(*_split(settings))
    require(config.model.path, "Set model.path to a hub id or a folder, or name a recipe: mpt ppo sentiment")
    Output(config).check()

    from mpt.training.ppo import PPOTrainer

    trainer = PPOTrainer(config)
    trainer.train()
    trainer.collector.engine.shutdown()


@app.command()
def doctor() -> None:
    """Show versions and devices, and check each kernel against its torch twin on this machine."""
    from mpt.cli.doctor import run_doctor

    if not run_doctor():
        raise typer.Exit(1)


def main() -> None:
    with ending_the_job_on_failure():
        app(prog_name="mpt")
