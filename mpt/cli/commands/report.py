"""`mpt report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    runs: Annotated[list[Path], typer.Argument(help="Output folders.")],
    out: Annotated[Path | None, typer.Option(help="The picture; by default report.png in the first folder.")] = None,
) -> None:
    """Draw the curves and the time per phase of one or more runs."""
    from mpt.training.report import draw_report

    draw_report(runs, path := out or runs[0] / "report.png")
    print(f"The report is in {path}")


def add_to(app: typer.Typer) -> None:
    app.command()(report)
