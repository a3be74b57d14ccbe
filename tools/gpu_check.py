"""Checks mpt on this machine's GPUs, offline and in under 8 minutes: python tools/gpu_check.py [--toy] [--out DIR]

Runs mpt doctor, the GPU tests, apex and FP8 where they are installed, PPO on random weights and the benchmarks. It
carries on past a failure, and ends with a table. To add a row, add a `Job` to `stages`.
"""

import argparse
import importlib.util
import json
import math
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

# Unlike the other tools, this one is run by its path, from any folder of a checkout that is not installed.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tools import ROOT
from tools.benchmarks.model_shapes import SHAPES, write_config, write_tokenizer

TOTAL_SECONDS = 455
GRACE_SECONDS = 5
# In bf16 the sampler and the training pass round differently. A real disagreement is far larger.
MAX_SAMPLER_KL = 0.01
# Rounding changes the experts of some tokens. Routes that were recorded in the wrong place differ for nearly all.
MAX_ROUTE_MISMATCH = 0.5
LIBRARY_TESTS = ROOT / "tests/interop/test_libraries_on_gpu.py"


class Skipped(Exception):
    """This machine lacks what a job needs. That is no failure, and no success either."""


def last_line(log: str) -> str:
    return log.strip().rpartition("\n")[2]


@dataclass(frozen=True)
class Job:
    name: str
    arguments: Sequence[str | Path]
    """For Python, in the repository's root."""
    seconds: int
    summarise: Callable[[str], str] = last_line
    """The table's note, from the log of a job that exited with 0. An exception fails the job."""
    environment: dict[str, str] = field(default_factory=dict)


class Row(NamedTuple):
    name: str
    status: str
    seconds: float
    note: str


def stages(gpus: int, toy: bool, out: Path, scratch: Path) -> list[list[Job]]:
    """A stage's jobs run side by side, so each benchmark has a stage to itself. What matters most comes first."""
    size = ["--toy"] if toy else []
    layouts = [(2, 1, 1)] if toy else parallel_layouts(gpus)

    def kernels(label: str, seconds: int, *names: str) -> list[Job]:
        arguments = ["kernels/benchmarks", *names, *size, "--no-compiled", "--out", out / f"kernels_{label}"]
        return [Job(f"benchmark {label}", arguments, seconds, lambda _: count_timings(out / f"kernels_{label}"))]

    checks = [Job("doctor", ["-m", "mpt", "doctor"], 150), tests_job(toy), ppo_job(1, 1, 1, toy, scratch)]
    checks += [library_job("apex"), library_job("fp8")]
    if not toy:
        checks += [ppo_job(1, 1, 1, toy, scratch, model) for model in ("experts", "hybrid")]
    parallel = [ppo_job(*layout, toy, scratch) for layout in layouts] or [shared_gpu_job()]
    parallel += expert_parallel_jobs(gpus, toy, scratch) + context_parallel_jobs(gpus, toy, scratch)
    parallel += generation_layout_jobs(gpus, toy, scratch)
    if not toy:
        parallel += [ppo_job(*layout, toy, scratch, "hybrid") for layout in layouts[:2]]
        parallel += [residency_job(), kept_graphs_job()]
    arguments = ["-m", "tools.benchmarks.decode", *size, "--out", out / "decode_step.json"]
    decode = [Job("benchmark decode step", arguments, 80, lambda _: describe_decode(out / "decode_step.json"))]
    # TRL is the peer where it is installed.
    sides = "mpt,trl" if importlib.util.find_spec("trl") else "mpt"
    arguments = ["-m", "tools.benchmarks.step", "toy" if toy else "grpo-0.5b", "--steps", "1", "--sides", sides]
    step = [Job("benchmark RL step", [*arguments, "--out", out / "step"], 120, step_summary)]
    if toy:
        return [[*checks, *parallel, *decode, *step, *kernels("sampling", 150, "sampling")]]
    names = sorted(path.stem.removeprefix("bench_") for path in ROOT.glob("kernels/benchmarks/bench_*.py"))
    arguments = ["-m", "tools.benchmarks.speculation", "--model", "Qwen3-1.7B", "--pass-cost", "--tokens", "2048"]
    drafts = [
        Job("benchmark drafts", arguments, 60, lambda log: "; ".join(re.findall(r"^batch .*", log, re.MULTILINE)))
    ]
    return [checks, parallel, decode, step, drafts, *(kernels(name, 70, name) for name in names), *skinny_stages(out)]


def skinny_stages(out: Path) -> list[list[Job]]:
    """Whole decode steps with skinny matmuls and without, and then the search for the shapes where they are faster."""

    def decode(mode: str, rank: int) -> Job:
        file = out / f"decode_step_skinny_{mode}_lora_{rank}.json"
        arguments = ["-m", "tools.benchmarks.decode", "--model", "0.5B", "--lora-rank", str(rank), "--out", file]
        name = f"benchmark decode step, skinny {mode}, LoRA rank {rank}"
        return Job(name, arguments, 80, lambda _: decode_times(file), {"MPT_SKINNY_MATMULS": mode})

    search = Job("benchmark skinny tilings", ["kernels/benchmarks/tune_skinny.py"], 300)
    return [*([decode(mode, rank)] for rank in (0, 16) for mode in ("off", "on")), [search]]


def parallel_layouts(gpus: int) -> list[tuple[int, int, int]]:
    """(TP, PP, DP) over all GPUs, which between them use each kind of parallelism. The model allows TP 2."""
    if gpus % 8 == 0:
        return [(2, 2, gpus // 4)] if gpus else []
    if gpus % 2:
        return [(1, gpus, 1), (1, 1, gpus)] if gpus > 1 else []
    return [(2, 1, 1), (1, 2, 1), (1, 1, 2)] if gpus == 2 else [(2, gpus // 2, 1), (2, 1, gpus // 2)]


def tests_job(toy: bool) -> Job:
    """The kernels' tests use a GPU if there is one, and elsewhere those that need one are marked."""
    files = {path for path in ROOT.glob("tests/**/test_*.py") if re.search(r"mark\.gpu|DEVICES", path.read_text())}
    files |= set(ROOT.glob("tests/kernels/test_*.py")) - {ROOT / "tests/kernels/test_benchmarks.py"}
    selection = [*sorted(files - {LIBRARY_TESTS}), "-m", "not hub"]
    if toy:
        selection = ["tests/gpu_path/test_host_syncs.py", "-k", "test_generation"]
    return Job("tests", [*pytest_arguments(0 if toy else 12), *selection], 200)


def library_job(name: str) -> Job:
    arguments = [*pytest_arguments(0), "-rs", f"{LIBRARY_TESTS}::test_{name}"]
    return Job(f"library {name}", arguments, 200, judge_library)


def judge_library(log: str) -> str:
    if skip := re.search(r"^SKIPPED \[1\] \S+ (.*)", log, re.MULTILINE):
        raise Skipped(skip[1])
    return last_line(log)


def shared_gpu_job() -> Job:
    """With one GPU, two ranks take turns on it."""
    selection = ["tests/training/test_layouts.py", "-k", "2-1-1 or 1-2-1 or 1-1-2"]
    return Job("NCCL on one GPU", [*pytest_arguments(3), *selection], 120, environment={"SHARE_GPU": "1"})


def residency_job() -> Job:
    """Freed gradients, idle roles' shares and gathers that overlap the forward pass, at DP 2."""
    arguments = [*pytest_arguments(0), "tests/training/test_residency.py"]
    return Job("tests of residency over NCCL", arguments, 200, environment={"SHARE_GPU": "1"})


def kept_graphs_job() -> Job:
    """Graphs that outlive the cache at PP 2, and that run ahead at TP 2. The job "tests" has those on one rank."""
    files = ["tests/parallel/test_pipeline.py", "tests/generation/test_steps_ahead.py"]
    arguments = [*pytest_arguments(0), *files, "-k", "test_graphs"]
    return Job("tests of kept graphs over NCCL", arguments, 120, environment={"SHARE_GPU": "1"})


def expert_parallel_jobs(gpus: int, toy: bool, scratch: Path) -> list[Job]:
    """All-to-all over NCCL, and CUDA graphs that hold an EP group's collectives. The tests' ranks can share a GPU."""
    if toy:
        return [ppo_job(1, 1, 2, toy, scratch, "experts")]
    routing = "tests/routing/test_updates.py::test_any_layout_equals_transformers"
    arguments = [*pytest_arguments(0), "tests/training/test_expert_parallelism.py", routing]
    jobs = [Job("tests of EP over NCCL", arguments, 200, environment={"SHARE_GPU": "1"})]
    # The model has 32 experts.
    if (ep := math.gcd(gpus, 32)) > 1:
        jobs.append(ppo_job(1, 1, ep, toy, scratch, "experts"))
    return jobs


def context_parallel_jobs(gpus: int, toy: bool, scratch: Path) -> list[Job]:
    """The exchange of heads over NCCL, around the Triton kernels. The tests' ranks can share a GPU."""
    jobs = [ppo_job(1, 1, 2, toy, scratch, cp=2)] if toy or gpus > 1 else []
    if not toy:
        # With virtual stages, two pipeline ranks send to each other in both directions.
        selection = ["tests/training/test_context_parallelism.py", "-k", "cp_2 or cp_3 or virtual_stages"]
        arguments = [*pytest_arguments(0), *selection]
        jobs.append(Job("tests of CP over NCCL", arguments, 200, environment={"SHARE_GPU": "1"}))
    return jobs


def generation_layout_jobs(gpus: int, toy: bool, scratch: Path) -> list[Job]:
    """Weight transfers over NCCL, and CUDA graphs on the copy that they fill. The tests' ranks can share a GPU."""
    jobs = []
    if toy or gpus > 1:
        jobs.append(ppo_job(1, 1, 2, toy, scratch, rollout={"tp": 2}))
        jobs.append(ppo_job(1, 1, 1, toy, scratch, rollout={"ranks": 1, "max_staleness": 1}))
    if not toy:
        files = ["tests/parallel/test_transfer.py", "tests/training/test_generation_layouts.py"]
        arguments = [*pytest_arguments(0), *files]
        jobs.append(Job("tests of transfer over NCCL", arguments, 200, environment={"SHARE_GPU": "1"}))
    return jobs


def pytest_arguments(workers: int) -> list[str]:
    arguments = ["-m", "pytest", "-v", "--tb=short", "--continue-on-collection-errors"]
    if workers and importlib.util.find_spec("xdist"):
        arguments.append(f"--numprocesses={min(workers, os.cpu_count() or 1)}")
    return arguments


def ppo_job(
    tp: int,
    pp: int,
    dp: int,
    toy: bool,
    scratch: Path,
    model: str = "dense",
    cp: int = 1,
    rollout: dict[str, int] | None = None,
) -> Job:
    """Its decode steps run in CUDA graphs, and `judge_ppo` compares their log-probs with those of training."""
    inputs = scratch / model
    rollout_keys = {f"rollout.{key}": value for key, value in (rollout or {}).items()}
    output = scratch / "runs" / "_".join([f"{inputs.name}_{tp}x{pp}x{dp}_{cp}", *rollout_keys])
    ranks = tp * pp * dp + rollout_keys.get("rollout.ranks", 0)
    settings = {
        "output": output,
        "model.path": inputs / "model",
        "model.random_init": "true",
        "data.train": inputs / "prompts.jsonl",
        "reward.function": "tools.benchmarks.model_shapes:even_share",
        "rollout.prompts_per_step": 2 if toy else 16,
        "rollout.samples_per_prompt": 4,
        "rollout.max_new_tokens": 4 if toy else 128,
        # Under TP, the filters search for their thresholds in collectives that the graphs capture.
        **({"rollout.top_k": 50, "rollout.top_p": 0.95} if tp > 1 else {}),
        "train.steps": 3,
        "parallel.tp": tp,
        "parallel.pp": pp,
        "parallel.ep": dp if model == "experts" else 1,
        "parallel.cp": cp,
        **rollout_keys,
    }
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    arguments = [*(torchrun if ranks > 1 else []), "-m", "mpt", "ppo", *(f"{k}={v}" for k, v in settings.items())]
    names = {"experts": f"PPO with experts, EP {dp}", "hybrid": f"PPO with delta nets, TP {tp} x PP {pp} x DP {dp}"}
    name = names.get(model, f"PPO, TP {tp} x PP {pp} x DP {dp}")
    if cp > 1:
        name += f", CP {cp}"
    name += "".join(f", {key}={value}" for key, value in rollout_keys.items())
    return Job(name, arguments, 120 if ranks > 1 else 180, lambda _: judge_ppo(output))


def judge_ppo(output: Path) -> str:
    rows = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    for row in rows:
        if not (row["kl/sampler"] < MAX_SAMPLER_KL and row["actor/grad_norm"] > 0 and row["critic/grad_norm"] > 0):
            raise ValueError(f"the sampler disagrees with training, or a gradient is zero: {row}")
        if row.get("moe/route_mismatch", 0) > MAX_ROUTE_MISMATCH:
            raise ValueError(f"the recorded routes are not those of the routers: {row}")
    last = rows[-1]
    speed = f"{last['time/step']:.2f} s per step, {last['perf/tokens_per_second']:.0f} tokens/s"
    note = f"{speed}, {last['perf/peak_memory_gib']:.1f} GiB, kl/sampler {last['kl/sampler']:.1e}"
    if "moe/load_imbalance" in last:
        note += f", route mismatch {last['moe/route_mismatch']:.1%}"
    return note


def count_timings(folder: Path) -> str:
    statuses = [row["status"] for row in json.loads((folder / "results.json").read_text())["results"]]
    return f"{statuses.count('ok')} timings, {statuses.count('unavailable')} peers left out"


def describe_decode(file: Path) -> str:
    ratios = [row["median_ms"] / row["floor_ms"] for row in json.loads(file.read_text())["results"]]
    return f"{min(ratios):.2f} to {max(ratios):.2f} times the bandwidth floor"


def decode_times(file: Path) -> str:
    return "; ".join(f"{row['workload']}: {row['median_ms']:.2f} ms" for row in json.loads(file.read_text())["results"])


def step_summary(log: str) -> str:
    return "; ".join(
        line.strip().partition(" (")[0] for line in log.splitlines() if "per step" in line or "x TRL" in line
    )


def write_inputs(scratch: Path, shape: str, longest_prompt: int) -> None:
    write_tokenizer(write_config(scratch / "model", shape), shape)
    rng, words = random.Random(0), range(1, SHAPES[shape][0])
    prompts = (" ".join(map(str, rng.choices(words, k=rng.randint(2, longest_prompt)))) for _ in range(64))
    (scratch / "prompts.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


def run(job: Job, out: Path, environment: dict[str, str], deadline: float) -> Row:
    start, log = time.monotonic(), out / ("_".join(job.name.replace(",", "").split()) + ".log")
    if start >= deadline:
        return Row(job.name, "NOT RUN", 0, "earlier jobs used up the time: run it with --only")
    with log.open("w") as file:
        command = [sys.executable, *job.arguments]
        process = subprocess.Popen(command, stdout=file, stderr=file, cwd=ROOT, env=environment | job.environment)
    try:
        status = "FAILED" if process.wait(min(job.seconds, deadline - start)) else "ok"
    except subprocess.TimeoutExpired:
        status = "TIMED OUT"
        stop(process)
    text = log.read_text(errors="replace")
    try:
        note = job.summarise(text) if status == "ok" else last_line(text)
    except Skipped as reason:
        status, note = "skipped", str(reason)
    except Exception as error:
        status, note = "FAILED", repr(error)
    shown = text if job.name.startswith("benchmark") else "" if status in ("ok", "skipped") else text[-3000:]
    print(f"== {job.name}: {status} ({log})\n{shown}".rstrip(), flush=True)
    return Row(job.name, status, time.monotonic() - start, note.strip("= "))


def stop(process: subprocess.Popen[bytes]) -> None:
    """Asks first, so that torchrun stops its workers and pytest reports what has failed so far."""
    process.send_signal(signal.SIGINT if "pytest" in process.args else signal.SIGTERM)
    try:
        process.wait(GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def job_environment(toy: bool) -> dict[str, str]:
    paths = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **os.environ}
    environment |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTHONPATH": os.pathsep.join(paths)}
    environment.pop("TRITON_INTERPRET", None)
    return environment | ({"CUDA_VISIBLE_DEVICES": ""} if toy else {})


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def main() -> int:
    deadline = time.monotonic() + TOTAL_SECONDS
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--toy", action="store_true", help="small jobs on the CPU, to check this tool itself")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the jobs that have this in their name")
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "gpu_check", help="the folder for logs and results")
    args = parser.parse_args()
    gpus = 0 if args.toy else count_gpus()
    if not (gpus or args.toy):
        parser.error("torch sees no GPU. --toy runs small jobs on the CPU.")
    out, environment, rows = args.out.resolve(), job_environment(args.toy), []
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2 if args.toy else 8) as pool:
        scratch = Path(folder)
        write_inputs(scratch / "dense", *(("toy", 12) if args.toy else ("Qwen2.5-0.5B", 512)))
        write_inputs(scratch / "experts", "moe-70m", 128)
        write_inputs(scratch / "hybrid", "hybrid-50m", 128)
        for stage in stages(gpus, args.toy, out, scratch):
            jobs = [job for job in stage if args.only in job.name]
            rows += pool.map(lambda job: run(job, out, environment, deadline), jobs)
            shutil.rmtree(scratch / "runs", ignore_errors=True)  # Checkpoints take 12 bytes for each weight.
    if not rows:
        parser.error(f"no job has {args.only!r} in its name")
    table = ["Toy sizes on the CPU: this says nothing about a GPU." if args.toy else f"GPUs: {gpus}"]
    width = 2 + max(len(row.name) for row in rows)
    table += [f"{row.name:<{width}}{row.status:<11}{row.seconds:>4.0f} s  {row.note[:120]}" for row in rows]
    print("", *table, sep="\n")
    (out / "table.txt").write_text("\n".join(table) + "\n")
    return int(any(row.status not in ("ok", "skipped") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
