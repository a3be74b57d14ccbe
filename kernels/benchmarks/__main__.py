"""Times each kernel beside its peers: python kernels/benchmarks [names] [--toy] [--out DIR]"""

import argparse
import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import report
import torch
from harness import Result, Roofline, Settings, failure, measure_roofline, run_case


def main() -> int:
    known = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
    parser = argparse.ArgumentParser(
        prog="python kernels/benchmarks", description="Times each kernel beside its peers."
    )
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to check that everything runs")
    parser.add_argument(
        "--compiled",
        action=argparse.BooleanOptionalAction,
        help="include the peers that need torch.compile (default: yes, except with --toy)",
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="write results.json and results.png here")
    args = parser.parse_args()
    if unknown := set(args.names) - set(known):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}: choose from {', '.join(known)}")

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler that measures CPU memory logs every start and stop.
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    settings = Settings(device, args.toy, not args.toy if args.compiled is None else args.compiled)
    roofline = measure_roofline(settings)
    print(report.describe(settings, roofline))
    results: list[Result] = []
    for name in args.names or known:
        for result in _run_file(name, settings, roofline):
            if not results or results[-1].case != result.case:
                print(f"\n{result.case}\n{report.COLUMNS}")
            print(report.table_row(result), flush=True)
            results.append(result)
    if args.out:
        report.save(args.out, settings, roofline, results)
    return int(any(result.status == "failed" for result in results))


def _run_file(name: str, settings: Settings, roofline: Roofline) -> Iterator[Result]:
    torch.manual_seed(0)
    try:
        for case in importlib.import_module(f"bench_{name}").cases(settings):
            yield from run_case(case, settings, roofline)
    except Exception as error:
        yield failure(name, "set-up", error)


if __name__ == "__main__":
    sys.exit(main())
