"""When samples must queue, the long ones start first."""

import pytest

from mpt import Layout, PPOTrainer
from mpt.rollout.partial import PartialRolloutManager
from tests.rollout.tails import Scripted, save_long_model
from tests.tiny import ppo_config, ppo_settings
from tests.training.recording import assert_same_run, record_run


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save_long_model(tmp_path_factory.mktemp("model"))


def last_is_long(group):
    return 100 if group == 15 else 12


@pytest.mark.parametrize(("knows_lengths", "most_steps"), [(True, 150), (False, 160)], ids=["history", "sibling"])
def test_a_long_group_at_the_end_of_the_queue_does_not_run_alone(path, knows_lengths, most_steps):
    """The answers have 1,120 tokens, which take 140 steps of a full batch."""
    keys = {"prompts_per_step": 16, "max_batch": 8}
    plain = Scripted(path, Layout(), last_is_long, knows_lengths, balance=False, **keys)
    ordered = Scripted(path, Layout(), last_is_long, knows_lengths, **keys)
    assert ordered.take() == plain.take()
    assert plain.steps == 7 * 12 + 100
    assert ordered.steps <= most_steps


def test_the_order_changes_no_sample_or_gradient(tmp_path):
    settings = ppo_settings(tmp_path, num_hidden_layers=1) | {"rollout.max_batch": 4, "train.microbatch_tokens": 999}
    settings |= {"algorithm.epochs": 1, "algorithm.minibatches": 1}
    plain = record_run(ppo_config(settings, output=tmp_path / "plain", rollout__balance=False))
    assert_same_run(record_run(ppo_config(settings)), plain)

    trainer = PPOTrainer(ppo_config(settings, data__shuffle=False))
    samples = trainer.collect().samples
    first_mean = round(sum(len(sample.completion_ids) for sample in samples[:3]) / 3)
    # The data has seven prompts.
    assert trainer.source.curriculum.expected_tokens([6, 7]) == [0, first_mean]


def test_a_rollout_may_finish_the_samples_of_another_runner(path):
    """So does an evaluation between `collect` and `learn`, on ranks that sample ahead."""
    found = []
    for balance in (True, False):
        scripted = Scripted(path, Layout(), last_is_long, balance=balance, prompts_per_step=2)
        stream = scripted.stream
        manager = PartialRolloutManager(stream.engine)
        manager.request_queue.put(("other", scripted.prompt_at(5).ids, stream.config.sampling()))
        manager.run_step()
        samples = scripted.take()
        manager.run_step()
        found.append((samples, [each.completion_ids.tolist() for each in manager.reply_queue.get_nowait().samples]))
    assert found[0] == found[1]
