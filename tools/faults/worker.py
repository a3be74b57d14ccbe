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
    names = {"generation": ("generate",), "ahead": ("ahead",), "update": ("actor", "critic")}
    return trainer.stopwatch.phase in names[phase]


def kill_when_due(trainer, phase, steps, polls):
    """Kills this process once it has run `steps` steps, and has then been seen in the phase `polls` times."""
    while trainer.stopwatch.phase != "generate":
        time.sleep(0.001)
    due = trainer.step + steps
    while polls:
        time.sleep(0.001)
        if trainer.step >= due and is_in(phase, trainer):
            polls -= 1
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
    plan = json.loads(os.environ.get("FAULT_KILLS", "[]"))
    restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    if restarts < len(plan):
        arm(*plan[restarts])
    try:
        main()
    except SystemExit as ending:
        if ending.code:
            raise
