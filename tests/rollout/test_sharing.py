"""Neighbouring replicas share the work of a rollout."""

import json
import random
import time
from collections import defaultdict
from functools import partial
from itertools import chain
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from mpt import Layout
from mpt.data.sample import Sample
from mpt.parallel import layout as layout_module
from mpt.rollout import sharing
from mpt.rollout.meetings import Meetings
from mpt.rollout.moves import Load, running_moves, spread_groups, waiting_moves
from mpt.training.rl.answers import AnswerStore
from mpt.training.rl.scoring import ScoredBatch
from tests.gpu_path.traffic import Collective, recording, replay
from tests.ranks import rank_device, run_ranks
from tests.rollout.tails import Scripted, save_long_model
from tests.tiny import ppo_config, ppo_settings
from tests.training.recording import assert_same_run, record_run

LONG, SHORT = 400, 24
# Eight long answers just fit the cache, whose pages have 2 KiB.
LIMITS = {"batch": {"max_batch": 8}, "cache": {"cache_gib": 8 * 27 * 2048 / 2**30}}
LIMITS |= {f"{name}, in bursts": keys | {"burst": 16} for name, keys in LIMITS.items()}


def skewed(group):
    return LONG if group < 8 else SHORT


def even(group):
    return LONG if group % 8 < 2 else SHORT


@pytest.mark.parametrize("seed", range(5))
def test_plans_move_only_what_there_is_and_never_add_to_the_busiest(seed):
    rng = random.Random(seed)
    for _ in range(50):
        loads = [
            Load(rng.randint(1, 8), rng.choice([0, 0, rng.randrange(40)]), rng.choice([0, 0, 3])) for _ in range(5)
        ]
        for moves, kind in ((waiting_moves(loads, 8), "waiting"), (running_moves(loads), "running")):
            totals = [load.total for load in loads]
            for (giver, taker), count in moves.items():
                totals[giver] -= count
                totals[taker] += count
            assert max(totals) <= max(load.total for load in loads)
            for replica, load in enumerate(loads):
                assert sum(count for (giver, _), count in moves.items() if giver == replica) <= getattr(load, kind)

        tokens = [{group: rng.lognormvariate(0, 1) for group in range(rng.randrange(9))} for _ in range(4)]
        takers, totals = spread_groups(tokens), [0.0] * 4
        for replica, own in enumerate(tokens):
            for group, size in own.items():
                totals[takers.get((replica, group), replica)] += size
        assert max(totals) <= max(sum(own.values()) for own in tokens) + 1e-9


class TimedReplica:
    """The clock and the axis of `Meetings`. It counts the time of its steps, and of its waits for the `posts`."""

    def __init__(self, steps, posts):
        self.steps, self.posts = list(steps), posts
        self.now = self.meetings = 0

    def take(self):
        work = self.steps.pop() if self.steps else 0
        self.now += work
        return work

    def of_next_burst(self):
        return 16

    def start_gather(self, report):
        posts, table = self.posts[self.meetings], torch.empty(0, dtype=torch.int64)
        self.meetings += 1
        posts.append((self.now, report))

        def wait():
            times, reports = zip(*posts, strict=True)
            self.now = max(self.now, *times)
            torch.cat(reports, out=table)

        return table, SimpleNamespace(wait=wait)


def test_neighbours_do_not_take_turns_to_read_long_prompts():
    rng, posts = random.Random(0), defaultdict(list)
    steps = [[16 + rng.choice([0, 0, 0, 200]) for _ in range(100)] for _ in range(8)]
    replicas = [TimedReplica(own, posts) for own in steps]
    all_meetings = [Meetings(replica, replica) for replica in replicas]
    while any(replica.steps for replica in replicas):
        for meetings in all_meetings:
            while not meetings.is_due():
                pass
            meetings.collect()
            meetings.post([])
    assert max(replica.now for replica in replicas) <= 1.1 * max(map(sum, steps))


def count_steps(path, layout):
    def run(length_of, knows_lengths=False, pause=0, burst=1, **keys):
        scripted = Scripted(path, layout, length_of, knows_lengths, prompts_per_step=32, max_new_tokens=LONG, **keys)
        scripted.engine.burst = burst
        scripted.engine.decoder.decode = lambda *arguments: time.sleep(pause) or scripted.decode(*arguments)
        return scripted.take(), scripted.steps

    found = {"unshared": run(skewed, balance=False, max_batch=32)}
    for name, limit in LIMITS.items():
        found[name, "even"] = run(even, balance=False, **limit)
        found[name, "skewed"] = run(skewed, **limit)
    found["history"] = run(skewed, knows_lengths=True, **LIMITS["batch"])
    found["one is slow"] = run(skewed, pause=0.0005 * (layout.dp.rank == 2), **LIMITS["batch"])
    return found


def first_replica_is_slow(group):
    return 60 if group < 48 and group % 16 < 4 else 6


async def one_turn(episode):
    await episode.generate()


def partial_rollouts(path, layout):
    """Returns each case's groups for each step, with the decode steps that it took."""

    def start(**keys):
        keys = {"prompts_per_step": 16, "samples_per_prompt": 1, "max_staleness": 2} | keys
        return Scripted(path, layout, first_replica_is_slow, **keys)

    def run(scripted, steps):
        taken = []
        for step in steps:
            before = scripted.steps
            taken.append((scripted.take(step), scripted.steps - before))
        return taken

    def resumed(saved, **keys):
        scripted = start(**keys)
        scripted.stream.restore(position, [partial(json.loads, each) for each in saved])
        return run(scripted, range(2, 6))

    shared = start()
    found = {"own quota": run(start(balance=False), range(1)), "shared": run(shared, range(2))}
    position, saved = shared.stream.position, layout.dp.gather_objects(json.dumps(shared.stream.unfinished()))
    found["shared"] += run(shared, range(2, 6))
    episodes = start(function=f"{__name__}:one_turn")
    found["episodes"] = run(episodes, range(6))
    episodes.stream.close()
    return found | {"resumed": resumed(saved), "resumed alone": resumed(saved, balance=False)}


def record_moves(config):
    """Running samples move whether or not that pays."""
    send = mock.patch.object(sharing.SharingChannel, "_send", autospec=True, side_effect=sharing.SharingChannel._send)
    with mock.patch.object(sharing, "LEAST_GAIN", -1), send as sent, recording() as operations:
        run = record_run(config, layout=Layout.create(config.parallel, rank_device()))
    return run, operations, sent.call_count


def fetch_earlier_answers(layout):
    """Replica r has visited row r + 1, and then samples the rows r + 2 and 5. Row 5 has had no visit."""
    rank = layout.dp.rank
    history = {row: SimpleNamespace(visits=row < 5) for row in range(6)}
    store = AnswerStore(SimpleNamespace(rows=lambda groups: [group % 10 for group in groups], history=history), layout)
    samples = [Sample(np.arange(2), np.array([rank + 1, reward]), np.ones(2, bool), rank + 1) for reward in (7, 9, 8)]
    with recording() as operations:
        store.observe([ScoredBatch(samples, [], SimpleNamespace(total=[7, 9, 8]))], position=5)
        found = store.fetch([12 + rank, 25])
    return {group: [each.tolist() for each in own] for group, own in found.items()}, operations


def four_rank_checks(path, config):
    """In the second check, one EP group spans two sets of neighbours."""
    layout = Layout.create(device=rank_device())
    counts = count_steps(path, layout) | {"partial": partial_rollouts(path, layout)}
    counts["answers"] = fetch_earlier_answers(layout)
    with mock.patch.object(layout_module, "MOST_NEIGHBOURS", 2):
        return counts, record_moves(config)


@pytest.fixture(scope="module")
def four_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    settings = ppo_settings(folder, "mixtral", num_hidden_layers=1)
    settings |= {"rollout.prompts_per_step": 1, "rollout.samples_per_prompt": 6, "rollout.max_new_tokens": 10}
    settings |= {"rollout.stop_ids": [1, 2], "train.microbatch_tokens": 999, "train.steps": 1}
    settings |= {"algorithm.epochs": 1, "algorithm.minibatches": 1, "critic.path": None, "critic.on_actor": True}
    ranks = run_ranks(4, four_rank_checks, save_long_model(folder / "long"), ppo_config(settings, parallel__ep=4))
    return settings, *zip(*ranks, strict=True)


@pytest.mark.slow
def test_a_replica_with_all_the_long_answers_is_relieved(four_ranks):
    _, counts, _ = four_ranks

    def steps(case):
        return max(own[case][1] for own in counts)

    for limit in LIMITS:
        assert steps((limit, "skewed")) <= 1.15 * steps((limit, "even"))
    assert steps("history") <= steps(("batch", "even"))
    for own in counts:
        for case in (*((limit, "skewed") for limit in LIMITS), "history"):
            assert own[case][0] == own["unshared"][0]
        assert own["one is slow"] == own["batch", "skewed"]


@pytest.mark.slow
def test_a_partial_step_takes_the_groups_that_finish_first_on_any_replica(four_ranks):
    ranks = [own["partial"] for own in four_ranks[1]]

    def groups(case):
        by_step = zip(*(own[case] for own in ranks), strict=True)
        return [[group for samples, _ in step for group, _ in samples] for step in by_step]

    assert ranks[0]["own quota"][0][1] == 60
    samples, steps = ranks[0]["shared"][0]
    assert not samples and steps < 20
    for own in ranks:
        assert own["resumed"] == own["shared"][2:]
    for batches in (groups("shared"), groups("episodes"), groups("shared")[:2] + groups("resumed alone")):
        assert [len(batch) for batch in batches] == [16] * 6
        assert len(set(chain(*batches))) == 96
        # The first three batches start in step 0, and each later one two steps before its deadline.
        for step in range(2, 6):
            assert set(chain(*batches[: step + 1])) >= set(range(16 * (step + 1)))


@pytest.mark.slow
def test_a_prompts_best_answers_reach_the_replica_that_samples_it_next(four_ranks):
    found, operations = zip(*(own["answers"] for own in four_ranks[1]), strict=True)
    assert found == (*({10 + row: [[row, 9], [row, 8]]} for row in (2, 3, 4)), {})
    replay(operations)


@pytest.mark.slow
def test_moved_samples_keep_their_routes_and_gradients_and_cannot_deadlock(four_ranks, tmp_path):
    settings, _, records = four_ranks
    runs, operations, moved = zip(*records, strict=True)
    assert moved[0] >= 2
    assert_same_run(runs[0], record_run(ppo_config(settings, output=tmp_path, rollout__balance=False)))
    replay(operations)
    between_neighbours = [each for each in operations[0] if isinstance(each, Collective) and each.group.ranks == (0, 1)]
    assert any(each.splits for each in between_neighbours)
