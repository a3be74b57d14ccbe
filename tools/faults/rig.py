"""Starts torchrun jobs to be broken, and network namespaces for them to run in."""

import contextlib
import ctypes
import multiprocessing
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch.distributed.run

from tests.ranks import PRELOADED
from tools import ROOT

WORKER = Path(__file__).with_name("worker.py")
ADDRESSES = ("10.77.0.1", "10.77.0.2")
LOOPBACK = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")


class Torchrun:
    """One node of `mpt ppo`, on the CPU. `prepare` runs in the launcher's process.

    With `forked`, the workers are forks of a process that has the imports behind it, and so start in no time.
    """

    def __init__(self, log, options, arguments, namespace=None, environment=(), prepare=None, forked=True):
        self.log = Path(log)
        launch = self.log, list(options), ["ppo", *map(str, arguments)], namespace, dict(environment), prepare, forked
        multiprocessing.set_forkserver_preload(PRELOADED)
        self.process = multiprocessing.get_context("forkserver").Process(target=_launch, args=launch)
        self.process.start()

    def finish(self, timeout=200):
        """The exit code and all that was printed."""
        self.process.join(timeout)
        if self.process.is_alive():
            self.process.terminate()  # torchrun then stops its workers, which a kill would orphan.
            self.process.join()
            raise TimeoutError(f"The job did not end within {timeout} s:\n{self.log.read_text()}")
        return self.process.exitcode, self.log.read_text()


def one_node(log, ranks, arguments, restarts=0, **options):
    return Torchrun(log, [f"--nproc-per-node={ranks}", f"--max-restarts={restarts}", *LOOPBACK], arguments, **options)


def two_nodes(folder, namespaces, ranks, arguments, **options):
    """`ranks` on each."""
    shared = ["--nnodes=2", f"--nproc-per-node={ranks}", f"--master-addr={ADDRESSES[0]}"]
    return [
        Torchrun(Path(folder, f"node{node}.log"), [*shared, f"--node-rank={node}"], arguments, name, **options)
        for node, name in enumerate(namespaces)
    ]


@contextlib.contextmanager
def linked_namespaces():
    """Two new network namespaces that reach only each other, or None without the privilege to make them."""
    names = [f"mpt-{os.getpid()}-{node}" for node in range(2)]
    with contextlib.ExitStack() as made:
        for name in names:
            if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode:
                yield None
                return
            made.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            for command in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {name} {command}")
        yield names


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def _launch(log, options, arguments, namespace, environment, prepare, forked):
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if namespace:
        with Path("/run/netns", namespace).open() as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
    os.chdir(ROOT)
    interface = "wire" if namespace else "lo"
    os.environ.update(environment, GLOO_SOCKET_IFNAME=interface, OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    if prepare:
        prepare()
    if not forked:
        launcher = [sys.executable, "-m", "torch.distributed.run", *options]
        os.execv(sys.executable, [*launcher, "-m", "tools.faults.worker", *arguments])
    torch.distributed.run.main([*options, "--start-method=fork", "--run-path", str(WORKER), *arguments])
