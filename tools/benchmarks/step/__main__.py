"""Times whole training steps of mpt and of its peers, in turn, in fresh processes, on the same work.

    python -m tools.benchmarks.step [WORKLOAD ...] [--search] [--ppo-peer FOLDER] [--out FOLDER]

TRL dropped PPO after 1.12, so the PPO rows need `pip install --no-deps --target FOLDER trl==1.12.0`. The verified
rows for a GPU need Liger, and `minisgl` with FlashInfer on the path.
"""

import argparse
import dataclasses
import importlib
import itertools
import json
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tools import ROOT
from tools.benchmarks import model_shapes
from tools.benchmarks.step.workloads import CPU, GOOD_SENTIMENT, GPU, WORDS, WORKLOADS, Workload

# Without these, glibc costs the peer much of its time in page faults.
PEER_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184"}


def run_here(task: dict[str, Any]) -> dict[str, Any]:
    import torch

    work = Workload(**task["work"])
    steps = task["steps"]
    with tempfile.TemporaryDirectory() as scratch:
        path = work.model
        words = WORDS
        if work.model in model_shapes.SHAPES:
            path = str(model_shapes.write_config(Path(scratch), work.model))
            words = list(map(str, range(1, 200)))
            model_shapes.write_tokenizer(Path(scratch), work.model)
            if not work.draws_own_weights:
                model_shapes.write_weights(Path(scratch), task["seed"])
        rows = work.rows(steps, words)
        if work.is_sentiment:
            rows = [{"prompt": line} for line in (ROOT / "mpt/recipes/sentiment_train.txt").read_text().splitlines()]
        side = importlib.import_module(f"tools.benchmarks.step.with_{task['side']}")
        result = side.run(work, path, rows, steps, task["seed"], task["settings"])
    on_gpu = torch.cuda.is_available()
    peak = torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return result | {"peak_gib": peak / 2**30}


def measure(side: str, work: Workload, options: argparse.Namespace, settings: list[str]) -> dict[str, Any]:
    """The first step warms up. The time of a step is the median of the others."""
    environment = os.environ | (PEER_ALLOCATOR if side == "trl" and not settings else {})
    if side == "trl" and work.job == "ppo" and options.ppo_peer:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, (options.ppo_peer, os.environ.get("PYTHONPATH"))))
    task = {"side": side, "work": dataclasses.asdict(work), "steps": options.steps + 1, "seed": options.seed}
    start = time.time()
    command = [sys.executable, "-m", "tools.benchmarks.step", "--task", json.dumps(task | {"settings": settings})]
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    if child.returncode:
        return {"error": (child.stderr.strip().splitlines() or [f"exit code {child.returncode}"])[-1]}
    result = json.loads(child.stdout.splitlines()[-1])
    marks = result.pop("marks")
    seconds = [after - before for before, after in itertools.pairwise(marks)]
    if work.has_reached_goal(result["rewards"]):
        result |= {"steps_to_goal": len(seconds), "seconds_to_goal": sum(seconds)}
    if work.is_verified:
        result["token_seconds"] = sum(seconds[1:]) / sum(result["tokens"][1:])
    return result | {"start_seconds": marks[0] - start, "seconds": seconds, "step": statistics.median(seconds[1:])}


def cost(result: dict[str, Any]) -> float:
    """Seconds per step, or per sampled token where the sides' lengths can differ."""
    return result.get("token_seconds", result.get("step", math.inf))


def search(side: str, work: Workload, options: argparse.Namespace, settings: list[str]) -> dict[str, Any]:
    """Tries the side's settings one after another, each with the best of those before it."""
    best = measure(side, work, options, settings)
    tried = {}
    choices = work.peer_choices(side)
    for name, values in choices.items():
        tried[f"{name}={getattr(work, name)}"] = best.get("error") or f"{cost(best):.4g} s"
        for candidate in [dataclasses.replace(work, **{name: each}) for each in values if each != getattr(work, name)]:
            result = measure(side, candidate, options, settings)
            tried[f"{name}={getattr(candidate, name)}"] = result.get("error") or f"{cost(result):.4g} s"
            if cost(result) < cost(best):
                best, work = result, candidate
    return best | {"tried": tried}


def peer_cost(work: Workload, results: dict[str, dict[str, Any]]) -> float:
    """Infinite unless every part of the peer has run. Moving weights between two parts is free."""
    return sum(cost(results.get(side, {})) for side in work.sides if side != "mpt")


def has_both_sides(results: dict[str, dict[str, Any]]) -> bool:
    return all("step" in results.get(side, ()) for side in ("mpt", "trl"))


def report(name: str, work: Workload, results: dict[str, dict[str, Any]]) -> None:
    print(f"{name}:")
    for side, result in results.items():
        if "error" in result:
            print(f"  {side:9} failed: {result['error']}")
            continue
        timed = result["seconds"][1:]
        facts = [f"{result['step']:6.2f} s per step ({min(timed):.2f} to {max(timed):.2f})"]
        facts += [f"start {result['start_seconds']:.1f} s", f"peak {result['peak_gib']:.2f} GiB"]
        if "token_seconds" in result:
            facts.append(f"{1 / result['token_seconds']:.1f} sampled tokens/s")
        if floor := result.get("floor_seconds"):
            facts.append(f"{result['step'] / floor:.2f}x the FLOP floor of {floor:.2f} s")
        if "steps_to_goal" in result:
            facts.append(
                f"reward {GOOD_SENTIMENT} after {result['steps_to_goal']} steps, {result['seconds_to_goal']:.1f} s"
            )
        print(f"  {side:9}", ", ".join(facts))
        if phases := result.get("phases", [])[1:]:
            medians = {phase: statistics.median(step[phase] for step in phases) for phase in phases[0]}
            shown = [f"{phase} {median:.2f}" for phase, median in medians.items() if phase != "step" and median > 0.005]
            print(" " * 11, ", ".join(shown))
        if tried := result.get("tried"):
            print(" " * 11, "tried", "; ".join(f"{setting}: {outcome}" for setting, outcome in tried.items()))
    if "step" in results.get("mpt", ()) and "step" in results.get("minisgl", ()):
        ours = results["mpt"]
        generation = sum(step["generate"] for step in ours["phases"][1:]) / sum(ours["tokens"][1:])
        print(f"  generation alone is {cost(results['minisgl']) / generation:.2f}x mini-sglang")
    if has_both_sides(results) and math.isfinite(ratio := peer_cost(work, results) / cost(results["mpt"])):
        peer = f"TRL {results['trl']['version']}" + (" with mini-sglang" if "minisgl" in work.sides else "")
        print(f"  {ratio:.2f}x {peer}; the target of {work.target}x is", "met" if ratio >= work.target else "MISSED")
    sys.stdout.flush()


def plot(everything: dict[str, dict[str, dict[str, Any]]], path: Path) -> None:
    from matplotlib.figure import Figure

    names = [name for name, results in everything.items() if has_both_sides(results) and "minisgl" not in results]
    ours = [everything[name]["mpt"]["step"] for name in names]
    theirs = [everything[name]["trl"]["step"] for name in names]
    figure = Figure(figsize=(7, 1.2 + 0.45 * len(names)), layout="constrained")
    axes = figure.subplots()
    axes.barh([row + 0.2 for row in range(len(names))], theirs, 0.4, label="TRL", color="#9aa0a6")
    bars = axes.barh([row - 0.2 for row in range(len(names))], ours, 0.4, label="mpt", color="#1a66cc")
    axes.bar_label(bars, [f"{peer / own:.1f}x" for own, peer in zip(ours, theirs, strict=True)], padding=3)
    axes.set(yticks=range(len(names)), yticklabels=names, xlabel="seconds per step", ylim=(len(names) - 0.5, -0.5))
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m tools.benchmarks.step",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; or cpu, or gpu")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that warms up")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sides", help="of mpt, minisgl, trl and autocast, which is TRL with fp32 weights")
    parser.add_argument("--search", action="store_true", help="tries other settings for the peers, and keeps the best")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a key for mpt")
    parser.add_argument("--change", type=json.loads, default={}, help='workload fields, as in {"prompts": 20}')
    parser.add_argument("--ppo-peer", help="a folder that holds TRL 1.12")
    parser.add_argument("--out", type=Path, help="a folder for steps.json and steps.png")
    parser.add_argument("--task", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.task:
        print(json.dumps(run_here(options.task)))
        return 0
    sides = {
        "mpt": ("mpt", options.set),
        "minisgl": ("minisgl", []),
        "trl": ("trl", []),
        "autocast": ("trl", ["autocast"]),
    }
    everything = {}
    suites = {"cpu": CPU, "gpu": GPU}
    names = [name for word in options.names or ["cpu"] for name in suites.get(word, [word])]
    for name in names:
        work = dataclasses.replace(WORKLOADS[name], **options.change)
        everything[name] = {}
        for side in options.sides.split(",") if options.sides else work.sides:
            library, settings = sides[side]
            everything[name][side] = (search if options.search else measure)(library, work, options, settings)
        report(name, work, everything[name])
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "steps.json").write_text(json.dumps(everything, indent=1))
        if any(map(has_both_sides, everything.values())):
            plot(everything, options.out / "steps.png")
    has_failed = any("error" in result for results in everything.values() for result in results.values())
    return 1 if has_failed else 0


if __name__ == "__main__":
    sys.exit(main())
