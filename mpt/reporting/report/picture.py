"""One picture of one or more runs: their main curves, and where a step's time goes."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mpt.errors import require
from mpt.files.atomic import staging
from mpt.files.ledger import Ledger
from mpt.reporting.report.runs import MainMetrics, RunRecord, metric_names

COLUMNS = 3
MAX_MARKED_POINTS = 15
MAX_BOLD_POINTS = 200
MAX_TERMS = 12
# Heights are in inches.
CURVE_HEIGHT = 2.3
BAR_HEIGHT = 0.3
MARGIN_HEIGHT = 1.3


# A dollar sign in the name of a run or of a metric must not start a formula.
@matplotlib.rc_context({"text.parse_math": False})
def write_picture(runs: Sequence[RunRecord], path: Path) -> str | None:
    """If a file of the user's had to make way for the picture, returns a sentence that says so."""
    require(not path.is_dir(), f"{path} is a folder. Name the picture's file.")
    figure = _draw_figure(runs)
    file_type = path.suffix.removeprefix(".")
    advice = f"{path} must end in .png, .svg or .pdf. For a web page, use --html."
    # matplotlib lists pgf, but needs LaTeX to write it.
    require(file_type in figure.canvas.get_supported_filetypes() and file_type != "pgf", advice)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(staging(path), dpi=100, format=file_type)
    return Ledger(runs[0].output).publish(path)


def _draw_figure(runs: Sequence[RunRecord]) -> Figure:
    """A grid of curves stands above one wide panel with a bar for each run that has trained."""
    names, left_out = _curve_names(runs)
    trained = [run for run in runs if "time/step" in run.curves]
    curve_rows = math.ceil(len(names) / COLUMNS)
    bars_height = BAR_HEIGHT * len(trained)
    figure = Figure(figsize=(11, CURVE_HEIGHT * curve_rows + MARGIN_HEIGHT + bars_height), layout="constrained")
    heights = [CURVE_HEIGHT] * curve_rows + ([BAR_HEIGHT + bars_height] if trained else [])
    grid = figure.add_gridspec(len(heights), COLUMNS, height_ratios=heights)
    for index, name in enumerate(names):
        row, column = divmod(index, COLUMNS)
        _draw_curves(figure.add_subplot(grid[row, column], title=name, xlabel="step"), name, runs)
    labels = [run.label for run in runs]
    figure.legend(figure.axes[0].lines, labels, loc="outside upper center", ncols=4, frameon=False)
    if trained:
        _draw_phases(figure.add_subplot(grid[curve_rows, :], title="median seconds per step"), trained)
    if left_out:
        figure.supxlabel(f"{left_out} more reward terms are on the page that --html writes.", fontsize="small")
    return figure


def _curve_names(runs: Sequence[RunRecord]) -> tuple[list[str], int]:
    """The metrics to draw, and the number of reward terms that found no room. Terms that moved get it first."""
    present = metric_names(runs)
    main = MainMetrics.among(present)
    terms = [name for name in main.terms if not _repeats_reward(name, runs)]
    terms.sort(key=lambda name: not any(len(set(run.curves.get(name, {}).values())) > 1 for run in runs))
    names = main.results + terms[:MAX_TERMS] + main.health
    return names or present[:MAX_TERMS], len(terms[MAX_TERMS:])


def _repeats_reward(name: str, runs: Sequence[RunRecord]) -> bool:
    return all(run.curves.get(name) == run.curves.get("reward/mean") for run in runs)


def _draw_curves(axes: Any, name: str, runs: Sequence[RunRecord]) -> None:
    for run in runs:
        curve = run.curves.get(name, {})
        style = "o-" if len(curve) <= MAX_MARKED_POINTS else "-"
        width = 1.5 if len(curve) <= MAX_BOLD_POINTS else 0.6
        axes.plot(list(curve), list(curve.values()), style, markersize=3, linewidth=width)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(alpha=0.3)


def _draw_phases(axes: Any, runs: Sequence[RunRecord]) -> None:
    """Stacks the phases of each run's median step, leaving out those that never take more than 1% of it."""
    medians = [{phase: statistics.median(seconds) for phase, seconds in run.phases().items()} for run in runs]
    step_seconds = [statistics.median(run.curves["time/step"].values()) for run in runs]
    starts = [0.0] * len(runs)
    for phase in dict.fromkeys(phase for phases in medians for phase in phases):
        seconds = [phases.get(phase, 0.0) for phases in medians]
        if any(length > 0.01 * step for length, step in zip(seconds, step_seconds, strict=True)):
            axes.barh([run.label for run in runs], seconds, left=starts, label=phase)
            starts = [start + length for start, length in zip(starts, seconds, strict=True)]
    axes.invert_yaxis()
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.45), ncols=8, frameon=False)
