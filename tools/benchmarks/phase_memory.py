"""Measures one rank's peak of allocated memory in each phase of PPO on a CPU: python -m tools.benchmarks.phase_memory

The figures are glibc's count of bytes in use after each torch op, less those before the trainer was made.
"""

import argparse
import contextlib
import ctypes
import gc
import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from mpt import Layout, PPOTrainer
from mpt.config.rl import PPOConfig
from mpt.parallel import buckets
from tests.ranks import run_ranks
from tests.tiny import ppo_config, ppo_settings

SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 8}
# A large model has dozens of buckets, so this small one gets as many.
BUCKET_ELEMENTS = 1 << 18
PHASES = ("load", "resume", "generate", "reward", "forward", "actor", "critic")
CASES: dict[str, dict[str, Any]] = {"full": {}, "LoRA": {"lora.rank": 8, "critic.path": None, "reward.model": None}}


class MallocInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    ]


class PeakByPhase(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._malloc_info = ctypes.CDLL(None).mallinfo2
        self._malloc_info.restype = MallocInfo
        self._start = self._in_use()
        self.phase: Callable[[], str] = lambda: "load"
        self.peaks: dict[str, int] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if not op.is_view:
            phase = self.phase()
            self.peaks[phase] = max(self.peaks.get(phase, 0), self._in_use() - self._start)
        return result

    def _in_use(self) -> int:
        info = self._malloc_info()
        return info.uordblks + info.hblkhd


def measure(config: PPOConfig, layout: Layout) -> dict[str, int]:
    gc.collect()
    checkpoint = Path(str(config.output), "checkpoint")
    with PeakByPhase() as meter:
        trainer = PPOTrainer(config, layout=layout)
        meter.phase = lambda: trainer.stopwatch.phase
        trainer.train_step()
        trainer.save_checkpoint(checkpoint)
        meter.phase = lambda: "resume"
        trainer.load_checkpoint(checkpoint, is_resume=True)
    trainer.close()
    return meter.peaks


def measure_all(configs: list[PPOConfig]) -> list[dict[str, int]]:
    buckets.BUCKET_ELEMENTS = BUCKET_ELEMENTS
    layout = Layout.create(device=Layout().device)
    with contextlib.redirect_stdout(io.StringIO()):
        return [measure(config, layout) for config in configs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dp", type=int, default=4)
    ranks = parser.parse_args().dp
    with tempfile.TemporaryDirectory() as scratch:
        common = {"reference.path": None, "train.precision": "bf16", "rollout.max_new_tokens": 2}
        common |= {"rollout.prompts_per_step": ranks, "algorithm.epochs": 1, "algorithm.minibatches": 1}
        tiny, large = ppo_settings(Path(scratch, "tiny")), ppo_settings(Path(scratch, "large"), **SIZES)
        # The first run imports and caches what the others would count.
        runs = [(tiny, {}), *((large, keys) for keys in CASES.values())]
        configs = [ppo_config(run | common | {"reward.model": run["critic.path"]} | keys) for run, keys in runs]
        results = run_ranks(ranks, measure_all, configs, timeout=500)[-1][1:]
    print(f"Peak MiB of one rank at DP {ranks}\n{'':6}" + "".join(f"{phase:>10}" for phase in PHASES))
    for name, peaks in zip(CASES, results, strict=True):
        cells = (f"{peaks[phase] / 2**20:.0f}" if phase in peaks else "-" for phase in PHASES)
        print(f"{name:6}" + "".join(f"{cell:>10}" for cell in cells))


if __name__ == "__main__":
    main()
