"""Counts the padding, the imbalance between DP ranks and the pipeline bubble of the micro-batch schedule.

    python -m tools.benchmarks.schedule_balance

Nothing is run or timed. The answers' lengths are log-normal, and the costs are the FLOPs of Llama-3.1-8B.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpt.data.schedule import Flops, Lengths, Limits, Schedule
from mpt.models.scoring import ROW_MULTIPLE

LLAMA_8B = Flops(per_row=13_958_643_712, per_scored_row=1_050_673_152, per_pair=524_288)
PROMPT = 512
MEDIAN_ANSWER = 4096
LONGEST_ANSWER = 32768
GROUP_SIZE = 8


class Balance(NamedTuple):
    rows: float
    """The rows computed, over those that the micro-batches' samples need."""
    imbalance: float
    """The slowest rank's FLOPs, over the mean."""
    bubble: float
    """The share of its own update in which a stage waits, averaged over the ranks."""
    update: float
    """The slowest rank's update, over a perfect split with no padding, no bubble and no repeated prompt."""


def long_tailed(samples: int, seed: int, sigma: float = 1.0) -> Lengths:
    answers = np.random.default_rng(seed).lognormal(np.log(MEDIAN_ANSWER), sigma, samples)
    own = answers.clip(1, LONGEST_ANSWER).astype(np.int64)
    groups = np.arange(samples) // GROUP_SIZE
    return Lengths.of_chains(groups, np.full(samples, PROMPT - 1), own, np.zeros(samples, bool))


def packed_flops(lengths: Lengths) -> float:
    """The FLOPs of a forward pass over these samples as one micro-batch."""
    prompts = lengths.shared[np.diff(lengths.groups, prepend=-1) != 0]
    pairs = (prompts * (prompts + 1) / 2).sum() + (lengths.own * (lengths.shared + (lengths.own + 1) / 2)).sum()
    head = float(lengths.scored.sum()) * LLAMA_8B.per_scored_row
    return float(lengths.total) * LLAMA_8B.per_row + head + pairs * LLAMA_8B.per_pair


def one_f_one_b_length(costs: Sequence[float], stages: int) -> float:
    """Simulates 1F1B on equal stages. A cost is what a micro-batch takes on one stage, two thirds of it going back."""
    count = len(costs)
    programs = []
    for stage in range(stages):
        warmup = min(stages - stage, count)
        program = [("forward", index) for index in range(warmup)]
        for index in range(count):
            program.append(("backward", index))
            if index + warmup < count:
                program.append(("forward", index + warmup))
        programs.append(program)
    clocks = [0.0] * stages
    finished: dict[tuple[str, int, int], float] = {}
    while any(programs):
        for stage, program in enumerate(programs):
            while program:
                direction, index = program[0]
                sender = stage - 1 if direction == "forward" else stage + 1
                arrival = finished.get((direction, index, sender)) if 0 <= sender < stages else 0.0
                if arrival is None:
                    break
                clocks[stage] = max(clocks[stage], arrival) + costs[index] * (1 if direction == "forward" else 2) / 3
                finished[direction, index, stage] = clocks[stage]
                program.pop(0)
    return max(clocks)


def balance(whole: Lengths, ranks: Sequence[Sequence[tuple[Lengths, int]]], stages: int) -> Balance:
    """`ranks` has each rank's micro-batches in order: their samples, and their rows with padding."""
    costs = [
        [packed_flops(each) + (rows - each.total) * float(LLAMA_8B.per_row) for each, rows in own] for own in ranks
    ]
    useful = np.array([sum(packed_flops(each) for each, _ in own) for own in ranks])
    updates = np.array([one_f_one_b_length(own, stages) for own in costs])
    return Balance(
        rows=sum(rows for own in ranks for _, rows in own) / sum(each.total for own in ranks for each, _ in own),
        imbalance=useful.max() / useful.mean(),
        bubble=1 - np.mean(np.array([sum(own) for own in costs]) / updates),
        update=updates.max() / (packed_flops(whole) / len(ranks)),
    )


def measure(lengths: Lengths, ranks: int, stages: int, microbatch_tokens: int) -> Balance:
    schedule = Schedule.plan(lengths, ranks, LLAMA_8B, Limits(microbatch_tokens, least_count=stages))

    def padded(indices: np.ndarray) -> tuple[Lengths, int]:
        rows = max(1, lengths[indices].total)
        return lengths[indices], rows + -rows % ROW_MULTIPLE

    return balance(lengths, [list(map(padded, schedule.microbatches(rank))) for rank in range(ranks)], stages)


def main() -> None:
    print("DP 64 x PP 4\nsamples  microbatch_tokens  rows  imbalance  bubble  update")
    for samples in (512, 2048, 8192):
        for tokens in (4096, 16384):
            found = measure(long_tailed(samples, seed=0), 64, 4, tokens)
            figures = f"{found.rows:5.3f} {found.imbalance:10.3f} {found.bubble:7.0%} {found.update:7.2f}"
            print(f"{samples:7} {tokens:18} {figures}")


if __name__ == "__main__":
    main()
