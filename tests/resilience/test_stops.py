"""Any stop with intact weights saves the last finished step, and the resumed run is the uninterrupted one."""

import asyncio
import functools
import os
import signal
import subprocess
import time

import pytest

from mpt import PPOTrainer
from mpt.checkpoint.reading import Checkpoint
from mpt.config.settings import to_yaml
from mpt.errors import UsageError
from mpt.generation.engine import Engine
from mpt.runtime import termination
from tests.resilience.runs import assert_same_output, checkpoint_names
from tests.resilience.test_failures import block_forever, errors, sleep_forever
from tests.tiny import ppo_config, read_rows, vowel_share
from tests.training.recording import results_only
from tools.faults.rig import one_node

PLAN = {}
"""What goes wrong, by place and by the number of finished steps."""
KEYS = {"reward.function": f"{__name__}:reward", "eval.function": f"{__name__}:measure", "eval.every": 2}
KEYS |= {"train.steps": 4, "eval.metric": "eval/metric/measure"}


def reach(place, step):
    if fault := PLAN.pop((place, step), None):
        fault()


def reward(completions, trainer_state, **_):
    reach("reward", trainer_state.global_step)
    return vowel_share(completions)


def measure(completions, trainer_state, **_):
    reach("eval", trainer_state.global_step)
    return [[0, 0, 2, 0, 1][trainer_state.global_step]] * len(completions)


async def episode(episode):
    await episode.generate(max_new_tokens=2)
    await asyncio.sleep(0)
    reach("tool", PLAN.get("trainer") and PLAN["trainer"].step)


def fail(error=ZeroDivisionError):
    raise error("planned")


def press_ctrl_c(times=1):
    for _ in range(times):
        signal.raise_signal(signal.SIGINT)


@pytest.fixture
def settings(settings):
    PLAN.clear()
    return settings | KEYS | {"data.eval": settings["data.train"]}


@pytest.fixture(scope="module")
def whole(base_settings, tmp_path_factory):
    @functools.cache
    def folder(**keys):
        out = tmp_path_factory.mktemp("whole")
        PPOTrainer(ppo_config(base_settings | KEYS, output=out, data__eval=base_settings["data.train"], **keys)).train()
        return out

    return folder


def assert_same_run(out, expected, exact=True):
    assert_same_output(out, expected, 4, exact)
    if exact:
        assert results_only(read_rows(out / "eval.jsonl")) == results_only(read_rows(expected / "eval.jsonl"))
    assert Checkpoint(out / "checkpoints" / "best_checkpoint").step == 2


STRICT_EPISODES = {"rollout__function": f"{__name__}:episode", "rollout__max_failure_share": 0}


@pytest.mark.parametrize(
    ("place", "step", "fault", "saved", "keys"),
    [
        ("reward", 3, fail, 3, {}),
        ("reward", 3, functools.partial(fail, KeyboardInterrupt), 3, {"rollout__max_staleness": 1}),
        ("tool", 1, fail, 1, STRICT_EPISODES | {"train__offload": True}),
        ("eval", 2, fail, 2, {}),
        ("eval", 4, fail, 4, {}),
        ("reward", 1, press_ctrl_c, 2, {}),
    ],
)
def test_a_stop_costs_no_finished_step(settings, out, whole, capsys, place, step, fault, saved, keys):
    expected, config = whole(**keys), ppo_config(settings, **keys)
    PLAN.update({(place, step): fault, "trainer": PPOTrainer(config)})
    with pytest.raises((ZeroDivisionError, UsageError, KeyboardInterrupt)):
        PLAN["trainer"].train()
    assert f"checkpoint_{saved}" in checkpoint_names(out)
    assert f"after step {saved}. The same command carries on" in capsys.readouterr().out
    PPOTrainer(config).train()
    assert_same_run(out, expected)


@pytest.mark.parametrize("step", [0, 1])
def test_the_same_trainer_can_try_again_after_a_backward_pass_has_failed(settings, out, whole, step):
    trainer = PPOTrainer(ppo_config(settings))
    backward = trainer.learners[0].backward
    trainer.learners[0].backward = lambda *arguments: (backward(*arguments), reach("backward", trainer.step))[0]
    PLAN["backward", step] = fail
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    trainer.train()
    assert_same_run(out, whole())


def test_weights_that_a_failed_step_has_updated_are_never_saved(settings, out, tmp_path, capsys):
    trainer = PPOTrainer(ppo_config(settings))
    backward = trainer.learners[1].backward
    trainer.learners[1].backward = lambda *arguments: fail() if trainer.step == 1 else backward(*arguments)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert not (out / "checkpoints").exists()
    assert "starts again, since there is no checkpoint" in capsys.readouterr().out
    for again in (trainer.train, lambda: trainer.save_checkpoint(tmp_path / "own")):
        with pytest.raises(UsageError, match="Step 2 failed"):
            again()


def test_a_second_ctrl_c_exits_at_once(settings, out, monkeypatch):
    monkeypatch.setattr(termination, "ECHO_SECONDS", -1)
    PLAN["reward", 1] = functools.partial(press_ctrl_c, 2)
    before = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        PPOTrainer(ppo_config(settings)).train()
    assert len(read_rows(out / "metrics.jsonl")) == 1
    assert not (out / "checkpoints").exists()
    assert signal.getsignal(signal.SIGINT) == before


def test_a_step_whose_reward_lost_a_process_to_ctrl_c_is_not_trained(settings, out):
    def interrupt_with_child():
        with subprocess.Popen(["sleep", "100"]) as child:
            press_ctrl_c()
            child.terminate()

    PLAN["reward", 1] = interrupt_with_child
    with pytest.raises(KeyboardInterrupt):
        PPOTrainer(ppo_config(settings)).train()
    assert checkpoint_names(out) == ["checkpoint_1"]


def plan_for_rank(rank, place, step, fault):
    PLAN[place, step] = lambda: os.environ["RANK"] == str(rank) and fault()


def on_two_ranks(settings, tmp_path, prepare, environment=()):
    (tmp_path / "run.yaml").write_text(to_yaml(ppo_config(settings)))
    return one_node(tmp_path / "log", 2, [tmp_path / "run.yaml"], prepare=prepare, environment=environment).finish(100)


@pytest.mark.parametrize(
    ("rank", "place", "step", "keys"),
    [(1, "reward", 3, {"train.offload": True, "parallel.tp": 2}), (0, "eval", 2, {"critic.ranks": 1})],
)
def test_when_one_rank_raises_all_save(settings, out, whole, tmp_path, rank, place, step, keys):
    code, printed = on_two_ranks(settings | keys, tmp_path, functools.partial(plan_for_rank, rank, place, step, fail))
    assert code
    assert len(errors(printed)) == 1
    assert "planned" in errors(printed)[0]
    assert f"checkpoint_{step}" in checkpoint_names(out), printed
    PPOTrainer(ppo_config(settings)).train()
    assert_same_run(out, whole(), exact=False)


def interrupt_launcher(times=1, then=None):
    for _ in range(times):
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(1)
    if then:
        then()


@pytest.mark.parametrize(("times", "then", "saved"), [(1, None, ["checkpoint_2"]), (2, block_forever, [])])
def test_ctrl_c_under_torchrun(settings, out, tmp_path, times, then, saved):
    prepare = functools.partial(plan_for_rank, 1, "reward", 1, functools.partial(interrupt_launcher, times, then))
    _, printed = on_two_ranks(settings, tmp_path, prepare, {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "300"})
    assert [path.name for path in out.glob("checkpoints/checkpoint_*")] == saved, printed
    assert ("Stopped by Ctrl-C after step 2" in printed) == bool(saved)
    assert not errors(printed)


@pytest.mark.slow
def test_a_step_that_torchrun_would_not_wait_for_is_given_up(settings, out, tmp_path):
    prepare = functools.partial(plan_for_rank, 1, "reward", 1, functools.partial(interrupt_launcher, 1, block_forever))
    _, printed = on_two_ranks(settings, tmp_path, prepare, {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "10"})
    assert checkpoint_names(out) == ["checkpoint_1"], printed
    assert "5 s after Ctrl-C" in printed


def generate_slowly_on_rank_1():
    step, pauses = Engine.step, iter([1.5] * 4)

    def slow_step(engine, *arguments, **options):
        time.sleep(next(pauses, 0) if os.environ["RANK"] == "1" else 0)
        return step(engine, *arguments, **options)

    Engine.step = slow_step


@pytest.mark.slow
def test_a_replica_that_is_still_generating_is_no_hang(settings, tmp_path):
    keys = {"train.steps": 1, "rollout.max_batch": 1, "parallel.timeout": 3}
    code, printed = on_two_ranks(settings | keys, tmp_path, generate_slowly_on_rank_1)
    assert code == 0, printed


def fault_while_rank_1_generates(fault):
    """It comes in step 2, when the replicas have exchanged their first reports."""
    step, faults = Engine.step, [fault]

    def faulty_step(engine):
        if faults and os.environ["RANK"] == "1" and engine.version == 1 and engine.scheduler.running:
            faults.pop()()
        return step(engine)

    Engine.step = faulty_step


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "saved"), [(fail, 1), (interrupt_launcher, 2)], ids=["error", "ctrl-c"])
def test_replicas_that_share_samples_do_not_wait_for_one_that_stops(settings, out, tmp_path, fault, saved):
    prepare = functools.partial(fault_while_rank_1_generates, fault)
    _, printed = on_two_ranks(settings | {"rollout.max_batch": 1}, tmp_path, prepare)
    assert f"checkpoint_{saved}" in checkpoint_names(out), printed
    assert ["planned" in error for error in errors(printed)] == [True] * (fault is fail)


@pytest.mark.slow
def test_a_replica_that_waits_for_a_stuck_neighbour_is_not_blamed(settings, tmp_path):
    prepare = functools.partial(fault_while_rank_1_generates, sleep_forever)
    _, printed = on_two_ranks(settings | {"rollout.max_batch": 1, "parallel.timeout": 3}, tmp_path, prepare)
    (error,) = errors(printed)
    assert "Rank 0: waiting in phase generate" in error
