"""Times `mpt generate` on a file beside the bare engine: python -m tools.benchmarks.batch_generation

The engine gets all prompts at once, already tokenised, and only its steps are timed. The command is timed from its
first read of the input to the finished file, less the loading of the model. Both draw the same samples, which end at
EOS or at a full stop. With --memory, it instead reports the command's peak memory at two sizes, on a tiny model.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from mpt import Layout, load_config
from mpt.config.generation import SamplingConfig
from mpt.config.inference import GenerateConfig
from mpt.generation import Engine
from mpt.inference import batch
from mpt.inference.loading import InferenceLoader
from tests.tiny import save_model

WORDS = ("the", "river", "was", "quiet", "and", "a", "small", "boat", "moved", "past", "old", "houses", "in", "town")


def draw_prompts(count: int, most_words: int) -> Iterator[str]:
    rng = random.Random(0)
    return (" ".join(rng.choices(WORDS, k=rng.randint(2, most_words))) for _ in range(count))


def write_input(path: Path, count: int, most_words: int) -> None:
    with path.open("w") as file:
        for number, prompt in enumerate(draw_prompts(count, most_words)):
            file.write(json.dumps({"id": number, "prompt": prompt}) + "\n")


def compare_throughput(options: argparse.Namespace, folder: Path) -> None:
    write_input(folder / "in.jsonl", options.prompts, most_words=12)
    keys = {"model.path": options.model, "data.input": folder / "in.jsonl", "output": folder / "out.jsonl"}
    keys |= {"rollout.max_new_tokens": options.new_tokens, "rollout.max_batch": options.batch, "rollout.stop": ["."]}
    config = load_config(None, keys, GenerateConfig)
    layout = Layout.create()
    loader = InferenceLoader(config, layout)
    actor, tokenizer = loader.load(), loader.tokenizer
    prompts = list(map(tokenizer.with_bos, tokenizer.encode_batch(list(draw_prompts(options.prompts, 12)))))
    sampling = SamplingConfig(options.new_tokens, stop=["."])

    def run_engine(count: int) -> tuple[float, int]:
        engine = Engine(actor.model, tokenizer, config.rollout)
        samples = [engine.add(ids, sampling, 0, first_index=row)[0] for row, ids in enumerate(prompts[:count])]
        start = time.perf_counter()
        engine.finish()
        return time.perf_counter() - start, sum(len(each.tokens) for each in samples)

    def run_command() -> float:
        (folder / "out.jsonl").unlink(missing_ok=True)
        start = time.perf_counter()
        # Reading the weights, to load them and to identify them, takes the same time for any input.
        with (
            mock.patch.object(batch, "InferenceLoader", return_value=loader),
            mock.patch.object(loader, "load", return_value=actor),
        ):
            batch.BatchJob(config, layout).run()
        return time.perf_counter() - start

    loader.origin.fingerprint()
    run_engine(options.batch)
    trials = [(*run_engine(options.prompts), run_command()) for _ in range(options.repeats)]
    engine_seconds, tokens, command_seconds = map(min, zip(*trials, strict=True))
    print(f"{options.model}, {options.prompts:,} prompts, {tokens:,} new tokens, batches of {options.batch}")
    print(f"engine        {tokens / engine_seconds:8,.0f} tokens/s")
    print(f"mpt generate  {tokens / command_seconds:8,.0f} tokens/s, {engine_seconds / command_seconds:.3f} of that")


def compare_memory(sizes: list[int], folder: Path) -> None:
    model = save_model(folder / "model", num_hidden_layers=1)
    for count in sizes:
        write_input(folder / f"in_{count}.jsonl", count, most_words=4)
        keys = [f"model.path={model}", f"data.input={folder}/in_{count}.jsonl", f"output={folder}/out_{count}.jsonl"]
        keys += ["rollout.max_new_tokens=4", "train.precision=fp32"]
        process = subprocess.Popen([sys.executable, "-m", "mpt", "generate", *keys])
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("mpt generate failed.")
        print(f"{count:,} prompts: {usage.ru_maxrss / 1024:.0f} MiB at the peak", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--prompts", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--memory", type=int, nargs="*", metavar="PROMPTS", help="By default 1,000 and 100,000.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.memory is None:
            compare_throughput(options, Path(folder))
        else:
            compare_memory(options.memory or [1000, 100_000], Path(folder))


if __name__ == "__main__":
    main()
