"""Runs one rank of a job through mpt's own code: a start, two steps, a save, the export and a resume."""

import contextlib
import gc
import io
import json
import os
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from mpt import GRPOTrainer, SFTTrainer, load_config
from mpt.checkpoint.rollout_log import REPLICAS_PER_WRITER
from mpt.checkpoint.saving import Saver
from mpt.config.rl import GRPOConfig
from mpt.config.supervised import SFTConfig
from mpt.data.schedule import Lengths, Schedule
from mpt.models import export
from mpt.parallel import relay, tensor_file, weights
from mpt.parallel.axis import Axis
from mpt.training import run
from tests.tiny import save_model
from tools.benchmarks.scale.meter import Meter
from tools.benchmarks.scale.network import FakeGroup, FakeStore
from tools.benchmarks.scale.peers import PROMPTS_PER_REPLICA, TP, Peers, Recorded, rendezvous

GROUP_SIZE = 4
SAMPLES_PER_REPLICA = PROMPTS_PER_REPLICA * GROUP_SIZE
ROWS = 512
EXPORTED_FILE_BYTES = 100_000
"""The tiny model is then exported as several files, like a large one."""

Counts = dict[str, Counter[str]]
"""By phase, and by what is counted."""


def alternating(completions: Sequence[str], **_: Any) -> list[float]:
    return [index % 2 for index in range(len(completions))]


def simulate(folder: Path, jobs: Sequence[str], sizes: Sequence[int]) -> dict[tuple[str, int, str], Counts]:
    """By job, number of ranks, and "first" or "other". The other rank publishes the rollout log."""
    torch.set_num_threads(1)
    meter = Meter(folder)
    save_model(folder / "model", num_hidden_layers=2, hidden_size=64, intermediate_size=256)
    rows = (json.dumps({"prompt": f"number {row:04}", "completion": " is a number"}) + "\n" for row in range(ROWS))
    (folder / "rows.jsonl").write_text("".join(rows))
    found = {}
    for job in jobs:
        # This fills the token cache, and imports what the job needs.
        _run_rank(meter, job, 0, 2 * TP, folder / f"{job} warm-up", deque())
        for size in sizes:
            recorded: Recorded = deque()
            for name, rank in (("first", 0), ("other", min(size, TP * REPLICAS_PER_WRITER) - TP)):
                found[job, size, name] = _run_rank(meter, job, rank, size, folder / f"{job} {size}", recorded)
            assert not recorded, "The two ranks made different collectives."
    # Triton would report its frozen objects as leaks when Python exits.
    gc.unfreeze()
    return found


def _run_rank(meter: Meter, job: str, rank: int, size: int, output: Path, recorded: Recorded) -> Counts:
    # Otherwise a collection that walks all imports and earlier runs adds its time to whichever phase it falls in.
    gc.freeze()
    peers = Peers(meter, rank, size, output, output.with_name("model"), recorded)
    with _joined(peers), contextlib.redirect_stdout(io.StringIO()):
        meter.begin("start")
        trainer = _make_trainer(job, size // TP, output)
        with (
            _before(trainer, "train_step", lambda: meter.begin("step") if trainer.step else None),
            _before(Saver, "save", lambda *_, **__: meter.begin("save")),
            _before(run, "write_final_model", lambda *_: meter.begin("export")),
        ):
            trainer.train()
        meter.begin(None)
        trainer.close()
    with _joined(peers), contextlib.redirect_stdout(io.StringIO()):
        meter.begin("resume")
        trainer = _make_trainer(job, size // TP, output)
        assert trainer.train() == [] and trainer.step == 2
        meter.begin(None)
        trainer.close()
    return meter.take()


def _make_trainer(job: str, replicas: int, output: Path) -> Any:
    """The model stays the same, and each replica gets the same number of samples."""
    rows = str(output.with_name("rows.jsonl"))
    keys = {"model.path": str(output.with_name("model")), "data.train": rows, "output": str(output)}
    common = keys | {"parallel.tp": TP, "train.steps": 2, "train.precision": "fp32"}
    if job == "sft":
        sft = {"train.batch_size": SAMPLES_PER_REPLICA * replicas, "data.eval": rows, "eval.batches": 1}
        return SFTTrainer(load_config(None, common | sft, SFTConfig))
    grpo = {
        "rollout.prompts_per_step": PROMPTS_PER_REPLICA * replicas,
        "rollout.samples_per_prompt": GROUP_SIZE,
        "rollout.max_new_tokens": 8,
        "rollout.ignore_eos": True,
        "rollout.top_p": 0.9,
        "algorithm.minibatches": 2,
        "algorithm.kl_coef": 0.01,
    }
    return GRPOTrainer(load_config(None, common | grpo, GRPOConfig), reward_fn=alternating)


@contextlib.contextmanager
def _joined(peers: Peers) -> Iterator[None]:
    """Inside, this process is the rank of `peers` in a torchrun job whose nodes hold one replica each."""
    meter = peers.meter
    FakeGroup.meter = meter
    FakeGroup.store = FakeStore(meter, peers.after_add)
    environment = {
        "WORLD_SIZE": peers.size,
        "RANK": peers.rank,
        "GROUP_RANK": peers.rank // TP,
        "MPT_CACHE_DIR": peers.output.with_name("cache"),
    }
    real_prefixed, real_plan, real_largest = dist.PrefixStore, Schedule.plan, Axis.largest

    def connect(*_: Any, **__: Any) -> Iterator[Any]:
        meter.add("sockets")
        yield rendezvous(peers.rank, peers.size)

    def prefixed(prefix: str, store: Any) -> Any:
        return store.prefixed(prefix) if isinstance(store, FakeStore) else real_prefixed(prefix, store)

    def plan(*arguments: Any) -> Schedule:
        peers.schedule = real_plan(*arguments)
        return peers.schedule

    def largest(axis: Axis, numbers: Sequence[int]) -> list[int]:
        """Each rank marks its own samples that have an advantage, and all have one."""
        return [max(real_largest(axis, numbers))] * len(numbers)

    def stage(saver: Saver, folder: Path, *_: Any) -> None:
        peers.staged = folder
        if peers.rank:
            folder.mkdir(exist_ok=True)

    replacements = [
        (torch.cuda, "is_available", lambda: False),
        (distributed_c10d, "ProcessGroupGloo", FakeGroup),
        (dist, "rendezvous", connect),
        (dist, "PrefixStore", prefixed),
        (dist, "all_gather_object", peers.gather_objects),
        (dist, "broadcast_object_list", peers.broadcast_objects),
        (relay, "trade", peers.trade),
        # torch wraps this hook each time that a job starts.
        (sys, "excepthook", sys.excepthook),
        (Axis, "exchange", lambda axis, outgoing: peers.exchange(axis, outgoing)),
        (Axis, "largest", largest),
        (Schedule, "plan", plan),
        (export, "FILE_BYTES", EXPORTED_FILE_BYTES),
    ]
    with contextlib.ExitStack() as held:
        held.enter_context(mock.patch.dict(os.environ, {name: str(value) for name, value in environment.items()}))
        for replacement in replacements:
            held.enter_context(mock.patch.object(*replacement))
        held.enter_context(_before(Lengths, "of", lambda samples: setattr(peers, "samples", samples)))
        held.enter_context(_before(relay, "reduce_to_first", peers.prepare_reduction))
        held.enter_context(_before(Saver, "_describe", stage))
        # Python's audit hook does not see the files that safetensors opens.
        held.enter_context(_before(tensor_file, "safe_open", lambda *_: meter.add("opens")))
        held.enter_context(_before(weights, "save_file", lambda *_: meter.add("opens")))
        try:
            yield
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()


def _before(owner: Any, name: str, notice: Callable[..., None]) -> contextlib.AbstractContextManager:
    """Has `notice` called with the arguments of each call of a function."""
    real = getattr(owner, name)

    def noticed(*arguments: Any, **options: Any) -> Any:
        notice(*arguments, **options)
        return real(*arguments, **options)

    return mock.patch.object(owner, name, noticed)
