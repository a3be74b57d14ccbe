"""What the picture and the page hold."""

import math
import shutil
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from mpt import PPOTrainer, UsageError
from mpt.cli.main import build_app
from mpt.reporting.report.runs import MainMetrics
from tests.report.runs import page_data, report, sample_row, step_row, write_rows
from tests.tiny import ppo_config, ppo_settings, read_rows


@pytest.fixture
def page(tmp_path):
    def write(*arguments):
        report(*arguments, "--html", tmp_path / "page.html")
        return page_data(tmp_path / "page.html")

    return write


@pytest.fixture
def run(tmp_path):
    write_rows(tmp_path / "run" / "metrics.jsonl", [step_row(1), step_row(2)])
    return tmp_path / "run"


def test_two_real_runs_are_compared(tmp_path, monkeypatch, page):
    settings = ppo_settings(tmp_path, num_hidden_layers=1)
    settings |= {"data.eval": settings["data.train"], "train.microbatch_tokens": 999, "rollout.max_new_tokens": 4}
    folders = [tmp_path / "a", tmp_path / "b"]
    runs = [
        PPOTrainer(
            ppo_config(settings, output=folder, train__seed=seed), reward_fn=lambda completions: [1] * len(completions)
        ).train()
        for seed, folder in enumerate(folders)
    ]
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, **_: (figures.append(figure), path.touch()))
    summary, samples = page(*folders, "--out", tmp_path / "picture.png")

    panels = {axes.get_title(): axes for axes in figures[0].axes}
    for name in ("reward/mean", "reward/function/vowel_share"):
        assert [list(line.get_ydata()) for line in panels[name].lines] == [[row[name] for row in rows] for rows in runs]
    assert list(panels["eval/reward"].lines[0].get_xdata()) == [0, 2]

    for rows, shown in zip(runs, summary["runs"], strict=True):
        for name in {name for name, value in rows[-1].items() if value is not None} - {"step"}:
            assert shown["curves"][name]["y"][-1] == pytest.approx(rows[-1][name], rel=1e-5)
        mean_step = sum(row["time/step"] for row in rows) / 2
        assert sum(phase["mean"] for phase in shown["time"]["phases"].values()) == pytest.approx(mean_step, rel=1e-4)
    first, second = (shown["keys"] for shown in summary["runs"])
    assert {key for key in first if first[key] != second[key]} == {"output", "train.seed"}

    batches = {(batch["kind"], batch["step"]): batch for batch in samples[1]}
    assert batches.keys() == {("training", 1), ("training", 2), ("evaluation", 0), ("evaluation", 2)}
    shown = [sample for group in batches["training", 2]["groups"] for sample in group["samples"]]
    for sample, row in zip(shown, read_rows(folders[1] / "rollouts" / "step_2.jsonl"), strict=True):
        assert (sample["messages"][0]["text"], sample["length"]) == (row["completion"], len(row["completion_ids"]))
        assert (sample["reward"], sample["advantage"]) == pytest.approx((row["reward"], row["advantage"]))
        assert sample["terms"] == pytest.approx(row["rewards"])


def test_the_picture_has_the_one_term_that_moved_among_many(tmp_path, monkeypatch):
    still = {f"reward/function/still_{number}": 1.0 for number in range(3)}
    rows = [{"step": step, **still, "reward/function/format": step} for step in (1, 2)]
    write_rows(tmp_path / "metrics.jsonl", rows)
    monkeypatch.setattr("mpt.reporting.report.picture.MAX_TERMS", 2)
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda figure, *a, **k: (figures.append(figure), save(figure, *a, **k)))
    report(tmp_path)
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")
    assert [axes.get_title() for axes in figures[0].axes] == ["reward/function/format", "reward/function/still_0"]
    assert figures[0].get_supxlabel().startswith("2 more reward terms")


def test_a_run_of_the_release_and_one_that_is_being_written(tmp_path, page):
    run = tmp_path / "old"
    shutil.copytree(Path(__file__).parents[1] / "resilience" / "format_1" / "output", run)
    write_rows(
        run / "rollouts" / "step_1.jsonl", [sample_row(0, 1.0), sample_row(0, None, "other", loss_mask=[1, 0, 1])]
    )
    for log in ("metrics.jsonl", "rollouts/step_1.jsonl"):
        with (run / log).open("a") as file:
            file.write('a note\n[1]\n{"step": 2, "note": "mine"}\n{"step": 3, "reward/mean": 0.')
    (run / "rollouts" / ".step_2.jsonl.partial").write_text("{")
    (run / "rollouts" / "step_3.jsonl").symlink_to("pruned")
    summary, ((batch,),) = page(run)
    assert summary["runs"][0]["curves"]["reward/mean"]["x"] == [1, 2]
    assert summary["runs"][0]["keys"]["optim.lr"] == "0.01"
    (group,) = batch["groups"]
    assert group["prompt"] == [{"role": "prompt", "text": "question 0"}]
    assert [(each["reward"], each["advantage"], each["length"]) for each in group["samples"]] == [
        (1, None, 3),
        (None, None, 3),
    ]


def test_each_result_of_mpt_eval_is_a_run_of_its_own(tmp_path, page):
    settings = ppo_settings(tmp_path, num_hidden_layers=1)
    keys = [f"{key}={settings[key]}" for key in ("model.path", "reward.function")]
    keys += [f"data.eval.{name}={settings['data.train']}" for name in ("math", "code")]
    for tokens in (1, 2):
        build_app()(["eval", *keys, f"eval.max_new_tokens={tokens}", f"output={tmp_path}/out"], standalone_mode=False)
    summary, samples = page(tmp_path / "out")
    assert summary["results"] == ["eval/math/reward", "eval/code/reward"]
    assert sorted(run["keys"]["eval.max_new_tokens"] for run in summary["runs"]) == ["1", "2"]
    for run, batches in zip(summary["runs"], samples, strict=True):
        assert run["label"].startswith("out/step_0_") and run["time"] is None
        assert {batch["set"] for batch in batches} == {"math", "code"}
        for batch in batches:
            rewards = [sample["reward"] for group in batch["groups"] for sample in group["samples"]]
            mean = pytest.approx(sum(rewards) / len(rewards), rel=1e-5)
            assert run["curves"][f"eval/{batch['set']}/reward"]["y"] == [mean]


def test_no_credential_reaches_the_page(run, tmp_path, page, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", 'from-the\n"SECRET"')
    (run / "config.yaml").write_text(
        "rollout: {servers: ['http://me:SECRET1@host:80', 'http://host/?api_key=SECRET2'], max_new_tokens: 8}\n"
        "algorithm: {loss_args: {judge: {api_key: SECRET3, password: 987654321, tokens: 5}, auth: [SECRET4]}}\n"
        "reward: {function: {'tests.py:pass_rate': 0.5}}\neval: {pass_reward: 1.0}\n"
    )
    leak = 'JUDGE_API_KEY=from-the\n"SECRET"'
    write_rows(
        run / "rollouts" / "step_1.jsonl", [sample_row(0, 1, leak, columns={"db": {"url": "pg://me:SECRET5@db"}})]
    )
    summary, samples = page(run)
    assert "SECRET" not in str([summary, samples])
    keys = summary["runs"][0]["keys"]
    assert keys["algorithm.loss_args"] == '{"auth": "***", "judge": {"api_key": "***", "password": "***", "tokens": 5}}'
    assert (keys["reward.function"], keys["eval.pass_reward"]) == ('{"tests.py:pass_rate": 0.5}', "1.0")


def test_a_long_run_gives_a_bounded_page(run, tmp_path, page):
    spikes = {1234: 99.0, 3210: -99.0, 4000: math.nan}
    write_rows(run / "metrics.jsonl", [{"step": step, "loss": spikes.get(step, step % 7)} for step in range(1, 5001)])
    for step in range(1, 41):
        rewards = {7: 5.0, 13: -5.0}
        rows = [sample_row(group, rewards.get(group, 0.0), "<" * 100) for group in range(20) for _ in range(2)]
        write_rows(run / "rollouts" / f"step_{step}.jsonl", rows)
    summary, (batches,) = page(run, "--megabytes", 0.2)

    curve = summary["runs"][0]["curves"]["loss"]
    assert len(curve["x"]) <= 2000
    points = dict(zip(curve["x"], curve["y"], strict=True))
    assert [points[step] for step in (1, 1234, 3210, 4000, 5000)] == [1, 99, -99, None, 2]
    assert (curve["count"], curve["notFinite"]) == (5000, 1)
    assert (len(batches), batches[0]["step"], batches[-1]["step"]) == (20, 1, 40)
    for batch in batches:
        assert {"7", "13"} < {group["group"] for group in batch["groups"]}
        assert len(batch["groups"]) < batch["total"] == 20
    size = (tmp_path / "page.html").stat().st_size
    assert page(run, "--steps", "none")[1] == [[]]
    assert 180_000 < size - (tmp_path / "page.html").stat().st_size < 205_000
    assert [batch["step"] for batch in page(run, "--steps", "3, 38-99")[1][0]] == [3, 38, 39, 40]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run/none --html a.html", r"no metrics\.jsonl"),
        ("run --html run", "is a folder"),
        ("run --html run/metrics.jsonl", r"must end in \.html"),
        ("run --out a.html", "use --html"),
        ("run --steps 1", "without --html"),
        ("run --html a.html --steps 5-1", "It got '5-1'"),
        ("run --html a.html --steps 7", "No run has samples"),
        ("run --html a.html --megabytes nan", "above 0"),
    ],
)
def test_mistakes_are_named(run, monkeypatch, arguments, cause):
    monkeypatch.chdir(run.parent)
    with pytest.raises(UsageError, match=cause):
        report(*arguments.split())


def test_a_missing_plotly_is_named(run, page, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    with pytest.raises(UsageError, match="pip install plotly"):
        page(run)


def test_sources_do_not_crowd_out_the_main_results():
    names = ["eval/reward", "eval/source/a/reward", "eval/math/source/b/reward", "reward/mean"]
    assert MainMetrics.among(names).results == ["eval/reward", "reward/mean"]
