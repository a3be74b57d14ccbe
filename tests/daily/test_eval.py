"""`mpt eval` gives what training's own evaluation gave, and leaves the run alone."""

import json
import shutil

import pytest
import yaml

import mpt as package
from mpt import DistillConfig, DistillTrainer, PPOConfig, PPOTrainer, UsageError, load_config
from mpt.cli.jobs import JOBS
from mpt.training import round_journal
from tests.daily.commands import contents, mpt
from tests.daily.conftest import trained
from tests.daily.test_batch_generation import watch_steps
from tests.ranks import run_ranks
from tests.tiny import PROMPTS, read_rows, save_model

SCORED = []
FAILS_AFTER = []


def counted(prompts, completions):
    if FAILS_AFTER and len(SCORED) >= FAILS_AFTER[0]:
        raise KeyError("interrupted")
    SCORED.extend(prompts)
    return [len(set(text)) for text in completions]


async def agent(episode):
    await episode.generate(max_new_tokens=2)
    episode.append("?")
    await episode.generate(max_new_tokens=2)


def interrupt(evaluate):
    """Ends the evaluation in its last round."""
    SCORED.clear()
    FAILS_AFTER.append(5)
    try:
        with pytest.raises(Exception, match="interrupted"):
            evaluate()
    finally:
        FAILS_AFTER.clear()


def as_file(keys, path):
    path.write_text(yaml.safe_dump(keys))
    return path


def only_evaluation(output):
    (folder,) = (output / "evaluations").iterdir()
    return folder


def assert_reproduces(output, run, step, exact=True):
    expected = [row for row in read_rows(run / "eval.jsonl") if row["step"] == step]
    assert read_rows(output / "eval.jsonl") == expected
    found, wanted = (read_rows(each / f"eval_samples/step_{step}.jsonl") for each in (output, run))
    for row in () if exact else (*found, *wanted):
        del row["logprobs"]
    assert found == wanted


def test_a_checkpoint_reproduces_its_evaluation(run, lora_run, tmp_path):
    for number, folder in enumerate((run, lora_run)):
        output = tmp_path / str(number)
        mpt("eval", folder / "checkpoints/checkpoint_1", f"output={output}", "data.train=gone", "rollout.save=false")
        assert_reproduces(output, folder, 1)
        assert read_rows(folder / "eval_samples/step_0.jsonl") != read_rows(folder / "eval_samples/step_1.jsonl")


def test_a_function_sees_a_whole_set_unless_rounds_are_asked_for(keys):
    def counts(completions, log_metric, **_):
        log_metric("seen", len(completions))
        return [0] * len(completions)

    for prompts_per_round, seen in ((None, 24), (4, 8)):
        changes = {"rollout.max_batch": 2, "eval.prompts_per_round": prompts_per_round, "data.eval": None}
        config = load_config(None, keys | changes, package.GRPOConfig)
        trainer = package.GRPOTrainer.for_evaluation(config, eval_prompts=["a b"] * 12, reward_fn=counts)
        assert trainer.evaluate()["eval/metric/seen"] == seen


def as_rows(path, **columns):
    path.write_text(json.dumps(columns) + "\n")
    return str(path)


def hundred(**_):
    return [100, 100]


@pytest.mark.parametrize("has_mapping", [True, False])
def test_the_training_data_decides_nothing_that_mpt_eval_would_miss(keys, tmp_path, has_mapping):
    """The set has the name of one source and the rows of another, and only the training data needs a rename."""
    files = {name: as_rows(tmp_path / f"{name}.jsonl", question="a b", data_source=name) for name in "ab"}
    changes = {"data.train": files if has_mapping else list(files.values()), "data.columns.prompt": "question"}
    chat = [{"role": "user", "content": "a b"}]
    changes["data.eval"] = {"a": as_rows(tmp_path / "eval.jsonl", messages=chat, data_source="b")}
    changes |= {"reward.by_source.b": f"{__name__}:hundred", "train.steps": 1, "rollout.prompts_per_step": 1}
    run = trained(keys | changes, tmp_path / "run")
    assert (read_rows(run / "eval.jsonl")[-1]["eval/a/reward"] >= 100) != has_mapping
    mpt("eval", run, f"output={tmp_path / 'evaluated'}")
    assert_reproduces(tmp_path / "evaluated", run, 1)
    with pytest.raises(UsageError, match="questoin"):
        mpt("eval", run, "data.columns.prompt=questoin")


def test_the_file_of_a_fork_is_evaluated_where_it_starts(keys, run, tmp_path):
    fork = keys | {"train.init_from": str(run / "checkpoints/checkpoint_1"), "output": str(tmp_path / "fork")}
    mpt("eval", as_file(fork, tmp_path / "fork.yaml"))
    assert_reproduces(tmp_path / "fork", run, 1)


@pytest.mark.parametrize(
    "key", ["rollout.timeout={}", "eval.prompts_per_round={}", "rollout.stop=['${{oc.env:STOP_TOKEN}}']"]
)
def test_keys_that_a_resume_does_not_compare_can_make_another_evaluation(run, tmp_path, monkeypatch, key):
    for value in ("100", "200"):
        monkeypatch.setenv("STOP_TOKEN", value)
        assert "finished before" not in mpt("eval", run, f"output={tmp_path}", key.format(value))


def by_set_and_step(prompts, trainer_state, **_):
    step = trainer_state.global_step
    return [{"rising": step, "high": 10 - step}.get(prompt, 0) for prompt in prompts]


def test_the_order_of_the_sets_in_a_resume_does_not_change_what_is_best(keys, tmp_path, capsys):
    keys = keys | {"reward.function": f"{__name__}:by_set_and_step"}
    for steps, names in ((1, ["rising", "high"]), (3, ["high", "rising"])):
        sets = {name: as_rows(tmp_path / f"{name}.jsonl", prompt=name) for name in names}
        trained(keys | {"train.steps": steps, "data.eval": sets}, tmp_path / "run")
    assert "The best step is 3, with eval/rising/reward 3" in capsys.readouterr().out


def test_a_runs_servers_and_generating_ranks_are_not_needed(run, tmp_path):
    remote = "rollout.engine=remote", "rollout.servers=[http://]", "rollout.weights_dir=weights"
    for number, words in enumerate([remote, ("rollout.ranks=2", "rollout.max_staleness=1")]):
        mpt("eval", run, f"output={tmp_path / str(number)}", *words)
        assert_reproduces(tmp_path / str(number), run, 2)


def test_a_run_is_left_as_it_was(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    before = contents(copy)
    mpt("eval", copy)
    assert {name: data for name, data in contents(copy).items() if name.parts[0] != "evaluations"} == before
    assert read_rows(only_evaluation(copy) / "eval.jsonl") == read_rows(run / "eval.jsonl")[-1:]


def test_output_shows_the_newest_results_unless_the_user_has_edited_them(run, tmp_path):
    for step in (1, 2):
        mpt("eval", run / f"checkpoints/checkpoint_{step}", f"output={tmp_path}")
        assert_reproduces(tmp_path, run, step)
    samples = tmp_path / "eval_samples/step_2.jsonl"
    assert list(samples.parent.iterdir()) == [samples]
    samples.write_text("my notes")
    before = contents(tmp_path)
    assert "is not as mpt wrote it" in mpt("eval", run / "checkpoints/checkpoint_1", f"output={tmp_path}")
    assert contents(tmp_path) == before


def interrupt_sampling(words, steps):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(round_journal, "LEAST_SECONDS", 0)
        patch.setattr(round_journal, "MOST_TIME_SHARE", float("inf"))
        watch_steps(patch, fails_after=steps)
        mpt("eval", *words)


def journalled(output):
    """The samples that have tokens. One that was saved twice is listed twice."""
    groups = [samples for journal in output.rglob("journal_*") for _, samples in read_rows(journal)]
    return [sample for samples in groups for sample in samples if sample["tokens"]]


ONE_ROUND = "eval.prompts_per_round=100", "rollout.max_batch=4", "rollout.new_tokens_per_chunk=1"


def test_an_interrupted_round_keeps_its_tokens(run, tmp_path, monkeypatch):
    def sampled_tokens(output):
        with monkeypatch.context() as patch:
            steps = watch_steps(patch)
            mpt("eval", run, *ONE_ROUND, f"output={tmp_path / output}")
        assert_reproduces(tmp_path / output, run, 2, exact=False)
        return sum(size for size, _ in steps)

    interrupt_sampling((run, *ONE_ROUND, f"output={tmp_path / 'cut'}"), steps=6)
    saved = journalled(tmp_path / "cut")
    assert {sample["finish_reason"] is None for sample in saved} == {True, False}
    assert sampled_tokens("cut") == sampled_tokens("whole") - sum(len(sample["tokens"]) for sample in saved)


def test_finished_groups_are_saved_once_and_outlive_a_torn_line(run, tmp_path):
    words = run, *ONE_ROUND, f"output={tmp_path}"
    counts = []
    for _ in range(2):
        interrupt_sampling(words, steps=6)
        (finished,) = tmp_path.rglob("journal_*_finished_*")
        rows = [row for row, _ in read_rows(finished)]
        counts.append(len(rows))
        assert len(set(rows)) == len(rows)
        with finished.open("a") as file:
            file.write('[3, [{"tok')
    assert 0 < counts[0] < counts[1]
    mpt("eval", *words)
    assert_reproduces(tmp_path, run, 2, exact=False)


@pytest.mark.slow
def test_a_run_can_start_where_its_model_was_evaluated(keys, tmp_path, capsys):
    keys = keys | {"train.steps": 1, "rollout.function": f"{__name__}:agent", "lora.rank": 2}
    output = tmp_path / "out"
    mpt("eval", as_file(keys, tmp_path / "run.yaml"), f"output={output}")
    (baseline,) = read_rows(output / "eval.jsonl")
    trained(keys, output)
    start, last = read_rows(output / "eval.jsonl")
    assert start == baseline == read_rows(only_evaluation(output) / "eval.jsonl")[0]
    assert baseline["eval/failed"] == 0
    assert f"The best step is 1, with eval/reward {last['eval/reward']:.4g}." in capsys.readouterr().out


@pytest.mark.slow
def test_it_resumes_only_its_own_rounds(keys, run, tmp_path):
    keys = keys | {"data.train": None, "reward.function": f"{__name__}:counted", "eval.samples_per_prompt": 1}
    file = as_file(keys, tmp_path / "run.yaml")

    def scored(output, *words):
        SCORED.clear()
        mpt("eval", file, f"output={tmp_path / output}", *words)
        return SCORED

    interrupt(lambda: scored("cut"))
    shutil.copytree(tmp_path / "cut", tmp_path / "other")
    assert scored("cut", "rollout.max_batch=2") == PROMPTS[5:]
    assert scored("cut") == []
    assert scored("whole") == PROMPTS
    assert_reproduces(tmp_path / "cut", only_evaluation(tmp_path / "whole"), 0, exact=False)
    other_data = tmp_path / "other.txt"
    other_data.write_text("\n".join(PROMPTS[::-1]))
    for change in (f"model.path={run / 'hf'}", "eval.temperature=0.5", f"data.eval={other_data}", "train.seed=1"):
        assert len(scored("other", change)) == len(PROMPTS)


@pytest.mark.slow
def test_a_resumed_evaluation_of_distillation_has_the_kl_of_all_rounds(keys, lora_run, tmp_path):
    own = {"teacher.path": str(lora_run), "output": str(tmp_path / "run"), "train.steps": 1, "algorithm.kl_coef": 0}
    own |= {"reward.function": f"{__name__}:counted", "eval.samples_per_prompt": 1}
    DistillTrainer(load_config(None, keys | own, DistillConfig)).train()
    words = "eval", tmp_path / "run", f"output={tmp_path / 'out'}"
    interrupt(lambda: mpt(*words))
    assert "Resuming" in mpt(*words)
    assert_reproduces(tmp_path / "out", tmp_path / "run", 1)


def test_nothing_for_training_is_loaded(keys):
    unused = {"data.train": None, "critic.path": "/no/critic", "reference.path": "/no/reference"}
    trainer = PPOTrainer.for_evaluation(load_config(None, keys | unused, PPOConfig))
    assert [role.name for role in trainer.roles.loaded] == ["actor"]
    assert trainer.learners[0].optimizer.buckets == []
    with pytest.raises(UsageError, match="made for evaluation"):
        trainer.train()


@pytest.mark.parametrize("job", ["sft", "reward", "dpo"])
def test_supervised_jobs_reproduce_their_evaluations(job, keys, tmp_path):
    answers = {"completion": "yes"} if job == "sft" else {"chosen": "yes", "rejected": "not so"}
    data = tmp_path / "rows.jsonl"
    data.write_text("".join(json.dumps({"prompt": prompt, **answers}) + "\n" for prompt in PROMPTS[:3]))
    own = {"model.path": keys["model.path"], "data.train": str(data), "data.eval": str(data), "optim.lr": 0.01}
    own |= {"train.steps": 1, "train.batch_size": 2, "train.precision": "fp32", "output": str(tmp_path / "run")}
    getattr(package, JOBS[job].trainer)(load_config(None, own, JOBS[job].schema)).train()
    expected = read_rows(tmp_path / "run/eval.jsonl")[-1]
    mpt("eval", tmp_path / "run", f"output={tmp_path / 'checkpoint'}")
    assert read_rows(tmp_path / "checkpoint/eval.jsonl") == [expected]
    # Here only the data and the export's head say which job it is.
    file = as_file(own | {"output": str(tmp_path / "export")}, tmp_path / "run.yaml")
    mpt("eval", file, f"model.path={tmp_path / 'run/hf'}")
    assert read_rows(tmp_path / "export/eval.jsonl") == [pytest.approx(expected | {"step": 0}, abs=1e-5)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["reward.function=a.py:b"], "Set data.eval"),
        (["data.eval=DATA"], "Set reward.function"),
        (["data.eval=DATA", "--job=dpo"], "Set reference.path"),
        (["data.eval=DATA", "--job=judge"], "--job=judge"),
        (["data.eval=DATA", "train.batch_size=0"], "must be at least 1"),
    ],
)
def test_mistakes_are_named(keys, words, message):
    with pytest.raises(UsageError, match=message):
        mpt("eval", f"model.path={keys['model.path']}", *(word.replace("DATA", keys["data.eval"]) for word in words))


def evaluate_on_ranks(commands):
    for words in commands:
        mpt("eval", *words)


@pytest.mark.slow
def test_other_layouts_reproduce_the_evaluation(keys, run, tmp_path):
    moe_keys = {"model.path": save_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=2), "lora.rank": 2}
    moe = trained(keys | moe_keys | {"train.steps": 1, "rollout.function": f"{__name__}:agent"}, tmp_path / "moe")
    cases = [(run, "parallel.tp=2"), (run, "parallel.pp=2"), (run, "parallel.cp=2"), (moe, "parallel.ep=2")]
    commands = [(folder / "checkpoints/checkpoint_1", key, f"output={tmp_path / key}") for folder, key in cases]
    for checkpoint, _, output in commands:
        interrupt_sampling((checkpoint, output, *ONE_ROUND), steps=6)
    run_ranks(4, evaluate_on_ranks, [(*words, *ONE_ROUND[::2]) for words in commands])
    for folder, key in cases:
        assert_reproduces(tmp_path / key, folder, 1, exact=False)
