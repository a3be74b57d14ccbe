"""Worker processes. The functions are local ones, which travel by value, so no worker imports this module."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import psutil
import pytest

from mpt.errors import UsageError
from tests.rollout.test_rewards import group, rewards, score, scoring

pytestmark = pytest.mark.slow


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def pids_in(path):
    return list(map(int, path.read_text().split())) if path.exists() else []


def test_workers_are_light_run_in_parallel_and_can_use_alarms(tmp_path):
    def meet(completions, log_extra):
        (tmp_path / completions[0]).touch()
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.01)
        log_extra("heavy", [{"torch", "transformers", "numpy", "mpt.models"} & set(sys.modules)])
        log_extra("pid", [os.getpid()])
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            time.sleep(60)
        except KeyboardInterrupt:
            return [len(completions[0])]

    scores = score(meet, workers=2, per_sample=True, timeout=50)
    assert (scores.total, scores.extras["heavy"]) == ([3, 2], [set(), set()])
    assert len({os.getpid(), *scores.extras["pid"]}) == 3 and all(map(is_gone, scores.extras["pid"]))


def test_errors_keep_their_traceback_and_the_pool_goes_on():
    class Unusual(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def judge(fault):
        if fault[0] == "key":
            return {}["my own line"]
        if fault[0] == "unusual":
            raise Unusual("this", "that")
        if fault[0] == "exit":
            sys.exit(0)
        if fault[0] == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        return [1, float("nan") if fault[0] == "nan" else 2]

    expected = [
        ("key", KeyError, r'in judge\n +return \{\}\["my own line"\]'),
        ("unusual", RuntimeError, "Unusual: this and that"),
        ("exit", UsageError, "judge ended with a SystemExit"),
        ("kill", UsageError, "judge lost its worker process, which ended with signal 9"),
        ("nan", UsageError, "judge returned nan for sample 1"),
        (threading.Lock(), UsageError, "a column of the data cannot be pickled"),
    ]
    with scoring(rewards(judge, workers=1)) as score_groups:
        for fault, kind, pattern in expected:
            with pytest.raises(kind) as caught:
                score_groups(group(fault=fault))
            shown = "".join(traceback.format_exception(caught.value))
            assert re.search(pattern, shown), shown
            assert score_groups(group(fault=None)).total == [1, 2]


JUDGE = """
import os, pathlib, re, subprocess
import my_constants

def judge(log, fault):
    path = pathlib.Path(log[0])
    attempt = len(path.read_text().split()) if path.exists() else 0
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    path.open("a").write(f"{child.pid} ")
    if attempt == 0 or fault[0] == "always":
        re.match("(a+)+$", "a" * 60 + "b")
    if attempt == 1:
        os._exit(3)
    return [1, my_constants.VALUE]
"""


def test_hung_and_dead_workers_are_replaced_by_ones_with_the_same_code(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "judge.py").write_text(JUDGE)
    (tmp_path / "my_constants.py").write_text("VALUE = 2")
    log = tmp_path / "children"
    with scoring(rewards(function=f"{tmp_path}/judge.py:judge", workers=1, timeout=1.5, retries=2)) as score_groups:
        (tmp_path / "judge.py").unlink()
        (tmp_path / "my_constants.py").write_text("VALUE = 300")
        scores = score_groups(group(log=str(log), fault="twice"))
        assert (scores.total, scores.retries) == ([1, 2], 2)
        assert list(map(is_gone, pids_in(log))) == [True, True, False]
    assert all(map(is_gone, pids_in(log)))
    with pytest.raises(UsageError, match=r"lambda ran for longer than reward\.timeout=0\.1"):
        score(lambda: time.sleep(600), workers=1, timeout=0.1)


def test_functions_that_workers_cannot_have_are_refused_at_the_start(tmp_path):
    lock = threading.Lock()
    with pytest.raises(UsageError, match=r"lambda cannot be sent to reward\.workers.*lock.*file\.py:name"):
        score(lambda: lock, workers=1)
    (tmp_path / "once.py").write_text(f"import os\nassert os.getpid() == {os.getpid()}, 'port in use'\nf = len")
    with pytest.raises(UsageError, match=r"(?s)could not load.*once\.py.*port in use"):
        score(function=f"{tmp_path}/once.py:f", workers=1)


SCRIPT = """
import multiprocessing, os, pathlib, signal, subprocess, sys, time
from mpt.config.reward import RewardConfig
from mpt.data.prompts import Prompt
from mpt.rewards.background import BackgroundCalls
from mpt.rewards.function import Place
from mpt.rewards.functions import Completion, RewardFunctions

for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: None)
folder = pathlib.Path(sys.argv[1])

def square(number):
    return number * number

def wait_for_release(name):
    with (folder / name).open("a") as file:
        file.write(f"{os.getpid()} ")
    while not (folder / f"{name} released").exists():
        time.sleep(0.01)

def judge(completions):
    (task,) = completions
    if task == "pool":
        with multiprocessing.get_context("fork").Pool(2) as pool:
            return [sum(pool.map(square, [2, 3]))]
    if task == "alone":
        wait_for_release(task)
        return [1]
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    wait_for_release(task)
    has_survived = child.poll() is None
    child.terminate()
    child.wait()
    return [has_survived]

functions = RewardFunctions(RewardConfig(workers=1), [(judge, 1)])
background = BackgroundCalls(functions.config, functions.all, 1)
for task in ("pool", "alone", "child", "forever"):
    (call,) = functions.calls(functions.all[0], Place.WORKER, [Completion(Prompt("", [], {}), [], task, "stop")], {})
    print(task, background.submit(functions.all[0], call).result().scores, flush=True)
"""


def test_a_script_without_a_guard_its_signals_and_its_death(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", tmp_path]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as job:
        try:
            trainer = psutil.Process(job.pid)
            # A scheduler signals every process of a job.
            for task, calls in (("alone", 1), ("child", 2)):
                eventually(lambda task=task: pids_in(tmp_path / task))
                for process in [trainer, *reversed(trainer.children(recursive=True))]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.send_signal(signal.SIGTERM if task == "child" else signal.SIGINT)
                eventually(lambda task=task, calls=calls: len(pids_in(tmp_path / task)) == calls)
                (tmp_path / f"{task} released").touch()
            eventually(lambda: pids_in(tmp_path / "forever"))
            descendants = [process.pid for process in trainer.children(recursive=True)]
        finally:
            job.kill()
        assert job.stdout.read().splitlines() == ["pool [13.0]", "alone [1.0]", "child [1.0]"]
    assert len(pids_in(tmp_path / "alone")) == 1 and len(descendants) == 3
    eventually(lambda: all(map(is_gone, descendants)))
