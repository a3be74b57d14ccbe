import subprocess
import sys

import pytest

from mpt import GRPOConfig, PPOConfig, UsageError, load_config
from mpt.config.schema import schema_keys
from mpt.config.settings import checked_copy, to_yaml


def test_defaults_then_the_file_then_overrides(tmp_path):
    path = tmp_path / "my run.yaml"
    path.write_bytes(
        b"\xef\xbb\xbfoptim:\r\n  lr: 1e-5\r\ntrain: {steps: 7, seed: 3}\r\ndata.train: ${here}/a.txt\r\neval:\r\n"
    )
    config = load_config(path, ["train.steps=9", "algorithm.loss_args.clip=0.1", "data.eval.math=b.txt"])
    assert (config.optim.lr, config.train.steps, config.train.seed, config.algorithm.epochs) == (1e-5, 9, 3, 2)
    assert (config.data.train, config.data.eval) == (str(tmp_path / "a.txt"), {"math": "b.txt"})
    assert config.algorithm.loss_args == {"clip": 0.1}


@pytest.mark.parametrize("text", ["007", "no", "a: b", "${x} \\${y", "{{ m.content }}", "1e-5"])
def test_text_stays_as_typed_through_a_saved_config(tmp_path, text):
    config = load_config(None, [f"data.chat_template={text}"])
    assert config.data.chat_template == text
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert load_config(tmp_path / "config.yaml") == checked_copy(config) == config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.lrr=1", "Unknown key optim.lrr. Did you mean optim.lr?"),
        ("kl_coef=1", "Did you mean algorithm.kl_coef?"),
        ("train.recompute=2", "train.recompute is true or false"),
        ("train=3", "train is a section"),
        ("train.steps=many", "train.steps cannot be 'many'"),
        ("train.steps=0", "train.steps must be at least 1"),
        ("optim.lr=nan", "optim.lr must be at least 0"),
        ("rollout.top_p=2", "rollout.top_p must be"),
        ("eval.temperature=-1", "eval.temperature must be"),
        ("algorithm.minibatches=99", "more than a step's 32 samples"),
        ("train.steps", "key=value"),
        ("output=", "output= has no value"),
        ("train.steps=null", "train.steps needs a value"),
        ("rollout.stop=</a>", "rollout.stop is a list: write ['</a>']"),
    ],
)
def test_mistakes_name_their_key(override, message):
    with pytest.raises(UsageError) as error:
        load_config(None, [override])
    assert message in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_retypes_nothing(tmp_path, monkeypatch, encoding):
    values = {"output": "007", "rollout.stop": "[no, 007, 1.10, 2024-01-01]", "train.steps": "010"}
    values |= {"data.columns.prompt": "on", "optim.lr": "1e-5", "algorithm.loss_args.clip": "1e-1"}
    (tmp_path / "a.yaml").write_text("".join(f"{key}: {text}\r\n" for key, text in values.items()), encoding)
    monkeypatch.setenv("HOME", str(tmp_path))
    config = load_config("~/a.yaml")
    assert config == load_config(None, [f"{key}={text}" for key, text in values.items()])
    assert (config.output, config.rollout.stop, config.train.steps) == ("007", ["no", "007", "1.10", "2024-01-01"], 10)
    assert (config.data.columns, config.algorithm.loss_args) == ({"prompt": "on"}, {"clip": 0.1})


def test_a_path_is_not_cut_at_a_hash():
    assert load_config(None, ["data.train=part #1, new.jsonl"]).data.train == "part #1, new.jsonl"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"train:\n\tsteps: 3", "line 2.*not tabs"),
        (b"output: caf\xe9 x", "Save it as UTF-8"),
        (b"train: {steps: 3}\ntrain.steps: 4", "sets train.steps twice"),
        (b"train.steps=3", "must hold keys with values"),
        (b"output:", "output needs a value"),
    ],
)
def test_mistakes_in_a_file(tmp_path, content, message):
    (tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        load_config(tmp_path / "a.yaml")


REMOTE = "rollout.engine=remote rollout.servers=['http://127.0.0.1:8000']"


@pytest.mark.parametrize(
    ("override", "ignored_with", "used_with"),
    [
        ("reference.path=other", "algorithm.kl_coef=0", ""),
        ("reference.path=other", "algorithm.kl_coef=0", "algorithm.kl_coef=0 algorithm.loss=a.py:f"),
        ("algorithm.length_penalty=0.5", "", "algorithm.length_buffer=4"),
        ("algorithm.kl_horizon=20", "", "algorithm.kl_target=1"),
        ("optim.min_lr_ratio=0.1", "", "optim.schedule=linear optim.decay_steps=9"),
        ("reward.model_weight=2", "", "reward.model=judge"),
        ("rollout.weights_dir=weights", "", REMOTE),
        ("rollout.cache_gib=1", REMOTE, ""),
        ("rollout.max_batch=8", REMOTE, ""),
        ("rollout.prefill_tokens=64", REMOTE, ""),
        ("rollout.cuda_graphs=false", REMOTE, ""),
    ],
)
def test_a_key_is_refused_only_where_it_would_be_ignored(override, ignored_with, used_with):
    load_config(None, [override, *used_with.split()])
    with pytest.raises(UsageError, match=rf"{override.partition('=')[0]}=\S+ has no effect") as error:
        load_config(None, [override, *ignored_with.split()])
    assert ("set it on mpt serve" in str(error.value)) == (ignored_with == REMOTE)


@pytest.mark.parametrize("key", ["algorithm.value_clip", "algorithm.value_coef"])
def test_grpo_refuses_the_keys_of_a_critic(key):
    load_config(None, {key: 0.5})
    with pytest.raises(UsageError, match=f"{key}=0.5 has no effect without a critic"):
        load_config(None, {key: 0.5}, GRPOConfig)


def test_a_misspelt_attribute_is_an_error():
    config = PPOConfig()
    config.train.stepz = 3
    with pytest.raises(UsageError, match=r"Did you mean train\.steps"):
        checked_copy(config)


def test_every_key_has_a_meaning():
    assert all(key.meaning.endswith(".") for key in schema_keys(PPOConfig).values())


@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [
        (["ppo", "--help"], 0, "optim.lr=1e-06"),
        (["ppo", "sentiment", "steps=1"], 2, "Did you mean train.steps?"),
        (["ppo", "--train.steps", "1"], 2, "Keys take no dashes"),
    ],
)
def test_help_and_mistakes_come_without_importing_torch(arguments, code, text):
    run = subprocess.run([sys.executable, "-X", "importtime", "-m", "mpt", *arguments], capture_output=True, text=True)
    assert run.returncode == code
    assert text in run.stdout + run.stderr
    assert " torch\n" not in run.stderr
    assert "Traceback" not in run.stderr
