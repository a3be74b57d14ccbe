import shutil
import subprocess
import sys
from pathlib import Path

import pytest

USE = """
import sys
sys.path.insert(0, sys.argv[1])
sys.modules["mpt"] = sys.modules["triton"] = None
import torch, mpt_kernels
assert mpt_kernels.__file__.startswith(sys.argv[1])
v = torch.randn(3, 1, 16)
plan = mpt_kernels.AttentionPlan.from_lengths([1, 1, 1], v.device)
torch.testing.assert_close(mpt_kernels.packed_attention(v, v, v, plan), v)
"""


@pytest.mark.slow
def test_the_kernels_install_and_run_alone(tmp_path):
    pytest.importorskip("setuptools", minversion="77")  # The build uses the one at hand, so that it needs no network.
    source, target = shutil.copytree(Path(__file__).parents[2] / "kernels", tmp_path / "source"), tmp_path / "site"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "--target", target, source], check=True)
    modules = [{path.relative_to(root) for path in root.glob("mpt_kernels/**/*.py")} for root in (source, target)]
    assert modules[0] == modules[1] and not (target / "benchmarks").exists()
    subprocess.run([sys.executable, "-c", USE, target], check=True, cwd=tmp_path)
