"""Plays the other ranks' part in the messages and the files of a job.

By default another rank sends what this one does. The exceptions are below: ranks have their own groups of samples,
their own node and their own shards. What the first rank sends is recorded in its run, and replayed in another's.
"""

import json
import math
import os
import pickle
import shutil
import sys
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any

import torch.distributed as dist

from mpt.checkpoint.rollout_log import REPLICAS_PER_WRITER
from mpt.config.parallel import OptimConfig
from mpt.data.flat import flatten
from mpt.data.sample import Sample
from mpt.data.schedule import Lengths, Schedule
from mpt.files.ownership import Facts, file_facts
from mpt.models import fingerprint
from mpt.models.gpt import GPTModel
from mpt.models.pretrained import Pretrained
from mpt.parallel import relay
from mpt.parallel.axis import Axis
from mpt.parallel.layout import Layout
from mpt.parallel.weights import RandomWeights, save_shards
from mpt.training.learner import Learner
from tools.benchmarks.scale.meter import Meter
from tools.benchmarks.scale.network import FakeGroup, FakeStore

TP = 2
PROMPTS_PER_REPLICA = 4

Recorded = deque[bytes]
Locals = Mapping[str, Any]


class Peers:
    def __init__(self, meter: Meter, rank: int, size: int, output: Path, model: Path, recorded: Recorded) -> None:
        self.meter = meter
        self.rank = rank
        self.size = size
        self.output = output
        self.model = model
        self.recorded = recorded
        self.staged = Path()
        """The folder of the checkpoint that is being written."""
        self.samples: Sequence[Sample] = []
        self.schedule: Schedule | None = None
        self._subtree: Callable[[int], Any]
        """In a reduction: what a child sends."""

    def gather_objects(self, items: list[Any], own: Any, group: FakeGroup) -> None:
        with self.meter.paused():
            messages = list(map(pickle.dumps, self._items_of_all(own, group)))
        # torch first gathers the lengths, and then pads every message to the longest.
        group.ring("objects", (8 + max(map(len, messages))) * (group.size() - 1))
        items[:] = map(pickle.loads, messages)

    def broadcast_objects(self, box: list[Any], group: FakeGroup, group_src: int) -> None:
        """Both simulated ranks lead a replica, so the source is this rank or else the job's first."""
        is_source = group_src == group.rank()
        message = pickle.dumps(box[0]) if is_source else self.recorded.popleft()
        if not is_source:
            box[0] = pickle.loads(message)
        elif group.size() > TP:
            self.recorded.append(message)
        group.tree("objects", 8 + len(message), group_src)

    def trade(self, group: FakeGroup, outgoing: Mapping[int, Any], senders: Sequence[int]) -> list[Any]:
        """In an exchange, a rank gets a parcel like each one that it sends."""
        sent = [pickle.dumps(item) for item in outgoing.values()]
        with self.meter.paused():
            received = sent[: len(senders)] if sent else [pickle.dumps(self._subtree(child)) for child in senders]
        group.connect([*outgoing, *senders])
        self.meter.add("objects sent", sum(8 + len(message) for message in sent))
        self.meter.add("objects received", sum(8 + len(message) for message in received))
        return list(map(pickle.loads, received))

    def prepare_reduction(self, group: FakeGroup, own: Any, combine: Callable[[list[Any]], Any]) -> None:
        with self.meter.paused():
            # Copies, since pickle would write an object that occurs many times only once.
            items = [pickle.loads(pickle.dumps(item)) for item in self._items_of_all(own, group)]

        def subtree(child: int) -> Any:
            span = 1
            while child % (span * relay.RADIX) == 0:
                span *= relay.RADIX
            return combine(items[child : child + span])

        self._subtree = subtree

    def exchange(self, axis: Axis, outgoing: Sequence[Any]) -> list[Any]:
        """Sends through the real relay, and returns the samples that the newest schedule gives this rank.

        Of earlier answers, a rank gets as many as it sends.
        """
        if axis.size > relay.RADIX:
            relay.exchange(axis.group, outgoing)  # type: ignore[arg-type]
        elif axis.size > 1:
            others = [rank for rank in range(axis.size) if rank != axis.rank]
            self.trade(axis.group, {rank: outgoing[rank] for rank in others}, others)  # type: ignore[arg-type]
        if axis.size == 1 or _caller().f_code.co_qualname.startswith("AnswerStore."):
            return list(outgoing)
        with self.meter.paused():
            assert self.schedule
            by_sender = defaultdict(list)
            for group in self.schedule.lengths.groups[self.schedule.shares[axis.rank]].tolist():
                by_sender[group // PROMPTS_PER_REPLICA % axis.size].append(group)
            by_sender.pop(axis.rank, None)
            return [self._samples_of(by_sender[rank]) if rank in by_sender else None for rank in range(axis.size)]

    def after_add(self, store: FakeStore, key: str) -> None:
        if key == "reports" and self.rank == 0:
            for rank in range(1, self.size):
                store.keys.set(f"report/{rank}", json.dumps({"files": self._link_shards(rank), "optimizers": {}}))
            store.keys.add(key, self.size - 1)
        elif key.startswith("written/") and self.rank:
            last = self.rank // TP
            others = range(last - last % REPLICAS_PER_WRITER, last)
            for own in list(self.output.glob(f"rollouts/.step_*.jsonl.*.*.{last}.partial")):
                for replica in others:
                    shutil.copyfile(own, own.with_name(own.name.replace(f".{last}.partial", f".{replica}.partial")))
            store.keys.add(key, len(others))
        elif key.startswith(("measured/", "filled/")):
            self._play_other_writers(store, key)

    def _play_other_writers(self, store: FakeStore, key: str) -> None:
        """Their regions of the rollout log are as long as this rank's, and only their last bytes are written."""
        stage, number = key.split("/")
        others = range(1, math.ceil(self.size / TP / REPLICAS_PER_WRITER))
        if stage == "measured":
            for writer in others:
                store.keys.set(f"sizes/{writer}/{number}", store.keys.get(f"sizes/0/{number}").decode())
        else:
            (log,) = self.output.glob(f"rollouts/.step_{number}.jsonl.{number}.partial")
            length = log.stat().st_size
            with log.open("r+b") as file:
                for writer in others:
                    os.pwrite(file.fileno(), b"\n", (writer + 1) * length - 1)
        store.keys.add(key, len(others))

    def _items_of_all(self, own: Any, group: FakeGroup) -> list[Any]:
        """What each rank brings to the collective that this one is in."""
        size, rank = group.size(), group.rank()
        frame = _caller()
        items = [own] * size
        if vary := _BY_CALLER.get(frame.f_code.co_qualname):
            items = [vary(own, Axis(size, peer), rank, frame.f_locals) for peer in range(size)]
        if rank:
            items[0] = pickle.loads(self.recorded.popleft())
        elif size > TP:
            self.recorded.append(pickle.dumps(own))
        return items

    def _samples_of(self, groups: list[int]) -> Any:
        return flatten([replace(self.samples[0], group=group) for group in groups])

    def _link_shards(self, rank: int) -> dict[str, Facts]:
        """Gives the staged checkpoint the files that mpt's optimizer writes on that rank. All jobs share them."""
        role = next(self.staged.glob("*.weight.00000.safetensors")).name.partition(".")[0]
        folder = self.model.with_name(f"shards of {self.size}") / str(rank)
        if not folder.exists():
            folder.mkdir(parents=True)
            layout = Layout(tp=Axis(TP, rank % TP), dp=Axis(self.size // TP, rank // TP), world=Axis(self.size, rank))
            model = GPTModel(Pretrained(self.model).config, layout, weights=RandomWeights())
            for group, shards in Learner("", model, OptimConfig()).tensors().items():
                if shards := list(shards):
                    save_shards(shards, folder / f"{group[1:]}.{rank:05}.safetensors")
        files = {}
        for path in folder.iterdir():
            os.link(path, self.staged / f"{role}.{path.name}")
            files[f"{role}.{path.name}"] = file_facts(path)
        return files


def _caller() -> FrameType:
    """The function of mpt that has called the collective."""
    frames = ((frame, frame.f_globals["__name__"]) for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(frame for frame, module in frames if module.startswith("mpt.") and module != Axis.__module__)


def _node(own: tuple[str, str, str], peer: Axis, rank: int, _: Locals) -> tuple[str, str, str]:
    host, _, work = own
    return host, str(peer.rank // TP), work


def _groups(own: list[int], peer: Axis, rank: int, _: Locals) -> list[int]:
    return [group + (peer.rank - rank) * PROMPTS_PER_REPLICA for group in own]


def _visits(own: dict[int, Any], peer: Axis, rank: int, caller: Locals) -> dict[int, Any]:
    return dict(zip(_groups(list(own), peer, rank, caller), own.values(), strict=True))


def _lengths(own: Lengths, peer: Axis, rank: int, _: Locals) -> Lengths:
    return replace(own, groups=own.groups + (peer.rank - rank) * PROMPTS_PER_REPLICA)


def _evaluation(own: Any, peer: Axis, rank: int, _: Locals) -> Any:
    """In a supervised job, only the first rank brings values."""
    return own if peer.is_first else own._replace(values={})


def _hashes(own: Any, peer: Axis, rank: int, caller: Locals) -> dict[str, str]:
    return {name: fingerprint._hash_tensor(caller["files"], name) for name in caller["by_size"][peer.rank :: peer.size]}


def _headers(own: Any, peer: Axis, rank: int, caller: Locals) -> Any:
    return caller["self"]._own_indexes(peer, caller["pattern"])


_BY_CALLER: dict[str, Callable[[Any, Axis, int, Locals], Any]] = {
    "Node.__init__": _node,
    "RolloutSource.take": _groups,
    "Curriculum.observe": _visits,
    "_StepSamples.__init__": _lengths,
    "EvaluationLog.finish_round": _evaluation,
    "take_fingerprint": _hashes,
    "Checkpoint.share_headers": _headers,
}
"""What a peer sends, for each function in which that differs from what this rank sends."""


def rendezvous(rank: int, size: int) -> tuple[dist.Store, int, int]:
    """A store in which the other ranks have already agreed on the attempt."""
    store = dist.HashStore()
    store.add("mpt/joined1", size - 1)
    store.set("mpt/answer1", "1")
    return store, rank, size
