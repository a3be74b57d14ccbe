"""Times the engine's decode step, on random weights: python -m tools.benchmarks.decode [--toy] [--out FILE.json]

A step's time includes scheduling and sampling. Its floor is the weights and the cache that it has to read, at the
bandwidth of a large copy. On a CPU this times the reference implementations. MPT_SKINNY_MATMULS=on or off chooses the
matmuls, as in any run.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from tools import ROOT

# The kernels' benchmarks measure the roofline. They are a folder of scripts, since `kernels/` must not be a package.
sys.path.insert(0, str(ROOT / "kernels" / "benchmarks"))

import numpy as np
import torch
from harness import Settings, measure_roofline
from report import describe

from mpt.config.generation import EngineConfig, SamplingConfig
from mpt.generation.cache import PAGE_SIZE
from mpt.generation.engine import Engine
from mpt.generation.scheduler import Generation
from mpt.models.config import PROJECTIONS, Adapter
from mpt.models.gpt import GPTModel
from mpt.models.pretrained import Pretrained
from mpt.models.tuning import add_adapter
from mpt.parallel.layout import Layout
from mpt.parallel.weights import RandomWeights
from tools.benchmarks.model_shapes import write_config

# Of the mean distance between sampled and recomputed log-probs, which bf16 rounds differently.
TOLERANCE = 0.1


class Workload(NamedTuple):
    prompts: int
    samples: int
    prompt_tokens: int
    new_tokens: int

    def __str__(self) -> str:
        return f"{self.prompts} x {self.samples} x {self.new_tokens} on {self.prompt_tokens}"


def workloads(settings: Settings) -> dict[str, list[Workload]]:
    if settings.toy:
        return {"toy": [Workload(2, 3, 20, 48)]}
    if settings.device.type != "cuda":
        return {"Qwen2.5-0.5B": [Workload(2, 8, 256, 16)]}
    plain, shared = [Workload(64, 1, 256, 256), Workload(256, 1, 256, 256)], Workload(8, 16, 2048, 256)
    return {"Qwen2.5-0.5B": [*plain, shared], "Qwen3-1.7B": [*plain, shared], "Llama-3.1-8B": plain}


def measure(model: GPTModel, work: Workload, bandwidth: float) -> dict[str, Any]:
    engine, rng = Engine(model, config=EngineConfig(speculation="off")), np.random.default_rng(0)
    sampling = SamplingConfig(work.new_tokens, n_samples_per_prompt=work.samples, ignore_eos=True)
    prompts = rng.integers(model.config.vocab_size, size=(work.prompts, work.prompt_tokens))
    rows = [row for seed, prompt in enumerate(prompts) for row in engine.add(prompt, sampling, seed)]
    engine.step()  # Untimed: it reads the prompts, compiles and captures.
    untimed, times = len(rows[0].tokens), []
    if not all(row.tokens for row in rows):
        raise SystemExit(f"The KV cache cannot hold {work} at once.")
    while not engine.is_idle:
        done, start = len(rows[0].tokens), time.perf_counter()
        engine.step()
        times.append(1e3 * (time.perf_counter() - start) / (len(rows[0].tokens) - done))
    token_bytes = engine.cache.page_bytes / PAGE_SIZE
    engine.free_memory()

    cached = work.prompts * work.prompt_tokens + len(rows) * (untimed + work.new_tokens) / 2
    weights = model.num_weights - (0 if model.is_tied else model.head_weight.numel())
    floor_ms = 1e3 * (weights * model.dtype.itemsize + cached * token_bytes) / bandwidth
    low, _, _, high = statistics.quantiles(times, n=5, method="inclusive")
    timing = {"median_ms": statistics.median(times), "p20_ms": low, "p80_ms": high, "floor_ms": floor_ms}
    return {"workload": str(work), **timing, "error": logprob_error(model, rows[-1])}


@torch.no_grad()
def logprob_error(model: GPTModel, row: Generation) -> float:
    ids = torch.tensor([[*row.prompt_ids, *row.tokens]], device=model.layout.device)
    losses = model(ids[:, :-1], labels=ids[:, 1:])[0, -len(row.tokens) :]
    return (losses.cpu() + torch.tensor(row.logprobs)).abs().mean().item()


@torch.no_grad()
def build_model(shape: str, lora_rank: int, device: torch.device) -> GPTModel:
    with tempfile.TemporaryDirectory() as folder:
        config = Pretrained(write_config(Path(folder), shape)).config
    model = GPTModel(config, Layout(device), dtype=torch.bfloat16)
    if lora_rank:
        groups = tuple((name,) for name in PROJECTIONS)
        add_adapter(model, Adapter(lora_rank, lora_rank, groups, tuple(range(config.num_layers))), RandomWeights())
        # A new adapter adds nothing, so the check of the log-probs would not notice if decoding left it out.
        for name, parameter in model.named_parameters():
            if name.endswith("lora_B"):
                parameter.normal_(std=0.05)
    return model


def run_model(shape: str, model: GPTModel, works: list[Workload], bandwidth: float) -> list[dict[str, Any]]:
    results = []
    for work in works:
        result = {"model": shape, **measure(model, work, bandwidth)}
        if work.samples > 1:
            apart = measure(model, work._replace(prompts=work.prompts * work.samples, samples=1), bandwidth)
            result |= {"unshared_ms": apart["median_ms"], "error": float(np.max([result["error"], apart["error"]]))}
        median, spread = result["median_ms"], f"{result['p20_ms']:.3f}-{result['p80_ms']:.3f}"
        gain = f"{result['unshared_ms'] / median:.2f}" if work.samples > 1 else "-"
        figures = f"{median:.3f}", spread, f"{median / result['floor_ms']:.2f}", gain, f"{result['error']:.1e}"
        print_row(shape, str(work), *figures)
        results.append(result)
    return results


def print_row(*cells: str) -> None:
    print("{:<14}{:<34}{:>12}{:>18}{:>9}{:>14}{:>9}".format(*cells), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to check that everything runs")
    parser.add_argument("--out", type=Path, metavar="FILE.json", help="write the results here")
    parser.add_argument("--model", default="", metavar="TEXT", help="time the models that have this in their name")
    parser.add_argument("--lora-rank", type=int, default=0, metavar="N", help="adapt every projection at this rank")
    args = parser.parse_args()
    settings = Settings(Layout.create().device, args.toy)
    chosen = {shape: works for shape, works in workloads(settings).items() if args.model in shape}
    if not chosen:
        parser.error(f"none of {', '.join(workloads(settings))} has {args.model!r} in its name")
    if args.lora_rank < 0:
        parser.error(f"--lora-rank must be at least 0, not {args.lora_rank}")
    roofline = measure_roofline(settings)
    print(machine := describe(settings, roofline))
    print_row(
        "model", "prompts x samples x new on prompt", "ms per step", "20-80% ms", "x floor", "sharing gain", "error"
    )
    results = []
    for shape, works in chosen.items():
        model = build_model(shape, args.lora_rank, settings.device)
        results += run_model(shape, model, works, roofline.bytes_per_second)
        del model
        if args.out:
            args.out.write_text(json.dumps({"machine": machine, "results": results}, indent=2) + "\n")
    if not all(result["error"] <= TOLERANCE for result in results):
        raise SystemExit(f"Sampled log-probs are more than {TOLERANCE} from the training pass's.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
