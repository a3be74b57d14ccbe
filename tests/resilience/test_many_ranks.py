"""What a rank reads and writes must not grow with the number of ranks."""

import os
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from mpt.checkpoint.manifest import write_manifest
from mpt.checkpoint.output import Output
from mpt.checkpoint.resuming import open_checked
from mpt.checkpoint.rollout_log import RolloutLog
from mpt.data.hub_turns import ask_once
from mpt.files.ownership import file_facts
from mpt.parallel.axis import Axis
from mpt.parallel.layout import Layout
from mpt.parallel.shards import Shard
from mpt.parallel.weights import save_shards
from mpt.reporting.metrics import NamedSums
from tests.ranks import run_ranks
from tests.resilience.runs import small_settings, train
from tests.tiny import ppo_config, read_rows

WHOLE = torch.arange(48.0).view(12, 4)


def read_own_rows(folder, job):
    opened = []
    sys.addaudithook(lambda event, arguments: opened.append(str(arguments[0])) if event == "open" else None)

    def take_opened():
        names = {Path(path).name for path in opened if path.endswith(".safetensors")}
        opened.clear()
        return names

    checkpoint = open_checked(folder, job)
    checked = take_opened()
    shard = Shard("table", (12, 4), (4 * job.rank, 0), torch.empty(4, 4))
    checkpoint.tensors("actor.weight").fill(shard)
    return checked, take_opened(), shard.data


def rows_of(step, batch, replica):
    """The second replica has none."""
    return [{"ids": np.array([step, batch, replica, row]), "text": "é\r\n"} for row in range((2, 0, 1)[replica])]


def write_logs(folder, job):
    output = Output(ppo_config({"output": str(folder)}))
    log = RolloutLog(job, keep_steps=2)
    for step in (1, 2, 3):
        log.start(output, step, [rows_of(step, batch, job.rank) for batch in range(2)])
        log.finish()
        job.barrier()
    names = sorted(os.listdir(output.rollouts))
    job.barrier()
    # The first replica fails, and the last must not wait for it forever.
    log.start(output, 4, [[{("no", "JSON"): 1}] if job.is_first else []])
    log.wait()
    if job.is_first:
        with pytest.raises(TypeError):
            log.finish()
    log.abandon()
    return names


def ask_the_hub(folder, job):
    node = job.rank // 2
    os.environ["GROUP_RANK"] = str(node)

    def download(is_cached):
        if not is_cached:
            time.sleep(0.1)
            (folder / f"node {node}").touch()
        return is_cached, (folder / f"node {node}").exists()

    refuse = mock.Mock(side_effect=OSError)
    with pytest.raises(OSError):
        ask_once("owner/gated", "config.json", refuse)
    refuse.assert_called_once_with(False)
    return ask_once("owner/name", "config.json", download)


def sum_by_name(folder, job):
    sums = NamedSums(job)
    turns = [{"all": 1, f"only {job.rank}": 0.5}, {"all": job.rank} if job.rank else {}, {}]
    totals = [sums(own) for own in turns]
    with mock.patch.object(Axis, "gather_objects", side_effect=AssertionError("the names are known")):
        assert [sums(own) for own in turns] == totals
    return totals


def run_cases(folder):
    job = Layout.create().job
    return [case(folder, job) for case in (read_own_rows, write_logs, ask_the_hub, sum_by_name)]


def test_ranks_share_the_reading_the_writing_and_the_asking(tmp_path):
    names = [f"actor.weight.{rank:05}.safetensors" for rank in range(6)]
    for rank, name in enumerate(names):
        save_shards([Shard("table", (12, 4), (2 * rank, 0), WHOLE[2 * rank : 2 * rank + 2])], tmp_path / name)
    write_manifest(tmp_path, 1, {}, {name: file_facts(tmp_path / name) for name in names})
    resumes, logs, answers, sums = zip(*run_ranks(3, run_cases, tmp_path), strict=True)

    checked, read, rows = zip(*resumes, strict=True)
    assert sorted(name for own in checked for name in own) == names
    assert list(read) == [set(names[0:2]), set(names[2:4]), set(names[4:6])]
    assert torch.equal(torch.cat(rows), WHOLE)

    assert list(logs) == [["step_2.jsonl", "step_3.jsonl"]] * 3
    expected = [row for batch in range(2) for replica in range(3) for row in rows_of(3, batch, replica)]
    assert read_rows(tmp_path / "rollouts" / "step_3.jsonl") == [row | {"ids": list(row["ids"])} for row in expected]
    assert not (tmp_path / "rollouts" / "step_4.jsonl").exists()

    assert sorted(answers[:2]) == [(False, True), (True, True)]
    assert answers[2] == (False, True)

    assert list(sums) == [[{"all": 3, "only 0": 0.5, "only 1": 0.5, "only 2": 0.5}, {"all": 3}, {}]] * 3


def test_old_rollouts_are_pruned_unless_they_were_edited(tmp_path):
    settings = small_settings(tmp_path)
    rollouts = Path(settings["output"], "rollouts")
    train(settings)
    (rollouts / "step_1.jsonl").write_text("mine")
    (rollouts / ".step_3.jsonl.7.0.1.partial").write_text("from a job that was killed")
    threads = []

    def write(*arguments, original=Output.write_rollouts):
        threads.append(threading.current_thread())
        return original(*arguments)

    with mock.patch.object(Output, "write_rollouts", write):
        train(settings, train__steps=3, rollout__keep_steps=1)
    assert sorted(os.listdir(rollouts)) == ["step_1.jsonl", "step_3.jsonl"]
    assert len(threads) == 1 and threading.main_thread() not in threads


def test_a_step_whose_rollouts_cannot_be_written_is_saved(tmp_path):
    settings = small_settings(tmp_path)
    refusal = mock.patch.object(Output, "write_rollouts", side_effect=PermissionError("rollouts"))
    with refusal, pytest.raises(PermissionError):
        train(settings, checkpoint__every=9)
    assert Path(settings["output"], "checkpoints", "checkpoint_1").is_dir()
