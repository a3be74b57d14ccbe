"""One picture of one or more runs: their curves, and where a step's time goes."""

import itertools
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
from mpt.reporting.logs import read_log

CURVES = (
    *("reward/mean", "train/loss", "train/accuracy", "kl/ref", "actor/entropy", "rollout/length"),
    *("actor/clip_fraction", "critic/loss", "actor/grad_norm", "train/grad_norm", "perf/tokens_per_second"),
)
HEADLINE_EVALUATIONS = ("reward", "loss", "accuracy")
COLUMNS = 3
MAX_MARKED_POINTS = 15
# Heights are in inches.
CURVE_HEIGHT = 2.3
BAR_HEIGHT = 0.3
MARGIN_HEIGHT = 1.3

Rows = list[dict[str, Any]]


# A dollar sign in the name of a run or of a metric must not start a formula.
@matplotlib.rc_context({"text.parse_math": False})
def draw_report(folders: Sequence[Path], path: Path) -> str | None:
    """If a file of the user's had to make way for the picture, returns a sentence that says so."""
    require(not path.is_dir(), f"{path} is a folder. Name the picture's file.")
    figure = _draw_figure({_run_label(folder, folders): _read_rows(folder) for folder in folders})
    file_type = path.suffix.removeprefix(".")
    require(file_type in figure.canvas.get_supported_filetypes(), f"{path} must end in .png, .svg or .pdf.")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(staging(path), dpi=100, format=file_type)
    return Ledger(folders[0]).publish(path)


def _run_label(folder: Path, folders: Sequence[Path]) -> str:
    """The folder's name, or its whole path if another run's folder has that name too."""
    name = folder.resolve().name
    namesakes = [other for other in folders if other.resolve().name == name]
    return str(folder) if len(namesakes) > 1 else name


def _read_rows(folder: Path) -> Rows:
    steps = read_log(folder / "metrics.jsonl")
    require(steps, f"{folder} has no metrics.jsonl with a step in it. Name a run's output folder.")
    # Evaluations are taken from their own file, because only that has the one at step 0.
    rows = [{name: value for name, value in row.items() if not name.startswith("eval/")} for row in steps]
    return rows + read_log(folder / "eval.jsonl")


def _draw_figure(runs: dict[str, Rows]) -> Figure:
    """A grid of curves stands above one wide panel with a bar for each run."""
    names = _curve_names(runs)
    curve_rows = math.ceil(len(names) / COLUMNS)
    bars_height = BAR_HEIGHT * len(runs)
    figure = Figure(figsize=(11, CURVE_HEIGHT * curve_rows + MARGIN_HEIGHT + bars_height), layout="constrained")
    heights = [CURVE_HEIGHT] * curve_rows + [BAR_HEIGHT + bars_height]
    grid = figure.add_gridspec(len(heights), COLUMNS, height_ratios=heights)
    for index, name in enumerate(names):
        row, column = divmod(index, COLUMNS)
        _draw_curves(figure.add_subplot(grid[row, column], title=name, xlabel="step"), name, runs)
    figure.legend(figure.axes[0].lines, list(runs), loc="outside upper center", ncols=4, frameon=False)
    _draw_phases(figure.add_subplot(grid[curve_rows, :], title="median seconds a step"), runs)
    return figure


def _curve_names(runs: dict[str, Rows]) -> list[str]:
    """The metrics to draw, of those that any run has. Evaluations come first."""
    rows = itertools.chain.from_iterable(runs.values())
    present = dict.fromkeys(name for row in rows for name, value in row.items() if value is not None)
    evaluations = [name for name in present if name.startswith("eval/") and name.endswith(HEADLINE_EVALUATIONS)]
    return evaluations + [name for name in CURVES if name in present]


def _draw_curves(axes: Any, name: str, runs: dict[str, Rows]) -> None:
    for rows in runs.values():
        points = [row for row in rows if row.get(name) is not None]
        style = "o-" if len(points) <= MAX_MARKED_POINTS else "-"
        axes.plot([row["step"] for row in points], [row[name] for row in points], style, markersize=3)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(alpha=0.3)


def _phase_names(runs: dict[str, Rows]) -> list[str]:
    """The metrics that add up to `time/step`."""
    rows = itertools.chain.from_iterable(runs.values())
    times = dict.fromkeys(name for row in rows for name in row if name.rpartition("/")[0] == "time")
    return [name for name in times if name not in ("time/step", "time/eval")]


def _draw_phases(axes: Any, runs: dict[str, Rows]) -> None:
    """Stacks the phases of each run's median step, leaving out those that never take more than 1% of it."""

    def medians(name: str) -> list[float]:
        return [statistics.median(row.get(name, 0) for row in rows if "time/step" in row) for rows in runs.values()]

    step_seconds = medians("time/step")
    starts = [0.0] * len(runs)
    for phase in _phase_names(runs):
        seconds = medians(phase)
        if any(length > 0.01 * step for length, step in zip(seconds, step_seconds, strict=True)):
            axes.barh(list(runs), seconds, left=starts, label=phase.removeprefix("time/"))
            starts = [start + length for start, length in zip(starts, seconds, strict=True)]
    axes.invert_yaxis()
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.45), ncols=8, frameon=False)
