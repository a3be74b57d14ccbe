"""Times what slow reward functions add to a step: python -m tools.benchmarks.rewards [--toy]

Each sample's unit tests are a subprocess that takes 0.2 s. The target is under 1 s beyond generation with 8 workers.
"""

import argparse
import asyncio
import contextlib
import io
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from mpt import GRPOConfig, GRPOTrainer, load_config
from tests.tiny import PROMPTS, save_model

TARGET_SECONDS = 1.0


class Case(NamedTuple):
    name: str
    function: Callable[..., Any]
    groups: int
    size: int
    workers: int = 0
    per_sample: bool = False
    has_target: bool = False


def cases(seconds: float, workers: int) -> list[Case]:
    """The functions are local, so that they reach the workers by value."""

    def compute_score(solution_str: str) -> float:
        subprocess.run(["sleep", str(seconds)], check=True)
        return len(solution_str)

    def unit_tests(completions: list[str]) -> list[float]:
        return [compute_score(text) for text in completions]

    async def remote_tests(completions: list[str]) -> list[float]:
        return await asyncio.gather(*(asyncio.sleep(seconds, len(text)) for text in completions))

    return [
        Case("main thread", unit_tests, 4, 8),
        Case("whole groups", unit_tests, 4, 8, workers),
        Case("whole groups", unit_tests, 8, 4, workers, has_target=True),
        Case("reward.per_sample", unit_tests, 4, 8, workers, per_sample=True, has_target=True),
        Case("verl's form", compute_score, 4, 8, workers, has_target=True),
        Case("async", remote_tests, 4, 8),
    ]


def measure(case: Case, model: str, steps: int) -> dict[str, float]:
    """The median seconds of a step and of its phases."""
    settings = {
        "model.path": model,
        "rollout.prompts_per_step": case.groups,
        "rollout.samples_per_prompt": case.size,
        "rollout.max_new_tokens": 48,
        "reward.workers": case.workers,
        "reward.per_sample": case.per_sample,
    }
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        trainer = GRPOTrainer(load_config(None, settings, GRPOConfig), prompts=PROMPTS, reward_fn=case.function)
        with contextlib.closing(trainer):
            rows = [trainer.train_step() for _ in range(steps)]
    phases = ("step", "generate", "reward")
    return {phase: statistics.median(row[f"time/{phase}"] for row in rows) for phase in phases}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="only checks that the benchmark runs")
    is_toy = parser.parse_args().toy
    seconds, workers, steps = (0.005, 2, 1) if is_toy else (0.2, 8, 3)
    print("| Function | Groups | Workers | Step | Generation | Beyond generation | Target |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(Path(folder, "model"))
        for case in cases(seconds, workers):
            times = measure(case, model, steps)
            verdict = ""
            if case.has_target and not is_toy:
                verdict = "met" if times["reward"] < TARGET_SECONDS else "missed"
            cells = [case.name, f"{case.groups} x {case.size}", str(case.workers)]
            cells += [*(f"{value:.2f} s" for value in times.values()), verdict]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
