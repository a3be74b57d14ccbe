"""Times generation with and without speculation, in turn, on the same seeds and lengths.

    python -m tools.benchmarks.speculation [--batch 1 4 8 32] [--tokens 256]
    python -m tools.benchmarks.speculation --model Qwen3-1.7B --pass-cost

A batch is the samples of chat prompts at temperature 1, eight to a prompt, each to its EOS. With `--finished N`, the
engine also has N earlier answers to each prompt, as it has in a step's tail. Random weights cannot show how often
drafts are right, so `--pass-cost` times only what a pass with drafts costs.
"""

import argparse
import tempfile
import time
import timeit
from dataclasses import replace
from pathlib import Path

import numpy as np

from mpt import Actor, Layout, Tokenizer
from mpt.generation import Engine, EngineConfig, SamplingConfig
from mpt.models.dtypes import DTYPES
from mpt.models.gpt import GPTModel
from mpt.models.pretrained import Pretrained
from tools.benchmarks import model_shapes
from tools.benchmarks.step.workloads import SMOL

GROUP = 8
QUESTIONS = (
    "A shop sells pens at 3 dollars and books at 7. Mia buys 4 pens and 5 books. What is the sum? Think step by step.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Explain how rain forms.",
    "A train covers 180 km in 3 hours. How far does it go in 5 hours? Think step by step.",
)
TIMED_STEPS = 8


def prompts_with_answers(model: GPTModel, options: argparse.Namespace) -> list[tuple[list[int], list[np.ndarray]]]:
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = Tokenizer.load(options.model).hf.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    answers = []
    if count := options.finished:
        sampling = SamplingConfig(options.tokens, n_samples_per_prompt=count)
        answers = [np.array(row.tokens) for row in Engine(model).generate(prompts, sampling, [-1] * len(prompts))]
    return [(prompt, answers[index * count :][:count]) for index, prompt in enumerate(prompts)]


def compare(
    model: GPTModel, prompts: list[tuple[list[int], list[np.ndarray]]], batch: int, tokens: int, rounds: int
) -> str:
    sampling = SamplingConfig(tokens, n_samples_per_prompt=min(batch, GROUP))
    groups = max(1, batch // GROUP)
    drafting, plain = (Engine(model, config=EngineConfig(speculation=mode)) for mode in ("auto", "off"))
    drafting_seconds = plain_seconds = 0.0
    for seeds in np.arange(rounds * groups).reshape(rounds, groups).tolist():
        drafted_rows, plain_rows = [], []
        for seed in seeds:
            prompt, answers = prompts[seed % len(prompts)]
            for row in drafting.add(prompt, sampling, seed):
                row.earlier_answers = answers
                drafted_rows.append(row)
            plain_rows += plain.add(prompt, replace(sampling, ignore_eos=True), seed)
        drafting_seconds += timeit.timeit(drafting.finish, number=1)
        # In 16 bits, rounding can change a sample. Both engines must still do the same work.
        for row, drafted in zip(plain_rows, drafted_rows, strict=True):
            row.sampling = replace(row.sampling, max_new_tokens=len(drafted.tokens))
        plain_seconds += timeit.timeit(plain.finish, number=1)
    before, after = plain.sampled_tokens / plain_seconds, drafting.sampled_tokens / drafting_seconds
    per_pass = drafting.sampled_tokens / drafting.sequence_passes
    return f"{before:.1f} -> {after:.1f} tokens/s, {after / before:.2f}x, {per_pass:.2f} tokens per pass"


def pass_seconds(model: GPTModel, batch: int, context: int, draft_tokens: int) -> float:
    """The time of a decode step, or of a pass in which every sequence has a draft. It includes the host's work."""
    engine = Engine(model, config=EngineConfig(speculation=draft_tokens))
    if draft_tokens:
        engine.speculator.choose = lambda rows, _: [[1] * draft_tokens for _ in rows]  # type: ignore[method-assign]
    rng = np.random.default_rng(0)
    for seed in range(batch):
        engine.add(rng.integers(model.config.vocab_size, size=context), SamplingConfig(512, ignore_eos=True), seed)
    # The first steps read the prompts and capture the graphs.
    for _ in range(2):
        engine.step()
    start, passes = time.perf_counter(), engine.sequence_passes
    for _ in range(TIMED_STEPS):
        engine.step()
    return (time.perf_counter() - start) * batch / (engine.sequence_passes - passes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMOL, help="a hub id, or a shape for random weights")
    parser.add_argument("--precision", default="bf16", choices=DTYPES)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 4, 8, 32])
    parser.add_argument("--tokens", type=int, default=256, help="the longest answer, or with --pass-cost the context")
    parser.add_argument("--rounds", type=int, default=len(QUESTIONS), help="batches, each with other prompts")
    parser.add_argument("--finished", type=int, default=0, help="earlier answers to each prompt, to draft from")
    parser.add_argument("--pass-cost", action="store_true")
    options = parser.parse_args()
    layout, dtype = Layout.create(), DTYPES[options.precision]
    if options.model in model_shapes.SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            config = Pretrained(model_shapes.write_config(Path(folder), options.model)).config
        model = GPTModel(config, layout, dtype=dtype)
    else:
        model = Actor.from_pretrained(options.model, layout, dtype=dtype).model
    prompts = [] if options.pass_cost else prompts_with_answers(model, options)
    for batch in options.batch:
        if options.pass_cost:
            times = {count: pass_seconds(model, batch, options.tokens, count) for count in (0, 1, 3, 7)}
            line = ", ".join(f"{count} drafted: {seconds * 1e3:.2f} ms" for count, seconds in times.items())
        else:
            # Each number of rows is compiled or captured at its first use, which the first engine would pay for.
            compare(model, prompts, batch, options.tokens, rounds=1)
            line = compare(model, prompts, batch, options.tokens, options.rounds)
        print(f"batch {batch}: {line}", flush=True)


if __name__ == "__main__":
    main()
