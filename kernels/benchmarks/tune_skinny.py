"""Finds where the skinny matmul beats the separate ops: python kernels/benchmarks/tune_skinny.py [--toy] [MODEL ...]

For each linear of a layer, each number of rows, and with and without LoRA, it checks a few tilings and times them in
CUDA graphs beside the ops that mpt otherwise runs. It ends with the entries for `mpt_kernels/skinny/measured.py`.
"""

import argparse
import contextlib
import functools
import math
import multiprocessing
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mpt_kernels import InputNorm, LowRank, add_norm, skinny_linear, swiglu
from mpt_kernels.checks import TOLERANCES
from mpt_kernels.operands import ceil_div
from mpt_kernels.skinny.tiling import ENOUGH_PROGRAMS, ROW_BUCKETS, Problem, Tiling, default_tiling, fit_tiling

# The hidden size, the widths of the queries, the keys and the MLP, and whether the QKV projection has a bias.
MODELS = {
    "Qwen2.5-0.5B": (896, 896, 128, 4864, True),
    "Qwen3-1.7B": (2048, 2048, 1024, 6144, False),
    "Llama-3.1-8B": (4096, 4096, 1024, 14336, False),
}
TOY = (16, 16, 8, 16, True)
# A graph goes through copies of the weight that fill L2 this many times, so that each call reads from memory.
L2_FILLS = 3
MIN_COPIES = 4
REPLAYS = 9
# A smaller gain could be noise.
MIN_SPEEDUP = 1.05
EPS, LORA_SCALE = 1e-6, 2.0

Call = Callable[[Tensor], Tensor]
"""From a copy of the weight to the linear's result."""


class Linear(NamedTuple):
    name: str
    problem: Problem
    widths: tuple[int, ...]
    has_bias: bool


class Operands:
    """Random inputs for one linear, with an adapter of its own on each projection."""

    def __init__(self, linear: Linear, device: torch.device) -> None:
        rows, outputs, inputs, has_norm, self.gated, rank = linear.problem
        # Triton's interpreter multiplies bf16 wrongly.
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32

        def normal(*shape: int, scale: float = 1.0) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device).normal_(std=scale)

        self.x, self.weight = normal(rows, inputs), normal(outputs, inputs, scale=inputs**-0.5)
        self.bias = normal(outputs) if linear.has_bias else None
        self.norm = InputNorm(normal(rows, inputs), normal(inputs), EPS) if has_norm else None
        self.lora = self.mask = None
        count = len(linear.widths)
        if rank:
            factors = normal(count * rank, inputs, scale=inputs**-0.5), normal(outputs, rank, scale=0.1)
            self.lora = LowRank(*factors, LORA_SCALE, linear.widths, tuple(range(count)))
        if rank and count > 1:
            self.mask = torch.eye(count)[:, :, None].repeat_interleave(torch.tensor(linear.widths), 0).to(self.x)

    def fused(self, tiling: Tiling, weight: Tensor) -> Tensor:
        options = {"norm": self.norm, "lora": self.lora, "gated": self.gated, "tiling": tiling}
        return skinny_linear(self.x, weight, self.bias, **options, backend="triton")[0]

    def separate(self, weight: Tensor) -> Tensor:
        """The launches that mpt's layers make without the skinny matmul."""
        x = self.x
        if self.norm:
            x, _ = add_norm(x, self.norm.residual, self.norm.weight, None, eps=EPS, rms=True)
        output = F.linear(x, weight, self.bias)
        if self.lora:
            low, up = F.linear(x, self.lora.lora_A), self.lora.lora_B
            if self.mask is not None:
                up = (up[:, None] * self.mask).flatten(1)
            output.addmm_(low, up.T, alpha=LORA_SCALE)
        return swiglu(output) if self.gated else output

    def in_fp32(self) -> Tensor:
        def widen(values: tuple) -> list:
            return [each.float() if isinstance(each, Tensor) else each for each in values]

        norm = self.norm and InputNorm(*widen(self.norm))
        lora = self.lora and LowRank(*widen(self.lora))
        operands = widen((self.x, self.weight, self.bias))
        return skinny_linear(*operands, norm=norm, lora=lora, gated=self.gated, backend="torch")[0]


def linears(model: str, row_counts: tuple[int, ...], ranks: list[int]) -> Iterator[Linear]:
    hidden, queries, keys, width, qkv_bias = MODELS.get(model, TOY)
    for name, widths, inputs in (
        ("qkv", (queries, keys, keys), hidden),
        ("out", (hidden,), queries),
        ("up", (width, width), hidden),
        ("down", (hidden,), width),
    ):
        for rank in ranks:
            for rows in row_counts:
                problem = Problem(rows, sum(widths), inputs, name in ("qkv", "up"), name == "up", rank)
                yield Linear(f"{model} {name}", problem, widths, qkv_bias and name == "qkv")


def candidates(problem: Problem) -> list[Tiling]:
    """The default, and its neighbours: the other place for the norm, no slices or more, and other sizes of tile."""
    default = default_tiling(problem, itemsize=2)
    block_m, block_n, fuses_norm = default.block_m, default.block_n, default.fuses_norm
    fit = functools.partial(fit_tiling, problem, 2)
    neighbours = [
        fit(block_m, block_n, ENOUGH_PROGRAMS, not fuses_norm),
        fit(block_m, block_n, 2 * ENOUGH_PROGRAMS, fuses_norm),
        fit(block_m, block_n, 1, fuses_norm),
        fit(min(block_m, 32), block_n // 2, 1, fuses_norm),
        fit(128 if problem.rows >= 128 else block_m, 2 * block_n, ENOUGH_PROGRAMS, fuses_norm),
    ]
    return list(dict.fromkeys([default, *neighbours]))


def compile_candidates(linear: Linear) -> None:
    """Fills Triton's cache on disk from a worker. The search meets any error again, and reports it."""
    operands = Operands(linear, torch.device("cuda"))
    for tiling in candidates(linear.problem):
        with contextlib.suppress(Exception):
            operands.fused(tiling, operands.weight)


def cold_copies(weight: Tensor) -> list[Tensor]:
    if not weight.is_cuda:
        return [weight]
    l2_bytes = torch.cuda.get_device_properties(weight.device).L2_cache_size
    count = max(ceil_div(L2_FILLS * l2_bytes, weight.nbytes), MIN_COPIES)
    return list(weight.repeat(count, 1, 1))


def check_and_time(call: Call, weights: list[Tensor], expected: Tensor) -> float:
    """Microseconds per call. A replayed graph must repeat the first, eager result bit for bit."""
    start = time.perf_counter()
    eager = call(weights[0])
    error = ((eager - expected).norm() / expected.norm()).item()
    if not error <= TOLERANCES[eager.dtype]:
        raise AssertionError(f"wrong result: the relative error is {error:.3g}")
    if not eager.is_cuda:
        return 1e6 * (time.perf_counter() - start)

    graph = torch.cuda.CUDAGraph()
    # `torch.cuda.graph` would empty the allocator's cache for each of these hundreds of graphs.
    graph.capture_begin()
    try:
        for weight in weights:
            replayed = call(weight)
    finally:
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    if not torch.equal(replayed, eager):
        raise AssertionError("wrong result: a replay differs from the eager call")
    return 1e3 * statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / len(weights)


def search(linear: Linear, device: torch.device) -> tuple[float, dict[Tiling, float], int]:
    """The time of the separate ops, that of each tiling that is right, and the number of those that failed."""
    operands = Operands(linear, device)
    weights, expected = cold_copies(operands.weight), operands.in_fp32()
    separate = check_and_time(operands.separate, weights, expected)
    times, failures = {}, 0
    for tiling in candidates(linear.problem):
        try:
            times[tiling] = check_and_time(functools.partial(operands.fused, tiling), weights, expected)
        except Exception:
            print(f"FAILED: {linear.name}, {linear.problem}, {tiling}\n{traceback.format_exc()}", flush=True)
            failures += 1
    return separate, times, failures


def search_all(work: list[Linear], device: torch.device) -> tuple[list[str], int]:
    """Prints a row for each linear. Returns the table's entries, and the number of failures."""
    row = "{:<20}{:>6}{:>6}{:>13}{:>12}{:>9}{:>9}  {}".format
    print(row("linear", "rows", "rank", "separate us", "default us", "best us", "speedup", "best tiling"))
    entries, failures = [], 0
    for linear in work:
        problem = linear.problem
        separate, times, failed = search(linear, device)
        failures += failed
        if not times:
            continue
        best = min(times, key=times.__getitem__)
        default = times.get(default_tiling(problem, itemsize=2), math.nan)
        figures = (f"{each:.2f}" for each in (separate, default, times[best], separate / times[best]))
        print(row(linear.name, problem.rows, problem.rank, *figures, tuple(best)), flush=True)
        if separate >= MIN_SPEEDUP * times[best]:
            entries.append(f"        Problem{tuple(problem)}: Tiling{tuple(best)},")
        # This frees the memory pools of the graphs.
        torch.cuda.empty_cache()
    return entries, failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}; all by default")
    parser.add_argument("--ranks", type=int, nargs="+", default=[0, 16], help="the LoRA ranks; 0 is no LoRA")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to check that everything runs")
    args = parser.parse_args()
    if unknown := set(args.models) - set(MODELS):
        parser.error(f"no model is called {', '.join(sorted(unknown))}: choose from {', '.join(MODELS)}")
    if not (torch.cuda.is_available() or args.toy):
        parser.error("torch sees no GPU. --toy runs tiny sizes in Triton's interpreter.")
    models, row_counts = (["toy"], ROW_BUCKETS[:1]) if args.toy else (args.models or list(MODELS), ROW_BUCKETS)
    work = [linear for model in models for linear in linears(model, row_counts, args.ranks)]

    torch.manual_seed(0)
    if torch.cuda.is_available():
        name = torch.cuda.get_device_name()
        workers = min(len(os.sched_getaffinity(0)), 16)
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(compile_candidates, work))
        # A graph cannot be captured on the default stream.
        with torch.cuda.stream(torch.cuda.Stream()):
            entries, failures = search_all(work, torch.device("cuda"))
    else:
        name = "cpu"
        os.environ["TRITON_INTERPRET"] = "1"
        entries, failures = search_all(work, torch.device("cpu"))
    if args.toy:
        print("Toy sizes: the times mean nothing.")
    else:
        print("\nFor FASTER in kernels/mpt_kernels/skinny/measured.py:")
        print(f'    "{name}": {{', *entries, "    },", sep="\n")
    print(f"The skinny matmul is faster on {len(entries)} of {len(work)} problems. {failures} tilings failed.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
