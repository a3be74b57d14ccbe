"""A step's phases, on a clock that only the test advances."""

from types import SimpleNamespace

import torch

from mpt import Layout, PPOTrainer
from mpt.reporting import stopwatch
from tests.ranks import run_ranks
from tests.tiny import ppo_config, vowel_share


def step_with_a_slow_reward(settings):
    """The second rank's reward takes 7 s. In a barrier, each rank's clock moves on to the latest."""
    clock = SimpleNamespace(now=0.0)
    stopwatch.time = SimpleNamespace(perf_counter=lambda: clock.now)
    layout = Layout.create(device=torch.device("cpu"))
    gather = type(layout.job).gather_objects

    def gather_and_catch_up(axis, item):
        items, times = zip(*gather(axis, (item, clock.now)), strict=True)
        clock.now = max(times)
        return list(items)

    type(layout.job).gather_objects = gather_and_catch_up
    type(layout.job).barrier = lambda axis: axis.gather_objects(None)

    def reward(completions):
        clock.now += 7 * layout.job.rank
        return vowel_share(completions)

    trainer = PPOTrainer(ppo_config(settings | {"reward.function": None}), reward_fn=reward, layout=layout)
    experience = trainer.collect()
    clock.now += 2
    return trainer.learn(experience)


def test_phases_add_up_and_show_who_was_waited_for(settings):
    first, second = run_ranks(2, step_with_a_slow_reward, settings)
    phases = {name: seconds for name, seconds in first.items() if name.rpartition("/")[0] == "time" and seconds}
    assert phases == {"time/step": 9, "time/wait": 7, "time/other": 2}
    assert first["time/slowest/reward"] == 7 and first["perf/slowest_rank"] == 1
    assert "time/exchange" in first and second["time/wait"] == 7
