"""Checks and times each op beside its peers.

A file `bench_NAME.py` in this folder defines `cases(settings: Settings) -> Iterator[Case]`.
"""

import json
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

Outputs = Tensor | Sequence[Tensor] | None
Run = Callable[[], Outputs]


class Unavailable(Exception):
    """A peer cannot run here, for the reason given. An ImportError means the same."""


@dataclass(frozen=True)
class Settings:
    device: torch.device
    toy: bool = False
    compiled: bool = True

    def require_cuda(self) -> None:
        if self.device.type != "cuda":
            raise Unavailable("needs a CUDA device")

    def require_compiled(self) -> None:
        if not self.compiled:
            raise Unavailable("compiled peers are off: pass --compiled")


@dataclass(frozen=True)
class Case:
    """One op at one shape.

    Each contender is a function that sets up, untimed, and returns the call to time. The first is the baseline of the
    ratios. A call returns tensors that must be within `tolerance` of `expected()`'s, in relative norm, or None if it is
    only a yardstick. `flops` and `bytes_moved` are the least work that the op needs, and give its roofline.
    """

    name: str
    contenders: dict[str, Callable[[], Run]]
    expected: Run
    tolerance: float
    flops: float = 0
    bytes_moved: float = 0


def unchecked(run: Run) -> Run:
    """Makes a yardstick of a call that computes something else."""

    def yardstick() -> None:
        run()

    return yardstick


@dataclass(frozen=True)
class Roofline:
    flops_per_second: float
    bytes_per_second: float

    def milliseconds(self, case: Case) -> float:
        return 1e3 * max(case.flops / self.flops_per_second, case.bytes_moved / self.bytes_per_second)


@dataclass
class Result:
    case: str
    contender: str
    status: Literal["ok", "unavailable", "failed"] = "ok"
    reason: str = ""
    error: float | None = None
    median_ms: float | None = None
    p20_ms: float | None = None
    p80_ms: float | None = None
    peak_mib: float | None = None
    over_baseline: float | None = None
    over_roofline: float | None = None


def measure_roofline(settings: Settings) -> Roofline:
    """The rates that this machine reaches in a large bf16 matmul and in a large copy."""
    on_gpu = settings.device.type == "cuda"
    side = 256 if settings.toy else 8192 if on_gpu else 2048
    size = 1 << (22 if settings.toy else 30 if on_gpu else 28)
    matrix = torch.randn(side, side, device=settings.device).bfloat16()
    source, target = torch.ones(2, size, dtype=torch.uint8, device=settings.device)
    matmul_ms = min(_times(lambda: matrix @ matrix.T, settings))
    copy_ms = min(_times(lambda: target.copy_(source), settings))
    return Roofline(2e3 * side**3 / matmul_ms, 2e3 * size / copy_ms)


def run_case(case: Case, settings: Settings, roofline: Roofline) -> Iterator[Result]:
    expected = _tensors(case.expected())
    baseline_ms = None
    for index, (name, set_up) in enumerate(case.contenders.items()):
        result = Result(case.name, name)
        try:
            _measure(set_up(), expected, case.tolerance, settings, result)
        except (Unavailable, ImportError) as error:
            # The library under test is never optional.
            result.status, result.reason = "unavailable" if index else "failed", str(error)
        except Exception as error:
            result = failure(case.name, name, error)
        if result.median_ms is not None:
            baseline_ms = baseline_ms if index else result.median_ms
            floor_ms = roofline.milliseconds(case)
            result.over_baseline = result.median_ms / baseline_ms if baseline_ms else None
            result.over_roofline = result.median_ms / floor_ms if floor_ms else None
        yield result


def failure(case: str, contender: str, error: Exception) -> Result:
    traceback.print_exception(error)
    return Result(case, contender, "failed", f"{type(error).__name__}: {error}".splitlines()[0])


def _measure(run: Run, expected: list[Tensor], tolerance: float, settings: Settings, result: Result) -> None:
    result.error = _error(run(), expected)
    if result.error is not None and not result.error <= tolerance:
        raise AssertionError(f"wrong result: relative error {result.error:.3g} is over {tolerance:.3g}")
    result.p20_ms, _, _, result.p80_ms = statistics.quantiles(times := _times(run, settings), n=5, method="inclusive")
    result.median_ms = statistics.median(times)
    result.peak_mib = _peak_bytes(run, settings.device) / 2**20


def _tensors(outputs: Outputs) -> list[Tensor]:
    return [] if outputs is None else [outputs] if isinstance(outputs, Tensor) else list(outputs)


def _error(outputs: Outputs, expected: list[Tensor]) -> float | None:
    if outputs is None:
        return None
    errors = []
    for actual, wanted in zip(_tensors(outputs), expected, strict=True):
        if actual.shape != wanted.shape:
            raise AssertionError(f"wrong result: shape {list(actual.shape)} instead of {list(wanted.shape)}")
        actual, wanted = actual.detach().float(), wanted.detach().float()
        errors.append((actual - wanted).norm() / wanted.norm().clamp_min(1e-30))
    return torch.stack(errors).max().item()


def _times(run: Run, settings: Settings) -> list[float]:
    """Milliseconds of each call: at least five calls, and as many more as fit in a time budget."""
    timer = _gpu_timer(settings.device) if settings.device.type == "cuda" else _time_on_cpu
    timer(run)
    deadline = time.perf_counter() + (0.02 if settings.toy else 0.4)
    times: list[float] = []
    while len(times) < 5 or time.perf_counter() < deadline:
        times.append(timer(run))
    return times


def _time_on_cpu(run: Run) -> float:
    start = time.perf_counter()
    run()
    return 1e3 * (time.perf_counter() - start)


def _gpu_timer(device: torch.device) -> Callable[[Run], float]:
    # Clearing this evicts the inputs from L2, and keeps the GPU busy while the host queues the call's launches.
    evictor = torch.empty(1 << 33, dtype=torch.uint8, device=device)

    def timer(run: Run) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        evictor.zero_()
        start.record()
        run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    return timer


def _peak_bytes(run: Run, device: torch.device) -> int:
    """The most tensor memory that one call holds beyond what existed before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        profile.export_chrome_trace(str(trace))
        events = [event for event in json.loads(trace.read_text())["traceEvents"] if event.get("name") == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event["ts"]):
        held += event["args"]["Bytes"]
        peak = max(peak, held)
    return peak
