"""Tools for working on mpt. Run each as a module from the repository's root: `python -m tools.benchmarks.step`."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
