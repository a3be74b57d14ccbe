"""The README.md of an export. It may be published, so it takes only listed keys and numbers from the run."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mpt.checkpoint.manifest import Manifest
from mpt.data.hub_files import read_json
from mpt.data.readers import hub_dataset
from mpt.files.ownership import Receipt, is_unchanged
from mpt.reporting.logs import read_log
from mpt.version import installed_version

CARD = "README.md"
_SHOWN_KEYS = (
    *("train.batch_size", "train.precision", "train.seed", "optim.lr", "optim.schedule", "lora.rank", "lora.alpha"),
    *("rollout.prompts_per_step", "rollout.samples_per_prompt", "rollout.max_new_tokens", "rollout.temperature"),
    *("algorithm.loss", "algorithm.advantage", "algorithm.kl_coef", "algorithm.beta"),
)
_TRAINING_METRICS = ("reward/mean", "kl/ref", "distill/kl", "rollout/length", "train/loss", "train/accuracy")
_PLAIN_WORD = re.compile(r"\w+")
# The name of a source or of a logged metric can come from the data, and can be a path.
_METRIC_NAME = re.compile(r"(eval|test)(/(?!source/|metric/)[\w@. -]{1,60}){1,3}")


def write_model_card(checkpoint: Path, staged: Path, target: Path) -> None:
    """Adds the card to the export in `staged`, unless its `target` has a README of the user's."""
    recorded = Receipt.read(target).files.get(CARD)
    if not os.path.lexists(target / CARD) or (recorded and is_unchanged(target, CARD, recorded)):
        (staged / CARD).write_text(_card(Manifest(checkpoint), read_json(str(staged), "config.json")), "utf-8")


def hub_model(name: object) -> str | None:
    """`name`, if it is known to be a model of the hub. A folder can have a name of the same form."""
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(name, str) or os.path.exists(name):
        return None
    try:
        return name if isinstance(try_to_load_from_cache(name, "config.json"), str) else None
    except ValueError:  # It is not a hub id.
        return None


def _card(checkpoint: Manifest, config: Mapping[str, Any]) -> str:
    from huggingface_hub import ModelCardData

    settings = checkpoint.state.get("settings", {})
    job = checkpoint.state.get("kind", "RunConfig").removesuffix("Config")
    is_classifier = config["architectures"][0].endswith("Classification")
    is_random = settings.get("model.random_init")
    base = None if is_random else hub_model(settings.get("model.path"))
    sources = list(_texts(settings.get("data.train")))
    # Pretraining reads only local tokens, whose prefix can look like a hub id.
    datasets = [] if job == "Pretrain" else list(filter(None, map(hub_dataset, sources)))
    metadata = ModelCardData(
        base_model=base,
        datasets=list(dict.fromkeys(datasets)) or None,
        library_name="transformers",
        pipeline_tag="text-classification" if is_classifier else "text-generation",
        tags=["mpt-toolkit", job.lower()],
    )
    data = [f"`{name}`" for name in dict.fromkeys(datasets)]
    if len(datasets) < len(sources) or not sources:
        data.append("local data")
    start = "random weights" if is_random else f"`{base}`" if base else "a local model"
    lines = [
        f"---\n{metadata.to_yaml()}\n---\n",
        f"# {config['model_type']}, trained with {job}\n",
        f"Exported with mpt {installed_version()}.\n",
        *_table("Training", {"Base model": start, "Job": job, "Steps": checkpoint.step, "Data": ", ".join(data)}),
        *_table("Setting", _shown_settings(settings)),
        *_table(f"Metric at step {checkpoint.step}", _final_metrics(checkpoint)),
    ]
    return "\n".join(lines)


def _shown_settings(settings: Mapping[str, Any]) -> dict[str, object]:
    """Text that is more than a word names the user's files or variables."""
    values = {key: settings.get(key) for key in _SHOWN_KEYS}
    return {
        f"`{key}`": value
        for key, value in values.items()
        if isinstance(value, int | float) or (isinstance(value, str) and _PLAIN_WORD.fullmatch(value))
    }


def _final_metrics(checkpoint: Manifest) -> dict[str, object]:
    """The step's row in the log of the run, if the checkpoint is still in the run's folder."""
    log = checkpoint.folder.absolute().parent.parent / "metrics.jsonl"
    rows = read_log(log) if checkpoint.folder.absolute().parent.name == "checkpoints" else []
    row = next((row for row in rows if row["step"] == checkpoint.step), {})
    shown = [name for name in row if name in _TRAINING_METRICS or _METRIC_NAME.fullmatch(name)]
    return {f"`{name}`": f"{row[name]:.4g}" for name in shown if isinstance(row[name], int | float)}


def _table(title: str, values: Mapping[str, object]) -> list[str]:
    rows = [f"| {name} | {value} |" for name, value in values.items()]
    return [f"| {title} | Value |", "|---|---|", *rows, ""] if rows else []


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
