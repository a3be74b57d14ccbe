"""Compile the Triton kernels for A100 and H100 without a GPU, exactly as their launchers would, and check the result.

    python -m tools.compile_check [--only TEXT] [--arch 90] [--jobs 2]

Fails if a kernel needs too much shared memory, if a 16-bit kernel spills many registers or multiplies matrices off the
tensor cores, or if no case in `tools/compile_check/cases/` launches it.
"""

import argparse
import ast
import importlib
import multiprocessing
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Triton reads this variable when it is imported, and interpreted kernels cannot be compiled.
os.environ.pop("TRITON_INTERPRET", None)

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

import mpt_kernels
from tools.compile_check import cases
from tools.compile_check.launches import Launch, record_launches

# sm_80's tiles also serve the consumer cards, which have far less than an A100's 163 KB.
SHARED_MEMORY_KB = {80: 99, 90: 227}
# Some of the tiles that time best on an H100 spill a few registers. Far more than this is many times slower.
MOST_SPILLED_BYTES = 128


@dataclass(frozen=True)
class Specialisation:
    """One compilation, in a form that can be sent to another process."""

    module: str
    kernel: str
    arch: int
    signature: dict[str, Any]
    constants: dict[Any, Any]
    attributes: dict[Any, Any]
    options: dict[str, Any]


@dataclass(frozen=True)
class Report:
    registers: int = 0
    spilled_bytes: int = 0
    shared_kb: float = 0
    matmul: str = "-"
    problems: tuple[str, ...] = ()


def specialise(launch: Launch, arch: int) -> Specialisation:
    """Triton's own argument binding decides the types, constants and alignments, as it does in a real launch."""
    kernel, backend = launch.kernel, make_backend(GPUTarget("cuda", arch, 32))
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    arguments, specialisation, options = bind(*launch.args, **launch.kwargs)
    _, signature, constants, attributes = kernel._pack_args(backend, launch.kwargs, arguments, specialisation, options)
    return Specialisation(kernel.fn.__module__, launch.name, arch, signature, constants, attributes, options)


def collect(archs: list[int], only: str) -> list[tuple[str, Specialisation]]:
    """Each distinct specialisation that the cases launch, with the first model to need it."""
    found: dict[str, tuple[str, Specialisation]] = {}
    for case in pkgutil.iter_modules(cases.__path__):
        module = importlib.import_module(f"{cases.__name__}.{case.name}")
        for arch in archs:
            for model in getattr(module, "MODELS", cases.MODELS):
                with record_launches(arch) as launches:
                    module.run(model)
                for launch in launches:
                    if only in f"{case.name} {launch.name} {model.name}":
                        specialisation = specialise(launch, arch)
                        found.setdefault(repr(specialisation), (model.name, specialisation))
    return list(found.values())


def compile_and_check(job: Specialisation) -> Report:
    kernel = getattr(importlib.import_module(job.module), job.kernel)
    source = ASTSource(kernel, job.signature, job.constants, job.attributes)
    try:
        compiled = triton.compile(source, target=GPUTarget("cuda", job.arch, 32), options=job.options)
    except Exception as error:  # Report it beside the other kernels' results.
        return Report(problems=(f"does not compile: {error}\n{error.__cause__ or ''}",))
    registers, spilled_bytes = read_resource_usage(compiled.asm["cubin"])
    shared_kb = compiled.metadata.shared / 1024
    units = matmul_units(compiled.asm["ttgir"])
    problems = []
    if shared_kb > SHARED_MEMORY_KB[job.arch]:
        problems.append(f"over {SHARED_MEMORY_KB[job.arch]} KB of shared memory")
    if any(kind in ("*fp16", "*bf16") for kind in job.signature.values()):
        if spilled_bytes > MOST_SPILLED_BYTES:
            problems.append("spills registers")
        if "fma" in units:
            problems.append("a matmul misses the tensor cores")
    return Report(registers, spilled_bytes, shared_kb, "+".join(sorted(units)) or "-", tuple(problems))


def read_resource_usage(cubin: bytes) -> tuple[int, int]:
    """Registers and bytes of stack per thread. Triton kernels use the stack only for spills."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name])
    usage = dict(re.findall(rb"(REG|STACK):(\d+)", text))
    return int(usage[b"REG"]), int(usage[b"STACK"])


def matmul_units(ttgir: str) -> set[str]:
    """What runs each matmul, judged one by one from its result's layout: `wgmma`, `mma`, or plain `fma` arithmetic."""
    units = {"wgmma"} if "ttng.warp_group_dot " in ttgir else set()
    for result_type in re.findall(r"= tt\.dot .*-> (tensor<[^>]*>)", ttgir):
        units.add("mma" if "#mma" in result_type else "fma")
    return units


def launchable_kernels() -> set[tuple[str, str]]:
    """The module and name of each `@triton.jit` function in the library that no other one uses."""
    root = Path(mpt_kernels.__file__).parent
    kernels, used = set(), set()
    for path in root.rglob("*.py"):
        module = ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef) and any("triton.jit" in ast.unparse(d) for d in node.decorator_list):
                kernels.add((module, node.name))
                for call in (child for child in ast.walk(node) if isinstance(child, ast.Call)):
                    # Arguments count as well: reductions take their combining function as one.
                    operands = [call.func, *call.args, *(keyword.value for keyword in call.keywords)]
                    used |= {ast.unparse(operand).rpartition(".")[2] for operand in operands}
    return {(module, name) for module, name in kernels if name not in used}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m tools.compile_check", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", default="", help="compile what has this text in its case, kernel or model name")
    parser.add_argument("--arch", type=int, choices=list(SHARED_MEMORY_KB), help="one architecture instead of all")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="compilations at a time")
    options = parser.parse_args()
    found = collect([options.arch] if options.arch else list(SHARED_MEMORY_KB), options.only)
    if not found:
        parser.error(f"no case, kernel or model has {options.only!r} in its name")

    row = "{:<34} {:<13} {:<5} {:>5} {:>9} {:>7} {:>9}  {:<9} {}".format
    print(row("kernel", "model", "arch", "warps", "registers", "spilled", "shared KB", "matmul", "result"))
    failures = 0
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        reports = pool.map(compile_and_check, [job for _, job in found])
        for (model, job), report in zip(found, reports, strict=True):
            usage = (job.options.get("num_warps", 4), report.registers, report.spilled_bytes, f"{report.shared_kb:.1f}")
            result = "; ".join(report.problems) or "ok"
            print(row(job.kernel, model, f"sm_{job.arch}", *usage, report.matmul, result), flush=True)
            failures += bool(report.problems)
    if not (options.only or options.arch):
        for module, name in sorted(launchable_kernels() - {(job.module, job.kernel) for _, job in found}):
            print(f"{module}.{name} was never compiled: launch it from a module in tools/compile_check/cases/")
            failures += 1
    print(f"Triton {triton.__version__}: {len(found)} specialisations, {failures} failures")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
