"""The remote engine, against real server processes."""

import socket
from pathlib import Path

import numpy as np
import pytest

from mpt import Actor, PPOTrainer, Tokenizer, UsageError
from mpt.rollout import PartialRolloutManager, RolloutConfig, RolloutRequest, SamplingConfig, build_rollout
from tests.generation.serving import TOKEN, serving, wait_for
from tests.rollout.test_engines import TWO_TURNS
from tests.tiny import ppo_config, ppo_settings, read_rows
from tests.training.recording import assert_same_run, record_run


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("remote")
    (folder / "weights").mkdir()
    settings = ppo_settings(folder)
    with serving(settings["model.path"], f"server.weights_dir={folder / 'weights'}") as server:
        yield settings, {"engine": "remote", "servers": [server.url], "weights_dir": str(folder / "weights")}, server


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    monkeypatch.setenv("MPT_SERVER_TOKEN", TOKEN)


@pytest.mark.parametrize("changes", [{}, TWO_TURNS], ids=["one turn", "two turns"])
def test_synchronous_training_on_a_server_equals_training_in_place(shared, tmp_path, changes):
    settings, remote, _ = shared
    settings = settings | changes | {"rollout.new_tokens_per_chunk": 4}
    expected = record_run(ppo_config(settings, output=tmp_path / "local"))
    assert_same_run(record_run(ppo_config(settings, output=tmp_path / "remote", rollout=remote)), expected)


def test_asynchronous_training_keeps_to_its_staleness_bound_across_a_resume(shared, tmp_path):
    settings, remote, _ = shared
    settings = settings | {"rollout": remote | {"max_staleness": 2, "new_tokens_per_chunk": 2}, "output": tmp_path}
    first = PPOTrainer(ppo_config(settings, train__steps=2))
    first.train()
    first.close()
    second, ages = PPOTrainer(ppo_config(settings, train__steps=6)), []
    learn = second.learn

    def learn_and_note_ages(experience):
        ages.extend(second.step - sample.versions.min() for sample in experience.samples)
        return learn(experience)

    second.learn = learn_and_note_ages
    second.train()
    second.close()
    assert 0 < max(ages) <= 2
    groups = [row["group"] for step in range(1, 7) for row in read_rows(Path(tmp_path, f"rollouts/step_{step}.jsonl"))]
    assert sorted(groups) == sorted([*set(groups)] * 3)
    assert set(groups) >= set(range(20))


def test_a_server_with_other_weights_is_reloaded_before_its_tokens_count(shared):
    settings, remote, server = shared
    actor, tokenizer = Actor.from_pretrained(settings["reference.path"]), Tokenizer.load(settings["model.path"])
    engine = build_rollout(RolloutConfig(**remote), actor, tokenizer)
    engine.sync_weights(41)
    engine.sync_weights(42)
    assert server.call("/mpt/reload", {"path": "mpt_weights_41", "version": 41}, TOKEN)[0] == 200
    request, sampling = RolloutRequest.of([np.array([5, 6])], 0, seeds=[1]), SamplingConfig(8, ignore_eos=True)
    batch = engine.generate(request, sampling)
    engine.shutdown()
    assert batch.weight_versions[0, 2:].tolist() == [42] * 8
    assert batch.input_ids.equal(build_rollout(RolloutConfig(), actor, tokenizer).generate(request, sampling).input_ids)


def test_two_servers_share_the_samples_and_killing_one_loses_and_repeats_none(shared):
    settings, remote, survivor = shared
    path, sampling = settings["model.path"], SamplingConfig(80, n_samples_per_prompt=3, ignore_eos=True)
    local = build_rollout(RolloutConfig(), Actor.from_pretrained(path), Tokenizer.load(path))
    expected = local.engine.generate([[number + 1] for number in range(8)], sampling, range(8))
    with serving(path, f"server.weights_dir={remote['weights_dir']}") as victim:
        engine = build_rollout(
            RolloutConfig(**remote | {"servers": [victim.url, survivor.url]}), Actor.from_pretrained(path)
        )
        engine.sync_weights(0)
        complete, calls = engine.pool._complete, []

        def note_and_complete(server, chunk):
            calls.append((chunk.key, server.url))
            return complete(server, chunk)

        engine.pool._complete = note_and_complete
        manager = PartialRolloutManager(engine, new_tokens_per_chunk=8)
        for number in range(8):
            manager.request_queue.put((number, [number + 1], sampling, number))
        wait_for(lambda: manager.run_step() or (manager.chunk_requests > 48 and engine.pool.servers[0].load))
        before_the_kill = calls.copy()
        victim.process.kill()
        wait_for(lambda: manager.run_step() or manager.is_idle)
        engine.shutdown()
    homes = dict(before_the_kill)
    assert len(homes) < len(before_the_kill)
    assert all(url == homes[key] for key, url in before_the_kill)
    assert set(homes.values()) == {victim.url, survivor.url}
    replies = sorted(manager.reply_queue.get() for _ in range(8))
    assert manager.reply_queue.empty()
    assert engine.pool.servers[0].resting_until
    assert [each.completion_ids.tolist() for _, group in replies for each in group] == [
        each.tokens for each in expected
    ]


def test_failures_are_bounded_and_name_their_cause(shared, monkeypatch):
    settings, remote, _ = shared
    request = RolloutRequest.of([np.array([5])], 0)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"http://127.0.0.1:{mute.getsockname()[1]}"
        engine = build_rollout(RolloutConfig(engine="remote", servers=[url], timeout=0.5, retries=1))
        with pytest.raises(UsageError, match=r"in 2 tries.*rollout\.timeout"):
            engine.generate(request, SamplingConfig(4))
        engine.shutdown()

    engine = build_rollout(RolloutConfig(**remote), Actor.from_pretrained(settings["model.path"]))
    with pytest.raises(UsageError, match="answered 400"):
        engine.generate(request, SamplingConfig(4000))
    monkeypatch.setenv("MPT_SERVER_TOKEN", "wrong")
    with pytest.raises(UsageError, match="answered 40"):
        engine.sync_weights(1)
    engine.shutdown()
