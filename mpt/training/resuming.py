"""Finds the checkpoint that a run carries on from."""

import contextlib
import math
from pathlib import Path

from mpt.errors import UsageError, require
from mpt.parallel.axis import Axis
from mpt.training.checkpoint import Checkpoint, DamagedCheckpoint
from mpt.training.console import Console
from mpt.training.files import publish
from mpt.training.output import Output


def newest_intact(output: Output, job: Axis, console: Console) -> Checkpoint | None:
    """None if the run never saved. Damaged checkpoints that are newer get another name, so that none counts as kept."""
    damaged: dict[Path, str] = {}
    for folder in job.broadcast_object(_newest_first(output) if job.is_first else []):
        try:
            checkpoint = open_checked(folder, job)
        except DamagedCheckpoint as damage:
            damaged[folder] = str(damage)
            continue
        # Only now: with nothing intact, the next start must find the damage again, and not an empty folder.
        for each, reason in damaged.items() if job.is_first else ():
            publish(aside := each.with_name(f"damaged_{each.name}"), each)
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
    if isinstance(opened := job.broadcast_object(opened), UsageError):
        raise opened
    assert opened
    opened.check_files(job)
    return opened


def _newest_first(output: Output) -> list[Path]:
    steps: dict[Path, float] = {folder: int(folder.name.rpartition("_")[2]) for folder in output.saved()}
    if output.best.exists():
        steps[output.best] = math.inf
        with contextlib.suppress(UsageError):
            steps[output.best] = Checkpoint(output.best).step
    return sorted(steps, key=steps.__getitem__, reverse=True)
