"""The `mpt` command."""

import importlib
import pkgutil
from typing import Annotated

import typer

from mpt.cli import commands
from mpt.cli.failure import ending_the_job_on_failure
from mpt.version import installed_version

HELP = "Model-parallel RLHF. For several processes: torchrun --nproc-per-node N -m mpt COMMAND ..."


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"mpt {installed_version()}")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")]


def build_app() -> typer.Typer:
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False, no_args_is_help=True)

    @app.callback(help=HELP)
    def options(version: Version = False) -> None:
        """The option acts as it is parsed."""

    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").add_to(app)
    return app


def main() -> None:
    with ending_the_job_on_failure():
        build_app()(prog_name="mpt")
