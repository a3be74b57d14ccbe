import subprocess
import sys

import pytest

from mpt import PPOConfig, UsageError, load_config
from mpt.training.schema import schema_keys
from mpt.training.settings import checked_copy, to_yaml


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
        ("train=3", "train is a section"),
        ("train.steps=many", "train.steps cannot be 'many'"),
        ("train.steps=0", "train.steps must be at least 1"),
        ("optim.lr=nan", "optim.lr must be at least 0"),
        ("rollout.top_p=2", "rollout.top_p must be"),
        ("eval.temperature=-1", "eval.temperature must be"),
        ("algorithm.minibatches=99", "more than a step's 32 samples"),
        ("train.steps", "key=value"),
    ],
)
def test_mistakes_name_their_key(override, message):
    with pytest.raises(UsageError) as error:
        load_config(None, [override])
    assert message in str(error.value)


def test_a_misspelt_attribute_is_an_error():
    config = PPOConfig()
    config.train.stepz = 3
    with pytest.raises(UsageError, match=r"Did you mean train\.steps"):
        checked_copy(config)


def test_every_key_has_a_meaning():
    assert all(key.meaning.endswith(".") for key in schema_keys(PPOConfig).values())


@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [(["ppo", "--help"], 0, "optim.lr=1e-06"), (["ppo", "sentiment", "steps=1"], 2, "Did you mean train.steps?")],
)
def test_help_and_mistakes_come_without_importing_torch(arguments, code, text):
    run = subprocess.run([sys.executable, "-X", "importtime", "-m", "mpt", *arguments], capture_output=True, text=True)
    assert run.returncode == code
    assert text in run.stdout + run.stderr
    assert " torch\n" not in run.stderr
    assert "Traceback" not in run.stderr
