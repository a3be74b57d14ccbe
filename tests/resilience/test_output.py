"""What the output folder holds, and what may and may not write to it."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from mpt import PPOTrainer, load_config
from mpt.checkpoint.export import export_checkpoint
from mpt.checkpoint.output import Output
from mpt.checkpoint.reading import Checkpoint
from mpt.errors import UsageError
from tests.resilience.runs import checkpoint_names, train
from tests.tiny import ppo_config, read_rows


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_checkpoints_come_at_intervals_and_at_the_end_and_hold_no_pickle(settings, out):
    settings |= {"train.steps": 5, "checkpoint.every": 2, "checkpoint.keep": None}
    train(settings)
    assert checkpoint_names(out) == ["checkpoint_2", "checkpoint_4", "checkpoint_5"]
    assert load_config(out / "config.yaml") == ppo_config(settings)
    for path, content in contents(out / "checkpoints").items():
        if path.suffix == ".safetensors":
            assert safe_open(path, "pt").keys()
        else:
            json.loads(content) if path.suffix == ".json" else content.decode()
    train(settings, train__steps=6, checkpoint__keep=2)
    assert checkpoint_names(out) == ["checkpoint_5", "checkpoint_6"]


@pytest.mark.parametrize(("lower_is_better", "bests"), [(False, [2, 2, 5]), (True, [1, 3, 3])])
def test_best_checkpoint_follows_the_evaluation_across_resumes(settings, out, lower_is_better, bests):
    def planned(completions, trainer_state, **_):
        return [[0, 2, 5, 1, 4, 6, 3][trainer_state.global_step]] * len(completions)

    settings |= {"eval.every": 1, "eval.metric": "eval/metric/planned", "eval.lower_is_better": lower_is_better}
    for steps, best in zip((2, 4, 6), bests, strict=True):
        PPOTrainer(ppo_config(settings, train__steps=steps), eval_prompts=["a"], metric_fn=planned).train()
        assert Checkpoint(out / "checkpoints" / "best_checkpoint").step == best
    assert checkpoint_names(out) == ["best_checkpoint", "checkpoint_4", "checkpoint_6"]
    assert [row["step"] for row in read_rows(out / "eval.jsonl")] == list(range(7))


def test_with_lora_best_checkpoint_exports_the_model_and_the_adapter_of_its_step(settings, out, tmp_path):
    def planned(completions, trainer_state, **_):
        return [[0, 5, 1][trainer_state.global_step]] * len(completions)

    def exported(folder):
        return {str(file.relative_to(folder)): load_file(file) for file in folder.rglob("*.safetensors")}

    settings |= {"lora.rank": 2, "reference.path": None, "eval.every": 1, "eval.metric": "eval/metric/planned"}
    exports = []
    for steps in (1, 2):
        PPOTrainer(ppo_config(settings, train__steps=steps), eval_prompts=["a"], metric_fn=planned).train()
        exports.append(exported(out / "hf"))
    export_checkpoint(out / "checkpoints" / "best_checkpoint", tmp_path / "best")
    best = exported(tmp_path / "best")
    assert any(file.startswith("adapter/") for file in best) and len(best) > 1
    torch.testing.assert_close(best, exports[0], rtol=0, atol=0)
    for file, tensors in best.items():
        assert any(not torch.equal(tensor, exports[1][file][name]) for name, tensor in tensors.items()), file


def test_changed_keys_are_refused_with_the_way_out_and_free_keys_pass(settings, out):
    train(settings)
    before = contents(out)
    with pytest.raises(UsageError, match=r"optim\.lr=0\.001 \(now 0\.5\).*train\.init_from=\S+checkpoint_2"):
        train(settings, optim__lr=0.5, train__steps=3)
    with pytest.raises(UsageError, match=r"past train\.steps=1"):
        train(settings, train__steps=1)
    assert contents(out) == before
    free = {"train.steps": 3, "train.microbatch_tokens": 16, "train.recompute": True, "checkpoint.every": 7}
    assert train(settings | free | {"parallel.timeout": 99, "kernels": "torch"}) == [3]


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "hf/config.json", "checkpoints/checkpoint_1/x"])
def test_files_of_another_program_are_never_overwritten(settings, out, name):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("theirs")
    with pytest.raises(UsageError, match="not from an mpt run"):
        train(settings)
    assert contents(out) == {out / name: b"theirs"}


def test_two_jobs_cannot_share_a_folder(settings):
    with Output(ppo_config(settings)).claim(), pytest.raises(UsageError, match="Another job is writing"):
        train(settings)
    assert train(settings, train__steps=1) == [1]


def test_save_checkpoint_replaces_only_a_checkpoint(settings, tmp_path):
    trainer = PPOTrainer(ppo_config(settings))
    trainer.save_checkpoint(tmp_path / "own")
    trainer.train_step()
    trainer.save_checkpoint(tmp_path / "own")
    with pytest.raises(UsageError, match="exists and is not a checkpoint"):
        trainer.save_checkpoint(tmp_path)
    assert Checkpoint(tmp_path / "own").step == 1
