"""What this machine offers: versions, devices, optional libraries, and where the Triton kernels can be checked."""

import importlib
import importlib.util
import os
import platform
import warnings

import torch

from mpt.version import installed_version

# Each distribution, with the module that has to import for it to be of use.
OPTIONAL_LIBRARIES = {
    "apex": "apex.optimizers",
    "transformer-engine": "transformer_engine.pytorch",
    "megatron-core": "megatron.core",
}


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    found |= {name: installed_version(name) for name in ("mpt-toolkit", "torch", "triton", "transformers")}
    if torch.cuda.is_available():
        found["CUDA"] = str(torch.version.cuda)
        if torch.distributed.is_nccl_available():
            found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found


def devices() -> dict[str, str]:
    found = {"cpu": f"{platform.machine()}, {os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}"}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        found[f"cuda:{index}"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    return found


def optional_libraries() -> dict[str, str]:
    return {name: _library_state(name, module) for name, module in OPTIONAL_LIBRARIES.items()}


def prepare_triton() -> tuple[torch.device, list[torch.dtype]]:
    """Where and in which types the Triton kernels can be checked. Call it before anything imports Triton."""
    if torch.cuda.is_available():
        bf16 = [torch.bfloat16] if torch.cuda.is_bf16_supported(including_emulation=False) else []
        return torch.device("cuda", torch.cuda.current_device()), [*bf16, torch.float16, torch.float32]
    os.environ["TRITON_INTERPRET"] = "1"
    return torch.device("cpu"), [torch.float32] if importlib.util.find_spec("triton") else []


def _library_state(name: str, module: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):
            importlib.import_module(module)
    except Exception as error:  # Without their GPU libraries these raise OSError or RuntimeError, too.
        is_absent = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")
        return "not installed" if is_absent else f"unusable: importing {module} raised {error!r}"
    return f"usable, version {installed_version(name)}"
