"""Times writing the report of a long run, and using its page in Chromium. The run's files are made up."""

import argparse
import json
import random
import shutil
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from mpt.cli.commands.report import DEFAULT_MEGABYTES
from mpt.reporting.report.page import write_page
from mpt.reporting.report.runs import read_runs
from mpt.reporting.report.selection import StepChoice

METRICS = 60
GROUP_SIZE = 8
WORDS = ("so", "the", "sum", "is", "then", "we", "check", "that", "x", "equals", "42")


def write_run(folder, steps, prompts, tokens):
    """Every step's rollouts are links to one file, which saves the disk and nothing else."""
    rng = random.Random(0)
    names = ["reward/mean", "time/step", "time/generate", *(f"actor/metric_{index}" for index in range(METRICS - 3))]
    (folder / "rollouts").mkdir(parents=True)
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(1, steps + 1):
            print(json.dumps({"step": step} | {name: rng.random() for name in names}), file=file)
    first = folder / "rollouts" / "step_1.jsonl"
    with first.open("w") as file:
        for index in range(prompts * GROUP_SIZE):
            group = index // GROUP_SIZE
            row = {"prompt": f"Question {group}", "completion": " ".join(rng.choices(WORDS, k=tokens)), "group": group}
            row |= {"completion_ids": [12345] * tokens, "logprobs": [-rng.random() for _ in range(tokens)]}
            print(json.dumps(row | {"reward": rng.random(), "finish_reason": "stop"}), file=file)
    for step in range(2, steps + 1):
        first.with_name(f"step_{step}.jsonl").symlink_to(first)


def timed(label, action):
    start = time.perf_counter()
    action()
    print(f"{label}: {time.perf_counter() - start:.2f} s")


def use_page(page, path):
    def open_curves():
        page.goto(path.as_uri())
        page.wait_for_selector(".trace", state="attached")

    def open_samples():
        page.click("nav >> text=Samples")
        page.wait_for_selector(".answer")

    def search():
        page.fill("#search", "a text that no sample has")
        page.wait_for_selector("text=No sample matches")

    timed("opening the page, until its first curve", open_curves)
    timed("opening the samples", open_samples)
    timed("searching all samples", search)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--prompts", type=int, default=64, help=f"in a step, with {GROUP_SIZE} samples each")
    parser.add_argument("--tokens", type=int, default=1000, help="in a sample")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as driver:
        run, path = Path(scratch, "run"), Path(scratch, "report.html")
        write_run(run, options.steps, options.prompts, options.tokens)
        timed("writing the page", lambda: write_page(read_runs([run]), path, StepChoice(), DEFAULT_MEGABYTES))
        print(f"its size: {path.stat().st_size / 1e6:.1f} MB")
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        use_page(browser.new_page(offline=True), path)
        browser.close()


if __name__ == "__main__":
    main()
