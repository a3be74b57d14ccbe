"""Routing replay in whole RL runs: with a user's engine, across a resume, and on other layouts."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from mpt import Layout, PPOTrainer, UsageError
from mpt.rollout import RolloutBatch, RolloutEngine
from tests.ranks import rank_device, run_ranks
from tests.routing.oracle import EXPERTS, ForcedModel, random_routes
from tests.tiny import ppo_config
from tests.training.recording import assert_gradients_close, assert_same_run, record_run, results_only


class RandomlyRoutingEngine(RolloutEngine):
    """Gives the log-probs that the model has when each token goes through the experts that its id decides."""

    def __init__(self, path, spoil=lambda routes: routes):
        self.model, self.spoil = ForcedModel(path), spoil

    @torch.no_grad()
    def generate(self, request, sampling):
        rng = np.random.default_rng(0)
        prompts, mask = (
            each.repeat_interleave(sampling.n_samples_per_prompt, 0)
            for each in (request.prompt_ids, request.prompt_attention_mask)
        )
        answers = torch.tensor(rng.integers(1, 400, (len(prompts), 4)))
        ids, mask = torch.cat((prompts, answers), 1), torch.cat((mask, torch.ones_like(answers)), 1).bool()
        routes = torch.tensor(random_routes(rng, 401)).long()[ids]
        logprobs = torch.zeros(ids.shape)
        for row, kept in enumerate(mask):
            logits = self.model(ids[row, kept], routes[row, kept].numpy()).logits[-5:-1] / sampling.temperature
            logprobs[row, -4:] = logits.log_softmax(1).gather(1, answers[row, :, None])[:, 0]
        starts = torch.full((len(ids),), prompts.shape[1])
        return RolloutBatch(ids, mask, starts, logprobs, routes=self.spoil(routes))

    def sync_weights(self, step):
        pass


def step_on_engine(settings, spoil=lambda routes: routes, **changes):
    settings = settings | {"rollout.prompts_per_step": 2, "algorithm.epochs": 1, "reference.path": None}
    trainer = PPOTrainer(ppo_config(settings, **changes), engine=RandomlyRoutingEngine(settings["model.path"], spoil))
    experience = trainer.collect()
    return experience.samples, trainer.learn(experience)


def distance(samples, first, second):
    return max(np.abs(getattr(sample, first) - getattr(sample, second)).max() for sample in samples)


def test_only_the_actor_replays_and_then_agrees_with_the_sampler(settings, capsys):
    # With a narrow clip, the second update's old log-probs come from a pass of their own.
    narrow = {"algorithm__loss_args": {"clip": 1e-5}, "optim__lr": 0.0}
    replayed, metrics = step_on_engine(settings, **narrow)
    assert distance(replayed, "old_logprobs", "sampler_logprobs") < 1e-5
    assert max(metrics["kl/sampler"], metrics["kl/old"]) < 1e-9 and metrics["moe/route_mismatch"] > 0.9

    own, metrics = step_on_engine(settings, algorithm__routing_replay=False, **narrow)
    assert metrics["kl/sampler"] > 1e-3 and metrics["kl/old"] < 1e-9 and metrics["moe/route_mismatch"] > 0.9
    assert distance(own, "old_logprobs", "ref_logprobs") < 1e-5
    for with_replay, without in zip(replayed, own, strict=True):
        assert np.array_equal(with_replay.ref_logprobs, without.ref_logprobs)
        assert np.array_equal(with_replay.values, without.values)
    assert "no routing replay" not in "".join(capsys.readouterr())

    unrouted, metrics = step_on_engine(settings, lambda routes: None)
    assert distance(unrouted, "old_logprobs", "ref_logprobs") < 1e-5 and "moe/route_mismatch" not in metrics
    assert "".join(capsys.readouterr()).count("no routing replay") == 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda routes: routes[:, 1:], "routes must be integers"),
        (lambda routes: routes[:, :, 1:], "The model has 3 layers with a router"),
        (lambda routes: routes + 256, f"from 0 to {EXPERTS - 1}"),
        (torch.zeros_like, "different experts"),
    ],
)
def test_bad_routes_are_refused(settings, spoil, message):
    with pytest.raises(UsageError, match=message):
        step_on_engine(settings, spoil)


PARTIAL = {"rollout.max_staleness": 1, "rollout.new_tokens_per_chunk": 2, "rollout.max_new_tokens": 14}
PARTIAL |= {"rollout.prompts_per_step": 3, "rollout.samples_per_prompt": 2, "algorithm.epochs": 1}
PARTIAL |= {"algorithm.minibatches": 1, "critic.on_actor": True, "critic.path": None, "optim.lr": 1e-2}


def test_partial_rollouts_resume_with_their_routes_bit_for_bit(settings, tmp_path):
    settings |= PARTIAL
    whole = PPOTrainer(ppo_config(settings, output=tmp_path / "whole")).train()
    assert whole[0]["moe/route_mismatch"] == 0 < whole[1]["moe/route_mismatch"]
    parts = [row for steps in (1, 2) for row in PPOTrainer(ppo_config(settings, train__steps=steps)).train()]
    assert results_only(parts) == results_only(whole)

    (state,) = Path(settings["output"]).glob("checkpoints/checkpoint_2/rank_state.*")
    samples = [sample for group in json.loads(state.read_text()) for sample in group["samples"]]
    assert [each["routes"]["stop"] - each["routes"]["start"] for each in samples] == [
        len(each["tokens"]) for each in samples
    ]


def record_on_layouts(configs):
    return [record_run(config, layout=Layout.create(config.parallel, rank_device())) for config in configs]


@pytest.mark.slow
def test_layouts_equal_one_process(settings, tmp_path):
    # The second update's routers have moved, so its gradients depend on the routes that reach each rank.
    settings |= {"train.steps": 1, "algorithm.epochs": 1, "optim.lr": 1e-2, "optim.eps": 1e-3}
    expected = record_run(ppo_config(settings))
    unreplayed = record_run(ppo_config(settings, output=tmp_path / "own", algorithm__routing_replay=False))
    with pytest.raises(AssertionError):
        assert_gradients_close(*(run["updates"]["actor"][1]["gradients"] for run in (unreplayed, expected)))
    layouts = [{"tp": 2, "pp": 2}, {"pp": 2, "virtual_stages": 2}]
    configs = [ppo_config(settings, output=tmp_path / str(index), parallel=each) for index, each in enumerate(layouts)]
    for actual in run_ranks(4, record_on_layouts, configs)[0]:
        assert_same_run(actual, expected)
