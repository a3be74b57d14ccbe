"""Saves that overlap training, that fail, and that are damaged later."""

import errno
import itertools
import os
import shutil
import threading

import pytest
import torch

from mpt import PPOTrainer
from mpt.checkpoint import reading as checkpoint
from mpt.checkpoint import saving
from mpt.checkpoint.output import Output
from mpt.checkpoint.reading import Checkpoint, DamagedCheckpoint
from mpt.checkpoint.resuming import newest_intact
from mpt.errors import UsageError
from mpt.parallel.axis import Axis
from mpt.reporting.console import Console
from mpt.training import run
from tests.resilience.runs import assert_same_output, checkpoint_names, stored_tensors, train
from tests.tiny import ppo_config

SHARD = "actor.exp_avg.00000.safetensors"


@pytest.fixture(scope="module")
def whole(base_settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    train(base_settings, output=folder, train__steps=3, checkpoint={"every": 1, "keep": None, "background": False})
    return folder


def test_a_save_holds_its_own_step_while_the_next_one_trains(settings, out, whole, monkeypatch):
    trainer = PPOTrainer(ppo_config(settings, train__steps=3, checkpoint__every=1, checkpoint__keep=None))
    stepped, write, step, seen = threading.Semaphore(0), saving.save_shards, trainer.train_step, []
    live = next(trainer.learners[0].optimizer.shards("weight")).data

    def step_and_tell():
        metrics = step()
        if trainer.step > 1:
            stepped.release()
        return metrics

    def write_late(shards, path):
        if path.name.startswith("actor.weight"):
            in_background = threading.current_thread() is not threading.main_thread()
            assert not in_background or stepped.acquire(timeout=60)
            in_flight = len(list(path.parent.parent.glob(".*.partial")))
            seen.append((trainer.step, in_background, shards[0].data.data_ptr() != live.data_ptr(), in_flight))
        write(shards, path)

    monkeypatch.setattr(saving, "save_shards", write_late)
    trainer.train_step = step_and_tell
    trainer.train()
    assert seen == [(2, True, True, 1), (3, True, True, 1), (3, False, False, 1)]
    for name in checkpoint_names(whole):
        torch.testing.assert_close(
            *(stored_tensors(each / "checkpoints" / name) for each in (out, whole)), rtol=0, atol=0
        )


def test_a_failed_background_save_stops_the_run_with_its_cause(settings, out, monkeypatch):
    def fail(shards, path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))

    monkeypatch.setattr(saving, "save_shards", fail)
    trainer = PPOTrainer(ppo_config(settings, train__steps=100, checkpoint__every=2))
    with pytest.raises(UsageError, match=r"No room on the disk in phase save.*checkpoint_2"):
        trainer.train()
    assert trainer.step <= 4
    assert not Output(trainer.config).saved()


def test_with_keep_1_a_failure_at_any_file_leaves_a_checkpoint(settings, out, tmp_path, monkeypatch):
    def rising(completions, trainer_state, **_):
        return [trainer_state.global_step] * len(completions)

    settings |= {"checkpoint.keep": 1, "eval.metric": "eval/metric/rising", "eval.max_new_tokens": 1}
    trainer = PPOTrainer(ppo_config(settings, train__steps=1), eval_prompts=["a"], metric_fn=rising)
    monkeypatch.setattr(run, "write_final_model", lambda *_: None)
    trainer.train()
    start, output, found = shutil.copytree(out, tmp_path / "start"), Output(trainer.config), []
    trainer.config.train.steps = 2
    # Only the files matter here, so a step need not train.
    trainer.train_step = lambda: setattr(trainer, "step", 2) or {"time/step": 0}
    trainer.evaluate = lambda: {"eval/metric/rising": 2}

    def failing(function, countdown):
        def call(*arguments, **options):
            if not next(countdown):
                raise OSError(errno.EIO, "planned")
            return function(*arguments, **options)

        return call

    for doomed in itertools.count():
        shutil.rmtree(out)
        shutil.copytree(start, out)
        trainer.step, trainer.best, trainer.unlogged, countdown = 1, 1, None, itertools.count(doomed, -1)
        with monkeypatch.context() as patch:
            for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
                patch.setattr(os, name, failing(getattr(os, name), countdown))
            try:
                trainer.train()
                break
            except OSError as error:
                assert "planned" in str(error)
        with output.claim():
            found.append(newest_intact(output, Axis(), Console(False)).step)
        assert all(name.startswith(("checkpoint_", "best_")) for name in checkpoint_names(out))
        for name in checkpoint_names(out):
            Checkpoint(out / "checkpoints" / name).check_files()
    # A failure before the step finds step 1, and one in its logs saves it. Then come those before and after publishing.
    assert [step for step, _ in itertools.groupby(found)] == [1, 2, 1, 2]
    assert min(found.count(1), found.count(2)) > 15
    assert checkpoint_names(out) == ["best_checkpoint", "checkpoint_2"]


def flip(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


def misstate_position(path):
    path.write_text(path.read_text().replace('"data_position": 9', '"data_position": 8'))


@pytest.mark.parametrize(
    ("name", "damage", "reason"),
    [
        (SHARD, lambda path: os.truncate(path, 100), "has 100 bytes instead of"),
        (SHARD, flip, "does not match its checksum"),
        (SHARD, os.remove, "cannot be read"),
        ("tokenizer/tokenizer.json", flip, "does not match its checksum"),
        ("manifest.json", lambda path: os.truncate(path, 100), "not a readable checkpoint"),
        ("manifest.json", lambda path: path.write_text("[]"), "not a readable checkpoint"),
        ("manifest.json", misstate_position, "does not match its checksum"),
    ],
)
def test_damage_falls_back_to_the_previous_checkpoint(settings, out, whole, capsys, name, damage, reason):
    shutil.copytree(whole, out)
    damage(out / "checkpoints" / "checkpoint_3" / name)
    assert train(settings, train__steps=3, checkpoint__keep=1) == [3]
    warning = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("Warning"))
    assert reason in warning
    assert "falling back to checkpoint_2" in warning
    assert checkpoint_names(out) == ["checkpoint_3", "damaged_checkpoint_3"]
    assert_same_output(out, whole, 3)


def test_the_fallback_stays_and_with_none_left_the_run_refuses(settings, out, whole, tmp_path):
    shutil.copytree(whole, out)
    flip(out / "checkpoints" / "checkpoint_3" / SHARD)
    assert train(settings, train__steps=2, checkpoint__keep=1) == []
    assert checkpoint_names(out) == ["checkpoint_1", "checkpoint_2", "damaged_checkpoint_3"]
    shutil.rmtree(out / "checkpoints" / "checkpoint_1")
    flip(out / "checkpoints" / "checkpoint_2" / SHARD)
    for _ in range(2):
        with pytest.raises(UsageError, match=f"no intact checkpoint.*{SHARD}"):
            train(settings)
    with pytest.raises(DamagedCheckpoint, match=SHARD):
        train(settings, train__steps=3, train__init_from=out / "checkpoints/checkpoint_2", output=tmp_path / "fork")
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(UsageError, match="finished run whose checkpoints are gone"):
        train(settings)


def test_each_file_is_hashed_once_on_a_save_and_once_on_a_load(settings, out, monkeypatch):
    hashed, facts, seal = [], checkpoint.file_facts, saving.seal
    monkeypatch.setattr(checkpoint, "file_facts", lambda path: hashed.append(path.name) or facts(path))
    monkeypatch.setattr(saving, "seal", lambda path: hashed.append(path.name) or seal(path))
    monkeypatch.setattr(Axis, "gather_objects", lambda self, item: [item])
    saved = out / "checkpoints" / "checkpoint_1"
    actions = [lambda: train(settings, train__steps=1)] * 2
    for action in (*actions, lambda: [Checkpoint(saved).check_files(Axis(3, rank)) for rank in range(3)]):
        hashed.clear()
        action()
        assert sorted(hashed) == sorted(os.path.basename(name) for name in Checkpoint(saved).files)
