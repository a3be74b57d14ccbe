"""The `mpt` command."""

import importlib
import pkgutil

import typer

from mpt.cli import commands
from mpt.cli.failure import ending_the_job_on_failure

HELP = "Model-parallel RLHF. For several processes: torchrun --nproc-per-node N -m mpt COMMAND ..."


def build_app() -> typer.Typer:
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False, no_args_is_help=True)
    app.callback(help=HELP)(lambda: None)
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").add_to(app)
    return app


def main() -> None:
    with ending_the_job_on_failure():
        build_app()(prog_name="mpt")
