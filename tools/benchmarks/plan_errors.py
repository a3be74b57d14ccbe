"""Compares the planner's estimates with the H100's figures: python -m tools.benchmarks.plan_errors

Nothing is run or timed. The measured figures are those of docs/performance.md, and the work is their benchmarks'.
"""

import functools
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpt import load_config
from mpt.cli.jobs import JOBS
from mpt.data.schedule import Lengths
from mpt.planning.activations import head_bytes
from mpt.planning.costs import Work
from mpt.planning.job import Cluster, Grid, Job, Pass, packed_sizes
from mpt.planning.plan import MAIN, Planner
from mpt.planning.tail import follow
from tools.benchmarks.model_shapes import write_config
from tools.benchmarks.step.workloads import GPU, Workload

H100 = Cluster(1, 79)
SMALL, MEDIUM, LARGE = "Qwen2.5-0.5B", "Qwen3-1.7B", "Llama-3.1-8B"
# The step's seconds, then for RL those of generating, scoring and updating, and the peak GiB.
STEPS = {
    "ppo-0.5b": (0.91, 0.23, 0.08, 0.60, 29),
    "grpo-0.5b": (0.80, 0.43, 0.09, 0.27, 23),
    "grpo-1.7b": (1.97, 0.94, 0.24, 0.77, 56),
    "grpo-8b-lora": (2.02, 1.14, 0.25, 0.62, 34),
    "sft-1.7b": (0.57,),
    "reward-1.7b": (0.37,),
    "dpo-1.7b": (0.57,),
}
LONG_UPDATE_SECONDS = 0.80
# By model, prompts, samples and prompt tokens: the step's ms, and the gain from sharing the prompt.
DECODING = {
    (SMALL, 64, 1, 256): (1.34, None),
    (SMALL, 256, 1, 256): (2.30, None),
    (SMALL, 8, 16, 2048): (1.77, 1.65),
    (MEDIUM, 64, 1, 256): (3.50, None),
    (MEDIUM, 256, 1, 256): (7.03, None),
    (MEDIUM, 8, 16, 2048): (4.12, 3.2),
    (LARGE, 64, 1, 256): (7.87, None),
    (LARGE, 256, 1, 256): (13.19, None),
}
TOKENS_PER_SECOND = {"One request": (1, 498), "256 mixed requests": (256, 45_500)}
# The ms of both passes with the small and with the large model's heads.
ATTENTION = {"16 x 256 on a prompt": (0.45, 1.74), "16 mixed sequences": (0.67, 2.65), "2 x 8,192": (2.25, 9.27)}
HEAD_MS, HEAD_GIB = 40.4, 3.1
# The formulas and the constants of `mpt.planning.costs` were chosen with the figures whose names start so in view.
FITTED = (
    *("Decode step", "SFT on", "Attention, 2 x", "Head: time", "One request"),
    *("ppo-0.5b: update", "grpo-8b-lora: generate"),
)


class Figure(NamedTuple):
    name: str
    model: str
    unit: str
    measured: float
    estimated: float

    @property
    def error(self) -> float:
        return self.estimated / self.measured - 1

    @property
    def is_fitted(self) -> bool:
        return self.name.startswith(FITTED)


class Bench:
    def __init__(self, folder: Path) -> None:
        self.path = functools.cache(lambda model: str(write_config(folder / model, model)))
        self._first_planners: dict[str, Planner] = {}

    def figures(self) -> Iterator[Figure]:
        for name, measured in STEPS.items():
            yield from self._step(name, GPU[name], measured)
        planner = self._planner("sft", MEDIUM, {"train.batch_size": 8}, 4096, None)
        yield Figure("SFT on 8 x 4,096", MEDIUM, "s", LONG_UPDATE_SECONDS, planner.time(planner.given).total)
        for (model, prompts, samples, tokens), (ms, gain) in DECODING.items():
            name, estimated = f"Decode step, {prompts} x {samples}", self._decode_ms(model, prompts, samples, tokens)
            yield Figure(name, model, "ms", ms, estimated)
            if gain:
                unshared = self._decode_ms(model, prompts * samples, 1, tokens)
                yield Figure(f"{name}: gain from sharing", model, "x", gain, unshared / estimated)
        for name, (requests, rate) in TOKENS_PER_SECOND.items():
            yield Figure(name, SMALL, "tokens/s", rate, self._tokens_per_second(requests))
        yield from self._kernels()

    def _planner(self, job: str, model: str, keys: dict[str, Any], tokens: int, lengths: Lengths | None) -> Planner:
        config: Any = load_config(None, {"model.path": self.path(model), **keys}, JOBS[job].schema)
        return Planner(Job(config, tokens, lengths), H100)

    def _generator(self, model: str) -> Planner:
        """Any job gives the model's costs."""
        if model not in self._first_planners:
            self._first_planners[model] = self._planner("grpo", model, {}, 256, None)
        return self._first_planners[model]

    def _step(self, name: str, work: Workload, measured: tuple[float, ...]) -> Iterator[Figure]:
        keys: dict[str, Any] = {"lora.rank": work.lora_rank}
        if work.job in ("ppo", "grpo"):
            keys |= {"rollout.prompts_per_step": work.prompts, "rollout.samples_per_prompt": work.samples}
            keys |= {"rollout.max_new_tokens": work.new_tokens}
            keys |= {f"algorithm.{key}": getattr(work, key) for key in ("epochs", "minibatches", "kl_coef")}
        else:
            keys |= {"train.batch_size": work.prompts}
        planner = self._planner(work.job, work.model, keys, sum(work.prompt_tokens) // 2, _step_lengths(work))
        time, peak = planner.time(planner.given), planner.plan(planner.given)[0].peak / 2**30
        estimates = {"step": time.total, "generate": time.generate, "score": time.score, "update": time.update}
        for (part, estimated), value in zip((estimates | {"peak": peak}).items(), measured, strict=False):
            yield Figure(f"{name}: {part}", work.model, "GiB" if part == "peak" else "s", value, estimated)

    def _decode_ms(self, model: str, prompts: int, samples: int, tokens: int) -> float:
        timer = self._generator(model).timer(MAIN)
        course = follow(Lengths.uniform(prompts, samples, tokens - 1, 256), timer.cache_shape(1, 1, 1), 2**36, 512)
        seconds = timer.costs["actor"].decode_seconds(Grid(), course.rows, course.tokens, course.windowed_tokens)
        return 1e3 * float(np.average(seconds, weights=course.steps))

    def _tokens_per_second(self, requests: int) -> float:
        """These are the draws of `tools.benchmarks.generation`."""
        rng = np.random.default_rng(0)
        prompts = rng.integers(16, 128, size=requests, endpoint=True)
        answers = np.exp(rng.uniform(*np.log([8, 128]), size=requests)).round().astype(int)
        lengths = Lengths.of_chains(np.arange(requests), prompts - 1, answers, np.zeros(requests, bool))
        planner = self._planner("grpo", SMALL, {"rollout.max_new_tokens": 128}, 128, lengths)
        return answers.sum() / planner.timer(MAIN).generate(Grid(), 2**36)

    def _kernels(self) -> Iterator[Figure]:
        mixed = np.random.default_rng(0).integers(128, 2048, 16)
        ragged = Lengths.of_chains(np.arange(16), np.zeros(16, int), mixed, np.zeros(16, bool))
        batches = Lengths.uniform(1, 16, 2048, 256), ragged, Lengths.uniform(2, 1, 0, 8192)
        costs = {model: self._generator(model).timer(MAIN).costs["actor"] for model in (SMALL, LARGE)}
        for batch, (name, measured) in zip(batches, ATTENTION.items(), strict=True):
            pairs = Work(*packed_sizes(batch, [np.arange(len(batch))])[0]).pairs
            for (model, cost), ms in zip(costs.items(), measured, strict=True):
                per_layer = cost.update(Grid(), False)[0].per_pair / cost.model.config.num_layers
                yield Figure(f"Attention, {name}", model, "ms", ms, 1e3 * pairs * per_layer)
        large = costs[LARGE]
        per_logit = large.update(Grid(), False)[0].head_per_row / large.model.config.vocab_size
        yield Figure("Head: time", LARGE, "ms", HEAD_MS, 1e3 * 8192 * 131_072 * per_logit)
        # The model's vocabulary is 2% smaller than the benchmark's.
        yield Figure("Head: extra memory", LARGE, "GiB", HEAD_GIB, head_bytes(large.model, Pass(1, 8192, 8192)) / 2**30)


def _step_lengths(work: Workload) -> Lengths:
    """Those of the first step that was timed. Each word is a token."""
    rows = work.rows(2, ["word"])[work.prompts :]
    prompts = np.array([len(row["prompt"].split()) for row in rows])
    if work.job in ("ppo", "grpo"):
        answers = np.full((work.prompts, work.samples), work.new_tokens)
    else:
        answers = np.array([[len(text.split()) + 1 for key, text in row.items() if key != "prompt"] for row in rows])
    groups, places = np.divmod(np.arange(answers.size), answers.shape[1])
    is_bound = (places > 0) & (work.job in ("reward", "dpo"))
    lengths = Lengths.of_chains(groups, prompts[groups] - 1, answers.ravel(), is_bound)
    return replace(lengths, scored=np.ones_like(groups)) if work.job == "reward" else lengths


def main() -> None:
    print("| Figure | Model | Measured | The planner's estimate | Error | Fitted |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for each in Bench(Path(folder)).figures():
            digits = 0 if each.measured > 100 else 1 if each.measured > 20 else 2
            values = f"{each.measured:,g} {each.unit}", f"{each.estimated:,.{digits}f} {each.unit}"
            cells = each.name, each.model, *values, f"{round(100 * each.error):+}%", "yes" if each.is_fitted else ""
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
