import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "kernels" / "benchmarks"

FAULTY = """
import torch
from harness import Case, Unavailable

def absent():
    raise Unavailable("no such card")

def cases(settings):
    ones = torch.ones(1 << 18, device=settings.device)
    contenders = {"wrong": lambda: ones.neg, "broken": lambda: 1 / 0, "absent": absent, "right": lambda: ones.clone}
    yield Case("copy", contenders, expected=lambda: ones, tolerance=0.1)
"""


def run(folder, out):
    process = subprocess.run([sys.executable, folder, "--toy", "--out", out], capture_output=True, text=True)
    assert (out / "results.json").exists(), process.stderr
    return process, json.loads((out / "results.json").read_text())["results"]


@pytest.mark.slow
def test_every_benchmark_runs_at_toy_size(tmp_path):
    process, results = run(BENCHMARKS, tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr
    assert {row["case"] for row in results if row["status"] == "ok"} == {row["case"] for row in results}
    assert (tmp_path / "results.png").stat().st_size > 0


@pytest.mark.slow
def test_a_failure_spoils_the_exit_code_but_not_the_rest(tmp_path):
    folder = shutil.copytree(BENCHMARKS, tmp_path / "benchmarks", ignore=shutil.ignore_patterns("bench_*"))
    (folder / "bench_faulty.py").write_text(FAULTY)
    process, results = run(folder, tmp_path)
    assert process.returncode == 1
    assert [row["status"] for row in results] == ["failed", "failed", "unavailable", "ok"]
    assert results[2]["reason"] == "no such card" and results[3]["peak_mib"] == 1


@pytest.mark.slow
def test_the_search_for_skinny_tilings_runs_at_toy_size():
    command = [sys.executable, BENCHMARKS / "tune_skinny.py", "--toy", "--ranks", "2"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.endswith("of 4 problems. 0 tilings failed.\n")
