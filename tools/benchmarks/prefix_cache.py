"""Times the same tokens in few turns and in many, with and without the prefix cache.

python -m tools.benchmarks.prefix_cache [--toy]

The weights are random. Only the engine runs: a turn's appended tokens are there as soon as the last turn has ended.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from mpt.config.generation import EngineConfig, SamplingConfig
from mpt.generation.engine import Engine
from mpt.models.dtypes import DTYPES
from mpt.models.gpt import GPTModel
from mpt.models.pretrained import Pretrained
from mpt.parallel.layout import Layout
from mpt.runtime.devices import choose_precision, keep_freed_memory
from tools.benchmarks.model_shapes import SHAPES, write_config


def play(engine: Engine, turns: int, options: argparse.Namespace) -> None:
    """Runs groups of episodes whose contexts have the same final length for any number of turns."""
    rng = np.random.default_rng(0)
    vocab_size = engine.model.config.vocab_size
    sampling = SamplingConfig(options.sampled // turns, ignore_eos=True)
    prompts = rng.integers(vocab_size, size=(options.prompts, options.prompt_tokens))
    contexts = list(prompts.repeat(options.samples, axis=0))
    replies = np.array_split(rng.integers(vocab_size, size=options.appended), turns - 1)
    with engine.tracked_weights():
        for reply in (*replies, replies[0][:0]):
            rows = engine.generate(contexts, sampling, range(len(contexts)))
            contexts = [np.concatenate((row.all_ids, reply)) for row in rows]


def measure(model: GPTModel, prefix_cache: bool, turns: int, options: argparse.Namespace) -> tuple[float, int]:
    """The seconds of the best run, and the tokens that a run prefills."""
    engine = Engine(model, config=EngineConfig(prefix_cache=prefix_cache))
    clock = time.process_time if options.cpu_time else time.perf_counter
    seconds = []
    for _ in range(options.repeats):
        start = clock()
        play(engine, turns, options)
        seconds.append(clock() - start)
    engine.free_memory()
    return min(seconds), engine.prefill_tokens // options.repeats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--toy", action="store_true", help="a tiny model, to check that everything runs")
    add("--model", default="Qwen2.5-0.5B", choices=SHAPES, help="the shape of the model")
    add("--turns", type=int, nargs="+", default=[2, 20], help="each at least 2")
    add("--prompts", type=int, default=2, help="groups of episodes")
    add("--samples", type=int, default=4, help="episodes in a group")
    add("--prompt-tokens", type=int, default=64, help="the length of a prompt")
    add("--sampled", type=int, default=160, help="sampled tokens in an episode")
    add("--appended", type=int, default=152, help="appended tokens in an episode")
    add("--precision", default="auto", choices=["auto", *DTYPES], help="of the weights")
    add("--repeats", type=int, default=2, help="the best run counts")
    add("--cpu-time", action="store_true", help="count the process's CPU time, on a machine that is not quiet")
    options = parser.parse_args()
    keep_freed_memory()
    layout = Layout.create()
    shape = "toy" if options.toy else options.model
    precision = choose_precision(options.precision, layout.device)
    with tempfile.TemporaryDirectory() as folder:
        model = GPTModel(Pretrained(write_config(Path(folder), shape)).config, layout, dtype=DTYPES[precision])
    where = torch.cuda.get_device_name() if layout.device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{shape} in {precision} on {where}")
    for prefix_cache in (True, False):
        results = [measure(model, prefix_cache, turns, options) for turns in options.turns]
        for turns, (seconds, tokens) in zip(options.turns, results, strict=True):
            figures = f"{seconds:8.2f} s{seconds / results[0][0]:6.2f}x{tokens:9} tokens prefilled"
            print(f"prefix cache {'on ' if prefix_cache else 'off'}{turns:4} turns{figures}", flush=True)


if __name__ == "__main__":
    main()
