"""Counts what one rank of a job does at several sizes: python -m tools.benchmarks.scale [--ranks 8 64 512]"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

from mpt.parallel.rendezvous import MOST_MESHED_RANKS
from tools.benchmarks.scale.job import simulate
from tools.benchmarks.scale.needs import excesses, total

COLUMNS = {
    "Opens": ("opens", 1),
    "Read, kB": ("read", 1e-3),
    "Written, kB": ("written", 1e-3),
    "Objects sent, kB": ("objects sent", 1e-3),
    "Objects received, kB": ("objects received", 1e-3),
    "Tensors sent, kB": ("tensors sent", 1e-3),
    "CPU, ms": ("seconds", 1e3),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 512], help="even numbers from 4 on")
    parser.add_argument("--jobs", nargs="+", default=["grpo", "sft"], choices=["grpo", "sft"])
    arguments = parser.parse_args()
    if any(size < 4 or size % 2 for size in arguments.ranks):
        parser.error("--ranks takes even numbers from 4 on.")
    with tempfile.TemporaryDirectory() as folder:
        found = simulate(Path(folder), arguments.jobs, arguments.ranks)
    print(f"Each cell is for {' / '.join(map(str, arguments.ranks))} ranks.")
    for job in arguments.jobs:
        for rank in ("first", "other"):
            runs = [found[job, size, rank] for size in arguments.ranks]
            sockets, groups = (" / ".join(str(total(run, name)) for run in runs) for name in ("sockets", "groups"))
            print(f"\n{job}, {rank} rank: {sockets} sockets, {groups} groups\n")
            print(f"| Phase | {' | '.join(COLUMNS)} |\n|{'---|' * (1 + len(COLUMNS))}")
            for phase in runs[0]:
                cells = [
                    " / ".join(f"{run[phase][name] * unit:z,.0f}" for run in runs) for name, unit in COLUMNS.values()
                ]
                print(f"| {phase} | {' | '.join(cells)} |")
    # Smaller jobs connect all ranks, and one of them copies the whole rollout log.
    compared = list(itertools.pairwise(sorted(size for size in arguments.ranks if size > MOST_MESHED_RANKS)))
    too_much = [
        f"The {rank} rank, {sentence}"
        for job, rank, sizes in itertools.product(arguments.jobs, ("first", "other"), compared)
        for sentence in excesses(job, found[job, sizes[0], rank], found[job, sizes[1], rank], *sizes)
    ]
    if too_much:
        sys.exit("\n".join(too_much))
    if compared:
        print("\nNo count of files, sockets or bytes grows faster than the job needs.")


if __name__ == "__main__":
    main()
