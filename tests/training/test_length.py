"""`train.epochs`, and learning rates that follow the run's length."""

import pytest
import torch
import transformers

from mpt import SFTConfig, UsageError, load_config
from mpt.config.parallel import OptimConfig, RunLength
from mpt.config.run import TrainConfig
from mpt.config.settings import to_yaml
from mpt.training.length import DataProgress, run_length
from tests.supervised.runs import COMPLETIONS, make_trainer


@pytest.mark.parametrize(("steps", "ratio"), [(1, 0.0), (7, 0.0), (30, 0.1), (23, 0.25), (5, 0.8)])
@pytest.mark.parametrize(
    ("keys", "name", "options"),
    [
        ({}, "constant_with_warmup", {}),
        ({"schedule": "linear"}, "linear", {}),
        ({"schedule": "cosine"}, "cosine", {}),
        ({"schedule": "cosine", "min_lr_ratio": 0.1}, "cosine_with_min_lr", {"min_lr_rate": 0.1}),
    ],
)
def test_rates_equal_those_of_transformers_but_skip_its_first_step_at_zero(steps, ratio, keys, name, options):
    arguments = transformers.TrainingArguments.__new__(transformers.TrainingArguments)
    # transformers reads a warm-up below 1 as a ratio.
    arguments.warmup_steps = ratio
    warmup = arguments.get_warmup_steps(steps)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    (theirs,) = transformers.get_scheduler(name, optimizer, warmup, steps, options).lr_lambdas
    config = OptimConfig(warmup_ratio=ratio, **keys)
    expected = [theirs(step if step <= warmup else step - 1) for step in range(1, steps + 1)]
    assert [config.rate_factor(step, RunLength(steps, steps)) for step in range(1, steps + 1)] == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("epochs", "rows", "batch", "steps"),
    [(1, 10, 5, 2), (1, 11, 5, 3), (0.1, 30, 3, 1), (2.5, 4, 3, 4), (1e-9, 5, 9, 1)],
)
def test_epochs_take_the_fewest_steps_that_cover_them(epochs, rows, batch, steps):
    train = TrainConfig(epochs=epochs)
    for step in range(steps + 1):
        assert run_length(train, DataProgress(rows, batch, step * batch), step) == (steps, steps)


def test_a_run_that_drops_most_prompts_still_warms_up_for_its_share_and_then_decays():
    train, optim = TrainConfig(epochs=1), OptimConfig(schedule="linear", warmup_ratio=0.3)
    lengths = [run_length(train, DataProgress(160, 4, 16 * done), done) for done in range(10)]
    rates = [optim.rate_factor(done + 1, length) for done, length in enumerate(lengths)]
    assert lengths[-1] == (40, 10)
    assert rates[1:] == pytest.approx([2 / 3, 1, *(left / 7 for left in range(7, 0, -1))])


def test_an_override_replaces_the_files_alternative(tmp_path):
    file = tmp_path / "run.yaml"
    file.write_text("train: {steps: 7}\noptim: {warmup_steps: 2}")
    assert load_config(file, ["train.epochs=null"], SFTConfig).train.steps == 7
    by_epochs = load_config(file, ["train.epochs=2", "optim.warmup_ratio=0.1"], SFTConfig)
    assert (by_epochs.train.epochs, by_epochs.optim.warmup_steps) == (2, 0)
    file.write_text(to_yaml(by_epochs))
    assert load_config(file, [], SFTConfig) == by_epochs
    assert load_config(file, ["train.steps=3"], SFTConfig).train.epochs is None
    with pytest.raises(UsageError, match="not both"):
        load_config(file, ["train.steps=3", "train.epochs=1"], SFTConfig)


def test_a_longer_run_takes_up_the_longer_schedule_and_says_so(settings, capsys):
    keys = {"output": settings["output"], "model.path": settings["model.path"], "train.batch_size": 4}
    keys |= {"optim.lr": 1e-3, "optim.schedule": "linear", "train.precision": "fp32"}

    def rates(epochs):
        rows = make_trainer("sft", keys | {"train.epochs": epochs}, examples=COMPLETIONS).train()
        return {row["step"]: row["train/lr"] * 1e3 for row in rows}

    assert rates(1) == pytest.approx({1: 1, 2: 0.5})
    assert rates(1) == {}
    assert "Warning" not in capsys.readouterr().out
    assert rates(2.25) == pytest.approx({3: 0.5, 4: 0.25})
    assert "ends at step 4, not 2" in capsys.readouterr().out
