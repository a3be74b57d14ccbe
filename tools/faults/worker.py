"""`mpt`, as a worker that kills itself with SIGKILL when FAULT_KILLS, a plan with a row for each restart, says so."""

import json
import os
import signal
import threading
import time

import torch

from mpt.cli.main import main
from mpt.training.trainer import Trainer


def is_in(phase, trainer):
    if phase == "save":
        return any(trainer.output.checkpoints.glob(".*.partial"))
    return trainer.stopwatch.phase in {"generation": ("generate",), "update": ("actor", "critic")}[phase]


def kill_when_due(trainer, phase, steps, polls):
    """After `steps` steps of this life, once the phase has been seen `polls` times."""
    while trainer.stopwatch.phase != "generate":
        time.sleep(0.001)
    due = trainer.step + steps
    while polls:
        time.sleep(0.001)
        polls -= trainer.step >= due and is_in(phase, trainer)
    os.write(1, f"SIGKILL to rank {os.environ['RANK']} in {phase} after step {trainer.step}\n".encode())
    os.kill(os.getpid(), signal.SIGKILL)


def arm(rank, *moment):
    train = Trainer.train

    def train_until_killed(trainer, **options):
        threading.Thread(target=kill_when_due, args=(trainer, *moment), daemon=True).start()
        return train(trainer, **options)

    if rank == int(os.environ["RANK"]):
        Trainer.train = train_until_killed


if __name__ == "__main__":
    # A forked worker has its launcher's handler and thread count.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    for row in json.loads(os.environ.get("FAULT_KILLS", "[]"))[int(os.environ["TORCHELASTIC_RESTART_COUNT"]) :][:1]:
        arm(*row)
    try:
        main()
    except SystemExit as ending:
        if ending.code:
            raise
