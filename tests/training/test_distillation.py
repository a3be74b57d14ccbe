"""On-policy distillation, against TRL's trainer, plain fp64 on transformers' models, and one process."""

import datasets
import pytest
import torch
import transformers

from mpt import DistillConfig, DistillTrainer, UsageError, load_config
from mpt.planning.holdings import build_holdings
from mpt.planning.job import Grid, Job
from mpt.reporting.logs import append_row, drop_rows_after, read_log
from tests.kernels.test_divergence import plain_divergences
from tests.ranks import run_ranks
from tests.supervised.runs import write_rows
from tests.tiny import PROMPTS, WIDE_VOCAB, read_rows, save_model
from tests.training.recording import assert_gradients_close, assert_same_run, record_run, results_only
from tests.training.test_ppo_oracle import by_transformers_names
from tests.training.test_trees import along_paths, gradients_of_a_step, load
from tests.training.trees import random_trees

ROWS = 520
"""The teachers' tables are padded past the student's 401 rows, so that TP splits them at other ids."""
REWARD = {"reward.function": "tests.tiny:vowel_share"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distillation")
    rows = [{"prompt": prompt, "data_source": "ab"[index % 2]} for index, prompt in enumerate(PROMPTS)]
    return {
        "student": save_model(folder / "student", vocab=WIDE_VOCAB),
        # TRL's left padding would shift learned positions, so this teacher is rotary.
        "teacher": save_model(folder / "teacher", "qwen3", 1, vocab=WIDE_VOCAB, hidden_size=48),
        "padded": save_model(folder / "padded", "gpt2", 2, vocab=WIDE_VOCAB, vocab_size=ROWS),
        "mixture": save_model(folder / "mixture", "qwen3_moe", 3, vocab=WIDE_VOCAB, vocab_size=ROWS),
        "prompts": write_rows(folder / "prompts.jsonl", rows),
    }


@pytest.fixture
def config_of(files, tmp_path):
    settings = {"model.path": files["student"], "teacher.path": files["teacher"], "data.train": files["prompts"]}
    settings |= {"rollout.prompts_per_step": 5, "rollout.samples_per_prompt": 2, "rollout.max_new_tokens": 6}
    settings |= {"rollout.temperature": 0.8, "rollout.stop_ids": list(range(1, len(WIDE_VOCAB), 8))}
    settings |= {"train.steps": 1, "train.microbatch_tokens": 32, "train.precision": "fp32"}
    settings |= {"optim.lr": 1e-3, "optim.eps": 1e-5, "optim.clip_norm": None}

    def config_of(changes=(), output="output"):
        return load_config(None, settings | {"output": str(tmp_path / output)} | dict(changes), DistillConfig)

    return config_of


def assert_equals_trls(run, config, folder):
    """TRL's trainer is given the same completions, and computes its own loss on them."""
    trl = pytest.importorskip("trl")
    rows, (update,) = run["rollouts"][0], run["updates"]["actor"]
    model, teacher = map(transformers.AutoModelForCausalLM.from_pretrained, (config.model.path, config.teacher.path))
    beta = {"reverse_kl": 1.0, "forward_kl": 0.0, "jsd": config.distill.beta}[config.distill.divergence]
    options = {"bf16": False, "use_cpu": True, "gradient_checkpointing": False, "report_to": "none"}
    arguments = trl.DistillationConfig(folder, beta=beta, temperature=config.rollout.temperature, **options)
    trainer = trl.DistillationTrainer(model, teacher, arguments, datasets.Dataset.from_dict({"prompt": PROMPTS}))
    trainer._generate_single_turn = lambda *_: [row["completion_ids"] for row in rows]
    model.train()
    loss = trainer.compute_loss(model, trainer._generate_and_score_completions([{"prompt": r["prompt"]} for r in rows]))
    loss.backward()
    assert update["metrics"]["actor/loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert update["metrics"]["actor/entropy"] == pytest.approx(trainer._metrics["train"]["entropy"][0], rel=1e-5)
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert_gradients_close(by_transformers_names(update["gradients"], config.model.path), gradients)


JSD = {"distill.divergence": "jsd", "distill.beta": 0.3}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("changes", [{}, {"distill.divergence": "forward_kl"}, JSD], ids=["reverse", "forward", "jsd"])
def test_losses_and_gradients_equal_trls(config_of, tmp_path, changes):
    config = config_of(changes)
    assert_equals_trls(record_run(config), config, tmp_path / "trl")


def record_runs(configs):
    return list(map(record_run, configs))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_any_layout_equals_trl_or_one_process(config_of, files, tmp_path):
    if 0 < torch.cuda.device_count() < 4:
        pytest.skip("these ranks would share a GPU")
    two_teachers = {"teacher.by_source.b": files["mixture"], "data.eval": files["prompts"]}
    cases = [
        (two_teachers | REWARD | {"lora.rank": 2}, {"parallel.pp": 2, "parallel.cp": 2, "teacher.tp": 4}),
        (two_teachers | JSD, {"parallel.tp": 2, "teacher.pp": 2, "teacher.ep": 2, "train.offload": True}),
        (two_teachers | {"distill.divergence": "sampled"}, {"rollout.ranks": 2, "teacher.cp": 2}),
    ]
    configs = [config_of(job | layout, f"ranks{index}") for index, (job, layout) in enumerate(cases)]
    at_tp_2 = [config_of(job | {"parallel.tp": 2}, f"tp{index}") for index, job in enumerate(({}, JSD))]
    runs = run_ranks(4, record_runs, configs + at_tp_2)[0]
    for index, (job, _) in enumerate(cases):
        assert_same_run(runs[index], record_run(config_of(job, f"one{index}")))
    for run, config in zip(runs[len(cases) :], at_tp_2, strict=True):
        assert_equals_trls(run, config, tmp_path / "trl")


def plain_loss(config, student, samples):
    """Each path of a tree has its own pass. A teacher's distribution is that over the student's rows."""
    teachers = {source: load(config.teacher.path_of(source)) for source in "ab"}
    width = student.config.vocab_size

    def outputs(model, sample):
        """The logits at each trained token, with the token's id as a last column."""

        def of_path(ids):
            return torch.cat((model(ids).logits[0, :-1, :width] / config.rollout.temperature, ids[0, 1:, None]), 1)

        found = along_paths(sample, of_path)
        return found[:, :-1], found[:, -1:].long()

    losses = []
    for sample in (sample for sample in samples if sample.loss_mask.any()):
        logits, ids = outputs(student, sample)
        theirs = outputs(teachers[sample.source], sample)[0].detach()
        logprobs, teacher_logprobs = (each.log_softmax(1).gather(1, ids)[:, 0] for each in (logits, theirs))
        others = [each.score for each in samples if each.group == sample.group and each is not sample]
        others = [score for score in others if score is not None]
        advantage = sample.score - sum(others) / len(others) if others and sample.score is not None else 0
        if config.distill.is_sampled:
            divergences = (logprobs - teacher_logprobs).detach() * logprobs
        else:
            divergences = plain_divergences(logits, theirs, 1)
        losses.append(config.distill.coef * divergences - advantage * logprobs)
    return torch.cat(losses).mean()


@pytest.mark.parametrize("divergence", ["reverse_kl", "sampled"])
def test_trees_with_two_teachers_and_some_rewards_equal_a_plain_loss(config_of, files, divergence):
    samples = random_trees(1, groups=2, vocabulary=len(WIDE_VOCAB))
    for index, sample in enumerate(samples):
        sample.source = "ab"[sample.group % 2]
        sample.score = sample.score if index % 3 else None
    changes = {"distill.divergence": divergence, "distill.coef": 0.5, "algorithm.advantage": "rloo"}
    config = config_of(changes | {"teacher.by_source.b": files["padded"]})
    student = load(config.model.path)
    plain_loss(config, student, samples).backward()
    expected = {name: weight.grad for name, weight in student.named_parameters()}
    assert_gradients_close(
        by_transformers_names(gradients_of_a_step(config, samples)["actor"], files["student"]), expected
    )


def test_evaluation_gives_the_reverse_kl_of_its_samples_whatever_is_trained(config_of, files, tmp_path):
    """This student has more rows than its teacher, and bf16 is compared with fp64."""
    changes = {"model.path": files["padded"], "data.eval": files["prompts"], "train.precision": "bf16"}
    config = config_of(changes | JSD | {"rollout.samples_per_prompt": 1, "rollout.temperature": 0.5})
    (row,) = DistillTrainer(config).train()
    assert [name for name in row if name.startswith(("reward/", "eval/reward", "eval/pass@"))] == []
    student, teacher = load(config.model.path), load(config.teacher.path)
    table = teacher.resize_token_embeddings(ROWS, mean_resizing=False).weight.data
    table[len(WIDE_VOCAB) :] = table[: len(WIDE_VOCAB)].mean(0)

    def kl_of(path):
        divergences = []
        for sample in read_rows(path):
            ids = torch.tensor([sample["prompt_ids"] + sample["completion_ids"]])
            logits = (model(ids).logits[0, len(sample["prompt_ids"]) - 1 : -1] / 0.5 for model in (student, teacher))
            divergences.append(plain_divergences(*logits, 1))
        return torch.cat(divergences).mean().item()

    output = tmp_path / "output"
    assert row["distill/kl"] == pytest.approx(kl_of(output / "rollouts/step_1.jsonl"), rel=0.02)
    start = read_rows(output / "eval.jsonl")[0]
    assert start["eval/distill/kl"] == pytest.approx(kl_of(output / "eval_samples/step_0.jsonl"), rel=0.02)


async def two_turns(episode):
    if episode.prompt == "why?":
        raise RuntimeError("This episode fails.")
    await episode.generate(max_new_tokens=2)
    episode.append(" and ")
    await episode.generate(max_new_tokens=2)


def test_episodes_without_rewards_resume_but_only_with_the_same_teacher(config_of, tmp_path):
    teacher = save_model(tmp_path / "teacher", vocab=WIDE_VOCAB, seed=1)
    changes = {"teacher.path": teacher, "rollout.function": f"{__name__}:two_turns", "rollout.max_new_tokens": 12}
    changes |= {"rollout.prompts_per_step": len(PROMPTS), "rollout.samples_per_prompt": 1}
    whole = DistillTrainer(config_of(changes | {"train.steps": 2}, "whole")).train()
    assert all(row["rollout/failed"] == 1 and row["actor/grad_norm"] > 0 for row in whole)
    parts = [DistillTrainer(config_of(changes | {"train.steps": steps})).train()[0] for steps in (1, 2)]
    assert results_only(parts) == results_only(whole)
    save_model(teacher, vocab=WIDE_VOCAB, seed=2)
    with pytest.raises(UsageError, match=r"teacher\.path has changed"):
        DistillTrainer(config_of(changes | {"train.steps": 3})).train()


def test_mistakes_are_refused_before_the_first_step(config_of, files, tmp_path):
    shuffled = save_model(tmp_path / "shuffled", vocab=[WIDE_VOCAB[0], *reversed(WIDE_VOCAB[1:])])
    for changes, message in [
        ({"teacher.path": shuffled}, "another vocabulary than model.path: the token"),
        ({"teacher.path": None}, "Set teacher.path to"),
        ({"teacher.by_source.c": files["padded"]}, "names the source 'c'"),
        ({"teacher.path": None, "teacher.by_source.a": files["padded"]}, "No teacher is given for the source 'b'"),
        (REWARD | {"rollout.samples_per_prompt": 1}, "compares a prompt's samples"),
        ({"distill.beta": 0.3}, "no effect without distill.divergence=jsd"),
        (JSD | {"distill.beta": 1}, "forward_kl or reverse_kl"),
        ({"algorithm.dynamic_sampling": 1}, "learn from the teacher too"),
    ]:
        with pytest.raises(UsageError, match=message):
            DistillTrainer(config_of(changes))


def test_the_planner_counts_each_teacher_and_its_head(config_of, files):
    config = config_of({"teacher.by_source.b": files["padded"]})
    held = build_holdings(Job(config), Grid().layout())
    for teacher in DistillTrainer(config).teachers:
        weights = sum(weight.nbytes for weight in teacher.model.parameters())
        planned = sum(size for (role, _), size in held.sizes.items() if role == teacher.name)
        assert planned == weights + teacher.kept_for_updates.nbytes


def test_a_restart_drops_the_later_evaluations_of_a_run_without_rewards(tmp_path):
    log = tmp_path / "eval.jsonl"
    for step in (1, 2):
        append_row(log, {"step": step, "eval/distill/kl": 0.5, "eval/length": 3})
    drop_rows_after(log, 1)
    assert [row["step"] for row in read_log(log)] == [1]
