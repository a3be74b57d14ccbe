"""`mpt export`."""

import os

import typer

from mpt.cli.keyed import add_keyed_command
from mpt.config.export import ExportConfig
from mpt.errors import require


def export(config: ExportConfig) -> None:
    """Convert a checkpoint to Hugging Face format, or weights to and from Megatron's, on one CPU."""
    require(os.environ.get("WORLD_SIZE", "1") == "1", "mpt export runs in one process. Start it without torchrun.")
    from mpt.checkpoint.convert import convert

    repository = None
    if config.hub.repo:
        from mpt.checkpoint.pushing import HubRepository

        repository = HubRepository(config.hub)
    folder = convert(config)
    print(f"The model is in {folder}")
    if repository:
        print(f"It is on the hub at {repository.push(folder)}")


def add_to(app: typer.Typer) -> None:
    add_keyed_command(app, "export", ExportConfig, export)
