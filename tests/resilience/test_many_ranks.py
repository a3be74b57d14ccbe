"""What a rank reads and writes must not grow with the number of ranks."""

import contextlib
import functools
import json
import os
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pyarrow.json
import pytest
import torch
import torch.distributed as dist

from mpt.checkpoint import rollout_log
from mpt.checkpoint.final_model import write_final_model
from mpt.checkpoint.manifest import write_manifest
from mpt.checkpoint.output import Output
from mpt.checkpoint.resuming import open_checked
from mpt.checkpoint.rollout_log import RolloutLog
from mpt.data.hub_turns import ask_once
from mpt.files.ownership import file_facts
from mpt.models import export
from mpt.parallel import layout, relay, rendezvous
from mpt.parallel.axis import Axis
from mpt.parallel.layout import Layout
from mpt.parallel.shards import Shard
from mpt.parallel.weights import save_shards
from mpt.reporting.metrics import NamedSums
from mpt.rollout.stream import RolloutStream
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


def whole_log(step):
    rows = [row for batch in range(2) for replica in range(3) for row in rows_of(step, batch, replica)]
    return [row | {"ids": list(row["ids"])} for row in rows]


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


def write_logs_with_two_writers(folder, job):
    """Returns for each step whether a rank copied all rows, what it raised, and the files that were then left."""
    output = Output(ppo_config({"output": str(folder / "shared")}))
    output.folder.mkdir(exist_ok=True)
    pair = dist.new_group([1, 2], backend="gloo")
    # In step 1, the job has another layout, and only two ranks keep a log.
    logs = [RolloutLog(Axis(2, job.rank - 1, pair), None) if job.rank else None, *[RolloutLog(job, keep_steps=4)] * 6]
    # In these steps, the file system loses or refuses what the second writer brings, and then that writer fails.
    faults = {3: mock.Mock(), 4: mock.Mock(side_effect=OSError), 5: mock.Mock(side_effect=MemoryError)}
    found = []
    for step, log in enumerate(logs, 1):
        fill = faults[step] if step in faults and job.is_last else rollout_log.fill_region
        error = None
        with (
            mock.patch.multiple(rollout_log, REPLICAS_PER_WRITER=2, fill_region=fill),
            mock.patch.object(output, "write_rollouts", wraps=output.write_rollouts) as write_alone,
        ):
            if log:
                log.start(output, step, [rows_of(step, batch, job.rank) for batch in range(2)])
                log._thread.join(30)
                assert not log._thread.is_alive(), "the replicas did not meet"
                error = log._error and type(log._error)
                with contextlib.suppress(MemoryError):
                    log.finish()
        job.barrier()
        names = [name for name in os.listdir(output.rollouts) if not name.startswith(".step_5")]
        found.append((write_alone.called, error, sorted(names)))
        job.barrier()
    return found


def restore_partial_rollouts(folder, job):
    """Four replicas saved two batches of five groups each. Returns the states that were read, and the groups taken."""
    read = []

    def state(replica):
        read.append(replica)
        return [{"group": group, "deadline": group // 5, "samples": []} for group in range(replica, 10, 4)]

    stream = SimpleNamespace(layout=Layout(dp=job), config=SimpleNamespace(prompts_per_step=5))
    entries = RolloutStream._own_entries(stream, [functools.partial(state, replica) for replica in range(4)])
    return read, [entry["group"] for entry in entries]


def export_together(folder, job):
    output = Output(ppo_config(json.loads((folder / "settings.json").read_text())), say=[].append)
    with (
        mock.patch.object(export, "FILE_BYTES", 8_000),
        mock.patch.object(export, "write_safetensors", wraps=export.write_safetensors) as write,
    ):
        write_final_model(output, 2, job)
    return [call.args[1].name for call in write.call_args_list]


def relay_objects(folder, job):
    """With hops of two, three ranks already pass messages on."""
    with mock.patch.object(relay, "RADIX", 2):
        received = job.exchange([(job.rank, target) if target != 1 else None for target in range(job.size)])
        return received, job.reduce_objects([job.rank], lambda runs: [rank for run in runs for rank in run])


def wait_longer_than_the_groups_first_limit(folder, job):
    """As the ranks of a watched run do while one of them works. The second group connects only when it is used."""
    sums = []
    for most_meshed, first_limit, pause in ((3, 2, 2.5), (2, 0.05, 0.5)):
        job.barrier()
        with mock.patch.object(rendezvous, "MOST_MESHED_RANKS", most_meshed), mock.patch.dict(os.environ):
            rendezvous.join_job(60)
            assert ("TORCH_GLOO_LAZY_INIT" in os.environ) == (most_meshed < job.size)
            ranks = layout._join([[0, 1, 2]], torch.device("cpu"), first_limit)
        ranks.group.set_timeout(rendezvous.WATCHED_WAIT)
        time.sleep(pause if job.rank == 1 else 0)
        with mock.patch.object(relay, "RADIX", 2):
            sums.append(sum(ranks.exchange([job.rank] * job.size)))
    return sums


def run_cases(folder):
    job = Layout.create().job
    cases = [read_own_rows, write_logs_with_two_writers, write_logs, ask_the_hub, sum_by_name]
    cases += [restore_partial_rollouts, export_together, relay_objects, wait_longer_than_the_groups_first_limit]
    return [case(folder, job) for case in cases]


def exported_alone(folder):
    """The export of one process. It is in 16 bits, so that its rounding is measured."""
    settings = small_settings(folder / "run") | {"checkpoint.export_dtype": "bf16"}
    (folder / "settings.json").write_text(json.dumps(settings))
    with mock.patch.object(export, "FILE_BYTES", 8_000):
        train(settings)
    return Path(settings["output"], "hf").rename(folder / "alone")


def test_ranks_share_the_reading_the_writing_and_the_asking(tmp_path):
    names = [f"actor.weight.{rank:05}.safetensors" for rank in range(6)]
    for rank, name in enumerate(names):
        save_shards([Shard("table", (12, 4), (2 * rank, 0), WHOLE[2 * rank : 2 * rank + 2])], tmp_path / name)
    write_manifest(tmp_path, 1, {}, {name: file_facts(tmp_path / name) for name in names})
    alone = exported_alone(tmp_path)
    results = zip(*run_ranks(3, run_cases, tmp_path), strict=True)
    resumes, shared_logs, logs, answers, sums, restored, exported, relayed, waited = results

    checked, read, rows = zip(*resumes, strict=True)
    assert sorted(name for own in checked for name in own) == names
    assert list(read) == [set(names[0:2]), set(names[2:4]), set(names[4:6])]
    assert torch.equal(torch.cat(rows), WHOLE)

    assert list(logs) == [["step_2.jsonl", "step_3.jsonl"]] * 3
    assert read_rows(tmp_path / "rollouts" / "step_3.jsonl") == whole_log(3)
    assert not (tmp_path / "rollouts" / "step_4.jsonl").exists()

    assert sorted(answers[:2]) == [(False, True), (True, True)]
    assert answers[2] == (False, True)

    assert list(sums) == [[{"all": 3, "only 0": 0.5, "only 1": 0.5, "only 2": 0.5}, {"all": 3}, {}]] * 3

    copied_all, errors, files = zip(*(zip(*step, strict=True) for step in zip(*shared_logs, strict=True)), strict=True)
    assert list(map(any, copied_all)) == [True, False, True, True, False, False, False]
    assert [each for step in errors for each in step if each] == [MemoryError]
    assert files[3][0] == [f"step_{step}.jsonl" for step in (1, 2, 3, 4)]
    assert files[6][0] == [f"step_{step}.jsonl" for step in (4, 6, 7)]
    for step in (4, 7):
        path = tmp_path / "shared" / "rollouts" / f"step_{step}.jsonl"
        assert read_rows(path) == pyarrow.json.read_json(path).to_pylist() == whole_log(step)

    assert list(restored) == [([0, 3], [0, 1, 5, 6]), ([1], [2, 3, 7, 8]), ([2], [4, 9])]

    together = tmp_path / "run" / "output" / "hf"
    assert all(exported)
    assert [name for own in exported for name in own] == sorted(path.name for path in alone.glob("*.safetensors"))
    assert {path.name: path.read_bytes() for path in together.iterdir()} == {
        path.name: path.read_bytes() for path in alone.iterdir()
    }

    for rank, (received, reduced) in enumerate(relayed):
        assert received == [(source, rank) if rank != 1 else None for source in range(3)]
        assert reduced == [0, 1, 2]
    assert list(waited) == [[3, 3]] * 3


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


def test_a_log_that_no_rank_has_read_is_still_kept_once_it_is_edited(tmp_path):
    output = Output(ppo_config({"output": str(tmp_path)}))
    output.rollouts.mkdir()
    for step in (1, 2):
        (tmp_path / "written").write_text("mpt's")
        os.utime(tmp_path / "written", (0, 0))
        output.adopt_rollouts(step, tmp_path / "written")
    (output.rollouts / "step_2.jsonl").write_text("mine!")
    output.prune_rollouts(2)
    assert os.listdir(output.rollouts) == ["step_2.jsonl"]


def test_a_step_whose_rollouts_cannot_be_written_is_saved(tmp_path):
    settings = small_settings(tmp_path)
    refusal = mock.patch.object(Output, "write_rollouts", side_effect=PermissionError("rollouts"))
    with refusal, pytest.raises(PermissionError):
        train(settings, checkpoint__every=9)
    assert Path(settings["output"], "checkpoints", "checkpoint_1").is_dir()
