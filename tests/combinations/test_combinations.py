"""Random combinations of keys run, and on random layouts they give one process's samples, gradients and export.

The suite runs a few draws on four ranks. COMBINATIONS=100:300 runs the draws with those seeds, on two to eight ranks.
"""

import contextlib
import gc
import math
import os

import pytest
import torch
from safetensors.torch import load_file

from mpt import GRPOConfig, Layout, ParallelConfig, PPOConfig, load_config
from tests.combinations.draws import draw
from tests.combinations.inputs import Inputs
from tests.ranks import device_of_ranks, rank_device, run_ranks
from tests.supervised.runs import make_trainer, watch_gradients
from tests.training.recording import assert_same_run, record_run

QUICK_SEEDS = range(8)
# A block of seeds shares its rank processes, which take longer to start than a draw takes to run.
BLOCK = 16
RANKS_OF_BLOCKS = (4, 2, 3, 2, 4, 2, 2, 8, 2, 6)
RL_SCHEMAS = {"ppo": PPOConfig, "grpo": GRPOConfig}


def chosen_seeds():
    text = os.environ.get("COMBINATIONS")
    return range(*map(int, text.split(":"))) if text else QUICK_SEEDS


def record(job, settings, **options):
    if job in RL_SCHEMAS:
        return record_run(load_config(None, settings, RL_SCHEMAS[job]), **options)
    trainer = make_trainer(job, settings, **options)
    gradients = watch_gradients(trainer)
    rows = trainer.train()
    updates = [{"gradients": each, "metrics": {}} for each in gradients]
    return {"updates": {"model": updates}, "metrics": rows, "rollouts": []}


@contextlib.contextmanager
def naming(case):
    try:
        yield
    except Exception as error:
        error.add_note(f"COMBINATIONS={case.seed}:{case.seed + 1} repeats this: {case}")
        raise


@contextlib.contextmanager
def layout_of(spread):
    """All process groups that are made meanwhile end with it, since each has threads that poll."""
    groups = torch.distributed.distributed_c10d._world.pg_map
    earlier = set(groups)
    keys = {key.removeprefix("parallel."): value for key, value in spread.items() if key.startswith("parallel.")}
    parallel = ParallelConfig(**keys)
    apart = None
    if "critic.ranks" in spread:
        apart = spread["critic.ranks"], ParallelConfig(spread["critic.tp"], spread["critic.pp"], cp=spread["critic.cp"])
    if "rollout.ranks" in spread:
        sizes = ParallelConfig(spread["rollout.tp"], spread["rollout.pp"], ep=spread["rollout.ep"])
        apart = spread["rollout.ranks"], sizes
    layout = Layout.create(parallel, rank_device(), apart, "rollout" if "rollout.ranks" in spread else "critic")
    yield layout
    layout.job.barrier()
    for group in set(groups) - earlier:
        torch.distributed.destroy_process_group(group)


def record_spread(case, output):
    """The records of a run's parts, joined."""
    whole = {"updates": {}, "metrics": [], "rollouts": []}
    last_steps = (1, 2)[-len(case.spreads) :]
    for spread, steps in zip(case.spreads, last_steps, strict=True):
        with layout_of(spread) as layout:
            length = {} if "train.epochs" in case.keys else {"train.steps": steps}
            part = record(case.job, case.keys | spread | length | {"output": output}, layout=layout)
        whole["metrics"] += part["metrics"]
        whole["rollouts"] += part["rollouts"]
        for role, updates in part["updates"].items():
            whole["updates"].setdefault(role, []).extend(updates)
    return whole


def record_block(cases, folder):
    records = {}
    gc.freeze()  # The collections below then skip all that was imported.
    for case in cases:
        with naming(case):
            records[case.seed] = record_spread(case, folder / f"spread_{case.seed}")
        gc.collect()
    return records


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return Inputs(tmp_path_factory.mktemp("inputs"))


def assert_same_export(actual, expected):
    files = sorted(path.relative_to(expected) for path in expected.rglob("*.safetensors"))
    assert files
    for file in files:
        torch.testing.assert_close(load_file(actual / file), load_file(expected / file), rtol=0, atol=2e-5)


def assert_finite(run):
    assert [row["step"] for row in run["metrics"]] == [1, 2]
    assert all(math.isfinite(value or 0) for row in run["metrics"] for value in row.values())


@contextlib.contextmanager
def collecting(failures, case):
    """A draw that fails does not hide the others."""
    try:
        with naming(case):
            yield
    except Exception as error:
        failures.append(error)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("block", sorted({seed // BLOCK for seed in chosen_seeds()}))
@pytest.mark.slow
def test_random_runs_equal_one_process(inputs, tmp_path, block):
    ranks = RANKS_OF_BLOCKS[block % len(RANKS_OF_BLOCKS)]
    cases = [draw(seed, ranks, inputs) for seed in chosen_seeds() if seed // BLOCK == block]
    alone, failures = {}, []
    for case in cases:
        with collecting(failures, case):
            settings = case.keys | {"output": tmp_path / f"alone_{case.seed}"}
            alone[case.seed] = record(case.job, settings, layout=Layout(device_of_ranks(ranks)))
    cases = [case for case in cases if case.seed in alone]
    spread = run_ranks(ranks, record_block, cases, tmp_path, timeout=900)[0]
    for case in cases:
        with collecting(failures, case):
            assert_finite(spread[case.seed])
            if case.repeats_one_process:
                assert_same_run(spread[case.seed], alone[case.seed], may_be_zero=True)
                assert_same_export(tmp_path / f"spread_{case.seed}" / "hf", tmp_path / f"alone_{case.seed}" / "hf")
    if failures:
        raise ExceptionGroup(f"{len(failures)} draws failed", failures)
