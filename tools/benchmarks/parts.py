"""Times the work around a step at two sizes, ten times apart: python -m tools.benchmarks.parts [PART ...]"""

import argparse
import contextlib
import io
import itertools
import json
import math
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import mpt
from mpt.checkpoint.export import export_checkpoint
from mpt.config.data import DataConfig
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.prompts import Prompt, load_prompts
from mpt.data.sample import Sample
from mpt.files.atomic import sync
from mpt.generation import Engine, EngineConfig, SamplingConfig
from mpt.generation.decode_step import MAX_BURST
from mpt.generation.decoder import Decoder
from mpt.models import GPTConfig, GPTModel
from mpt.rollout import RolloutConfig, build_rollout
from mpt.rollout.stream import RolloutStream
from mpt.training.minibatches import schedule_minibatches
from tests.gpu_path.traffic import Collective, recording
from tests.ranks import run_ranks
from tests.tiny import save_model
from tools.benchmarks.model_shapes import even_share
from tools.benchmarks.step.workloads import DISTIL, WORDS

Lines = Iterator[str]
"""What a part of the benchmark prints."""
DECODE_BURSTS = 62


def quietly(work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with contextlib.redirect_stdout(io.StringIO()):
        return work(*args, **kwargs)


def timed(work: Callable[..., object], *args: Any, **kwargs: Any) -> float:
    start = time.perf_counter()
    quietly(work, *args, **kwargs)
    return time.perf_counter() - start


def sentences(count: int, words: int) -> Iterator[str]:
    rng = random.Random(0)
    return (" ".join(rng.choices(WORDS, k=rng.randint(words // 2, words * 3 // 2))) for _ in range(count))


def _decode(engine: Engine) -> None:
    for _ in range(DECODE_BURSTS):
        engine.step()


def _schedule_and_pack(samples: list[Sample], model: GPTModel) -> None:
    for minibatch in schedule_minibatches(samples, 4, 0, model, 16384):
        minibatch.microbatches(model.layout)


def host(folder: Path) -> Lines:
    """Python's time per decode step, with the device's work left out as a CUDA graph would; and packing."""
    model = GPTModel(GPTConfig(256, 1, 16, 16, 1, 8192))
    for batch, earlier_tokens in ((1, 0), (32, 0), (256, 0), (512, 0), (256, 4096)):
        engine = Engine(model, config=EngineConfig(speculation="off"))
        engine.burst = MAX_BURST
        engine.decoder = Decoder(model, engine.cache, new_capture=lambda: lambda step: step)
        engine.decoder.run_burst = lambda *_: None
        for seed in range(max(1, batch // 8)):
            sampling = SamplingConfig(earlier_tokens + 1024, n_samples_per_prompt=min(8, batch))
            engine.add(np.full(256, seed), sampling, seed)
        for _ in range(1 + earlier_tokens // MAX_BURST):
            engine.step()
        seconds_per_step = timed(_decode, engine) / (DECODE_BURSTS * MAX_BURST)
        yield f"decode, batch {batch}, after {earlier_tokens} tokens: {seconds_per_step * 1e6:.0f} us per step"
    for count in (8192, 81920):
        rng = np.random.default_rng(0)
        prompts = [np.zeros(size, np.int32) for size in rng.integers(32, 512, count // 8)]
        lengths = rng.integers(8, 512, count)
        samples = [
            Sample(prompts[i // 8], np.zeros(n, np.int32), np.ones(n, bool), i // 8) for i, n in enumerate(lengths)
        ]
        seconds = timed(_schedule_and_pack, samples, model)
        yield f"scheduling and packing {count:,} samples: {seconds:.2f} s"


def data(folder: Path) -> Lines:
    """A prompt file, and preprocessing."""
    tokenizer = mpt.Tokenizer.load(DISTIL)
    for count in (100_000, 1_000_000):
        path = folder / f"{count}.jsonl"
        path.write_text("".join(json.dumps({"text": text, "answer": 7}) + "\n" for text in sentences(count, 16)))
        seconds = timed(lambda path=path: load_prompts(path, tokenizer, DataConfig(), 512).fingerprint)
        peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        yield f"{count:,} prompts: {seconds:.1f} s, peak {peak_mib} MiB"
        command = ["-m", "mpt", "preprocess", f"data.train={path}", f"tokenizer.path={DISTIL}", f"output={path}.out"]
        seconds = timed(subprocess.run, [sys.executable, *command], check=True, capture_output=True)
        yield f"mpt preprocess, {count:,} documents: {seconds:.1f} s"


def _write_plainly(content: bytes, path: Path) -> None:
    path.write_bytes(content)
    sync(path)


def files(folder: Path) -> Lines:
    """Loading, saving, resuming and exporting."""
    for layers in (2, 20):
        sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": layers, "num_attention_heads": 12}
        path = save_model(folder / f"model{layers}", **sizes)
        saved = folder / f"checkpoint{layers}"
        config = mpt.load_config(None, {"model.path": path}, mpt.SFTConfig)
        start = time.perf_counter()
        trainer = quietly(mpt.SFTTrainer, config, examples=["a b"])
        seconds = {
            "load": time.perf_counter() - start,
            "save": timed(trainer.save_checkpoint, saved),
            "resume": timed(trainer.load_checkpoint, saved),
            "export": timed(export_checkpoint, saved, folder / "hf"),
        }
        content = b"".join(file.read_bytes() for file in saved.glob("*.safetensors"))
        seconds["a plain write of those bytes"] = timed(_write_plainly, content, folder / f"plain{layers}")
        weights = trainer.learners[0].model.num_weights / 1e6
        yield f"{weights:.0f}M weights: " + ", ".join(f"{name} {value:.2f} s" for name, value in seconds.items())


def grpo(path: str, prompts: list[str], **keys: Any) -> Any:
    keys = {"model.path": path} | {name.replace("__", "."): value for name, value in keys.items()}
    config = mpt.load_config(None, keys, mpt.GRPOConfig)
    return quietly(mpt.GRPOTrainer, config, prompts=prompts, reward_fn=even_share)


def partial(folder: Path) -> Lines:
    """Answers that end at their first line break, so that a few are many times as long as most."""
    prompts = (Path(mpt.__file__).parent / "recipes" / "sentiment_train.txt").read_text().splitlines()
    rollout = {"prompts_per_step": 8, "samples_per_prompt": 2, "max_new_tokens": 256, "stop": ["\n"]}
    for staleness in (0, 2):
        trainer = grpo(DISTIL, prompts, rollout=rollout | {"max_staleness": staleness}, optim__lr=0)
        rows = [trainer.train_step() for _ in range(11)][3:]
        trainer.close()
        generate, step, length = (
            np.mean([row[key] for row in rows]) for key in ("time/generate", "time/step", "rollout/length")
        )
        yield f"staleness {staleness}: generation {generate:.2f} s, step {step:.2f} s, {length:.0f} tokens per answer"


async def two_turns(episode: Any) -> None:
    await episode.generate(max_new_tokens=4)
    episode.append("x")
    await episode.generate()


def _numbered_prompt(position: int) -> Prompt:
    return Prompt("", np.array([1 + position % 90, 1 + position // 90, 5], np.int32), {})


def rollouts(folder: Path) -> Lines:
    """One step's rollouts on a tiny model, where the scheduling is much of the work."""
    path = save_model(folder)
    tokenizer = mpt.Tokenizer.load(path)
    modes: dict[str, dict[str, Any]] = {
        "one turn": {},
        "partial": {"max_staleness": 1},
        "two turns": {"function": "tools.benchmarks.parts:two_turns"},
    }
    for (name, keys), count in itertools.product(modes.items(), (2_000, 20_000)):
        config = RolloutConfig(
            prompts_per_step=count // 8, samples_per_prompt=8, max_new_tokens=16, stop_ids=list(range(5)), **keys
        )
        engine = build_rollout(config, mpt.Actor.from_pretrained(path), tokenizer)
        stream = RolloutStream(config, engine, mpt.Layout(), ChatRenderer(tokenizer), _numbered_prompt, 0, 64)
        seconds = timed(stream.take, 0)
        engine.shutdown()
        yield f"{name}, {count:,} samples: {seconds:.1f} s"


def _ranked_step(keys: dict[str, Any]) -> tuple[float, Counter[str], Counter[str]]:
    rollout = {"prompts_per_step": 4, "samples_per_prompt": 4, "max_new_tokens": 16, "ignore_eos": True}
    trainer = grpo(DISTIL, list(sentences(16, 32)), rollout=rollout, **keys)
    seconds = min(timed(trainer.train_step) for _ in range(3))
    with recording() if dist.is_initialized() else contextlib.nullcontext([]) as operations:
        trainer.train_step()
    calls = Counter[str]()
    sizes = Counter[str]()
    for operation in operations:
        if isinstance(operation, Collective):
            name = operation.op.strip("_")
            messages = [operation]
        else:
            name = "send or receive"
            messages = operation
        for message in messages:
            tensors = [entry for entry in message.signature if isinstance(entry, tuple)]
            calls[name] += 1
            sizes[name] += max((math.prod(shape) * dtype.itemsize for shape, dtype, _ in tensors), default=0)
    return seconds, calls, sizes


def layouts(folder: Path) -> Lines:
    """Two ranks of one thread against one process of two, with the first rank's collectives in a step."""
    yield f"one process: {_ranked_step({})[0]:.2f} s"
    for name, keys in {"TP 2": {"parallel__tp": 2}, "PP 2": {"parallel__pp": 2}, "DP 2": {}}.items():
        seconds, calls, sizes = run_ranks(2, _ranked_step, keys)[0]
        yield f"{name}: {seconds:.2f} s; " + ", ".join(f"{calls[op]} {op} {sizes[op] / 2**20:.1f} MiB" for op in calls)


PARTS = {part.__name__: part for part in (host, data, files, partial, rollouts, layouts)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is called {', '.join(sorted(unknown))}: choose from {', '.join(PARTS)}")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    for part in options.parts or PARTS:
        print(f"{part}: {PARTS[part].__doc__}")
        with tempfile.TemporaryDirectory() as scratch:
            for line in PARTS[part](Path(scratch)):
                print(f"  {line}", flush=True)


if __name__ == "__main__":
    main()
