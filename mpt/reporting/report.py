"""One picture of one or more runs: their curves, and where a step's time goes."""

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

Rows = list[dict[str, Any]]


# A dollar sign in the name of a run or of a metric starts no formula.
@matplotlib.rc_context({"text.parse_math": False})
def draw_report(folders: Sequence[Path], path: Path) -> str | None:
    """If a file of the user's had to make way for the picture, returns a sentence that says so."""
    require(not path.is_dir(), f"{path} is a folder. Name the picture's file.")
    runs: dict[str, Rows] = {}
    for folder in folders:
        is_ambiguous = sum(other.resolve().name == folder.resolve().name for other in folders) > 1
        steps = read_log(folder / "metrics.jsonl")
        require(steps, f"{folder} has no metrics.jsonl with a step in it. Name a run's output folder.")
        # Evaluations come from their own file, which has step 0.
        rows = [{name: value for name, value in row.items() if not name.startswith("eval/")} for row in steps]
        runs[str(folder) if is_ambiguous else folder.resolve().name] = rows + read_log(folder / "eval.jsonl")
    present = dict.fromkeys(name for rows in runs.values() for row in rows for name in row if row[name] is not None)
    names = [name for name in present if name.startswith("eval/") and name.endswith(HEADLINE_EVALUATIONS)]
    names += [name for name in CURVES if name in present]

    height = -(-len(names) // COLUMNS)
    figure = Figure(figsize=(11, 2.3 * height + 1.3 + 0.3 * len(runs)), layout="constrained")
    grid = figure.add_gridspec(height + 1, COLUMNS, height_ratios=[2.3] * height + [0.3 + 0.3 * len(runs)])
    for place, name in enumerate(names):
        axes = figure.add_subplot(grid[divmod(place, COLUMNS)], title=name, xlabel="step")
        for rows in runs.values():
            points = [row for row in rows if row.get(name) is not None]
            axes.plot([row["step"] for row in points], [row[name] for row in points], "o-"[len(points) > 15 :], ms=3)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.grid(alpha=0.3)
    figure.legend(figure.axes[0].lines, list(runs), loc="outside upper center", ncols=4, frameon=False)
    _draw_phases(figure.add_subplot(grid[height, :], title="median seconds a step"), runs)
    require(path.suffix[1:] in figure.canvas.get_supported_filetypes(), f"{path} must end in .png, .svg or .pdf.")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(staging(path), dpi=100, format=path.suffix[1:])
    return Ledger(folders[0]).publish(path)


def _draw_phases(axes: Any, runs: dict[str, Rows]) -> None:
    timed = (name for rows in runs.values() for row in rows for name in row if name.rpartition("/")[0] == "time")

    def medians(name: str) -> list[float]:
        return [statistics.median(row.get(name, 0) for row in rows if "time/step" in row) for rows in runs.values()]

    starts, steps = [0.0] * len(runs), medians("time/step")
    for phase in dict.fromkeys(name for name in timed if name not in ("time/step", "time/eval")):
        seconds = medians(phase)
        if any(length > 0.01 * step for length, step in zip(seconds, steps, strict=True)):
            axes.barh(list(runs), seconds, left=starts, label=phase.removeprefix("time/"))
            starts = [start + length for start, length in zip(starts, seconds, strict=True)]
    axes.invert_yaxis()
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.45), ncols=8, frameon=False)
