"""The one training loop: step, evaluate, log, save. A job supplies its steps and its evaluation."""

import contextlib
import math
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Generic, TypeVar

from mpt.errors import require
from mpt.parallel.layout import Layout
from mpt.training.checkpoint import Checkpoint, write_checkpoint
from mpt.training.config import RunConfig
from mpt.training.console import Console
from mpt.training.export import export_checkpoint
from mpt.training.learner import Learner
from mpt.training.loader import ModelLoader
from mpt.training.metrics import Metrics, Stopwatch
from mpt.training.output import Output
from mpt.training.runtime import peak_memory_gib
from mpt.training.settings import checked_copy, flat_settings

Config = TypeVar("Config", bound=RunConfig)


class Trainer(ABC, Generic[Config]):
    """Every rank builds one and makes the same calls."""

    def __init__(self, config: Config, layout: Layout | None = None) -> None:
        self.config = config = checked_copy(config)
        self.layout = layout or self._create_layout()
        self.loader = ModelLoader(config, self.layout)
        self.console, self.stopwatch = Console(self.layout.job.is_first), Stopwatch(self.layout.device)
        self.learners: list[Learner] = []
        """The first is the one that is exported."""
        self.step = 0
        """Steps completed."""
        self.best: float | None = None
        self.output: Output | None = None
        """Set while `train` runs."""

    @abstractmethod
    def train_step(self) -> Metrics:
        """Runs step `self.step + 1` and counts it."""

    @abstractmethod
    def evaluate(self) -> Metrics:
        """Empty if there is nothing to evaluate on. The first metric decides the best checkpoint by default."""

    @abstractmethod
    def job_state(self) -> dict[str, Any]:
        """What a checkpoint holds besides the models and their optimizers, as JSON."""

    @abstractmethod
    def restore_job(self, state: dict[str, Any], is_resume: bool) -> None: ...

    def rank_state(self) -> Any:
        """What only this rank knows and a resumed run needs, as JSON; or None."""

    def restore_ranks(self, checkpoint: Checkpoint) -> None:
        """On a resume, after `restore_job`: takes up `checkpoint.rank_states()`."""

    def close(self) -> None:
        """Frees what the job holds besides its models."""

    def _create_layout(self) -> Layout:
        return Layout.create(self.config.parallel)

    def train(self) -> list[Metrics]:
        """Resumes `output` if it has a checkpoint, and runs to `train.steps`. Returns the rows of the steps it ran."""
        config, job, rows = self.config, self.layout.job, []
        self.output = output = Output(config)
        try:
            with output.claim() if job.is_first else contextlib.nullcontext():
                self._start(output)
                while self.step < config.train.steps:
                    rows.append(self._logged_step(output))
                if job.is_first:
                    export_checkpoint(output.checkpoint(self.step), output.export)
                    self.console.say(f"The model is in {output.export}")
                job.barrier()
        finally:
            self.output = None
        return rows

    def save_checkpoint(self, folder: str | Path) -> None:
        own = {learner.name: learner.state() for learner in self.learners} if self.layout.world.is_first else {}
        optimizers = {name: state for share in self.layout.job.gather_objects(own) for name, state in share.items()}
        settings = flat_settings(self.config)
        state = {"settings": settings, "optimizers": optimizers, "best": self.best, "job": self.job_state()}
        tensors = {group: shards for learner in self.learners for group, shards in learner.tensors().items()}
        write_checkpoint(Path(folder), self.step, state, self.rank_state(), tensors, self.loader.describe, self.layout)

    def load_checkpoint(self, folder: str | Path, is_resume: bool = False) -> None:
        """From any layout. With `is_resume` the data must be the same, and the best evaluation is remembered."""
        checkpoint = Checkpoint(folder)
        checkpoint.check_files()
        self.restore_job(checkpoint.state["job"], is_resume)
        if is_resume:
            self.restore_ranks(checkpoint)
        for learner in self.learners:
            learner.restore(checkpoint)
        self.step, self.best = checkpoint.step, checkpoint.state["best"] if is_resume else None

    def _start(self, output: Output) -> None:
        train, job = self.config.train, self.layout.job
        newest = job.broadcast_object(_newest_checkpoint(output) if job.is_first else None)
        if newest and newest.step > self.step:
            require(not self.step, f"{output.folder} holds a run that is further along. Choose another output.")
            require(newest.step <= train.steps, f"{newest.folder} is past train.steps={train.steps}. Raise that key.")
            self.console.say(f"Resuming from {newest.folder}")
            self.load_checkpoint(newest.folder, is_resume=True)
        elif train.init_from and not self.step:
            self.load_checkpoint(train.init_from)
        require(newest or self.step < train.steps, f"The run starts after step {self.step}: raise train.steps.")
        if job.is_first:
            output.start_from(self.step, is_resume=newest is not None)
        if newest:
            # The job may have died between this step's best checkpoint and its numbered one.
            self._save(output, is_best=False)
        elif evaluation := self._logged_evaluation(output):
            self._deciding_value(evaluation)

    def _logged_step(self, output: Output) -> Metrics:
        metrics = self.train_step()
        self.console.step(self.step, self.config.train.steps, metrics)
        is_best, start = False, time.perf_counter()
        if self._is_due(self.config.eval.every) and (evaluation := self._logged_evaluation(output)):
            metrics |= evaluation | {"time/eval": time.perf_counter() - start}
            value = self._deciding_value(evaluation)
            if is_best := value is not None and (self.best is None or value > self.best):
                self.best = value
        row = {"step": self.step, **metrics, "perf/peak_memory_gib": peak_memory_gib(self.layout.device)}
        if self.layout.job.is_first:
            output.append(output.metrics, row)
        self._save(output, is_best)
        return row

    def _logged_evaluation(self, output: Output) -> Metrics:
        evaluation = self.evaluate()
        if evaluation and self.layout.job.is_first:
            self.console.evaluation(self.step, evaluation)
            output.append(output.evaluations, {"step": self.step, **evaluation})
        return evaluation

    def _deciding_value(self, evaluation: Metrics) -> float | None:
        """Higher is better."""
        name = self.config.eval.metric or next(iter(evaluation))
        require(name in evaluation, f"eval.metric={name} is not one of: {', '.join(evaluation)}.")
        value = evaluation[name]
        return None if value is None or math.isnan(value) else -value if self.config.eval.lower_is_better else value

    def _is_due(self, every: int) -> bool:
        return self.step == self.config.train.steps or (every > 0 and self.step % every == 0)

    def _save(self, output: Output, is_best: bool) -> None:
        job, numbered = self.layout.job, output.checkpoint(self.step)
        is_missing = self._is_due(self.config.checkpoint.every) and not job.broadcast_object(numbered.exists())
        # The best one goes first, so that no numbered checkpoint remembers a best that was never saved.
        if is_best or is_missing:
            self.save_checkpoint(output.best if is_best else numbered)
        if job.is_first:
            if is_best and is_missing:
                Checkpoint(output.best).copy_to(numbered)
            output.prune()


def _newest_checkpoint(output: Output) -> Checkpoint | None:
    folders = [*output.saved()[-1:], *([output.best] if output.best.exists() else [])]
    return max(map(Checkpoint, folders), key=lambda checkpoint: checkpoint.step, default=None)
