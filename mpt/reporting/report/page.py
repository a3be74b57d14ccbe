"""One web page of one or more runs. It holds its data, its scripts and plotly, and may load nothing else."""

import base64
import hashlib
import html
import json
import math
import statistics
from collections.abc import Sequence
from datetime import datetime
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from mpt.errors import UsageError, require
from mpt.files.atomic import staging
from mpt.files.ledger import Ledger
from mpt.reporting.report.groups import Json, page_json
from mpt.reporting.report.runs import Curve, MainMetrics, RunRecord, metric_names
from mpt.reporting.report.selection import DEFAULT_STEPS, SampleFile, StepChoice, saved_files, select_samples

MAX_POINTS = 2000
MAX_PHASE_POINTS = 200
SCRIPTS = ("common.js", "curves.js", "time.js", "keys.js", "conversation.js", "samples.js", "main.js")


def write_page(runs: Sequence[RunRecord], path: Path, steps: StepChoice, megabytes: float) -> str | None:
    """`megabytes` limits the samples. If a file of the user's had to make way, returns a sentence that says so."""
    require(not path.is_dir(), f"{path} is a folder. Name the page's file.")
    require(path.suffix.lower() in (".html", ".htm"), f"{path} must end in .html.")
    require(megabytes > 0, "--megabytes must be above 0. For a page without samples, use --steps none.")
    scripts = [_plotly(), "\n".join(map(_asset, SCRIPTS))]
    saved = [saved_files(run.folder) for run in runs]
    chosen = [[file for kind in files for file in steps.among(files[kind], DEFAULT_STEPS[kind])] for files in saved]
    require(any(chosen) or not steps.ranges, "No run has samples of the steps in --steps.")

    share = megabytes * 1e6 / max(1, sum(map(bool, chosen)))
    samples = [select_samples(files, share) for files in chosen]
    names = metric_names(runs)
    summary = {
        "written": datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        "runs": [_shown_run(run, files) for run, files in zip(runs, saved, strict=True)],
        "names": names,
        **MainMetrics.among(names)._asdict(),
    }
    page = _assemble(", ".join(run.label for run in runs), {"summary": summary, "samples": samples}, scripts)
    path.parent.mkdir(parents=True, exist_ok=True)
    # A lone surrogate becomes its escape, which JSON reads back.
    staging(path).write_bytes(page.encode(errors="backslashreplace"))
    return Ledger(runs[0].output).publish(path)


def _shown_run(run: RunRecord, saved: dict[str, list[SampleFile]]) -> Json:
    settings = run.settings()
    return {
        "label": run.label,
        "curves": {name: _shown_curve(curve) for name, curve in run.curves.items()},
        "time": _shown_time(run),
        "keys": settings and {key: _shown_setting(value) for key, value in settings.items()},
        "savedSteps": {kind: len(files) for kind, files in saved.items()},
    }


def _shown_setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True, default=str)


def _shown_curve(curve: Curve) -> Json:
    """A long curve keeps the lowest and the highest value of each stretch of steps, so no spike is lost."""
    steps = np.fromiter(curve, np.int64)
    values = np.fromiter(curve.values(), np.float64)
    kept = np.arange(len(steps))
    if len(steps) > MAX_POINTS:
        stretches = np.array_split(kept, MAX_POINTS // 2 - 1)
        extremes = [each[pick(values[each])] for each in stretches for pick in (np.argmin, np.argmax)]
        kept = np.unique([0, *extremes, len(steps) - 1])
    return {
        "x": steps[kept].tolist(),
        "y": [_rounded(value) for value in values[kept].tolist()],
        "count": len(steps),
        "notFinite": int((~np.isfinite(values)).sum()),
    }


def _shown_time(run: RunRecord) -> Json | None:
    """The phases over the run are means of stretches of steps, which still add up."""
    steps = list(run.curves.get("time/step", ()))
    if not steps:
        return None
    stretches = np.array_split(np.arange(len(steps)), min(len(steps), MAX_PHASE_POINTS))
    phases = {}
    for phase, seconds in run.phases().items():
        by_step = np.array(seconds)
        phases[phase] = {
            "mean": _rounded(by_step.mean()),
            "median": _rounded(statistics.median(seconds)),
            "y": [_rounded(by_step[stretch].mean()) for stretch in stretches],
        }
    return {"x": [steps[stretch[-1]] for stretch in stretches], "count": len(steps), "phases": phases}


def _rounded(value: float) -> float | None:
    return float(f"{value:.6g}") if math.isfinite(value) else None


def _assemble(title: str, data: dict[str, Any], scripts: Sequence[str]) -> str:
    """The scripts put text into the page only as text nodes. If that ever failed, the policy would still run none."""
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    allowed = " ".join(f"'sha256-{digest}'" for digest in digests)
    policy = f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; img-src data:; base-uri 'none'"
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            '<link rel="icon" href="data:,">',
            f"<title>{html.escape(title)} - mpt report</title>",
            f"<style>{_asset('page.css')}</style>",
            _asset("body.html"),
            *(f'<script type="application/json" id="data-{name}">{page_json(data[name])}</script>' for name in data),
            *(f"<script>{script}</script>" for script in scripts),
            "</html>\n",
        ]
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text(encoding="utf-8")


def _plotly() -> str:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        raise UsageError("--html needs: pip install plotly") from None
    # A browser reads every line break as a line feed, and the policy's digest must be of what it reads.
    return get_plotlyjs().replace("\r\n", "\n").replace("\r", "\n")
