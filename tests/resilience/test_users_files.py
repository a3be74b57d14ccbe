"""A run deletes or overwrites only what it wrote itself, and never an input."""

import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from typer.testing import CliRunner

from mpt import PPOTrainer, load_config
from mpt.checkpoint.output import Output
from mpt.checkpoint.reading import Checkpoint
from mpt.cli.main import build_app
from mpt.errors import UsageError
from tests.resilience.runs import checkpoint_names, train
from tests.tiny import ppo_config, read_rows

KEYS = {"checkpoint.every": 1, "checkpoint.keep": None, "eval.every": 1, "eval.metric": "eval/metric/rising"}


def rising(completions, trainer_state, **_):
    return [trainer_state.global_step] * len(completions)


def run(settings, **changes):
    return PPOTrainer(ppo_config(settings | KEYS, **changes), eval_prompts=["a"], metric_fn=rising).train()


def state(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def plant(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my {name}")


def missing(folder, names, suffix=""):
    paths = {name: folder / f"{name}{suffix}" for name in names}
    return [name for name, path in paths.items() if not path.is_file() or path.read_text() != f"my {name}"]


@pytest.fixture(scope="module")
def three_steps(base_settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    run(base_settings, output=folder, train__steps=3)
    return folder


@pytest.fixture
def finished(three_steps, out):
    return shutil.copytree(three_steps, out)


def test_a_run_that_takes_no_step_changes_nothing(settings, finished):
    plant(finished, ["hf/README.md", "hf/model.gguf", "hf/.git/HEAD", "hf/generation_config.json"])
    before = state(finished)
    assert run(settings, train__steps=3, checkpoint__keep=1, log__tensorboard=True) == []
    assert state(finished) == before


def test_a_finished_run_exports_again_if_its_model_is_gone_or_another_type_is_asked_for(settings, finished):
    weights = finished / "hf" / "model.safetensors"
    before = weights.read_bytes()
    weights.unlink()
    run(settings, train__steps=3)
    assert weights.read_bytes() == before
    for dtype in ("bf16", "auto"):
        run(settings, train__steps=3, checkpoint__export_dtype=dtype)
        assert {tensor.element_size() for tensor in load_file(weights).values()} == {2}


def test_further_steps_keep_the_users_files_wherever_they_are(settings, finished, capsys):
    stay = [
        *("hf/README.md", "hf/.git/HEAD", "hf/adapter/notes", ".lock", ".notes.partial", ".notes.replaced"),
        *("checkpoints/checkpoint_1/notes", "checkpoints/checkpoint_2/actor/config.json", "checkpoints/.a.partial/b"),
        *("checkpoints/best_checkpoint/actor/notes", "checkpoints/checkpoint_4/notes", "checkpoints/checkpoint_9/x"),
        *("checkpoints/checkpoint_007/manifest.json", "rollouts/step_99.jsonl", "rollouts/.mine.partial"),
    ]
    in_the_way = ["hf/config.json", "rollouts/step_4.jsonl", "checkpoints/best_checkpoint/actor/config.json"]
    for name in stay + in_the_way:
        (finished / name).unlink(missing_ok=True)  # Checkpoints share files through hard links.
    plant(finished, stay + in_the_way)
    assert [row["step"] for row in run(settings, train__steps=5, checkpoint__keep=1)] == [4, 5]
    assert missing(finished, stay) == missing(finished, in_the_way, ".kept") == []
    assert "It is now config.json.kept" in capsys.readouterr().out
    assert [path.name for path in Output(ppo_config(settings)).saved()] == ["checkpoint_5"]
    assert os.listdir(finished / "checkpoints" / "checkpoint_1") == ["notes"]
    for name in ("best_checkpoint", "checkpoint_5"):
        Checkpoint(finished / "checkpoints" / name).check_files()
    assert json.loads((finished / "hf" / "config.json").read_text())["model_type"] == "llama"


def test_what_was_moved_to_another_disk_and_linked_stays_there(settings, finished, tmp_path):
    for name in ("hf", "checkpoints/checkpoint_1", "metrics.jsonl"):
        (finished / name).symlink_to((finished / name).rename(tmp_path / Path(name).name))
    old = (tmp_path / "hf" / "model.safetensors").read_bytes()
    run(settings, train__steps=4, checkpoint__keep=1)
    Checkpoint(tmp_path / "checkpoint_1").check_files()
    assert (tmp_path / "hf" / "model.safetensors").read_bytes() != old
    assert len(read_rows(tmp_path / "metrics.jsonl")) == 4


def test_a_rerun_without_the_earlier_keep_keeps_what_was_kept(settings, finished):
    keys = {key: value for key, value in (settings | KEYS).items() if key != "checkpoint.keep"}
    for steps in (3, 4, 5):
        PPOTrainer(ppo_config(keys, train__steps=steps), eval_prompts=["a"], metric_fn=rising).train()
    assert checkpoint_names(finished) == ["best_checkpoint", *(f"checkpoint_{step}" for step in range(1, 6))]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("data.eval", "eval.jsonl"),
        ("data.eval", {"maths": ["rollouts/step_1.jsonl"]}),
        ("data.train", "*.jsonl"),
        ("data.train", "**/*.jsonl"),
        ("data.chat_template", "hf/chat_template.jinja"),
        ("reward.function", {"hf/reward.py:score": 2}),
        *((key, "hf") for key in ("model.path", "reference.path", "critic.path", "reward.model", "lora.path")),
        ("train.init_from", "checkpoints/checkpoint_1"),
    ],
)
def test_an_input_is_never_where_the_run_writes(settings, finished, monkeypatch, key, value):
    monkeypatch.chdir(finished)
    plant(finished, ["hf/reward.py"])
    with pytest.raises(UsageError, match=rf"{key}=\S+ (is an input|would also read)"):
        Output(ppo_config(settings | {"output": ".", key: value})).check()


def test_data_that_is_named_like_a_log_is_never_written_to(settings, out, monkeypatch):
    out.mkdir()
    monkeypatch.chdir(out)
    train(settings, output=".", train__steps=1)
    (out / "eval.jsonl").write_text('{"prompt": "a"}')
    before = state(out)
    with pytest.raises(UsageError, match=r"data\.eval=eval\.jsonl is an input"):
        train(settings, output=".", data__eval="eval.jsonl")
    with pytest.raises(UsageError, match=r"eval\.jsonl exists, but not from an mpt run\. .* rename it"):
        train(settings, output=".")
    assert state(out) == before


def test_save_checkpoint_spares_other_manifests_inputs_and_notes(settings, tmp_path):
    trainer = PPOTrainer(ppo_config(settings))
    trainer.save_checkpoint(tmp_path / "own")
    plant(tmp_path, names := ["own/notes", "site/manifest.json"])
    trainer.save_checkpoint(tmp_path / "own")
    with pytest.raises(UsageError, match="exists and is not a checkpoint"):
        trainer.save_checkpoint(tmp_path / "site")
    trainer.config.train.init_from = str(tmp_path / "own")
    with pytest.raises(UsageError, match=r"train\.init_from=\S+ is an input"):
        trainer.save_checkpoint(tmp_path / "own")
    assert missing(tmp_path, names) == []


def test_a_report_replaces_only_a_report(finished):
    plant(finished, ["report.png"])
    run_folder = finished.rename(finished.with_name("$\\oops$"))
    for _ in range(2):
        CliRunner().invoke(build_app(), ["report", str(run_folder)], catch_exceptions=False)
    assert sorted(path.name for path in run_folder.glob("report*")) == ["report.png", "report.png.kept"]
    assert missing(run_folder, ["report.png"], ".kept") == []


def test_a_run_of_the_first_release_resumes_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "run"))
    out = Path("output")
    plant(out, names := ["hf/README.md", "hf/.git/HEAD", "checkpoints/checkpoint_2/notes", ".lock"])
    plant(out, ["hf/model.safetensors"])
    before = state(out)
    assert PPOTrainer(load_config("output/config.yaml")).train() == []
    assert state(out) == before
    PPOTrainer(load_config("output/config.yaml", ["train.steps=3", "checkpoint.keep=1"])).train()
    assert missing(out, names) == missing(out, ["hf/model.safetensors"], ".kept") == []
    assert load_file("output/hf/model.safetensors")
    assert os.listdir("output/checkpoints/checkpoint_2") == ["notes"]
