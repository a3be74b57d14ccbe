"""Where models and their state live changes nothing in the result."""

import pytest
import torch

from mpt import Layout, PPOTrainer, UsageError
from mpt.parallel import ParallelConfig
from mpt.training.roles import FrozenRewardRole
from tests.ranks import run_ranks
from tests.tiny import WIDE_VOCAB, ppo_config, ppo_settings, save_model, vowel_share
from tests.training.recording import assert_same_run, record_run, results_only


@pytest.mark.parametrize(
    ("ranks", "placement"),
    [(4, {"critic.ranks": 2, "critic.pp": 2}), (4, {"critic.ranks": 2, "parallel.tp": 2})],
    ids=["DP 2 and PP 2", "TP 2 and DP 2"],
)
@pytest.mark.slow
def test_a_critic_on_its_own_ranks_equals_one_process_and_resumes_there(tmp_path, ranks, placement):
    if 0 < torch.cuda.device_count() < ranks:
        pytest.skip("these ranks would share a GPU")
    settings = ppo_settings(tmp_path, vocab=WIDE_VOCAB)
    settings |= {"data.eval": settings["data.train"], "eval.every": 1}
    expected = record_run(ppo_config(settings, output=tmp_path / "one"))
    first = run_ranks(ranks, record_run, ppo_config(settings | placement, train__steps=1))[0]
    second = record_run(ppo_config(settings))
    joined = {key: first[key] + second[key] for key in ("metrics", "rollouts")}
    joined["updates"] = {role: first["updates"][role] + second["updates"][role] for role in ("actor", "critic")}
    assert_same_run(joined, expected)


@pytest.mark.parametrize("changes", [{"train.precision": "bf16"}, {"lora.rank": 2, "reference.path": None}], ids=str)
def test_offloading_frees_the_memory_and_changes_no_bit(settings, tmp_path, changes):
    settings |= changes | {"reward.model": save_model(tmp_path / "reward", labels=1), "reward.function": None}
    expected = PPOTrainer(ppo_config(settings, output=tmp_path / "resident"), reward_fn=vowel_share).train()
    sizes = []

    def watch(completions, **_):
        buckets = [bucket for learner in trainer.learners for bucket in learner.optimizer.buckets]
        tensors = [bucket.state[kind] for bucket in buckets for kind in ("gradient", "exp_avg", "exp_avg_sq")]
        tensors += [] if "lora.rank" in changes else trainer.reference.parameters()
        sizes.extend(tensor.untyped_storage().nbytes() for tensor in tensors)
        return vowel_share(completions)

    watch.__name__ = "vowel_share"
    trainer = PPOTrainer(ppo_config(settings, train__offload=True), reward_fn=watch)
    assert results_only(trainer.train()) == results_only(expected)
    assert set(sizes) == {0}
    assert {
        weight.untyped_storage().nbytes() for weight in trainer.roles.find(FrozenRewardRole).model.parameters()
    } == {0}


def test_a_tp_group_may_not_span_nodes(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(UsageError, match="would span nodes of 2"):
        Layout.create(ParallelConfig(tp=4))
