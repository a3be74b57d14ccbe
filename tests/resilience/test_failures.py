"""A rank that raises, dies, hangs or is told to stop. Where a rank sleeps forever, NCCL would block in the same way."""

import functools
import itertools
import multiprocessing
import os
import re
import signal
import time
from types import SimpleNamespace

import pytest
import torch

from mpt import PPOConfig, PPOTrainer
from mpt.config.schema import schema_keys
from mpt.config.settings import to_yaml
from mpt.errors import UsageError
from mpt.runtime.faults import MEMORY_ADVICE
from mpt.runtime.watchdog import Status, Watchdog
from mpt.training import run
from mpt.training.learner import Learner
from mpt.training.loader import ModelLoader
from tests.resilience.runs import checkpoint_names, train
from tests.tiny import ppo_config, read_rows, vowel_share
from tools.faults.rig import Torchrun, one_node


def mistake():
    raise UsageError("planned mistake")


def crash():
    raise ZeroDivisionError("planned crash")


def sleep_forever():
    time.sleep(1000)


def block_forever():
    """Python runs no signal handler until this returns, as in a collective."""
    torch.futures.Future().wait()


def spin_forever():
    for _ in itertools.count():
        time.sleep(0.01)
        time.sleep(0.01)


def die():
    time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGKILL)


def terminate_launcher():
    os.kill(os.getppid(), signal.SIGTERM)
    time.sleep(1)


def inject(faults):
    """Each rank's fault comes in the critic's update of step 2."""
    update = Learner.update

    def update_with_fault(learner, microbatches, objective, step, *others):
        if (learner.name, step) == ("critic", 2) and (fault := faults.get(int(os.environ["RANK"]))):
            fault()
        return update(learner, microbatches, objective, step, *others)

    Learner.update = update_with_fault


@pytest.fixture
def arguments(settings, tmp_path):
    (tmp_path / "run.yaml").write_text(to_yaml(ppo_config(settings, train__steps=50)))
    return [tmp_path / "run.yaml"]


def run_with(faults, arguments, *keys):
    job = one_node(arguments[0].with_name("log"), 2, [*arguments, *keys], prepare=functools.partial(inject, faults))
    code, printed = job.finish(100)
    assert code
    return printed


def errors(printed):
    return re.findall(r"^mpt rank \d: error: (.*)", printed, re.MULTILINE)


@pytest.mark.parametrize(
    "faults", [{0: mistake}, {1: mistake}, {0: crash}, {1: crash, 0: block_forever}, {0: mistake, 1: mistake}]
)
def test_a_rank_that_raises_ends_the_job_and_is_shown_once(arguments, faults):
    printed = run_with(faults, arguments)
    is_crash = crash in faults.values()
    assert errors(printed) == ["ZeroDivisionError('planned crash')" if is_crash else "planned mistake"]
    assert printed.count("in update_with_fault") == printed.count("in phase critic after step 1") == is_crash
    assert "SIGKILL" not in printed


def test_other_nodes_are_told_why(arguments, tmp_path, port):
    options = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    prepare = functools.partial(inject, {0: block_forever, 1: crash})
    nodes = [
        Torchrun(tmp_path / f"{n}.log", [*options, f"--node-rank={n}"], arguments, prepare=prepare) for n in (0, 1)
    ]
    (first_code, first), (second_code, _) = (node.finish(100) for node in nodes)
    assert first_code
    assert second_code
    assert errors(first) == ["Rank 1 failed in phase critic after step 1: ZeroDivisionError('planned crash')"]


def test_a_dead_rank_is_named_and_its_peer_does_not_wait_to_save(arguments):
    printed = run_with({0: block_forever, 1: die}, arguments)
    assert [error[:40] for error in errors(printed)] == ["Rank 1 died in phase critic after step 1"]
    assert "forcefully" not in printed


@pytest.mark.slow
def test_a_stuck_rank_is_named(arguments):
    (error,) = errors(run_with({1: spin_forever}, arguments, "parallel.timeout=4"))
    assert re.search(r"No progress for 4 s.*Rank 1: stuck in phase critic after step 1, at \S*test_failures.py", error)
    assert "Rank 0: waiting in phase critic" in error


@pytest.mark.parametrize("has_gpu", [False, True])
def test_the_report_of_a_hang_says_that_ranks_may_be_waiting_for_their_gpus(has_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: has_gpu)
    lines = ["scoring.py:9", "scoring.py:9", "reward.py:3"]
    watchdog = SimpleNamespace(size=3, _read=lambda rank: Status(0, "0", 1, "actor", 1, lines[rank]))
    report = Watchdog._whereabouts(watchdog)
    assert report.startswith("Rank 2: stuck") and ("may be waiting for another" in report) == has_gpu


def slow_down():
    def slowly(function):
        return lambda *arguments: time.sleep(5 * (os.environ["RANK"] == "0")) or function(*arguments)

    run.write_final_model, ModelLoader.reference = slowly(run.write_final_model), slowly(ModelLoader.reference)


@pytest.mark.slow
def test_a_slow_load_or_export_is_no_hang(arguments, tmp_path, out):
    job = one_node(tmp_path / "log", 2, [*arguments, "parallel.timeout=3", "train.steps=1"], prepare=slow_down)
    code, printed = job.finish()
    assert code == 0, printed
    assert (out / "hf" / "model.safetensors").exists()


def test_sigterm_to_torchrun_saves_at_the_end_of_the_step(arguments, settings, out):
    printed = run_with({1: terminate_launcher}, arguments)
    assert "Stopped by SIGTERM after step 2" in printed
    assert not errors(printed)
    assert checkpoint_names(out) == ["checkpoint_2"]
    assert not (out / "hf").exists()
    assert train(settings, train__steps=3) == [3]


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_sigterm_stops_one_process_and_still_ends_its_children(settings, out):
    def reward(completions, trainer_state, **_):
        if trainer_state.global_step == 0:
            context = multiprocessing.get_context("fork")
            started = context.Event()
            child = context.Process(target=lambda: started.set() or sleep_forever(), daemon=True)
            child.start()
            started.wait()
            child.terminate()
            child.join(20)
            assert child.exitcode == -signal.SIGTERM
        else:
            os.kill(os.getpid(), signal.SIGTERM)
        return vowel_share(completions)

    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        PPOTrainer(ppo_config(settings, train__steps=9), reward_fn=reward).train()
    assert len(read_rows(out / "metrics.jsonl")) == 2
    assert checkpoint_names(out) == ["checkpoint_2"]
    assert signal.getsignal(signal.SIGTERM) == before


def test_out_of_memory_names_the_phase_and_the_keys(settings):
    def exhaust_cuda(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    trainer = PPOTrainer(ppo_config(settings))
    trainer.learners[1].backward = lambda *_: torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(UsageError, match=r"Out of memory in phase critic. Lower train.microbatch_tokens.*allocate"):
        trainer.train()
    trainer = PPOTrainer(ppo_config(settings))
    trainer.source.stream.take = exhaust_cuda
    with pytest.raises(UsageError, match=r"Out of memory in phase generate. Lower rollout.cache_gib.*2.00 GiB"):
        trainer.train()
    assert set(re.findall(r"\w+\.\w+", " ".join(MEMORY_ADVICE.values()))) <= set(schema_keys(PPOConfig))


def test_a_non_finite_gradient_never_reaches_the_weights(settings, out):
    trainer = PPOTrainer(ppo_config(settings))
    actor = trainer.learners[0]
    before, backward = [weight.clone() for weight in actor.model.parameters()], actor.backward
    actor.backward = lambda *arguments: (
        backward(*arguments),
        actor.optimizer.buckets[0].gradients[3].fill_(torch.inf),
    )[0]
    with pytest.raises(UsageError, match="The gradient is inf"):
        trainer.train()
    assert all(map(torch.equal, before, actor.model.parameters()))
    assert not (out / "checkpoints").exists()
