"""Commands that are given a finished run."""

import pytest

from mpt import UsageError
from tests.daily.commands import contents, mpt


def test_a_runs_config_tells_the_planner_its_job(run):
    assert mpt("plan", run / "config.yaml", "--gpus=1", "--gpu-gib=8").startswith("grpo: ")


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["output=NEW", "train.init_from=RUN/checkpoints/checkpoint_2"], "starts after step 2"),
        (["output=NEW", "log.profile_steps=[500]"], "ends at step 2"),
        (["train.steps=3", "data.train=NEW.txt"], "data.train has changed"),
    ],
)
def test_a_dry_run_finds_what_would_stop_the_run_at_its_start(run, tmp_path, words, problem):
    (tmp_path / "new.txt").write_text("a b\n")
    words = [word.replace("NEW", str(tmp_path / "new")).replace("RUN", str(run)) for word in words]
    before = contents(run)
    assert "found no problem" in mpt("grpo", run / "config.yaml", "train.steps=3", "--dry-run")
    with pytest.raises(UsageError, match=problem):
        mpt("grpo", run / "config.yaml", *words, "--dry-run")
    assert contents(run) == before and not (tmp_path / "new").exists()


@pytest.mark.parametrize("words", [["--out", "file/a.png"], ["--html", "file/a.html"], ["--out", "a.pgf"]])
def test_a_report_that_cannot_be_written_says_why(run, tmp_path, words):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=r"cannot be written|must end in"):
        mpt("report", run, words[0], tmp_path / words[1])
