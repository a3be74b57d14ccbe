"""Runs a function on several ranks from plain pytest, with a time limit."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

# Forked ranks skip the imports, which otherwise take most of a test's time.
multiprocessing.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.pipelining", "transformers"])


def run_ranks(world_size, function, *args, timeout=200):
    """Returns each rank's `function(*args)`. Ranks have a GPU each if there are enough, and otherwise use gloo."""
    with tempfile.TemporaryDirectory() as folder:
        job = torch.multiprocessing.start_processes(
            _run_rank, (world_size, folder, function, args), world_size, join=False, start_method="forkserver"
        )
        deadline = time.monotonic() + timeout
        while not job.join(timeout=1, grace_period=0):
            if time.monotonic() > deadline:
                for process in job.processes:
                    process.kill()
                raise TimeoutError(f"{function.__name__} did not end within {timeout} s")
        return [torch.load(Path(folder, f"{rank}.pt"), "cpu", weights_only=False) for rank in range(world_size)]


def rank_device():
    """The device of a rank that `run_ranks` started."""
    return torch.device("cuda", dist.get_rank()) if "nccl" in dist.get_backend() else torch.device("cpu")


def _run_rank(rank, world_size, folder, function, args):
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size), GLOO_SOCKET_IFNAME="lo")
    use_gpus = torch.cuda.device_count() >= world_size
    if use_gpus:
        torch.cuda.set_device(rank)
    backend = "cpu:gloo,cuda:nccl" if use_gpus else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=world_size)
    torch.save(function(*args), Path(folder, f"{rank}.pt"))
    dist.barrier()
    dist.destroy_process_group()


def torchrun(processes, *arguments, timeout=200):
    """Runs `torchrun ... arguments` on loopback, on the CPU unless each process can have a GPU."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    if torch.cuda.device_count() < processes:
        environment["CUDA_VISIBLE_DEVICES"] = ""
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
