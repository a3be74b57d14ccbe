"""How long a run is, whether `train.steps` or `train.epochs` says so."""

import math
from fractions import Fraction
from typing import NamedTuple

from mpt.config.parallel import OptimConfig, RunLength
from mpt.config.run import TrainConfig


class DataProgress(NamedTuple):
    """How far the finished steps have come in the training data."""

    epoch_rows: int
    batch_rows: int
    position: int = 0
    """It counts rows that were trained on, and those that were dropped or passed over."""
    solved_rows: int = 0
    """How many of an epoch's rows are now passed over."""

    @property
    def is_exhausted(self) -> bool:
        return self.solved_rows == self.epoch_rows

    def pace(self, step: int) -> Fraction:
        """How far a later step is likely to move the position: a batch, or more if rows are dropped or passed over."""
        so_far = Fraction(self.position, max(1, step))
        return max(so_far, Fraction(self.batch_rows * self.epoch_rows, max(1, self.epoch_rows - self.solved_rows)))


def run_length(train: TrainConfig, progress: DataProgress, step: int = 0) -> RunLength:
    """`step` steps have finished. With epochs, the last step is the first that brings the position to their end."""
    planned = last = train.steps
    if train.epochs is not None:
        # In floats, 0.1 epochs of 30 rows are a little more than 3 rows.
        rows = Fraction(str(train.epochs)) * progress.epoch_rows
        planned = math.ceil(rows / progress.batch_rows)
        last = step + max(0, math.ceil((rows - progress.position) / progress.pace(step)))
    return RunLength(planned, min(step, last) if progress.is_exhausted else last)


def changed_rate_notice(optim: OptimConfig, before: RunLength, now: RunLength, step: int) -> str | None:
    """A warning if the run's new length changes the learning rate of the steps after `step`."""
    follows_length = optim.warmup_ratio or (optim.schedule != "constant" and optim.decay_steps is None)
    if not follows_length or before == now or now.last <= step:
        return None
    old, new = (optim.lr * optim.rate_factor(step + 1, length) for length in (before, now))
    return (
        f"Warning: the run now ends at step {now.last}, not {before.last}, and the learning rate follows its length. "
        f"Step {step + 1} has the rate {new:.3g}, where the old schedule had {old:.3g}."
    )
