"""Finds the checkpoint that a run carries on from."""

import contextlib
import math
from pathlib import Path

from mpt.checkpoint.best import lower_is_better
from mpt.checkpoint.folders import is_checkpoint
from mpt.checkpoint.output import Output
from mpt.checkpoint.reading import Checkpoint, DamagedCheckpoint
from mpt.checkpoint.same_run import newer_settings, saved_direction
from mpt.config.run import RunConfig
from mpt.errors import UsageError, require
from mpt.files.ownership import free_name
from mpt.parallel.axis import Axis
from mpt.reporting.console import Console


def newest_intact(output: Output, job: Axis, console: Console) -> Checkpoint | None:
    """None if the run never saved. Damaged checkpoints that are newer get another name, so that none counts as kept."""
    damaged: dict[Path, str] = {}
    for folder in job.broadcast_object(_newest_first(output) if job.is_first else []):
        try:
            checkpoint = open_checked(folder, job)
        except DamagedCheckpoint as damage:
            damaged[folder] = str(damage)
            continue
        # They are renamed only now. With nothing intact, the next start must find the damage, not an empty folder.
        if job.is_first:
            for each, reason in damaged.items():
                aside = each.rename(free_name(each.with_name(f"damaged_{each.name}")))
                console.say(f"Warning: {reason} That checkpoint is now {aside}; falling back to {folder.name}.")
        return checkpoint
    advice = "Restore one from a copy, or choose another output."
    require(not damaged, f"{output.folder} has no intact checkpoint. {' '.join(damaged.values())} {advice}")
    return None


def open_checked(folder: str | Path, job: Axis) -> Checkpoint:
    """All ranks get the same checkpoint, with its files verified, or the same error."""
    opened: Checkpoint | UsageError | None = None
    if job.is_first:
        try:
            opened = Checkpoint(folder)
        except UsageError as error:
            opened = error
    opened = job.broadcast_object(opened)
    if isinstance(opened, UsageError):
        raise opened
    assert opened
    opened.check_files(job)
    opened.share_headers(job)
    return opened


def resume_notices(checkpoint: Checkpoint, config: RunConfig) -> list[str]:
    """Warnings about keys that are new, or mean something else, since the release that wrote the checkpoint."""
    saved = checkpoint.state["settings"]
    notices = []
    if newer := newer_settings(saved, config):
        notices.append(f"Warning: the steps so far were trained without {', '.join(newer)}.")
    is_lower_better = lower_is_better(config.eval)
    if checkpoint.state["best"] is not None and saved_direction(saved, config) != is_lower_better:
        wanted, kept = ("lowest", "highest") if is_lower_better else ("highest", "lowest")
        notices.append(
            f"Warning: an earlier mpt took the {kept} {config.eval.metric} for best_checkpoint. From now on the "
            f"{wanted} is the best. eval.jsonl has the value of each earlier step."
        )
    return notices


def _newest_first(output: Output) -> list[Path]:
    steps: dict[Path, float] = {folder: int(folder.name.rpartition("_")[2]) for folder in output.saved()}
    if is_checkpoint(output.best):
        steps[output.best] = math.inf
        with contextlib.suppress(UsageError):
            steps[output.best] = Checkpoint(output.best).step
    return sorted(steps, key=steps.__getitem__, reverse=True)
