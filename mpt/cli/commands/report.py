"""`mpt report`."""

from pathlib import Path
from typing import Annotated

import typer

from mpt.errors import printable


def report(
    runs: Annotated[list[Path], typer.Argument(help="Output folders.")],
    out: Annotated[Path | None, typer.Option(help="The picture; by default report.png in the first folder.")] = None,
) -> None:
    """Draw the curves and the time per phase of one or more runs."""
    from mpt.reporting.report import draw_report

    path = out or runs[0] / "report.png"
    if note := draw_report(runs, path):
        print(printable(note))
    print(printable(f"The report is in {path}"))


def add_to(app: typer.Typer) -> None:
    app.command()(report)
