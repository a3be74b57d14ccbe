"""What a report reads of a run: its curves, its phases and its keys. The run may be old, or still under way."""

import contextlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mpt.config.environment_text import map_text
from mpt.config.yaml_files import read_yaml
from mpt.credentials import HIDDEN, hide_credentials, names_a_credential
from mpt.errors import UsageError, require

Curve = dict[int, float]
"""A metric's values by step, in the order of the steps."""

RESULTS = ("reward/mean", "distill/kl", "train/loss", "train/accuracy")
EVALUATION_RESULTS = ("/reward", "/distill/kl", "/loss", "/accuracy")
REWARD_TERMS = ("reward/function/", "reward/logged/")
HEALTH = (
    *("rollout/length", "rollout/cut_share", "actor/entropy", "reward/zero_signal_share", "kl/ref"),
    *("actor/clip_fraction", "critic/loss", "actor/grad_norm", "train/grad_norm", "perf/tokens_per_second"),
)


class MainMetrics(NamedTuple):
    """The names of the metrics that say most about a run. None is in two of the lists."""

    results: list[str]
    terms: list[str]
    """The terms of the reward, in training and in evaluations, and what reward functions have logged."""
    health: list[str]

    @staticmethod
    def among(names: Sequence[str]) -> "MainMetrics":
        # There can be dozens of sources, which would crowd out everything else.
        evaluated = [name for name in names if name.startswith("eval/") and "/source/" not in name]
        terms = [name for name in names if name.startswith(REWARD_TERMS)]
        terms += [name for name in evaluated if "/reward/" in name]
        results = [name for name in evaluated if name.endswith(EVALUATION_RESULTS) and name not in terms]
        results += [name for name in RESULTS if name in names]
        return MainMetrics(results, terms, [name for name in HEALTH if name in names])


@dataclass
class RunRecord:
    output: Path
    """The folder that the user named."""
    folder: Path
    """The folder with the logs. Each result of `mpt eval` has its own, inside `output`."""
    label: str
    curves: dict[str, Curve]

    def phases(self) -> dict[str, list[float]]:
        """For each phase, its seconds in every step. They add up to `time/step`."""
        steps = self.curves.get("time/step", {})
        phases = {}
        for name, curve in self.curves.items():
            section, _, phase = name.rpartition("/")
            if section == "time" and phase not in ("step", "eval"):
                phases[phase] = [curve.get(step, 0.0) for step in steps]
        return phases

    def settings(self) -> dict[str, Any] | None:
        """The keys without their credentials, or None if config.yaml cannot be read."""
        try:
            tree = read_yaml((self.folder / "config.yaml").read_bytes(), "config.yaml")
        except (OSError, UsageError):
            return None
        if not isinstance(tree, dict):
            return None
        flat: dict[str, Any] = {}
        for section, keys in tree.items():
            named = {f"{section}.{name}": keys[name] for name in keys} if isinstance(keys, dict) else {section: keys}
            flat |= {str(key): _without_credentials(value, str(key)) for key, value in named.items()}
        return flat


def read_runs(folders: Sequence[Path]) -> list[RunRecord]:
    """Each result of `mpt eval` in a folder counts as a run of its own. A folder that is named twice counts once."""
    distinct = list({folder.resolve(): folder for folder in folders}.values())
    runs = []
    for output in distinct:
        label = _label(output, distinct)
        evaluations = sorted(log.parent for log in output.glob("evaluations/step_*/eval.jsonl"))
        # Without a training run beside them, eval.jsonl only repeats the newest of these evaluations.
        if not evaluations or (output / "metrics.jsonl").exists():
            runs.append(RunRecord(output, output, label, _read_curves(output)))
        runs += [RunRecord(output, each, f"{label}/{each.name}", _read_curves(each)) for each in evaluations]
    return runs


def metric_names(runs: Iterable[RunRecord]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.curves))


def complete_lines(path: Path) -> Iterator[bytes]:
    """A live run may be in the middle of a line, or may have deleted the file."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError), path.open("rb") as file:
        yield from (line for line in file if line.endswith(b"\n"))


def json_rows(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Users may add lines of their own to a log."""
    for line in lines:
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(row, dict):
            yield row


def is_finite_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _label(folder: Path, folders: Sequence[Path]) -> str:
    """The folder's name, or its whole path if another run's folder has that name too."""
    name = folder.resolve().name
    namesakes = [other for other in folders if other.resolve().name == name]
    return str(folder) if len(namesakes) > 1 else name


def _read_curves(folder: Path) -> dict[str, Curve]:
    curves: dict[str, Curve] = {}
    # Only eval.jsonl has the evaluation at step 0, and `mpt eval` writes no other log.
    for log in ("metrics.jsonl", "eval.jsonl"):
        for row in json_rows(complete_lines(folder / log)):
            step = row.pop("step", None)
            for name, value in row.items():
                if isinstance(step, int) and isinstance(value, int | float):
                    curves.setdefault(name, {})[step] = float(value)
    require(curves, f"{folder} has no metrics.jsonl or eval.jsonl with a step in it. Name a run's output folder.")
    return {name: dict(sorted(curve.items())) for name, curve in curves.items()}


def _without_credentials(value: Any, name: str, is_entry: bool = False) -> Any:
    """A credential may have been typed out, and version 0.1 stored the values of environment variables."""
    # Among mpt's own keys and the weights of reward functions, a number is never a credential.
    may_be_secret = isinstance(value, str | list | Mapping) or (is_entry and name.isidentifier())
    if may_be_secret and names_a_credential(name.rpartition(".")[2]):
        return HIDDEN
    if isinstance(value, Mapping):
        return {hide_credentials(str(key)): _without_credentials(value[key], str(key), True) for key in value}
    if isinstance(value, list):
        return [_without_credentials(item, name) for item in value]
    return map_text(value, hide_credentials)
