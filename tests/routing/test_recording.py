"""Whichever way a sample is made, its routes are those that the model chose in each of its rows."""

import asyncio

import numpy as np
import pytest
import torch

from mpt import PPOTrainer
from mpt.data.routes import routes_from_text
from mpt.data.sample import Sample
from mpt.generation import SamplingConfig
from tests.generation.oracle import drain, make_engine
from tests.generation.serving import TOKEN, serving_here
from tests.routing.oracle import ForcedModel, assert_routed_by
from tests.tiny import ppo_config, save_model


@pytest.fixture(scope="module")
def model(path):
    return ForcedModel(path)


def as_sample(prompt, tokens, routes):
    sample = Sample(np.array(prompt), np.array(tokens), np.ones(len(tokens), bool), 0)
    sample.prompt_routes, sample.routes = np.split(routes, [len(prompt) - 1])
    return sample


def start(engine, prompts, sampling):
    generations = [each for seed, prompt in enumerate(prompts) for each in engine.add(prompt, sampling, seed)]
    for generation in generations:
        generation.routes_from = 0
    return generations


def test_routes_survive_preemption_and_come_out_of_the_prefix_cache(path, model):
    rng = np.random.default_rng(0)
    common = rng.integers(1, 400, 40)
    prompts = [[*common[:length], *rng.integers(1, 400, 2)] for length in (0, 14, 21, 40)]
    sampling = SamplingConfig(24, n_samples_per_prompt=2, stop_ids=range(8))
    engine = make_engine(path, pages=9, burst=3, prefill_tokens=16)
    with engine.tracked_weights():
        first = start(engine, prompts, sampling)
        drain(engine)
        later = start(engine, [[*first[-1].all_ids, 5, 6]], sampling)
        drain(engine)
    assert engine.scheduler.preemptions and later[0].cached_tokens > 40
    assert_routed_by(model, [as_sample(each.prompt_ids, each.tokens, each.routes.rows()) for each in first + later])


def test_a_row_that_is_read_again_under_new_weights_keeps_its_first_routes(path):
    engine = make_engine(path)
    (generation,) = start(engine, [range(1, 20)], SamplingConfig(8, ignore_eos=True))
    for _ in range(4):
        engine.step()
    before = generation.routes.rows().copy()
    engine.model.blocks[0].mlp.router.weight.data.neg_()
    engine.weights_changed(1)
    drain(engine)
    (fresh,) = start(engine, [generation.all_ids[:-1]], SamplingConfig(1))
    drain(engine)
    old, new = np.split(generation.routes.rows(), [len(before)])
    assert np.array_equal(old, before) and (old[:, 0] != fresh.routes.rows(0, len(old))[:, 0]).all()
    assert np.array_equal(new[:, :-1], fresh.routes.rows(len(old))[:, :-1])


async def text_episode(episode):
    episode.append(" so")
    await episode.generate(max_new_tokens=3)
    episode.append(" 42.")
    await episode.generate(max_new_tokens=3)
    episode.append("!")


async def branching_episode(episode):
    """Two requests at once, then one that extends an answer, one that rewrites it, and one with a new root."""
    question = [{"role": "user", "content": episode.prompt}]
    rivals = (question, [{"role": "user", "content": episode.prompt + "?"}])
    answers = await asyncio.gather(*(episode.chat(each, max_new_tokens=2) for each in rivals))
    for answer in (answers[0].message, {"role": "assistant", "content": "no"}):
        await episode.chat([*question, answer, {"role": "user", "content": "and"}], max_new_tokens=2)
    await episode.chat([{"role": "system", "content": "hi"}], max_new_tokens=2)


SMALL = {"rollout.prompts_per_step": 2, "rollout.samples_per_prompt": 2, "rollout.new_tokens_per_chunk": 2}
SMALL |= {"algorithm.kl_coef": 0.0, "reference.path": None, "critic.path": None, "critic.on_actor": True}
ROLLOUTS = {
    "one turn": {},
    "text": {"rollout.function": f"{__name__}:text_episode", "rollout.max_new_tokens": 20},
    "tree": {"rollout.function": f"{__name__}:branching_episode", "rollout.max_new_tokens": 65},
}


@pytest.mark.parametrize("is_remote", [False, True], ids=["in place", "on a server"])
@pytest.mark.parametrize("kind", ROLLOUTS)
def test_training_samples_have_the_routes_of_every_row(settings, model, tmp_path, monkeypatch, kind, is_remote):
    monkeypatch.setenv("MPT_SERVER_TOKEN", TOKEN)
    settings |= SMALL | ROLLOUTS[kind]

    def collect(**changes):
        trainer = PPOTrainer(ppo_config(settings, **changes))
        try:
            return trainer.collect().samples
        finally:
            trainer.close()

    if is_remote:
        with serving_here(make_engine(settings["model.path"]), weights_dir=str(tmp_path)) as server:
            samples = collect(rollout={"engine": "remote", "servers": [server.url], "weights_dir": str(tmp_path)})
    else:
        samples = collect()
    assert len(samples) == 4 and {sample.routes.dtype for sample in samples} == {np.dtype(np.int8)}
    assert kind != "tree" or all((sample.parents == -1).any() for sample in samples)
    assert_routed_by(model, samples)


def test_the_server_gives_routes_from_a_position_and_refuses_what_it_cannot_give(path, model, tmp_path):
    request = {"prompt": [5, 6, 7, 8], "max_tokens": 3, "ignore_eos": True, "return_token_ids": True}
    with serving_here(make_engine(path)) as server:
        (choice,) = server.call("/v1/completions", request | {"routes_from": 3})[1]["choices"]
        assert "routes" not in server.call("/v1/completions", request)[1]["choices"][0]
        for mistake in ({"routes_from": 4}, {"routes_from": -1}, {"routes_from": 0, "n": 2}):
            status, reply = server.call("/v1/completions", request | mistake)
            assert status == 400 and "routes_from" in reply["error"]["message"]
    with torch.no_grad():
        expected = model([*request["prompt"], *choice["token_ids"]]).own_routes[3:-1]
    assert np.array_equal(routes_from_text(choice["routes"], 3), expected)
    with pytest.raises(ValueError, match="routes must be"):
        routes_from_text(choice["routes"], 4)
    with serving_here(make_engine(save_model(tmp_path))) as server:
        status, reply = server.call("/v1/completions", request | {"routes_from": 0})
    assert status == 400 and "has no router" in reply["error"]["message"]
