"""Callbacks and the profiler."""

import gzip
import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import mpt
from mpt.checkpoint.manifest import Manifest
from tests.ranks import run_ranks
from tests.resilience.runs import assert_same_output, checkpoint_names, small_settings
from tests.tiny import ppo_config, read_rows


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    settings = small_settings(tmp_path_factory.mktemp("run"))
    return settings | {"data.eval": settings["data.train"], "eval.every": 2, "train.steps": 4, "checkpoint.keep": None}


class Script(mpt.Callback):
    """Notes every call, and makes the requests that `plan` has for a hook and a step."""

    def __init__(self, plan=None):
        self.plan = plan or {}
        self.calls = []
        self.rows = []

    def act(self, hook, event):
        self.calls.append((hook, event.step))
        if request := self.plan.get((hook, event.step)):
            getattr(event, f"request_{request}")()

    def on_step(self, event):
        self.rows.append(dict(event.metrics))
        event.metrics.clear()
        self.act("step", event)

    def on_evaluation(self, event):
        assert all(name.startswith("eval/") for name in event.metrics)
        self.act("evaluation", event)

    def on_save(self, event):
        assert Manifest(event.folder).step == event.step
        self.act("save", event)

    def on_end(self, event):
        assert (event.folder / "config.json").exists()
        self.act("end", event)


def test_a_run_that_a_callback_stops_carries_on_as_if_it_had_not(settings, tmp_path):
    script = Script({("step", 1): "save", ("step", 3): "stop"})
    rows = mpt.PPOTrainer(ppo_config(settings, output=tmp_path / "cut")).train(callbacks=[script])
    assert script.calls == [
        *[("evaluation", 0), ("step", 1), ("save", 1), ("step", 2), ("evaluation", 2), ("save", 2)],
        *[("step", 3), ("save", 3), ("end", 3)],
    ]
    assert script.rows == rows == read_rows(tmp_path / "cut" / "metrics.jsonl")
    assert checkpoint_names(tmp_path / "cut") == ["best_checkpoint", "checkpoint_1", "checkpoint_3"]
    for name in ("cut", "whole"):
        mpt.PPOTrainer(ppo_config(settings, output=tmp_path / name)).train()
    assert_same_output(tmp_path / "cut", tmp_path / "whole", 4)


def test_a_supervised_job_calls_a_failed_callback_again(settings, tmp_path):
    class FailsOnce(Script):
        def on_step(self, event):
            super().on_step(event)
            assert len(self.calls) != 2, "the tracker is down"

    keys = {"model.path": settings["model.path"], "output": tmp_path, "train.steps": 3, "train.batch_size": 2}
    config = mpt.load_config(None, keys, mpt.SFTConfig)
    script = FailsOnce()
    with pytest.raises(AssertionError, match="the tracker is down"):
        mpt.SFTTrainer(config, examples=["a cat", "a dog"]).train(callbacks=script)
    trainer = mpt.SFTTrainer(config, examples=["a cat", "a dog"])
    trainer.train(callbacks=script)
    assert [step for hook, step in script.calls if hook == "step"] == [1, 2, 2, 3]
    assert [row["step"] for row in read_rows(tmp_path / "metrics.jsonl")] == [1, 2, 3]

    class FromTRL(mpt.Callback):
        def on_step_end(self, event): ...

    for wrong, cause in ((Script, "takes instances"), (FromTRL(), "on_step_end would never be called")):
        with pytest.raises(mpt.UsageError, match=cause):
            trainer.train(callbacks=[wrong])


def traced_phases(path):
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    names = {event.get("name", "") for event in events}
    assert "aten::mm" in names
    return {name.removeprefix("mpt/") for name in names if name.startswith("mpt/")}


def test_chosen_steps_are_profiled_with_their_phases(settings, tmp_path):
    keys = {"model.path": settings["model.path"], "output": tmp_path, "train.steps": 3, "train.batch_size": 2}

    def train(**log):
        mpt.SFTTrainer(mpt.load_config(None, keys | {"log": log}, mpt.SFTConfig), examples=["a cat", "a dog"]).train()

    for steps, ranks, cause in (([0], [0], "from 1"), ([4], [0], "ends at step 3"), ([1], [1], "last rank is 0")):
        with pytest.raises(mpt.UsageError, match=cause):
            train(profile_steps=steps, profile_ranks=ranks)
    train(profile_steps=[2])
    (trace,) = (tmp_path / "profile").iterdir()
    assert trace.name == "step_2.rank_0.json.gz"
    assert traced_phases(trace) >= {"step 2", "data", "update"}


class ReadsWeights(mpt.Callback):
    """A step's weights are whole as soon as it is reported, though the loop gathers them in the background."""

    def weights(self, event):
        return [parameter.detach().clone() for parameter in event.trainer.actor.parameters()]

    def on_step(self, event):
        self.seen = self.weights(event)

    def on_save(self, event):
        torch.testing.assert_close(self.seen, self.weights(event), rtol=0, atol=0)


def _only_the_last_rank_has_a_callback(settings):
    script = Script({("step", 1): "save", ("save", 2): "stop"})
    config = ppo_config(settings, log__profile_steps=[1], log__profile_ranks=[1])
    rows = mpt.PPOTrainer(config).train(callbacks=[ReadsWeights(), script] if dist.get_rank() else [])
    return [row["step"] for row in rows], script.calls


@pytest.mark.slow
def test_all_ranks_follow_the_request_of_one(settings, tmp_path):
    (first, _), (second, calls) = run_ranks(2, _only_the_last_rank_has_a_callback, settings | {"output": str(tmp_path)})
    assert first == second == [1, 2]
    # The best checkpoint's callback asked to stop, which then needed the numbered one too.
    assert calls[-3:] == [("save", 2), ("save", 2), ("end", 2)]
    assert checkpoint_names(tmp_path) == ["best_checkpoint", "checkpoint_1", "checkpoint_2"]
    (trace,) = Path(tmp_path, "profile").iterdir()
    assert trace.name == "step_1.rank_1.json.gz"
    assert traced_phases(trace) >= {"step 1", "generate", "reward", "actor", "critic"}
