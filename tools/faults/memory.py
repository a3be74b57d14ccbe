"""Checks that memory is flat over many PPO steps of a tiny model, with evaluations and saves. Linux only.

python -m tools.faults.memory [STEPS]
"""

import argparse
import contextlib
import gc
import io
import os
import sys
import tempfile
from pathlib import Path

import torch

from mpt import PPOTrainer
from tests.resilience.runs import small_settings
from tests.tiny import ppo_config

ALLOWED_GROWTH_MIB = 5


def measure():
    gc.collect()
    objects = gc.get_objects()
    return {
        "resident MiB": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20,
        "CUDA MiB": torch.cuda.memory_allocated() / 2**20,
        "tensors": sum(issubclass(type(each), torch.Tensor) for each in objects),
        "objects": len(objects),
        "open files": len(os.listdir("/proc/self/fd")),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("steps", nargs="?", type=int, default=500)
    steps = parser.parse_args().steps
    if steps < 5:
        parser.error("memory is read five times, so it takes at least 5 steps")
    readings = {}
    every = steps // 5

    class Measured(PPOTrainer):
        def train_step(self):
            metrics = super().train_step()
            if self.step % every == 0:
                readings[self.step] = measure()
            return metrics

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        settings = small_settings(Path(folder)) | {"train.steps": steps, "eval.every": 20, "checkpoint.every": 20}
        Measured(ppo_config(settings), eval_prompts=["a", "b"]).train(keep_rows=False)
    for step, reading in readings.items():
        print(f"step {step}:", ", ".join(f"{value:.1f} {name}".replace(".0 ", " ") for name, value in reading.items()))
    first, *_, last = readings.values()
    grown = [name for name in ("resident MiB", "CUDA MiB") if last[name] > first[name] + ALLOWED_GROWTH_MIB]
    grown += [name for name in ("tensors", "open files") if last[name] > first[name]]
    if grown:
        sys.exit(f"These grew: {', '.join(grown)}")


if __name__ == "__main__":
    main()
