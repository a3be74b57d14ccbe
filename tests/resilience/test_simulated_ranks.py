"""One rank of a whole job, among simulated others: its counts may grow only as the job needs."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

import tests.ranks  # noqa: F401  (It sets what the fork server imports.)
from tools.benchmarks.scale.job import simulate
from tools.benchmarks.scale.needs import excesses, total

SIZES = (40, 120)


@pytest.mark.slow
def test_nothing_on_a_rank_grows_faster_than_the_job_needs(tmp_path):
    # The simulation replaces parts of torch.distributed, so it gets a process of its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        found = process.submit(simulate, tmp_path, ["grpo", "sft"], SIZES).result()
    for job in ("grpo", "sft"):
        for rank in ("first", "other"):
            small, large = (found[job, size, rank] for size in SIZES)
            assert list(large) == ["start", "step", "save", "export", "resume"]
            assert all(counts["opens"] for phase, counts in large.items() if phase != "step")
            assert large["step"]["objects received"] and large["step"]["tensors sent"]
            assert total(large, "sockets") < 64
            assert list(excesses(job, small, large, *SIZES)) == [], rank
