"""Compares a run's keys with those that its checkpoint was trained with."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from mpt.checkpoint.best import lower_is_better
from mpt.config.run import FREE_KEYS, RunConfig
from mpt.config.schema import schema_keys
from mpt.config.settings import comparable_settings, flat_settings

Settings = Mapping[str, Any]
_DIRECTION = "eval.lower_is_better"


def stored_settings(config: RunConfig) -> dict[str, Any]:
    """The keys as a manifest gives them back."""
    return json.loads(json.dumps(flat_settings(config)))


def binding_settings(config: RunConfig) -> dict[str, Any]:
    """The stored keys that a resume may not change."""
    return {key: value for key, value in stored_settings(config).items() if not _is_free(key)}


def is_from_first_release(state: Mapping[str, Any]) -> bool:
    """That release kept no record of code or of files, and chose the best evaluation by the kind of job."""
    return "code" not in state


def changed_settings(state: Mapping[str, Any], config: RunConfig) -> list[str]:
    """Each key that differs and is not free to, as "key=then (now value)". `state` is a manifest's."""
    saved = comparable_settings(state["settings"], config)
    now = stored_settings(config)
    changed = [key for key in now if key in saved and _differs(key, saved[key], now[key]) and not _is_free(key)]
    if _DIRECTION in changed and not _turns_direction(state, config):
        changed.remove(_DIRECTION)
    return [f"{key}={saved[key]} (now {now[key]})" for key in changed]


def newer_settings(saved: Settings, config: RunConfig) -> list[str]:
    """The keys that the checkpoint's release did not have, and that this run sets."""
    keys = schema_keys(type(config))
    now = stored_settings(config)
    added = [key for key in now if key in keys and key not in saved and not _is_free(key)]
    return [f"{key}={now[key]}" for key in added if now[key] != keys[key].default]


def saved_direction(saved: Settings, config: RunConfig) -> bool:
    """Whether lower was better when the checkpoint was written."""
    then = dataclasses.replace(config.eval, metric=saved["eval.metric"], lower_is_better=saved[_DIRECTION])
    return lower_is_better(then)


def _turns_direction(state: Mapping[str, Any], config: RunConfig) -> bool:
    """Whether the user turns the direction round. It does not count if only the first release's default was wrong."""
    before = saved_direction(state["settings"], config)
    now = lower_is_better(config.eval)
    by_name = dataclasses.replace(config.eval, lower_is_better=None)
    by_job = dataclasses.replace(by_name, metric=None)
    is_mended = is_from_first_release(state) and before == lower_is_better(by_job) and now == lower_is_better(by_name)
    return before != now and not is_mended


def _differs(key: str, saved: Any, now: Any) -> bool:
    """A mapping's order counts only among functions of one name, whose metrics are numbered in that order."""

    def by_name(specs: Mapping[str, Any]) -> list[str]:
        return sorted(specs, key=lambda spec: spec.rpartition(":")[2])

    return saved != now or (key.endswith(".function") and isinstance(now, Mapping) and by_name(saved) != by_name(now))


def _is_free(key: str) -> bool:
    return any(key == free or key.startswith(f"{free}.") for free in FREE_KEYS)
