"""A run's work when every sample has its full length, and the ranks that share it."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mpt.checkpoint.model_source import open_model
from mpt.config.rl import CriticConfig, RLConfig
from mpt.config.supervised import DPOConfig, PretrainConfig, RewardModelConfig
from mpt.data.schedule import Lengths
from mpt.errors import require
from mpt.models.dtypes import DTYPES
from mpt.models.scoring import plan_schedule
from mpt.parallel.axis import Axis
from mpt.parallel.layout import Layout, check_groups_divide

ASSUMED_TOKENS = 512


class _AbsentPeers(Axis):
    def start_gather(self, part: Tensor, out: Tensor | None = None) -> Any:
        done = torch.futures.Future[None]()
        done.set_result(None)
        return out, done


class Grid(NamedTuple):
    tp: int = 1
    pp: int = 1
    dp: int = 1
    virtual_stages: int = 1
    ep: int = 1
    cp: int = 1

    def layout(self, stage: int = 0) -> Layout:
        """The layout of a stage's first rank, on the meta device. The other ranks hold tensors of the same sizes."""
        axes = Axis(self.tp), Axis(self.pp, stage), _AbsentPeers(self.dp)
        return Layout(
            torch.device("meta"),
            *axes,
            virtual_stages=self.virtual_stages,
            ep=Axis(self.ep),
            across_ep=_AbsentPeers(self.dp // self.ep),
            tp_and_ep=Axis(self.tp * self.ep),
            cp=Axis(self.cp),
        )


@dataclass(frozen=True)
class Pass:
    """The micro-batches of the busiest replica."""

    count: int
    filled: int
    """The number of micro-batches that are not empty."""
    rows: int
    """The rows of the longest micro-batch."""
    scored: int
    """How many of those rows reach the head."""

    def on_one_rank(self, cp: int) -> "Pass":
        """The share of the CP rank that has the most scored rows."""
        rows = math.ceil(self.rows / cp)
        return self if cp == 1 else replace(self, rows=rows, scored=min(self.scored, rows))

    def bubble(self, grid: Grid) -> float:
        """The share of an update in which a stage waits, if all chunks cost the same."""
        return 1 - self.filled / (self.count + (grid.pp - 1) / grid.virtual_stages)


class Job:
    """`tokens` is the length of a prompt in RL, and otherwise that of an example."""

    def __init__(self, config: Any, tokens: int | None = None) -> None:
        require(config.model.path, "Set model.path to a hub id or a folder with a config.json, or name a recipe.")
        self.config, self.is_rl = config, isinstance(config, RLConfig)
        self.origin = functools.cache(functools.partial(open_model, ranks=None))
        self.model = self.origin(config.model.path).config
        self.dtype = DTYPES.get(config.train.precision, torch.bfloat16)
        self.critic: CriticConfig | None = getattr(config, "critic", None)
        self.new_tokens = config.rollout.max_new_tokens if self.is_rl else 0
        room = self.model.max_positions - self.new_tokens
        self.tokens = tokens or min(room, _configured_tokens(config, room))
        require(
            0 < self.tokens <= room,
            f"Samples do not fit the model's {self.model.max_positions} positions. "
            "Lower --tokens or rollout.max_new_tokens.",
        )
        self.minibatches = config.algorithm.minibatches if self.is_rl else 1
        self.updates = self.minibatches * (config.algorithm.epochs if self.is_rl else 1)
        self.samples = self._samples()
        # The search asks for the same schedule with many settings that do not change it.
        self.share = functools.cache(self._share)

    def _share(self, grid: Grid, microbatch_tokens: int, parts: int = 1) -> Pass:
        """The busiest replica's work in one of `parts` equal parts of a step, under the trainer's own schedule."""
        part = self.samples[: math.ceil(len(self.samples) / parts)]
        has_vocabulary = not isinstance(self.config, RewardModelConfig)
        schedule = plan_schedule(part, self.model, grid.layout(), microbatch_tokens, has_vocabulary)
        busiest = int(np.argmax([len(share) for share in schedule.shares]))
        microbatches = schedule.microbatches(busiest)
        longest = part[microbatches[0]]
        filled = sum(len(indices) > 0 for indices in microbatches)
        return Pass(schedule.count, filled, longest.total, int(longest.scored.sum()))

    def _samples(self) -> Lengths:
        if self.is_rl:
            rollout = self.config.rollout
            shared = self.tokens - 1
            return Lengths.uniform(rollout.prompts_per_step, rollout.samples_per_prompt, shared, self.new_tokens)
        sides = 2 if isinstance(self.config, DPOConfig | RewardModelConfig) else 1
        return Lengths.uniform(self.config.train.batch_size, sides, shared=0, own=self.tokens, is_bound=True)


def _configured_tokens(config: Any, room: int) -> int:
    """The limit that the job's data section sets on a sample, or a usual length if it sets none."""
    for key in ("max_prompt_tokens", "max_tokens", "sequence_length"):
        if limit := getattr(config.data, key, None):
            return limit
    return room if isinstance(config, PretrainConfig) else ASSUMED_TOKENS


@dataclass(frozen=True)
class Cluster:
    gpus: int
    gpu_gib: float
    node_gpus: int = 8

    def grid(self, ranks: int, tp: int, pp: int, virtual_stages: int = 1, ep: int = 1, cp: int = 1) -> Grid:
        require(
            ranks > 0 and ranks % (tp * pp) == 0,
            f"TP {tp} x PP {pp} needs a multiple of {tp * pp} GPUs, but has {max(ranks, 0)}.",
        )
        require(
            self.gpus <= self.node_gpus or self.node_gpus % tp == 0,
            f"A TP group of {tp} ranks would span nodes of {self.node_gpus}.",
        )
        dp = ranks // (tp * pp)
        check_groups_divide(dp, ep, cp)
        return Grid(tp, pp, dp, virtual_stages, ep, cp)
