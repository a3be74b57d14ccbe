"""`mpt doctor` and `tools/gpu_check.py` notice failures and carry on past them."""

import importlib.util
import itertools
import json
import math
import os
import sys
import time

import pytest
from typer.testing import CliRunner

from mpt.cli.main import build_app
from mpt.plugins import load_callable
from mpt.runtime import machine
from mpt_kernels import checks
from tools import ROOT, gpu_check


@pytest.fixture
def doctor(monkeypatch):
    monkeypatch.setattr(machine, "OPTIONAL_LIBRARIES", {})
    return lambda: CliRunner().invoke(build_app(), ["doctor"])


@pytest.mark.slow
def test_doctor_passes_and_says_where_it_checked(doctor, device):
    result = doctor()
    assert result.exit_code == 0, result.output
    assert ("interpreter" in result.output) == (device.type == "cpu")
    assert "Libraries that only some features load" in result.output
    assert result.output.count(" ok ") >= len(checks.CHECKS)


@pytest.mark.parametrize(
    ("function", "spoil"),
    [("swiglu", lambda x: x * 1.05), ("swiglu_backward", lambda x: x * math.nan), ("swiglu", lambda x: 1 / 0)],
    ids=["value", "gradient", "exception"],
)
def test_doctor_fails_on_a_faulty_kernel(doctor, monkeypatch, function, spoil):
    from mpt_kernels.activation import kernel

    sound = getattr(kernel, function)
    monkeypatch.setattr(kernel, function, lambda *arguments: spoil(sound(*arguments)))
    monkeypatch.setattr(checks, "CHECKS", checks.CHECKS[-2:])
    result = doctor()
    assert result.exit_code == 1
    rows = {tuple(line.split()[:2]) for line in result.output.splitlines()}
    assert {("swiglu", "FAILED"), ("bias_gelu", "ok")} <= rows


def test_a_broken_library_is_told_from_an_absent_one(monkeypatch, tmp_path):
    (tmp_path / "needs_driver.py").write_text("raise OSError('no libcuda')")
    (tmp_path / "needs_module.py").write_text("import no_such_extension")
    monkeypatch.syspath_prepend(tmp_path)
    modules = ("needs_driver", "needs_module", "no_such_library.part", "numpy")
    monkeypatch.setattr(machine, "OPTIONAL_LIBRARIES", dict(zip(modules, modules, strict=True)))
    states = list(machine.optional_libraries().values())
    assert [state.split()[0] for state in states] == ["unusable:", "unusable:", "not", "usable,"]
    assert "no libcuda" in states[0]


@pytest.mark.parametrize(("gpus", "toy"), [(0, True), (1, False), (8, False)])
def test_gpu_check_names_only_modules_and_files_that_exist(gpus, toy, tmp_path):
    """Most of these commands run only on a GPU, so nothing else here notices when one goes stale."""
    modules, paths = set(), set()
    for job in itertools.chain(*gpu_check.stages(gpus, toy, tmp_path, tmp_path)):
        for previous, word in itertools.pairwise(["", *map(str, job.arguments)]):
            if previous == "-m" and " " not in word:  # pytest's -m takes an expression instead.
                modules.add(word)
            elif word.startswith("reward.function="):
                assert callable(load_callable(word.partition("=")[2]))
            elif "/" in word and str(tmp_path) not in word:
                paths.add(word.partition("::")[0])
    assert {"tools.benchmarks.decode", "tools.benchmarks.step"} <= modules
    assert "kernels/benchmarks" in paths
    assert [module for module in modules if not importlib.util.find_spec(module)] == []
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_gpu_check_carries_on_past_failures(monkeypatch, tmp_path):
    jobs = [
        gpu_check.Job("crash", ["-c", "raise SystemExit('no luck')"], 60),
        gpu_check.Job("hang", ["-c", "import time; time.sleep(99)"], 0.2),
        gpu_check.Job("nonsense", ["-c", "print('x')"], 60, json.loads),
        gpu_check.Job("sound", ["-c", "import os; print(os.environ['HF_HUB_OFFLINE'])"], 60),
    ]
    monkeypatch.setattr(gpu_check, "stages", lambda *_: [[job] for job in jobs])
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--toy", "--out", str(tmp_path)])
    assert gpu_check.main() == 1
    rows = [line.split() for line in (tmp_path / "table.txt").read_text().splitlines()[1:]]
    assert [row[1] for row in rows] == ["FAILED", "TIMED", "FAILED", "ok"]
    assert rows[0][-1] == "luck" and rows[3][-1] == "1"
    assert gpu_check.run(jobs[3], tmp_path, dict(os.environ), deadline=time.monotonic()).status == "NOT RUN"


@pytest.mark.slow
def test_gpu_check_does_not_call_an_untested_library_ok(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--toy", "--only", "library fp8", "--out", str(tmp_path)])
    assert gpu_check.main() == 0
    (row,) = (tmp_path / "table.txt").read_text().splitlines()[1:]
    assert row.split()[:3] == ["library", "fp8", "skipped"]
    assert row.endswith("needs a CUDA device")


@pytest.mark.parametrize("gpus", range(2, 17))
def test_gpu_check_uses_every_gpu(gpus):
    layouts = gpu_check.parallel_layouts(gpus)
    assert {math.prod(layout) for layout in layouts} == {gpus}
    assert [max(sizes) > 1 for sizes in zip(*layouts, strict=True)] == [gpus % 2 == 0, True, True]
