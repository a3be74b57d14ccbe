"""A frozen model's own layout changes nothing in the result."""

import pytest
import torch

from mpt import PPOTrainer, UsageError
from mpt.planning.holdings import build_holdings
from mpt.planning.job import Grid, Job
from mpt.training.roles import FrozenRewardRole
from tests.ranks import run_ranks
from tests.supervised.runs import PAIRS, make_trainer, watch_gradients, write_rows
from tests.tiny import WIDE_VOCAB, ppo_config, ppo_settings, save_model
from tests.training.recording import assert_gradients_close, assert_same_run, record_run

PPO_LAYOUTS = [
    {"parallel.tp": 2, "reference.tp": 1, "reference.pp": 2, "reference.ep": 2, "reference.cp": 2, "reward.tp": 4},
    {"parallel.pp": 2, "critic.ranks": 2, "reference.pp": 1, "reference.tp": 2, "reward.pp": 1, "train.offload": True},
]
DPO_LAYOUT = {"parallel.cp": 2, "reference.cp": 1, "reference.tp": 2}


def dpo_gradients(settings):
    trainer = make_trainer("dpo", settings)
    gradients = watch_gradients(trainer)
    trainer.train_step()
    return gradients[0]


def run_all(configs, dpo_settings):
    return [record_run(config) for config in configs], dpo_gradients(dpo_settings)


@pytest.mark.slow
def test_a_reference_and_a_reward_model_on_their_own_layouts_equal_one_process(tmp_path):
    if 0 < torch.cuda.device_count() < 4:
        pytest.skip("these ranks would share a GPU")
    settings = ppo_settings(tmp_path, vocab=WIDE_VOCAB) | {"train.steps": 1, "algorithm.epochs": 1}
    settings["reference.path"] = save_model(tmp_path / "mixture", "qwen3_moe", 1, vocab=WIDE_VOCAB)
    settings["reward.model"] = save_model(tmp_path / "reward", "gpt2", 3, labels=1, vocab=WIDE_VOCAB)
    # With one prompt, most replicas have nothing to score.
    settings["data.eval"] = write_rows(tmp_path / "eval.jsonl", [{"prompt": "why?"}])
    # This reference starts from the actor's files, and cannot share its frozen weights.
    dpo = {"model.path": settings["model.path"], "data.train": write_rows(tmp_path / "pairs.jsonl", PAIRS)}
    dpo |= {"train.batch_size": 5, "train.precision": "fp32", "lora.rank": 2}
    configs = [ppo_config(settings | keys, output=tmp_path / f"run{index}") for index, keys in enumerate(PPO_LAYOUTS)]
    runs, gradients = run_ranks(4, run_all, configs, dpo | DPO_LAYOUT)[0]
    expected = record_run(ppo_config(settings))
    for run in runs:
        assert_same_run(run, expected)
    assert_gradients_close(gradients, dpo_gradients(dpo))


def test_a_layout_that_cannot_work_is_refused_by_its_own_keys(settings):
    with pytest.raises(UsageError, match=r"reference\.tp=2, the actor needs a multiple of 2 ranks, not 1"):
        PPOTrainer(ppo_config(settings, reference__tp=2))
    with pytest.raises(UsageError, match=r"reference\.ep=2 splits experts, but that model has none"):
        PPOTrainer(ppo_config(settings, reference__ep=2))
    with pytest.raises(UsageError, match=r"reward\.tp=2 has no effect without reward\.model"):
        ppo_config(settings, reward__tp=2)


def test_the_planner_splits_each_frozen_model_by_its_own_keys(settings):
    def sizes(grid, **keys):
        config = ppo_config(settings, reward__model=settings["critic.path"], **keys)
        held = build_holdings(Job(config), grid.layout())
        gathered = [held.sizes[role, "gathered weights"] for role in ("reference", FrozenRewardRole.name)]
        return [held.sizes["actor", "weights"], *gathered]

    whole, split = sizes(Grid(dp=4)), sizes(Grid(tp=2, dp=2))
    assert all(part < all_of_it for part, all_of_it in zip(split, whole, strict=True))
    assert sizes(Grid(dp=4), reference__tp=2) == [whole[0], split[1], whole[2]]
    assert sizes(Grid(tp=2, dp=2), reward__tp=1) == [split[0], split[1], whole[2]]
