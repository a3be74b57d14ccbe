"""The Slurm script, the Kubernetes Job and the Dockerfile, as far as they run without their systems."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[1]


def srun_arguments(folder, **variables):
    """What slurm.sh passes to srun, when it starts in `folder`."""
    programs = folder / "bin"
    programs.mkdir()
    for name, body in {"srun": 'printf "%s\\n" "$@"', "scontrol": "echo node0; echo node1"}.items():
        (programs / name).write_text(f"#!/bin/sh\n{body}\n")
        (programs / name).chmod(0o755)
    slurm = {"JOB_NODELIST": "node[0-1]", "JOB_NUM_NODES": "2", "JOB_ID": "12345", "CPUS_ON_NODE": "8"}
    environment = {f"SLURM_{name}": value for name, value in slurm.items()} | variables
    environment["PATH"] = f"{programs}{os.pathsep}{os.environ['PATH']}"
    command = ["bash", ROOT / "tools/cluster/slurm.sh", "ppo", "my run.yaml"]
    return subprocess.check_output(command, env=environment, cwd=folder, text=True).splitlines()


def test_slurm_starts_torchrun_on_each_node(tmp_path):
    arguments = srun_arguments(tmp_path)
    assert {"--nnodes=2", "--rdzv-endpoint=node0:22345"} < set(arguments)
    assert arguments[-4:] == ["-m", "mpt", "ppo", "my run.yaml"]
    assert not any(each.startswith("--container") for each in arguments)


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        ("mpt.sqsh", "{folder}/mpt.sqsh"),
        ("./mpt.sqsh", "{folder}/mpt.sqsh"),
        ("local.img", "{folder}/local.img"),
        ("/images/mpt.sqsh", "/images/mpt.sqsh"),
        ("registry.example.com#mpt:latest", "registry.example.com#mpt:latest"),
    ],
)
def test_pyxis_gets_a_file_as_a_path(image, expected, tmp_path):
    (tmp_path / "local.img").touch()
    assert f"--container-image={expected.format(folder=tmp_path)}" in srun_arguments(tmp_path, IMAGE=image)


@pytest.mark.parametrize(
    ("mounts", "expected"),
    [
        ("", "{folder}:{folder}"),
        ("/shared:/shared,/data:/data:ro", "/shared:/shared,/data:/data:ro,{folder}:{folder}"),
        ("/data:{folder}/data", "/data:{folder}/data,{folder}:{folder}"),
        ("/other:{folder}", "/other:{folder}"),
    ],
)
def test_the_working_folder_is_always_mounted(mounts, expected, tmp_path):
    arguments = srun_arguments(tmp_path, IMAGE="mpt.sqsh", MOUNTS=mounts.format(folder=tmp_path))
    assert f"--container-mounts={expected.format(folder=tmp_path)}" in arguments
    assert f"--container-workdir={tmp_path}" in arguments


@pytest.fixture
def job():
    return list(yaml.safe_load_all((ROOT / "tools/cluster/kubernetes.yaml").read_text()))[1]["spec"]


def test_an_evicted_pod_does_not_count(job):
    evicted = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
    assert evicted in job["podFailurePolicy"]["rules"]
    # Kubernetes refuses a failure policy without these.
    assert (job["template"]["spec"]["restartPolicy"], job["podReplacementPolicy"]) == ("Never", "Failed")


@pytest.mark.parametrize(("workers", "counts"), [("exit 143", False), ("exit $((RANK ? 1 : 143))", True)])
def test_a_pod_counts_only_if_a_worker_failed(workers, counts, job):
    (container,) = job["template"]["spec"]["containers"]
    (ignored,) = (rule["onExitCodes"] for rule in job["podFailurePolicy"]["rules"] if "onExitCodes" in rule)
    assert (ignored["containerName"], ignored["operator"]) == (container["name"], "In")
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    # Both workers have ended by the time that torchrun first looks.
    options += ["--monitor-interval=1", "--no-python", "sh", "-c", workers]
    pod = subprocess.run([sys.executable, *container["command"][1:3], *options], capture_output=True, text=True)
    assert pod.returncode == (1 if counts else 143), pod.stderr
    assert (pod.returncode not in ignored["values"]) == counts


def test_the_base_images_pins_do_not_bind_pip(tmp_path):
    (tmp_path / "constraint.txt").write_text("numpy==0.1")
    base = os.environ | {"PIP_CONSTRAINT": str(tmp_path / "constraint.txt")}
    before_pip = (ROOT / "Dockerfile").read_text().partition("\nRUN ")[0]
    built = base | dict(re.findall(r'^ENV (\w+)="(.*)"$', before_pip, re.MULTILINE))
    pip = [sys.executable, "-m", "pip", "install", "--dry-run", "--no-index", "--no-deps", "numpy"]
    assert [subprocess.run(pip, env=each, capture_output=True).returncode for each in (base, built)] == [1, 0]
