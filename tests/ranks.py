"""Runs a function on several ranks from plain pytest, with a time limit.

With SHARE_GPU=1, ranks take turns on one GPU. That is slow, but it runs NCCL on a machine that has no second one.
"""

import multiprocessing
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

# Forked ranks skip the imports, which otherwise take most of a test's time.
PRELOADED = ["torch", "torch._dynamo", "transformers"]
# The other imports may start CUDA, which a forked process then cannot use.
if not torch.cuda.device_count():
    PRELOADED.append("tests.preload")
multiprocessing.set_forkserver_preload(PRELOADED)
# NCCL refuses two ranks on one GPU, unless it takes them for two hosts. They then talk over loopback.
ON_FIRST_GPU = 'LOCAL_RANK=0 NCCL_HOSTID="rank$RANK" NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1'


def has_gpus(ranks):
    return torch.cuda.device_count() >= (1 if os.environ.get("SHARE_GPU") else ranks)


def device_of_ranks(ranks):
    """For the one process that ranks are compared with: random weights differ between types of device."""
    return torch.device("cuda", 0) if has_gpus(ranks) else torch.device("cpu")


def run_ranks(world_size, function, *args, timeout=200):
    """Returns each rank's `function(*args)`. Ranks have a GPU each if there are enough, and otherwise use gloo."""
    with tempfile.TemporaryDirectory() as folder:
        job = torch.multiprocessing.start_processes(
            _run_rank, (world_size, folder, function, args), world_size, join=False, start_method="forkserver"
        )
        deadline = time.monotonic() + timeout
        try:
            while not job.join(timeout=1, grace_period=0):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{function.__name__} did not end within {timeout} s")
        finally:
            for process in job.processes:
                process.kill()
        return [torch.load(Path(folder, f"{rank}.pt"), "cpu", weights_only=False) for rank in range(world_size)]


def rank_device():
    """The device of a rank that `run_ranks` started."""
    return torch.device("cuda", torch.cuda.current_device()) if "nccl" in dist.get_backend() else torch.device("cpu")


def _run_rank(rank, world_size, folder, function, args):
    torch.set_num_threads(1)
    # With more ranks than cores, gloo's threads otherwise preempt a sender and spin on the lock that it holds.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size), GLOO_SOCKET_IFNAME="lo")
    if use_gpus := has_gpus(world_size):
        if torch.cuda.device_count() < world_size:
            os.environ.update(each.split("=") for each in shlex.split(ON_FIRST_GPU.replace("$RANK", str(rank))))
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    backend = "cpu:gloo,cuda:nccl" if use_gpus else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=world_size)
    torch.save(function(*args), Path(folder, f"{rank}.pt"))
    dist.barrier()
    dist.destroy_process_group()


def torchrun(processes, *arguments, timeout=200):
    """Runs `torchrun ... arguments` on loopback, on the CPU unless each process can have a GPU."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    if not has_gpus(processes):
        environment["CUDA_VISIBLE_DEVICES"] = ""
    elif torch.cuda.device_count() < processes:
        arguments = ("--no-python", "sh", "-c", f'{ON_FIRST_GPU} exec "$0" "$@"', sys.executable, *arguments)
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launcher, *rendezvous, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[1], **pipes) as job:
        try:
            return subprocess.CompletedProcess(
                command, stdout=job.communicate(timeout=timeout)[0], returncode=job.wait()
            )
        finally:
            job.terminate()  # torchrun then stops its workers, which a kill would orphan.
