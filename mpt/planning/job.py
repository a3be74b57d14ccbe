"""A run's samples, and the ranks that share them."""

import functools
import math
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mpt.checkpoint.model_source import open_model
from mpt.config.parallel import LAYOUT_KEYS, FrozenLayoutKeys, ParallelConfig
from mpt.config.rl import CriticConfig, RLConfig
from mpt.config.supervised import DPOConfig, PretrainConfig, RewardModelConfig
from mpt.data.schedule import Lengths, Schedule
from mpt.errors import require
from mpt.models.dtypes import DTYPES
from mpt.models.scoring import plan_schedule
from mpt.parallel.axis import Axis
from mpt.parallel.layout import Layout, check_groups_divide
from mpt.planning.hardware import Link, Speeds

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

    @staticmethod
    def of(sizes: ParallelConfig, ranks: int) -> "Grid":
        return Grid(sizes.tp, sizes.pp, ranks // (sizes.tp * sizes.pp), sizes.virtual_stages, sizes.ep, sizes.cp)

    @property
    def ranks(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def scheduled(self) -> "Grid":
        """The simplest grid that has the same micro-batch schedule."""
        return Grid(pp=self.pp, dp=self.dp // self.cp, virtual_stages=min(self.virtual_stages, 2))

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
    """The micro-batches of the busiest replica, as far as they decide its memory."""

    count: int
    rows: int
    """The rows of the longest micro-batch."""
    scored: int
    """How many of those rows reach the head."""
    padding: float = 1
    """The factor by which a delta net's padding lengthens them."""

    def on_one_rank(self, cp: int) -> "Pass":
        """The share of the CP rank that has the most scored rows."""
        rows = math.ceil(self.rows / cp)
        return self if cp == 1 else replace(self, rows=rows, scored=min(self.scored, rows))


@dataclass(frozen=True)
class Spread:
    """Log-normal lengths. `sigma` is the standard deviation of their logarithm."""

    median: int
    sigma: float = 1.0

    def __post_init__(self) -> None:
        require(0 <= self.sigma <= 10, f"--spread must be from 0 to 10, not {self.sigma}.")

    def lengths(self, count: int, limit: int) -> np.ndarray:
        """Evenly spaced quantiles in a fixed random order, so that a plan repeats and has no lucky draw."""
        normal = NormalDist()
        scores = np.array([normal.inv_cdf((index + 0.5) / count) for index in range(count)])
        lengths = (self.median * np.exp(self.sigma * scores)).round().clip(1, limit)
        return np.random.default_rng(0).permutation(lengths.astype(np.int64))


class Job:
    """`tokens` is the length of a prompt in RL, and otherwise the limit on an example.

    `lengths` gives those of the answers in RL, and otherwise those of the examples. Without it all reach their limit.
    """

    def __init__(self, config: Any, tokens: int | None = None, lengths: Spread | Lengths | None = None) -> None:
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
        self.epochs = config.algorithm.epochs if self.is_rl else 1
        self.updates = self.minibatches * self.epochs
        self.spread = lengths if isinstance(lengths, Spread) else None
        self.longest = lengths if isinstance(lengths, Lengths) else self._at_full_length()
        """A step in which every sample reaches its limit. Memory must hold this one too."""
        self.samples = self._spread_out(self.spread) if self.spread else self.longest
        """A usual step."""
        # The search asks for the same schedule with many settings that do not change it.
        self._schedule = functools.cache(self._plan_schedule)
        self._share = functools.cache(self._largest_pass)

    @property
    def unsplit_config(self) -> Any:
        """The config without the keys that give frozen models layouts of their own."""
        sections = {name: value for name, value in vars(self.config).items() if isinstance(value, FrozenLayoutKeys)}
        unset = dict.fromkeys(LAYOUT_KEYS)
        return replace(self.config, **{name: replace(section, **unset) for name, section in sections.items()})

    def several_steps(self, count: int) -> Lengths:
        """The samples of so many usual steps, as one."""
        groups = int(self.samples.groups[-1]) + 1
        steps = [replace(self.samples, groups=self.samples.groups + step * groups) for step in range(count)]
        return Lengths.joined(steps)

    def part(self, parts: int, at_full_length: bool = False) -> Lengths:
        """One of `parts` equal parts of a step."""
        samples = self.longest if at_full_length else self.samples
        return samples[: math.ceil(len(samples) / parts)]

    def schedule(self, grid: Grid, microbatch_tokens: int, parts: int = 1) -> Schedule:
        """The trainer's own schedule for a part of a usual step."""
        return self._schedule(grid.scheduled, microbatch_tokens, parts, False)

    def share(self, grid: Grid, microbatch_tokens: int, parts: int = 1) -> Pass:
        """What a replica must have memory for. Short samples can fill a micro-batch better than the longest do."""
        cases = (True, False) if self.spread else (False,)
        passes = [self._share(grid.scheduled, microbatch_tokens, parts, case) for case in cases]
        return max(passes, key=lambda each: each.rows)

    def _plan_schedule(self, grid: Grid, microbatch_tokens: int, parts: int, at_full_length: bool) -> Schedule:
        has_vocabulary = not isinstance(self.config, RewardModelConfig)
        part = self.part(parts, at_full_length)
        return plan_schedule(part, self.model, grid.layout(), microbatch_tokens, has_vocabulary)

    def _largest_pass(self, grid: Grid, microbatch_tokens: int, parts: int, at_full_length: bool) -> Pass:
        schedule = self._schedule(grid, microbatch_tokens, parts, at_full_length)
        part = self.part(parts, at_full_length)
        busiest = int(np.argmax([part.own[share].sum() for share in schedule.shares]))
        microbatches = schedule.microbatches(busiest)
        indices = microbatches[int(packed_sizes(part, microbatches)[:, 0].argmax())]
        longest = part[indices]
        chunked = longest
        if len(np.unique(longest.groups)) == len(longest):
            # A prompt that no samples share runs on into its answer, so the two are padded as one.
            chunked = replace(longest, shared=0 * longest.shared, own=longest.shared + longest.own)
        padding = chunked.rounded_up(self.model.row_multiple).total / longest.total
        return Pass(schedule.count, longest.total, int(longest.scored.sum()), padding)

    def _at_full_length(self) -> Lengths:
        if self.is_rl:
            rollout = self.config.rollout
            shared = self.tokens - 1
            return Lengths.uniform(rollout.prompts_per_step, rollout.samples_per_prompt, shared, self.new_tokens)
        sides = 2 if isinstance(self.config, DPOConfig | RewardModelConfig) else 1
        return Lengths.uniform(self.config.train.batch_size, sides, shared=0, own=self.tokens, is_bound=True)

    def _spread_out(self, spread: Spread) -> Lengths:
        is_pretraining = isinstance(self.config, PretrainConfig)
        require(not is_pretraining, "Pretraining cuts all sequences to one length. Remove --median-tokens.")
        limit, key = (self.new_tokens, "rollout.max_new_tokens") if self.is_rl else (self.tokens, "--tokens")
        require(
            spread.median <= limit,
            f"--median-tokens {spread.median} is above the limit of {limit} tokens. Lower it, or raise {key}.",
        )
        full = self.longest
        return Lengths.of_chains(full.groups, full.shared, spread.lengths(len(full), limit), full.is_bound)


def packed_sizes(lengths: Lengths, microbatches: list[np.ndarray]) -> np.ndarray:
    """`[micro-batches, 3]`: the rows, the scored rows and attention's pairs, with a group's prompt counted once."""
    labels = np.repeat(np.arange(len(microbatches)), list(map(len, microbatches)))
    packed = lengths[np.concatenate(microbatches)]
    has_prompt = (np.diff(labels, prepend=-1) != 0) | (np.diff(packed.groups, prepend=-1) != 0)
    prompts = packed.shared * has_prompt
    columns = packed.own + prompts, packed.scored, packed.pairs + prompts * (prompts + 1) / 2
    return np.stack([np.bincount(labels, column, len(microbatches)) for column in columns], axis=1)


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
    speeds: Speeds = field(default_factory=Speeds)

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

    def ring(self, size: int, stride: int) -> Link:
        """For a gather or a reduction over ranks that lie `stride` apart. It uses the cards of all those on a node."""
        nodes = self._nodes(size, stride)
        return self.speeds.link(nodes, network_cards=size / nodes)

    def all_to_all(self, size: int, stride: int) -> Link:
        """Each rank sends through its own card whatever does not stay on its node."""
        nodes = self._nodes(size, stride)
        if nodes == 1:
            return self.speeds.link(nodes)
        leaving_share = (size - size / nodes) / (size - 1)
        return self.speeds.link(nodes, network_cards=1 / leaving_share)

    def between_stages(self, grid: Grid) -> Link:
        """The slowest hop of a pipeline."""
        return self.speeds.link(min(2, self._nodes(grid.pp, grid.tp * grid.dp)))

    def _nodes(self, size: int, stride: int) -> int:
        """The most nodes that a group lies on."""
        span = size * stride
        if self.gpus <= self.node_gpus or self.node_gpus % span == 0:
            return 1
        return min(size, max(2, math.ceil(span / self.node_gpus)))
