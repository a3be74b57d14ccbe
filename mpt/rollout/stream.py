"""The endless supply of training samples. A group's id is its prompt's position in the data order."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from mpt.config.generation import SamplingConfig
from mpt.config.rollout import RolloutConfig
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.prompts import Prompt
from mpt.data.sample import Sample
from mpt.errors import require
from mpt.parallel.axis import Axis
from mpt.parallel.layout import Layout
from mpt.plugins import load_callable
from mpt.rollout.backend import Backend, require_backend
from mpt.rollout.backlog import Backlog, Batch
from mpt.rollout.custom import sample_padded
from mpt.rollout.episode import SharedByEpisodes
from mpt.rollout.interface import RolloutEngine
from mpt.rollout.meetings import WorkClock
from mpt.rollout.player import EpisodeFunction, Player
from mpt.rollout.quota import Quota
from mpt.rollout.runner import EpisodeRunner, GroupListener, GroupRequest, Journal
from mpt.rollout.turn import Progress
from mpt.seeds import derive_seed

SavedGroup = dict[str, Any]
"""An unfinished group in a checkpoint: its `group`, its `deadline`, and its `samples` as the fields of `Progress`.

With `is_shared`, only its replica and the neighbours together are sure to meet their deadlines.
"""


@dataclass
class RolloutCosts:
    prefill_tokens: int = 0
    sampled_tokens: int = 0
    sequence_passes: int = 0
    tool_seconds: float = 0.0
    """How long the engine was idle because all episodes were in their own code."""


class RolloutStream:
    """Each replica samples its share of a step's groups.

    With `max_staleness` s, s further batches are under way, and a step takes the groups that are due, and then those
    that end first. A group that starts on the weights of step v is due at step v + s, so none is ever thrown away.
    """

    def __init__(
        self,
        config: RolloutConfig,
        engine: RolloutEngine,
        layout: Layout,
        renderer: ChatRenderer,
        prompt_at: Callable[[int], Prompt],
        seed: int,
        max_positions: int,
        agent: EpisodeFunction | None = None,
        say: Callable[[str], None] | None = None,
        records_routes: bool = False,
        choose_groups: Callable[[int, int], Sequence[int]] | None = None,
        expected_tokens: Callable[[list[int]], list[int]] | None = None,
        earlier_answers: Callable[[list[int]], Mapping[int, Sequence[np.ndarray]]] | None = None,
    ) -> None:
        """`prompt_at` gives the prompt at a position of the data order. `agent` stands for `rollout.function`.

        With `records_routes`, the samples that `take` returns have the routes of a mixture of experts.
        `choose_groups(start, count)` gives a batch's rising positions, if some from `start` on are to be passed over.
        `expected_tokens` guesses the length of a sample at each of some rising positions, or gives 0.
        `earlier_answers` gives those that have any their prompt's earlier answers. All replicas call it together.
        """
        self.config = config
        self.engine = engine
        self.layout = layout
        self.position = 0
        self._renderer = renderer
        self._prompt_at = prompt_at
        self._choose_groups = choose_groups or _consecutive
        self._expected_tokens = expected_tokens if config.balance else None
        self._earlier_answers = earlier_answers
        self._seed = derive_seed(seed, "rollout")
        self._max_positions = max_positions
        self._function = load_callable(config.function) if config.function else agent
        self._shared = SharedByEpisodes(renderer, max_positions, say)
        self._costs = RolloutCosts()
        self._weight_version: int | None = None
        self._records_routes = records_routes
        self._runner_ahead = self._new_runner(records_routes, is_replicated=False) if config.max_staleness else None
        self._batches_ahead = 0
        self._quota = Quota(config, layout)
        # Only the first rank of a replica fills these two.
        self._backlog = Backlog()
        self._restored: dict[int, list[Progress]] = {}

    @property
    def has_episodes(self) -> bool:
        return self._function is not None

    def check_batch_size(self, prompts: int, key: str) -> None:
        """A user's engine is not called on a replica with no prompts, though it may need that replica's experts."""
        replicas = self.layout.dp.size
        require(
            self.layout.ep.size == 1 or isinstance(self.engine, Backend) or prompts >= replicas,
            f"With parallel.ep, each of the {replicas} replicas must call the engine {self.engine.name}, which may "
            f"run the model. So {key} needs at least {replicas} prompts, but has {prompts}.",
        )

    def sync_weights(self, step: int) -> None:
        if self._weight_version != step:
            self.engine.sync_weights(step)
            self._weight_version = step

    def take(self, step: int, on_group: GroupListener | None = None) -> list[Sample]:
        """Returns this replica's share of the next `prompts_per_step` groups. The engine has the weights of `step`."""
        runner = self._runner_ahead
        if runner is None:
            groups = self._next_groups()
            return self._sample_groups([groups[place] for place in self.layout.dp.share(len(groups))], on_group)
        new_batches = [self._next_groups() for _ in range(self.config.max_staleness + 1 - self._batches_ahead)]
        self._batches_ahead = self.config.max_staleness
        samples = runner.channel.drive(lambda: self._wait_for_batch(runner, new_batches, step, on_group))
        self._add_costs_of(runner)
        return samples

    def sample(
        self,
        prompts: Mapping[int, Prompt],
        sampling: SamplingConfig,
        seed: int,
        on_group: GroupListener | None = None,
        journal: Journal | None = None,
    ) -> list[Sample]:
        """Samples these prompts, given by their group ids. A group's samples are adjacent. Every rank calls this."""
        requests = []
        for group, prompt in prompts.items():
            saved = journal.restored.get(group, ()) if journal else ()
            progress = list(map(Progress.from_json, saved))
            requests.append(GroupRequest(group, prompt, sampling, derive_seed(seed, group), progress))
        return self._run(requests, on_group, records_routes=False, journal=journal)

    def take_costs(self) -> RolloutCosts:
        """What sampling has cost since the last call. Only the first rank of a replica is sure to know."""
        costs, self._costs = self._costs, RolloutCosts()
        return costs

    def close(self) -> None:
        self.engine.shutdown()
        self._shared.close()

    def unfinished(self) -> list[SavedGroup] | None:
        """Returns the groups that this rank has under way, as JSON."""
        runner = self._runner_ahead
        if not (runner and self.layout.replica.is_first):
            return None
        progress = runner.progress()
        for group, completions in self._restored.items():
            progress[group] = [each.as_json() for each in completions]
        for group, samples in self._backlog.finished.items():
            progress[group] = [runner.saved_form(Progress.of(sample)) for sample in samples]
        return [
            {"group": group, "deadline": deadline, "samples": progress[group], "is_shared": self._quota.is_shared}
            for group, deadline in self._backlog.deadlines.items()
        ]

    def restore(self, position: int, saved: list[Callable[[], list[SavedGroup]]]) -> None:
        """`saved` reads what `unfinished` gave on each replica, however many there were. Every rank calls this."""
        self.position = position
        self._weight_version = None
        self._batches_ahead = self.config.max_staleness if saved else 0
        self._backlog = Backlog()
        self._restored = {}
        if self._runner_ahead:
            self._runner_ahead.cancel()
        if not (saved and self.layout.replica.is_first):
            return
        for entry in self._own_entries(saved):
            self._backlog.add(entry["group"], entry["deadline"])
            self._restored[entry["group"]] = list(map(Progress.from_json, entry["samples"]))

    def _own_entries(self, saved: list[Callable[[], list[SavedGroup]]]) -> Iterable[SavedGroup]:
        dp = self.layout.dp
        entries = [entry for read in saved[dp.rank :: dp.size] for entry in read()]
        if len(saved) == dp.size:
            lacks_neighbours = not self._quota.is_shared and any(entry.get("is_shared") for entry in entries)
            if not any(dp.largest([lacks_neighbours])):
                return entries
        # The replicas, or their quotas, have changed. Each takes its usual share of every batch, in order of urgency.
        size = self.config.prompts_per_step
        shares = dp.gather_objects([(entry["deadline"], entry["group"]) for entry in entries])
        places = {group: place for place, (_, group) in enumerate(sorted(itertools.chain(*shares)))}
        takers = [rank for rank in range(dp.size) for _ in Axis(dp.size, rank).share(size)]
        outgoing: dict[int, list[SavedGroup]] = {}
        for entry in entries:
            outgoing.setdefault(takers[places[entry["group"]] % size], []).append(entry)
        received = dp.exchange([outgoing.get(rank) for rank in range(dp.size)])
        return sorted((entry for share in received for entry in share or ()), key=lambda entry: places[entry["group"]])

    def _sample_groups(self, groups: list[int], on_group: GroupListener | None) -> list[Sample]:
        lengths = self._expected_tokens(groups) if self._expected_tokens else [0] * len(groups)
        answers = self._earlier_answers(groups) if self._earlier_answers else {}
        requests = [
            self._request(group)._replace(expected_tokens=length, earlier_answers=answers.get(group, ()))
            for group, length in zip(groups, lengths, strict=True)
        ]
        return self._run(requests, on_group, self._records_routes)

    def _request(self, group: int, progress: Sequence[Progress] = ()) -> GroupRequest:
        seed = derive_seed(self._seed, group)
        return GroupRequest(group, self._prompt_at(group), self.config.sampling(), seed, progress)

    def _run(
        self,
        requests: list[GroupRequest],
        on_group: GroupListener | None,
        records_routes: bool,
        journal: Journal | None = None,
    ) -> list[Sample]:
        # A replica with no prompts still holds experts that the others need, and can take some of their samples.
        can_help = self.config.balance and isinstance(self.engine, Backend) and not self.has_episodes
        if not (requests or can_help or self.layout.ep.size > 1):
            return []
        if isinstance(self.engine, Backend) or self.has_episodes:
            # A function runs on one rank only, because it may have side effects.
            runner = self._new_runner(records_routes, is_replicated=not self.has_episodes)
            samples = runner.run(requests, on_group, journal)
            self._add_costs_of(runner)
            return samples
        samples = sample_padded(self.engine, requests, self._renderer.tokenizer, self._max_positions)
        # An engine with its own random numbers would leave a replica's ranks with different samples.
        return self.layout.replica.broadcast_object(samples)

    def _new_runner(self, records_routes: bool, is_replicated: bool) -> EpisodeRunner:
        config = self.config
        backend = require_backend(self.engine)
        if is_replicated and config.balance:
            channel = backend.balanced_channel(config.new_tokens_per_chunk)
        else:
            channel = backend.channel(config.new_tokens_per_chunk, is_replicated)
        channel.records_routes = records_routes
        if self._function is None:
            return EpisodeRunner(channel)
        player = Player(self._function, self._shared, channel, backend.background, config.timeout, config.max_episodes)
        return EpisodeRunner(channel, player, keeps_failures=True)

    def _add_costs_of(self, runner: EpisodeRunner) -> None:
        channel = runner.channel
        self._costs.prefill_tokens += channel.prefill_tokens
        self._costs.sampled_tokens += channel.sampled_tokens
        self._costs.sequence_passes += channel.sequence_passes
        self._costs.tool_seconds += runner.tool_seconds
        channel.prefill_tokens = channel.sampled_tokens = channel.sequence_passes = 0
        runner.tool_seconds = 0.0

    def _next_groups(self) -> Sequence[int]:
        """Of all replicas."""
        groups = self._choose_groups(self.position, self.config.prompts_per_step)
        self.position = groups[-1] + 1
        return groups

    def _wait_for_batch(
        self, runner: EpisodeRunner, new_batches: list[Sequence[int]], step: int, on_group: GroupListener | None
    ) -> list[Sample]:
        new_groups = self._quota.own_groups(new_batches, self._backlog)
        for group in new_groups:
            self._backlog.add(group, step + self.config.max_staleness)
        starting = sorted([*self._restored, *new_groups])
        runner.start([self._request(group, self._restored.pop(group, [])) for group in starting])
        if self._earlier_answers:
            # The older groups get theirs again too, since a resumed run has only the present ones.
            runner.set_earlier_answers(self._earlier_answers(sorted(self._backlog.deadlines)))
        batch = self._next_batch(runner, step, on_group) if self._quota.size else {}
        return [sample for samples in batch.values() for sample in samples]

    def _next_batch(self, runner: EpisodeRunner, step: int, on_group: GroupListener | None) -> Batch:
        def advance() -> None:
            runner.advance()
            self._collect_finished(runner, on_group)

        return self._quota.take(self._backlog, step, advance, self._work_clock())

    def _work_clock(self) -> WorkClock | None:
        """A replica whose episodes wait for their tools must not wait for its neighbours meanwhile."""
        return None if self.has_episodes else require_backend(self.engine).work_clock()

    def _collect_finished(self, runner: EpisodeRunner, on_group: GroupListener | None) -> None:
        for reply in runner.finished_groups():
            self._backlog.finish(cast(int, reply.id), reply.samples)
            if on_group:
                on_group(reply.samples)


def _consecutive(start: int, count: int) -> range:
    return range(start, start + count)
