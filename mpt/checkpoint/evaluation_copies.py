"""The newest results of `mpt eval` also lie in `output` itself, under the names that a run gives its own."""

import contextlib
import os
import shutil

from mpt.checkpoint.output import Output
from mpt.errors import UsageError
from mpt.files.atomic import staging, sync
from mpt.files.lock import locked
from mpt.files.numbered import numbered


def copy_results(evaluation: Output, output: Output) -> str | None:
    """Replaces the copies of an earlier evaluation. If it may not, it changes nothing and returns the reason."""
    if _holds_run(output):
        return "that folder holds a training run with its own evaluations"
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(locked(output.folder, output.folder))
        except UsageError:
            return "another job is writing there"
        earlier = output.evaluation_files()
        owned = output.ledger.owned(earlier)
        foreign = [path for path in earlier if path not in owned]
        if os.path.lexists(output.eval_samples) and not output.eval_samples.is_dir():
            foreign.append(output.eval_samples)
        if foreign:
            return f"that would replace {foreign[0]}, which is not as mpt wrote it"
        # The row goes first and comes back last, so it never lies beside another evaluation's samples.
        for path in owned:
            path.unlink()
        samples = [path for _, path in numbered(evaluation.eval_samples, "step_", ".jsonl")]
        for source in (*samples, evaluation.evaluations):
            target = output.folder / source.relative_to(evaluation.folder)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(source, staging(target))
            sync(staging(target))
            output.ledger.publish(target)
    return None


def _holds_run(output: Output) -> bool:
    return output.metrics.exists() or output.checkpoints.exists() or output.ledger.has_written(output.settings)
