"""Every job on other layouts, across a resume, and through the commands."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from typer.testing import CliRunner

from mpt import Layout, ParallelConfig, Tokenizer, UsageError
from mpt.cli.main import build_app
from mpt.config.settings import RECIPES
from tests.ranks import device_of_ranks, rank_device, run_ranks
from tests.supervised.runs import (
    JOBS,
    PAIRS,
    TEXTS,
    job_settings,
    make_tokens,
    make_trainer,
    watch_gradients,
    write_rows,
)
from tests.tiny import VOCAB, WIDE_VOCAB, read_rows, save_model
from tests.training.recording import assert_gradients_close, results_only


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return job_settings(tmp_path_factory.mktemp("jobs"))


def record_jobs(jobs, folder, parallel=None):
    layout, records = Layout.create(parallel, rank_device() if parallel else device_of_ranks(4)), {}
    # A batch of one leaves a replica, or a stage's micro-batch, empty.
    for job, size in [(job, size) for job in jobs for size in (5, 1)]:
        changes = {"output": folder / f"{job}{size}", "train.batch_size": size, "eval.batches": 2}
        changes |= {"train.microbatch_tokens": 40 if parallel else 4096, "train.recompute": bool(parallel)}
        trainer = make_trainer(job, jobs[job] | changes, layout=layout)
        records[job, size] = watch_gradients(trainer), results_only(trainer.train())
    return records


@pytest.fixture(scope="module")
def wide_jobs(tmp_path_factory):
    return job_settings(tmp_path_factory.mktemp("wide_jobs"), WIDE_VOCAB)


@pytest.fixture(scope="module")
def alone(wide_jobs, tmp_path_factory):
    return record_jobs(wide_jobs, tmp_path_factory.mktemp("alone"))


@pytest.mark.parametrize(("tp", "pp", "dp"), [(2, 2, 1), (1, 1, 2)])
@pytest.mark.slow
def test_every_job_equals_one_process(wide_jobs, alone, tmp_path, tp, pp, dp):
    if device_of_ranks(tp * pp * dp) != device_of_ranks(4):
        pytest.skip("one process ran on another type of device")
    records = run_ranks(tp * pp * dp, record_jobs, wide_jobs, tmp_path, ParallelConfig(tp, pp))[0]
    for key, (gradients, rows) in alone.items():
        assert len(gradients) == 2 and any(name.startswith("eval/") for name in rows[-1])
        for actual, expected in zip(records[key][0], gradients, strict=True):
            assert_gradients_close(actual, expected)
        torch.testing.assert_close(records[key][1], rows, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("job", JOBS)
def test_a_resumed_run_is_the_same_bit_for_bit(jobs, tmp_path, job):
    whole = make_trainer(job, jobs[job] | {"output": tmp_path / "whole", "train.steps": 4}).train()
    for steps in (2, 4):
        rows = make_trainer(job, jobs[job] | {"output": tmp_path / "parts", "train.steps": steps}).train()
    assert results_only(rows) == results_only(whole[2:])
    assert len({(tmp_path / name / "hf" / "model.safetensors").read_bytes() for name in ("whole", "parts")}) == 1

    if job == "pretrain":  # Documents of the same lengths, so that only the tokens tell.
        other = make_tokens(tmp_path / "tokens", jobs[job]["model.path"], [text.upper() for text in TEXTS])
    else:
        other = write_rows(tmp_path / "other.jsonl", read_rows(Path(jobs[job]["data.train"]))[::-1])
    with pytest.raises(UsageError, match=r"content of data\.train"):
        make_trainer(job, jobs[job] | {"output": tmp_path / "parts", "train.steps": 5, "data.train": other}).train()


def test_dpo_refuses_a_changed_reference(jobs, tmp_path):
    settings = jobs["dpo"] | {"output": tmp_path / "out", "reference.path": save_model(tmp_path / "ref", "gpt2", 1)}
    make_trainer("dpo", settings).train()
    save_model(tmp_path / "ref", "gpt2", 2)
    with pytest.raises(UsageError, match="reference model's weights"):
        make_trainer("dpo", settings | {"train.steps": 3}).train()


@pytest.mark.parametrize("rank", [0, 2])
def test_dpo_starts_at_its_own_reference_and_learns(jobs, rank):
    trainer = make_trainer("dpo", jobs["dpo"] | {"reference.path": None, "lora.rank": rank, "train.batch_size": 7})
    losses = [trainer.train_step()["train/loss"] for _ in range(3)]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-5)
    assert losses[2] < losses[1] < losses[0]


def test_pretraining_takes_hidden_dropout_from_the_model_and_names_what_it_leaves_out(jobs, capsys):
    rates = (None, 0.1, 0.0)  # GPT-2's config has 0.1 for both kinds.
    trainers = [make_trainer("pretrain", jobs["pretrain"] | {"train.hidden_dropout": rate}) for rate in rates]
    assert capsys.readouterr().out.count("attention dropout 0.1; none is applied") == len(rates)
    assert trainers[0].evaluate() == trainers[2].evaluate()
    losses = [trainer.train_step()["train/loss"] for trainer in trainers]
    assert losses[0] == losses[1] != losses[2]


def test_validation_is_capped_and_the_test_part_waits_for_the_end(jobs, tmp_path):
    settings = jobs["pretrain"] | {"output": tmp_path, "eval.every": 1, "eval.batches": 1, "train.batch_size": 2}
    trainer = make_trainer("pretrain", settings)
    held_out, read = trainer.sets["data.eval"], []
    sequence = held_out.sequence
    held_out.sequence = lambda position: read.append(position) or sequence(position)
    rows = trainer.train()
    assert len(held_out) > 2 and read == [0, 1] * 3
    assert ["test/loss" in row for row in rows] == [False, True]
    assert trainer.best == -min(row["eval/loss"] for row in rows)


def test_pretraining_in_fp16_follows_its_schedule_and_its_initial_deviation(jobs, tmp_path):
    fields = json.loads(Path(jobs["pretrain"]["model.path"], "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(fields | {"initializer_range": 0.05}))
    schedule = {"optim.schedule": "cosine", "optim.warmup_steps": 2, "optim.decay_steps": 4, "optim.min_lr_ratio": 0.1}
    trainer = make_trainer(
        "pretrain", jobs["pretrain"] | schedule | {"model.path": tmp_path, "train.precision": "fp16"}
    )
    assert trainer.actor.model.embedding.weight[: len(VOCAB)].float().std().item() == pytest.approx(0.05, rel=0.05)
    rows = [trainer.train_step() for _ in range(6)]
    assert [row["train/lr"] * 1e3 for row in rows] == pytest.approx([0.5, 1, 1, 0.55, 0.1, 0.1])
    assert rows[-1]["train/loss_scale"] > 1 and rows[-1]["train/loss"] < rows[0]["train/loss"]


@pytest.mark.parametrize(
    ("job", "changes", "message"),
    [
        ("sft", {"data.train": None}, "Set data.train"),
        ("sft", {"train.hidden_dropout": 1}, "train.hidden_dropout"),
        ("sft", {"data.max_prompt_tokens": 9}, "Unknown key"),
        ("dpo", {"algorithm.beta": 0}, "algorithm.beta"),
        ("reward", {"data.chat_template_kwargs": {"a": 1}}, "gets no arguments"),
        ("pretrain", {"data.sequence_length": 97}, "over the model's 96"),
        ("pretrain", {"data.split": "999,1"}, "Lower data.sequence_length, or change data.split"),
        ("pretrain", {"data.split": "90/10"}, "up to three numbers"),
        ("pretrain", {"data.train": "text.jsonl"}, "what mpt preprocess makes"),
        ("pretrain", {"data.train": ["a", 0.5]}, "a weight above 0 before each"),
    ],
)
def test_mistakes_are_named(jobs, job, changes, message):
    with pytest.raises(UsageError, match=message):
        make_trainer(job, jobs[job] | changes)


def test_a_checkpoint_refuses_data_from_another_tokenizer(jobs, tmp_path):
    model = save_model(tmp_path, vocab=[VOCAB[0], *VOCAB[:0:-1]])
    with pytest.raises(UsageError, match="is not the model's"):
        make_trainer("pretrain", jobs["pretrain"] | {"model.path": model, "model.random_init": False})


def test_pairs_without_a_prompt_are_counted(jobs, capsys):
    make_trainer("reward", jobs["reward"], pairs=[{"question": "q", "chosen": "a", "rejected": "b"}, *PAIRS])
    assert "1 pairs have no prompt column" in capsys.readouterr().out


def test_a_classifier_with_several_labels_is_no_start_for_a_reward_model(jobs, tmp_path):
    with pytest.raises(UsageError, match="several labels"):
        make_trainer("reward", jobs["reward"] | {"model.path": save_model(tmp_path, labels=2)}, pairs=PAIRS)


def test_from_text_to_an_aligned_model_through_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        result = CliRunner().invoke(build_app(), list(words), catch_exceptions=False)
        assert result.exit_code == 0, result.output

    def train(job, *words):
        run(job, f"tiny_{job}", "train.precision=fp32", *words)
        first, *_, last = read_rows(Path(f"runs/tiny_{job}/eval.jsonl"))
        assert last["eval/loss"] < first["eval/loss"]
        return first, last

    run("preprocess", "tiny_preprocess")
    Path("qwen2.json").write_text('{"model_type": "qwen2"}')
    with pytest.raises(UsageError, match="would not load the data's tokenizer"):
        run("pretrain", "tiny_pretrain", "model.path=qwen2.json")
    train("pretrain")
    assert train("sft", "model.path=runs/tiny_pretrain/hf", "optim.lr=1e-3")[0]["eval/loss"] < 2
    tuned, reward = "model.path=runs/tiny_sft/hf", "runs/tiny_reward/hf"
    assert train("reward", tuned, "optim.lr=1e-3")[1]["eval/accuracy"] > 0.9
    assert train("dpo", tuned, "optim.lr=1e-3")[1]["eval/accuracy"] > 0.9
    rollout = "rollout.prompts_per_step=8", "rollout.max_new_tokens=12", "train.steps=2", "output=runs/ppo"
    run(
        "ppo",
        tuned,
        f"reward.model={reward}",
        f"critic.path={reward}",
        f"data.train={RECIPES}/tiny_pairs_eval.jsonl",
        *rollout,
    )
    samples = read_rows(Path("runs/ppo/rollouts/step_1.jsonl"))
    assert any(row["finish_reason"] == "stop" for row in samples), "the tokenizer's EOS was lost on the way"
    expected = Tokenizer.load("runs/tiny_tokens/tokenizer").text_to_ids("The film was é\n")
    assert transformers.AutoTokenizer.from_pretrained("runs/ppo/hf").encode("The film was é\n") == expected
    assert transformers.AutoModelForCausalLM.from_pretrained("runs/ppo/hf").config.vocab_size == 500
