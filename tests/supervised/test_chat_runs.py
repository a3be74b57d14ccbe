"""Whole runs on chats: gradients, stopping, resuming and what a dry run shows."""

import datetime
import json
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

import mpt
from mpt import UsageError, load_config
from mpt.cli.commands.train import run_job
from mpt.cli.jobs import JOBS
from mpt.training import data_sets
from tests.data.templates import hf_tokenizer, source_of
from tests.data.tiny import assistant, user
from tests.ranks import run_ranks
from tests.supervised.runs import make_trainer, watch_gradients, write_rows
from tests.tiny import make_model, read_rows, save_model
from tests.transformers_4 import run_in_transformers_4


def thinking(reasoning, answer):
    return assistant(answer) | {"reasoning_content": reasoning}


LONG = [user("One?"), thinking("Count.", "1"), user("Two?"), thinking("Add one.", "2")]
SHORT = [user("One?"), thinking("Guess.", "7")]


def save_chat_model(folder, name, seed=0):
    hf = hf_tokenizer(name)
    hf.save_pretrained(folder)
    special = {"bos_token_id": hf.bos_token_id, "eos_token_id": hf.eos_token_id}
    model = make_model(seed=seed, vocab_size=len(hf), max_position_embeddings=512, **special)
    model.save_pretrained(folder)
    return hf, model


def logprob_of_turns(hf, model, chat):
    """Each turn after its own generation prompt, in transformers. Returns the sum and the count."""
    total, count = 0, 0
    for index in range(1, len(chat), 2):
        prompt = hf.apply_chat_template(chat[:index], add_generation_prompt=True, return_dict=False)
        ids = torch.tensor(hf.apply_chat_template(chat[: index + 1], return_dict=False)[:-1])
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[len(prompt) - 1 :]
        total, count = total + logprobs.sum(), count + len(logprobs)
    return total, count


def first_gradients(job, settings):
    trainer = make_trainer(job, settings)
    found = watch_gradients(trainer)
    trainer.train_step()
    return found[0]


@pytest.mark.parametrize("job", ["sft", "dpo"])
def test_turns_in_their_own_contexts_give_transformers_gradients(tmp_path, job):
    hf, model = save_chat_model(tmp_path / "model", "qwen3")
    settings = {"model.path": tmp_path / "model", "train.batch_size": 2, "train.precision": "fp32"}
    settings |= {"train.microbatch_tokens": 100, "optim.clip_norm": None}
    if job == "sft":
        rows = [{"messages": LONG}, {"messages": SHORT}]
        totals, counts = zip(*(logprob_of_turns(hf, model, chat) for chat in (LONG, SHORT)), strict=True)
        loss = -sum(totals) / sum(counts)
    else:
        _, reference = save_chat_model(tmp_path / "reference", "qwen3", seed=1)
        settings["reference.path"] = tmp_path / "reference"
        other = [user("One?"), thinking("Look.", "1")]
        rows = [{"chosen": LONG, "rejected": SHORT}, {"chosen": other, "rejected": SHORT}]

        def reward(chat):
            return 0.1 * (logprob_of_turns(hf, model, chat)[0] - logprob_of_turns(hf, reference, chat)[0])

        margins = torch.stack([reward(row["chosen"]) - reward(row["rejected"]) for row in rows])
        loss = -torch.nn.functional.logsigmoid(margins).mean()
    loss.backward()
    settings["data.train"] = write_rows(tmp_path / "rows.jsonl", rows)

    found = first_gradients(job, settings)
    expected = model.get_input_embeddings().weight.grad
    torch.testing.assert_close(found["embedding.weight"], expected, atol=2e-6, rtol=1e-4)
    torch.testing.assert_close(run_ranks(2, first_gradients, job, settings)[0], found, atol=2e-6, rtol=1e-4)


ENDS_ITS_TURN = """
import sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
chat = [{"role": "user", "content": "a"}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
ids = model.generate(prompt["input_ids"], max_new_tokens=20, do_sample=False, pad_token_id=0)
print(tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :]))
"""


@pytest.mark.hub
def test_a_base_model_learns_to_end_its_turn_and_keeps_doing_so(tmp_path, monkeypatch, capsys):
    hf, _ = save_chat_model(tmp_path / "base", "smollm2")
    hf.chat_template = None
    (tmp_path / "base" / "chat_template.jinja").unlink()
    assert hf.eos_token == "</s>"

    def train(job, model, rows, **keys):
        settings = {"model.path": tmp_path / model, "output": tmp_path / job, "train.precision": "fp32"}
        settings |= {"data.train": write_rows(tmp_path / f"{job}.jsonl", rows)}
        settings |= {key.replace("__", "."): value for key, value in keys.items()}
        run_job(JOBS[job], load_config(None, settings, JOBS[job].schema), dry_run=False)

    chats = [{"messages": [user(question), assistant("ok")]} for question in "abcd"]
    keys = {"train__batch_size": 4, "optim__lr": 1e-2}
    train("sft", "base", chats, data__chat_template=source_of("phi4"), train__steps=60, **keys)
    pairs = [{"prompt": [user(question)], "chosen": "ok", "rejected": "no"} for question in "abcd"]
    train("reward", "sft/hf", pairs, train__steps=3, **keys)
    reward_model = tmp_path / "reward" / "hf"
    keys = {"reward__model": reward_model, "critic__path": reward_model, "rollout__prompts_per_step": 8}
    train("ppo", "sft/hf", chats, train__steps=2, rollout__max_new_tokens=20, **keys)

    assert all(row["rollout/cut_share"] == 0 for row in read_rows(tmp_path / "ppo" / "metrics.jsonl"))
    export = str(tmp_path / "ppo" / "hf")
    assert mpt.generate(mpt.Actor.from_pretrained(export), [user("a")], do_sample=False) == "ok"
    assert run_in_transformers_4(ENDS_ITS_TURN, export).strip() == "ok<|im_end|>"
    capsys.readouterr()
    monkeypatch.setattr("sys.argv", ["", export])
    exec(ENDS_ITS_TURN, {"transformers": transformers})
    assert capsys.readouterr().out.strip() == "ok<|im_end|>"


def on_day(monkeypatch, day):
    class Date(datetime.date):
        @classmethod
        def today(cls):
            return cls(2030, 5, day)

    monkeypatch.setattr(data_sets, "datetime", SimpleNamespace(date=Date, timedelta=datetime.timedelta))


def build(job, settings, rows):
    config = load_config(None, settings, JOBS[job].schema)
    if job == "grpo":
        config.rollout.max_new_tokens, config.rollout.prompts_per_step = 3, 1
        return mpt.GRPOTrainer(config, prompts=iter(rows), reward_fn=lambda completion_ids: map(sum, completion_ids))
    return getattr(mpt, JOBS[job].trainer)(config, **{"examples" if job == "sft" else "pairs": iter(rows)})


@pytest.mark.parametrize("job", ["sft", "grpo"])
def test_a_templates_date_is_that_of_the_runs_first_day(tmp_path, monkeypatch, job):
    save_chat_model(tmp_path / "model", "llama3_2")
    rows, settings = [{"messages": SHORT}], {"model.path": tmp_path / "model", "output": tmp_path / "output"}
    on_day(monkeypatch, 1)
    build(job, settings | {"train.steps": 1}, rows).train()

    on_day(monkeypatch, 2)
    resumed = build(job, settings | {"train.steps": 2}, rows)
    assert [row["step"] for row in resumed.train()] == [2]
    assert "01 May 2030" in "".join(resumed.preview())

    elsewhere = build(job, settings | {"output": tmp_path / "other"}, rows)
    assert "02 May 2030" in "".join(elsewhere.preview())
    elsewhere.load_checkpoint(tmp_path / "output" / "checkpoints" / "checkpoint_2", is_resume=True)
    assert "01 May 2030" in "".join(elsewhere.preview())


# Each case has a job, a template, rows, and the job state that mpt 0.1.0 saved for them.
RELEASE = json.loads(Path(__file__).with_name("release_chat_states.json").read_text())


@pytest.mark.parametrize("case", RELEASE, ids=lambda case: case["name"])
def test_the_first_releases_runs_resume_and_say_if_their_tokens_were_wrong(tmp_path, capsys, case):
    settings = {"model.path": save_model(tmp_path, max_position_embeddings=512), "data.chat_template": case["template"]}
    settings["data.overlong"] = "cut_right"
    state = case["state"] | {"reference": None}
    build(case["job"], settings, case["rows"]).restore_job(state, is_resume=True)
    assert ("0.1.0, which gave the chats in data.train wrong tokens" in capsys.readouterr().out) == case["was_wrong"]

    edited = json.loads(json.dumps(case["rows"]).replace("One?", "Won?"))
    with pytest.raises(UsageError, match=r"content of data\.train has changed .* train\.init_from"):
        build(case["job"], settings, edited).restore_job(state, is_resume=True)


@pytest.mark.parametrize(
    ("job", "row", "expected"),
    [
        (
            "sft",
            {"messages": LONG, "source": "web"},
            [
                "data.train: unused in 5 rows: the column 'source'",
                "5 examples: 10 steps of 32 are 64.00 epochs",
                "data.train: 5 examples in 10 sequences; tokens: shortest ",
                "<|im_start|>assistant\n⟦<think>\nCount.\n</think>\n\n1<|im_end|>⟧\n---",
            ],
        ),
        ("dpo", {"prompt": "a\x1b", "chosen": " b", "rejected": " c"}, ["--- rejected ---\na\\x1b ⟦c</s>⟧"]),
        ("reward", {"prompt": "a", "chosen": " b", "rejected": " c"}, ["--- chosen ---\na b\n--- rejected ---\na c\n"]),
        (
            "grpo",
            {"prompt": SHORT[:1], "answer": "1"},
            [
                "reward functions can read these columns: ['answer']",
                "data.train: 5 prompts; tokens: shortest ",
                "5 prompts: 10 steps of 8 are 16.00 epochs",
                "One?<|im_end|>\n<|im_start|>assistant\n⟦up to 64 sampled tokens⟧",
            ],
        ),
    ],
)
def test_a_dry_run_shows_what_will_be_trained(tmp_path, capsys, job, row, expected):
    save_chat_model(tmp_path / "model", "qwen3")
    settings = {"model.path": tmp_path / "model", "output": tmp_path / "output", "train.steps": 10}
    settings |= {"data.train": write_rows(tmp_path / "rows.jsonl", [row] * 5)}
    settings |= {"reward.function": "tests.tiny:vowel_share"} if job == "grpo" else {}
    run_job(JOBS[job], load_config(None, settings, JOBS[job].schema), dry_run=True)
    printed = capsys.readouterr().out
    assert all(text in printed for text in expected), printed
    assert not (tmp_path / "output").exists()


@pytest.mark.parametrize(
    ("reward", "said"),
    [
        (lambda prompts: [None] * len(prompts), "every reward is None"),
        (lambda prompts: [0.5] * len(prompts), "every reward is 0.5"),
        (lambda prompts: list(map(len, prompts)), "rewards are equal within every group"),
        (lambda prompts: [random.random() for _ in prompts], None),
    ],
)
def test_a_run_without_signal_says_so_once(tmp_path, capsys, reward, said):
    settings = {"model.path": save_model(tmp_path), "rollout.max_new_tokens": 2, "rollout.prompts_per_step": 2}
    trainer = mpt.GRPOTrainer(load_config(None, settings, mpt.GRPOConfig), prompts=["a", "bb"], reward_fn=reward)
    rows = [trainer.train_step() for _ in range(2)]
    warnings = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Warning")]
    assert "of the samples were cut at rollout.max_new_tokens=2" in warnings.pop()
    assert [said in line for line in warnings] == ([True] if said else [])
    assert rows[0]["reward/zero_signal_share"] == (1 if said else 0)


@pytest.mark.parametrize(
    ("key", "file", "old", "new"),
    [
        ("reference.path", "config.json", "10000", "500"),
        ("reward.model", "config.json", "10000", "500"),
        ("reward.model", "chat_template.jinja", ":", "="),
    ],
)
def test_a_resume_notices_an_edit_to_a_frozen_models_files(tmp_path, key, file, old, new):
    folders = {"reference.path": tmp_path / "reference", "reward.model": tmp_path / "reward"}
    save_model(folders["reference.path"], seed=1)
    save_model(folders["reward.model"], labels=1)
    settings = {"model.path": save_model(tmp_path / "model"), "output": tmp_path / "output", "algorithm.kl_coef": 0.1}
    build("grpo", settings | folders | {"train.steps": 1}, ["a"]).train()
    path = folders[key] / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UsageError, match=f"config or the tokenizer of {key} has changed"):
        build("grpo", settings | folders | {"train.steps": 2}, ["a"]).train()
