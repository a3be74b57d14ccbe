"""Times generation on mixed lengths beside transformers' `generate`: python -m tools.benchmarks.generation

Both sides get the same weights, precision and prompts, and each answer ends at a length drawn beforehand, as if by an
EOS. Only those tokens count. transformers runs in each of several settings, and the ratio is to its fastest.
"""

import argparse
import asyncio
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import torch
import transformers

from mpt import Actor, Layout
from mpt.generation import Engine, SamplingConfig
from mpt.models.dtypes import DTYPES
from mpt.runtime.devices import choose_precision, keep_freed_memory
from tests.generation.serving import serving
from tools.benchmarks.model_shapes import SHAPES, write_config, write_tokenizer

Work = list[tuple[list[int], int]]
"""Prompts, each with the length of its answer."""


def draw_work(options: argparse.Namespace, batch: int, vocab_size: int) -> Work:
    rng = np.random.default_rng(0)
    prompts = rng.integers(*options.prompt_tokens, size=batch, endpoint=True)
    # Even in the logarithm: many short answers and a few long ones.
    answers = np.exp(rng.uniform(*np.log(options.new_tokens), size=batch)).round().astype(int)
    return [(rng.integers(1, vocab_size, size).tolist(), int(new)) for size, new in zip(prompts, answers, strict=True)]


def run_engine(engine: Engine, temperature: float, work: Work) -> int:
    samplings = [SamplingConfig(new, temperature, ignore_eos=True) for _, new in work]
    samples = [engine.add(prompt, samplings[seed], seed)[0] for seed, (prompt, _) in enumerate(work)]
    while not engine.is_idle:
        engine.step()
    return sum(len(each.tokens) for each in samples)


def run_server(url: str, temperature: float, work: Work) -> int:
    async def ask(session: aiohttp.ClientSession, prompt: list[int], new: int) -> int:
        body = {"prompt": prompt, "max_tokens": new, "temperature": temperature, "ignore_eos": True}
        async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
            return (await response.json())["usage"]["completion_tokens"]

    async def crowd() -> int:
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
            return sum(await asyncio.gather(*(ask(session, *request) for request in work)))

    return asyncio.run(crowd())


def run_transformers(model: Any, temperature: float, cache: str, batches: int, work: Work) -> int:
    """Batches are cut by prompt length. How long an answer will be is not known beforehand."""
    ordered, size, count = sorted(work, key=lambda request: len(request[0])), -(-len(work) // batches), 0
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
    for first in range(0, len(work), size):
        prompts, answers = zip(*ordered[first : first + size], strict=True)
        width = len(prompts[-1])
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
        whole = model.generate(
            ids, attention_mask=(ids > 0).long(), max_new_tokens=max(answers), cache_implementation=cache, **sampling
        ).cpu()
        count += sum(min(new, whole.shape[1] - width) for new in answers)
    return count


def measure(name: str, run: Callable[[Work], int], work: Work, options: argparse.Namespace) -> float:
    """Tokens per second in the best run. On a GPU, a whole run beforehand compiles and captures."""
    run(work if torch.cuda.is_available() else [(prompt, 2) for prompt, _ in work[:2]])
    seconds = []
    for _ in range(options.repeats):
        start = time.perf_counter()
        count = run(work)
        seconds.append(time.perf_counter() - start)
        assert count == sum(new for _, new in work), f"{name} did other work: {count} tokens"
    print(f"  batch {len(work):<5}{name:44}{min(seconds):8.2f} s{count / min(seconds):10.1f} tokens/s", flush=True)
    return count / min(seconds)


def compare(path: str, options: argparse.Namespace) -> None:
    layout = Layout.create()
    precision, temperature = choose_precision(options.precision, layout.device), options.temperature
    where = torch.cuda.get_device_name() if layout.device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(
        f"{options.model} in {precision} on {where}; torch {torch.__version__}, transformers {transformers.__version__}"
    )
    engine = Engine(Actor.from_pretrained(path, layout, dtype=DTYPES[precision]).model)
    works = [draw_work(options, batch, engine.model.config.vocab_size) for batch in options.batch]

    def rates(name: str, run: Callable[[Work], int]) -> list[float]:
        return [measure(name, run, work, options) for work in works]

    ours = {"mpt": rates("mpt", functools.partial(run_engine, engine, temperature))}
    del engine
    torch.cuda.empty_cache()
    if options.server:
        # The runs repeat their prompts, which transformers has to read every time.
        keys = f"train.precision={precision}", "rollout.prefix_cache=false"
        with serving(path, *keys, threads=torch.get_num_threads()) as server:
            ours["mpt serve"] = rates("mpt serve", functools.partial(run_server, server.url, temperature))
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=DTYPES[precision]).to(layout.device)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    for index, work in enumerate(works):
        settings = [(cache, parts) for cache in options.caches for parts in options.splits if parts <= len(work)]
        best = max(
            measure(
                f"transformers, {cache} cache, in {parts} part(s)",
                functools.partial(run_transformers, model, temperature, cache, parts),
                work,
                options,
            )
            for cache, parts in settings
        )
        print(f"batch {len(work)}: " + ", ".join(f"{name} {own[index] / best:.2f}x" for name, own in ours.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help=f"or random weights: {', '.join(SHAPES)}")
    add("--batch", type=int, nargs="+", default=[1, 32, 256], help="requests at a time")
    add("--prompt-tokens", type=int, nargs=2, default=[16, 128], help="fewest and most")
    add("--new-tokens", type=int, nargs=2, default=[8, 128], help="fewest and most")
    add("--temperature", type=float, default=1.0, help="0 is greedy")
    add("--precision", default="auto", choices=["auto", *DTYPES], help="for both sides")
    add(
        "--caches", nargs="+", default=["dynamic", "static"], help="transformers' caches; a GPU compiles the static one"
    )
    add("--splits", type=int, nargs="+", default=[1, 4], help="numbers of parts in which transformers takes a batch")
    add("--repeats", type=int, default=2, help="the best run counts")
    add("--server", action="store_true", help="also time mpt serve, over loopback")
    options = parser.parse_args()
    keep_freed_memory()
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would slow transformers, with a new plan for each length.
    transformers.utils.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        if options.model in SHAPES:
            config = transformers.AutoConfig.from_pretrained(write_config(Path(folder), options.model))
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
            write_tokenizer(Path(folder), options.model)
        compare(folder if options.model in SHAPES else options.model, options)


if __name__ == "__main__":
    main()
