"""A resume notices every change to what the run means."""

from pathlib import Path

import pytest

from mpt import DPOConfig, GRPOConfig, PPOTrainer, RewardModelConfig, RewardTrainer, load_config
from mpt.checkpoint.best import lower_is_better
from mpt.checkpoint.manifest import write_manifest
from mpt.checkpoint.reading import Checkpoint
from mpt.checkpoint.run_inputs import changed_code, code_fingerprints
from mpt.checkpoint.same_run import changed_settings, stored_settings
from mpt.errors import UsageError
from mpt.plugins import forget_edited_files
from tests.resilience.runs import train
from tests.tiny import ppo_config, read_rows

REWARD = """
def score(completions, trainer_state, **_):
    assert trainer_state.global_step != {crash}
    return [{value}] * len(completions)
"""


def test_an_edited_config_yaml_is_compared_with_the_checkpoint_and_never_replaced(settings, out):
    train(settings, train__steps=1)
    file, text = out / "config.yaml", (out / "config.yaml").read_text()
    file.write_text(text.replace("lr: 0.001", "lr: 0.5"))
    with pytest.raises(UsageError, match=r"optim\.lr=0\.001 \(now 0\.5\)"):
        PPOTrainer(load_config(file)).train()
    file.write_text(edited := "# Mine.\n" + text.replace(" steps: 1\n", " steps: 2\n"))
    assert [row["step"] for row in PPOTrainer(load_config(file, ["log.tensorboard=false"])).train()] == [2]
    assert file.read_text() == edited


def test_a_mended_reward_carries_on_and_is_recorded(settings, out, tmp_path, capsys):
    file = tmp_path / "reward.py"
    settings |= {"reward.function": f"{file}:score", "train.steps": 3}
    file.write_text(REWARD.format(crash=2, value=1))
    with pytest.raises(AssertionError):
        train(settings)
    file.write_text(REWARD.format(crash=9, value=2))
    assert train(settings) == [3]
    assert "Warning: reward.py (reward.function) changed since the checkpoint" in capsys.readouterr().out
    assert [row["reward/mean"] for row in read_rows(out / "metrics.jsonl")] == [1, 1, 2]
    assert read_rows(out / "code_changes.jsonl") == [{"step": 3, "changed": ["reward.py (reward.function)"]}]
    assert train(settings) == []
    file.write_text(REWARD.format(crash=9, value=3))
    with pytest.raises(UsageError, match=r"reward\.py .* changed after this run finished.*raise train\.steps"):
        train(settings)


def test_each_kind_of_code_is_fingerprinted(tmp_path):
    keys = ["reward.function", "eval.function", "rollout.function", "algorithm.loss", "algorithm.advantage"]
    files = {key: tmp_path / f"{key.replace('.', '_')}.py" for key in keys}
    config = load_config(None, {key: f"{file}:f" for key, file in files.items()})
    config.data.chat_template = str(tmp_path / "chat.jinja")
    files |= {"data.chat_template": tmp_path / "chat.jinja", "helper_of_code.py": tmp_path / "helper_of_code.py"}
    for file in files.values():
        file.write_text("import helper_of_code\nf = print\n")
    before = code_fingerprints(config, {"reward_fn": train})
    assert changed_code(before, code_fingerprints(config, {"reward_fn": read_rows})) == ["reward_fn"]
    for key, file in files.items():
        file.write_text(file.read_text() + "edited = True\n")
        forget_edited_files()
        now = code_fingerprints(config, {})
        changed, before = changed_code(before, now), now
        assert changed
        assert all(key in name for name in changed)


def test_the_imports_of_a_named_module_are_fingerprinted(tmp_path, monkeypatch):
    texts = {
        "graded/rewards.py": "import json, torch\nfrom . import grader\nscore = print\n",
        "graded/grader.py": "def grade():\n    import graded_limits.strict\n",
        "graded/__init__.py": "",
        "graded/unused.py": "",
        "graded_limits/__init__.py": "LIMIT = 1\n",
        "graded_limits/strict.py": "",
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    found = code_fingerprints(load_config(None, {"reward.function": "graded.rewards:score"}), {})
    files = {name.removesuffix(" (reward.function)") for name in found}
    assert files == {
        "rewards.py",
        "grader.py",
        "__init__.py",
        "../graded_limits/__init__.py",
        "../graded_limits/strict.py",
    }


def test_namesakes_and_late_imports_are_fingerprinted(tmp_path):
    files = [tmp_path / name for name in ("math/reward.py", "code/reward.py", "math/late_helper.py")]
    for file in files:
        file.parent.mkdir(exist_ok=True)
        file.write_text("def score():\n    import late_helper\n")
    config = load_config(None, {"reward.function": [f"{file}:score" for file in files[:2]]})
    for number, file in enumerate(files):
        before = code_fingerprints(config, {})
        file.write_text(f"{file.read_text()}edit = {number}\n")
        forget_edited_files()
        assert changed_code(before, code_fingerprints(config, {})) == [f"{file.name} (reward.function)"]


def test_functions_of_one_name_must_keep_their_order():
    def config(*specs):
        return load_config(None, {"reward.function": dict.fromkeys(specs, 1.0)})

    state = {"settings": stored_settings(config("a.py:score", "b.py:score", "b.py:other"))}
    assert not changed_settings(state, config("b.py:other", "a.py:score", "b.py:score"))
    assert changed_settings(state, config("b.py:score", "a.py:score", "b.py:other"))


def test_a_first_release_config_yaml_loses_its_secret_on_a_resume(settings, out, tmp_path, monkeypatch):
    train(settings, train__steps=1, checkpoint__keep=2, data__chat_template_kwargs={"api_key": "hunter22"})
    saved = Checkpoint(out / "checkpoints" / "checkpoint_1")
    del saved.state["code"]
    write_manifest(saved.folder, 1, saved.state, saved.files)
    (out / ".mpt_ledger.jsonl").unlink()
    monkeypatch.setenv("API_KEY", "hunter22")
    text = (out / "config.yaml").read_text()
    assert "hunter22" in text
    (tmp_path / "run.yaml").write_text(text.replace("hunter22", "${oc.env:API_KEY}"))
    PPOTrainer(load_config(tmp_path / "run.yaml", ["train.steps=2"])).train()
    assert "hunter22" not in (out / "config.yaml").read_text()


def test_a_key_that_the_checkpoint_lacks_blocks_nothing(settings, out, capsys):
    train(settings, train__steps=1)
    saved = Checkpoint(out / "checkpoints" / "checkpoint_1")
    del saved.state["settings"]["optim.eps"], saved.state["settings"]["optim.beta1"]
    write_manifest(saved.folder, 1, saved.state, saved.files)
    assert train(settings) == [2]
    assert "were trained without optim.eps=1e-05.\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("schema", "metric", "is_lower"),
    [
        (DPOConfig, None, True),
        (DPOConfig, "eval/accuracy", False),
        (DPOConfig, "eval/loss/margin", False),
        (DPOConfig, "eval/reward/loss", True),
        (GRPOConfig, None, False),
        (GRPOConfig, "eval/maths/pass@4", False),
        (GRPOConfig, "eval/reward/syntax_errors", False),
        (GRPOConfig, "eval/metric/syntax_errors", True),
        (GRPOConfig, "eval/metric/perplexity", True),
        (GRPOConfig, "eval/metric/answer", False),
    ],
)
def test_the_direction_follows_the_metric_unless_it_is_given(schema, metric, is_lower):
    for given, expected in ((None, is_lower), (True, True), (False, False)):
        config = load_config(None, {"eval.metric": metric, "eval.lower_is_better": given}, schema)
        assert lower_is_better(config.eval) == expected


def train_for_accuracy(settings, steps, **keys):
    own = {key: settings[key] for key in ("output", "model.path")}
    own |= {"train.steps": steps, "train.batch_size": 1, "eval.every": 1, "eval.metric": "eval/accuracy"}
    pairs = [{"prompt": "a", "chosen": "b", "rejected": "c"}]
    trainer = RewardTrainer(load_config(None, own | keys, RewardModelConfig), pairs=pairs, eval_pairs=pairs)
    trainer.evaluate = lambda: {"eval/accuracy": [0.5, 0.6, 0.8, 0.4, 0.3, 0.7][trainer.step]}
    trainer.train()
    return Checkpoint(Path(settings["output"], "checkpoints", "best_checkpoint")).step


def test_accuracy_alone_keeps_the_most_accurate_checkpoint(settings):
    assert train_for_accuracy(settings, 3) == 2
    with pytest.raises(UsageError, match=r"eval\.lower_is_better=None \(now True\)"):
        train_for_accuracy(settings, 4, **{"eval.lower_is_better": True})
    assert train_for_accuracy(settings, 5, **{"eval.lower_is_better": False}) == 2


def test_a_first_release_run_that_kept_its_worst_checkpoint_turns_round(settings, out, capsys):
    assert train_for_accuracy(settings, 3, **{"eval.lower_is_better": True}) == 3
    for saved in map(Checkpoint, (out / "checkpoints").iterdir()):
        del saved.state["code"]
        write_manifest(saved.folder, saved.step, saved.state, saved.files)
    assert train_for_accuracy(settings, 4) == 3
    assert "took the lowest eval/accuracy" in capsys.readouterr().out
    assert train_for_accuracy(settings, 5) == 5


@pytest.mark.parametrize("metric", ["eval/rewrad", "reward", "eval/pass@2", "eval/maths/reward"])
def test_a_wrong_metric_is_refused_before_any_step(settings, metric):
    with pytest.raises(UsageError, match=f"eval.metric={metric} is not one of: eval/reward, eval/pass@1"):
        PPOTrainer(ppo_config(settings, eval__metric=metric), eval_prompts=["a"])
