"""`mpt report`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from mpt.errors import UsageError, printable, require

DEFAULT_MEGABYTES = 20.0
STEPS_HELP = "The steps whose samples the page holds, such as 1,50,100-110, all or none. By default, an even spread."
MEGABYTES_HELP = f"The most that the page's samples may take; by default {DEFAULT_MEGABYTES:g}."


def report(
    runs: Annotated[list[Path], typer.Argument(help="Output folders.")],
    html: Annotated[Path | None, typer.Option(help="Write a web page with all curves, keys and samples.")] = None,
    steps: Annotated[str | None, typer.Option(help=STEPS_HELP)] = None,
    megabytes: Annotated[float | None, typer.Option(help=MEGABYTES_HELP)] = None,
    out: Annotated[
        Path | None, typer.Option(help="The picture. Without --html, by default report.png in the first folder.")
    ] = None,
) -> None:
    """Show the curves, times and samples of one or more runs, as a web page or a picture."""
    from mpt.reporting.report.runs import read_runs
    from mpt.reporting.report.selection import StepChoice

    require(html or (steps is None and megabytes is None), "--steps and --megabytes have no effect without --html.")
    choice = StepChoice.parse(steps)
    records = read_runs(runs)
    if html:
        from mpt.reporting.report.page import write_page

        _write(html, lambda: write_page(records, html, choice, DEFAULT_MEGABYTES if megabytes is None else megabytes))
    if out or not html:
        from mpt.reporting.report.picture import write_picture

        path = out or runs[0] / "report.png"
        _write(path, lambda: write_picture(records, path))


def _write(path: Path, write: Callable[[], str | None]) -> None:
    try:
        note = write()
    except OSError as error:
        raise UsageError(f"The report cannot be written to {path}: {error}") from None
    if note:
        print(printable(note))
    print(printable(f"The report is in {path}"))


def add_to(app: typer.Typer) -> None:
    app.command()(report)
