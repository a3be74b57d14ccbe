"""Results as a table, as JSON and as a plot."""

import dataclasses
import importlib.util
import json
from pathlib import Path

import torch
from harness import Result, Roofline, Settings

COLUMNS = f"  {'':<34}{'median ms':>11}{'20-80% ms':>20}{'x first':>9}{'x roofline':>12}{'peak MiB':>10}{'error':>9}"


def describe(settings: Settings, roofline: Roofline) -> str:
    if settings.device.type == "cuda":
        machine = f"{torch.cuda.get_device_name(settings.device)}: timing the Triton kernels"
    else:
        machine = (
            f"CPU, {torch.get_num_threads()} threads: timing the reference implementations, not the Triton kernels"
        )
    rates = f"{roofline.flops_per_second / 1e12:.3g} TFLOP/s in bf16, {roofline.bytes_per_second / 1e9:.0f} GB/s"
    warning = " Toy sizes: the times mean nothing." if settings.toy else ""
    return f"{machine}. torch {torch.__version__}. Measured {rates}.{warning}"


def table_row(result: Result) -> str:
    if result.status != "ok":
        return f"  {result.contender:<34}{result.status}: {result.reason}"
    spread = f"{result.p20_ms:.3f}-{result.p80_ms:.3f}"
    over_baseline, over_roofline = (f"{x:.2f}" if x else "-" for x in (result.over_baseline, result.over_roofline))
    error = "-" if result.error is None else f"{result.error:.1e}"
    return (
        f"  {result.contender:<34}{result.median_ms:>11.3f}{spread:>20}{over_baseline:>9}{over_roofline:>12}"
        f"{result.peak_mib:>10.1f}{error:>9}"
    )


def save(folder: Path, settings: Settings, roofline: Roofline, results: list[Result]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    record = {
        "machine": describe(settings, roofline),
        "toy": settings.toy,
        "roofline": dataclasses.asdict(roofline),
        "results": [dataclasses.asdict(result) for result in results],
    }
    (folder / "results.json").write_text(json.dumps(record, indent=2) + "\n")
    if importlib.util.find_spec("matplotlib") is None:
        print("No plot was drawn: install matplotlib for one.")
    elif timed := [result for result in results if result.status == "ok"]:
        _plot(folder / "results.png", describe(settings, roofline), timed)


def _plot(path: Path, title: str, results: list[Result]) -> None:
    from matplotlib.figure import Figure

    cases: dict[str, list[Result]] = {}
    for result in results:
        cases.setdefault(result.case, []).append(result)
    heights = [0.8 + 0.25 * len(rows) for rows in cases.values()]
    figure = Figure(figsize=(10, 0.5 + sum(heights)), layout="constrained")
    figure.suptitle(title, fontsize=8)
    panels = figure.subplots(len(cases), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (case, rows) in zip(panels, cases.items(), strict=True):
        spread = [[row.median_ms - row.p20_ms for row in rows], [row.p80_ms - row.median_ms for row in rows]]
        panel.barh([row.contender for row in rows], [row.median_ms for row in rows], xerr=spread)
        if rows[0].over_roofline:
            panel.axvline(rows[0].median_ms / rows[0].over_roofline, color="black", linestyle=":")
        panel.set_title(f"{case} (ms; dotted: roofline)", fontsize=9, loc="left")
        panel.invert_yaxis()
    figure.savefig(path)
