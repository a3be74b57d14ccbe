"""Works out the job, the keys and the model that the arguments of `mpt eval` mean. It loads no torch."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from mpt.checkpoint.locating import CHECKPOINTS, SETTINGS, find_saved_role, is_run
from mpt.checkpoint.manifest import Manifest
from mpt.cli.jobs import JOBS, JobKind, job_of_recipe
from mpt.cli.keyed import read_settings
from mpt.config.rl import RLConfig
from mpt.config.run import RunConfig
from mpt.config.supervised import DPOConfig
from mpt.errors import UsageError, require, require_choice

# These say how a file's own model starts, and do not apply to a model that is named in its place.
_NO_START = ("model.random_init=false", "lora.path=null", "lora.rank=0", "lora.alpha=null", "lora.targets=null")
# A model lies at most this deep in its run, as in checkpoints/checkpoint_N/actor.
_MOST_FOLDERS_UP = 3


class Evaluation(NamedTuple):
    kind: JobKind
    config: RunConfig
    trained_reference: str | None = None
    """The fingerprint that the reference must have, if it was taken from a checkpoint's keys."""


def read_evaluation(words: list[str], job: str | None) -> Evaluation:
    words = _with_keys_of_run(words)
    source = words[:1] if words and ("=" not in words[0] or os.path.isfile(words[0])) else []
    overrides = words[len(source) :]
    names_model = any(word.startswith("model.path=") for word in overrides)
    words = [*source, *(_NO_START if names_model else ()), *overrides]
    job = job or job_of_source(source) or _job_of_keys(words)
    require_choice("--job", job, tuple(JOBS))
    kind = JOBS[job]
    config = read_settings(words, kind.schema)
    if config.train.init_from and not names_model:
        return read_evaluation([*words, f"model.path={config.train.init_from}"], job)
    require(config.model.path, "Set model.path to the model to evaluate, or name a run's folder.")
    require(config.data.eval or getattr(config.data, "split", None), "Set data.eval to the data to evaluate on.")
    if isinstance(config, DPOConfig) and names_model and not config.reference.path:
        return Evaluation(kind, config, _set_reference(config, source))
    return Evaluation(kind, config)


def _with_keys_of_run(words: list[str]) -> list[str]:
    """A run's folder, or a model in it, stands for the run's config.yaml with that model."""
    if not (words and os.path.isdir(os.path.expanduser(words[0]))):
        return words
    model = Path(os.path.abspath(os.path.expanduser(words[0])))
    folders = [model, *model.parents[:_MOST_FOLDERS_UP]]
    run = next((folder for folder in folders if is_run(folder) and (folder / SETTINGS).is_file()), None)
    if run is None:
        raise UsageError(f"{words[0]} is no run, and lies in none. Name it as model.path, after a file or keys.")
    return [str(run / SETTINGS), f"model.path={model}", f"output={run}", *words[1:]]


def job_of_source(source: list[str]) -> str | None:
    """The job of a recipe, or of a run's config.yaml. `source` is empty, or has the name of one."""
    if not source:
        return None
    file = Path(source[0]).expanduser()
    is_of_run = file.name == SETTINGS and (file.parent / CHECKPOINTS).is_dir()
    return _job_of_model(str(file.parent)) if is_of_run else job_of_recipe(source[0])


def _job_of_keys(words: list[str]) -> str:
    configs: dict[str, RunConfig] = {}
    errors = []
    for name, kind in JOBS.items():
        try:
            configs[name] = read_settings(words, kind.schema)
        except UsageError as error:
            errors.append(error)
    if not configs:
        # The job that knows all of the keys has the error that matters.
        raise next((error for error in errors if not str(error).startswith("Unknown key")), errors[0])
    sampled = [name for name, config in configs.items() if isinstance(config, RLConfig)]
    if len(sampled) == len(configs) or len(configs) == 1:
        # PPO and GRPO evaluate alike.
        return "grpo" if "grpo" in configs else next(iter(configs))
    config = next(iter(configs.values()))
    for job in (_job_of_model(config.model.path), _job_of_model(config.output)):
        if job in configs and job not in sampled:
            return job
    return _job_of_data(configs)


def _job_of_data(configs: dict[str, RunConfig]) -> str:
    """Keys that fit several supervised jobs are told apart by the first row to evaluate on, and by the model."""
    from mpt.data.readers import stream_tables
    from mpt.data.table import Renames

    config: Any = configs.get("sft") or configs.get("dpo") or next(iter(configs.values()))
    sets = [source for key, source in config.data.sources().items() if key != "data.train"]
    require(sets, "Set data.eval to the data to evaluate on.")
    if "pretrain" in configs and _is_corpus(sets[0]):
        return "pretrain"
    columns = Renames(config.data.columns).apply(next(stream_tables(sets[0], 1))).columns
    if "chosen" not in columns:
        require(
            "sft" in configs and (columns.keys() != {"prompt"}),
            "data.eval has prompts without answers. Set reward.function or reward.model to score what is sampled.",
        )
        return "sft"
    return "reward" if _is_classifier(config.model.path) else "dpo"


def _is_corpus(source: Any) -> bool:
    names = source if isinstance(source, list | dict) else [source]
    paths = (os.path.expanduser(name) for name in names if isinstance(name, str))
    return any(os.path.isdir(path) or Path(path).with_suffix(".idx").is_file() for path in paths)


def _is_classifier(path: str | None) -> bool:
    from mpt.data.hub_files import read_json

    fields = [read_json(path, name, required=False) for name in ("config.json", "adapter_config.json") if path]
    return any(word in json.dumps(fields) for word in ("ForSequenceClassification", "SEQ_CLS"))


def _manifest_of(path: str | None) -> Manifest | None:
    saved = find_saved_role(path) if path else None
    return Manifest(saved.folder) if saved else None


def _job_of_model(path: str | None) -> str | None:
    manifest = _manifest_of(path)
    kind = manifest.state.get("kind") if manifest else None
    return next((name for name, job in JOBS.items() if job.schema.__name__ == kind), None)


def _set_reference(config: DPOConfig, source: list[str]) -> str | None:
    """DPO compares a model with the one that its run started from. Returns that one's fingerprint, if it is known."""
    start: dict[str, Any] = {}
    fingerprint = None
    manifest = _manifest_of(config.model.path)
    if manifest and manifest.state.get("kind") == DPOConfig.__name__:
        start = manifest.state["settings"]
        fingerprint = manifest.state["job"].get("reference")
    with contextlib.suppress(UsageError):
        # A file has its paths as they were written, where a manifest hides what came from the environment.
        in_file = read_settings(source, DPOConfig)
        if in_file.model.path and not start.get("reference.path"):
            model = in_file.model
            start = {"model.path": model.path, "model.random_init": model.random_init, "lora.path": in_file.lora.path}
    path = start.get("reference.path") or start.get("lora.path") or start.get("model.path")
    require(
        path and (start.get("reference.path") or not start.get("model.random_init")),
        "DPO's metrics compare a model with a reference. Set reference.path to the model that training started from.",
    )
    config.reference.path = path
    return fingerprint
