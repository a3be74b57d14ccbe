"""The one training loop: step, evaluate, log, save. A job supplies its steps and its evaluation."""

import contextlib
import math
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from mpt.errors import require
from mpt.parallel.axis import Axis
from mpt.parallel.layout import Layout
from mpt.parallel.rendezvous import join_job
from mpt.training.checkpoint import MANIFEST, Checkpoint
from mpt.training.config import RunConfig
from mpt.training.console import Console
from mpt.training.export import export_checkpoint
from mpt.training.learner import Learner
from mpt.training.loader import ModelLoader
from mpt.training.metrics import Metrics, Stopwatch
from mpt.training.output import Output
from mpt.training.resuming import newest_intact, open_checked
from mpt.training.runtime import choose_microbatch_tokens, peak_memory_gib
from mpt.training.saving import Contents, Saver
from mpt.training.settings import checked_copy, flat_settings
from mpt.training.termination import Termination
from mpt.training.trackers import Track, check_installed, tracking
from mpt.training.watchdog import SLOW_FACTOR, watched

Config = TypeVar("Config", bound=RunConfig)


class Trainer(ABC, Generic[Config]):
    """Every rank builds one and makes the same calls."""

    def __init__(self, config: Config, layout: Layout | None = None) -> None:
        self.config = config = checked_copy(config)
        check_installed(config.log)
        if layout is None:
            join_job(SLOW_FACTOR * config.parallel.timeout)
        self.layout = layout or self._create_layout()
        # Hangs are for the watchdog to find, which knows the phase and can name the rank.
        for axis in vars(self.layout).values():
            if isinstance(axis, Axis) and axis.group:
                axis.group.set_timeout(timedelta(seconds=2 * SLOW_FACTOR * config.parallel.timeout))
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

    def rest(self) -> None:
        """Frees what the next step can make again. NCCL cannot shut down while CUDA graphs hold its collectives."""

    def close(self) -> None:
        """Frees what the job holds besides its models."""

    @property
    def microbatch_tokens(self) -> int:
        return self.config.train.microbatch_tokens or self._chosen_tokens

    def _create_layout(self) -> Layout:
        return Layout.create(self.config.parallel)

    def _finish_loading(self, job: str) -> None:
        """Every rank calls this once its models are loaded."""
        path, loader, train = self.config.model.path, self.loader, self.config.train
        self._chosen_tokens = choose_microbatch_tokens(train, [each.model for each in self.learners], self.layout)
        passes = f", {self.microbatch_tokens:,} tokens a pass" * (self.layout.device.type == "cuda")
        self.console.say(f"{job} on {path}: {self.layout}, {loader.precision}, {loader.kernels} kernels{passes}")

    def train(self, keep_rows: bool = True) -> list[Metrics]:
        """Resumes `output` if it has a checkpoint, and runs to `train.steps`. Returns the rows of the steps it ran.

        Without `keep_rows` they are only in metrics.jsonl, and memory stays flat.
        After SIGTERM it saves at the end of a step and raises SystemExit.
        """
        config, job, rows = self.config, self.layout.job, []
        self.output, self.stopwatch.phase = (output := Output(config)), "load"
        with contextlib.ExitStack() as held:
            held.callback(setattr, self, "output", None)
            held.callback(self.rest)
            termination = held.enter_context(Termination())
            held.enter_context(self.watched(termination.has_arrived))
            if job.is_first:
                held.enter_context(output.claim())
            saver = held.enter_context(Saver(self.layout))
            is_resume = self._start(output, saver)
            track: Track = held.enter_context(tracking(config, output.folder, self.step)) if job.is_first else _ignore
            if not is_resume and (evaluation := self._logged_evaluation(output)):
                self._deciding_value(evaluation)
                track(self.step, evaluation)
            must_stop = self._agree(termination.is_requested)
            while self.step < config.train.steps and not must_stop:
                row, is_best = self._logged_step(output)
                track(self.step, row)
                rows += [row] * keep_rows
                must_stop = self._agree(termination.is_requested)
                self._save(output, saver, is_best, is_last=must_stop or self.step == config.train.steps)
            saver.wait()
            if self.step < config.train.steps:
                self.console.say(f"Stopped by SIGTERM after step {self.step}. The same command carries on from there.")
                raise SystemExit(128 + signal.SIGTERM)
            self.stopwatch.phase = "export"
            if job.is_first:
                export_checkpoint(output.checkpoint(self.step), output.export)
                self.console.say(f"The model is in {output.export}")
        return rows

    @contextlib.contextmanager
    def watched(self, is_terminating: Callable[[], bool] = bool) -> Iterator[None]:
        """Around a loop of your own, on every rank: a failed, dead or stuck rank ends the job, as in `train`."""
        with watched(self.config.parallel.timeout, lambda: (self.stopwatch.phase, self.step), is_terminating):
            yield
            self.layout.job.barrier()

    def save_checkpoint(self, folder: str | Path) -> None:
        """Replaces an earlier checkpoint in `folder`, but nothing else."""
        self.stopwatch.phase, target = "save", Path(folder).resolve()
        is_free = not target.is_file() and ((target / MANIFEST).exists() or not any(target.glob("*")))
        require(is_free, f"{folder} exists and is not a checkpoint. Choose a new folder.")
        Saver(self.layout).save(target, self._contents(), background=False)

    def load_checkpoint(self, folder: str | Path, is_resume: bool = False) -> None:
        """From any layout. With `is_resume` the data must be the same, and the best evaluation is remembered."""
        self.stopwatch.phase = "load"
        self._restore(open_checked(Path(folder).expanduser(), self.layout.job), is_resume)

    def _contents(self) -> Contents:
        own = {learner.name: learner.state() for learner in self.learners} if self.layout.world.is_first else {}
        optimizers = {name: state for share in self.layout.job.gather_objects(own) for name, state in share.items()}
        settings = flat_settings(self.config)
        identity = {"kind": type(self.config).__name__, "settings": settings}
        state = {**identity, "optimizers": optimizers, "best": self.best, "job": self.job_state()}
        tensors = {group: shards for learner in self.learners for group, shards in learner.tensors().items()}
        return Contents(self.step, state, self.rank_state(), tensors, self.loader.describe)

    def _restore(self, checkpoint: Checkpoint, is_resume: bool) -> None:
        state, kind = checkpoint.state, type(self.config).__name__
        require(
            state.get("kind", kind) == kind and all(learner.name in state["optimizers"] for learner in self.learners),
            f"{checkpoint.folder} is from another kind of job, or has other models than this one. To start from its "
            "weights, set model.path to its run's hf folder, or to what mpt export makes of it.",
        )
        self.restore_job(state["job"], is_resume)
        if is_resume:
            self.restore_ranks(checkpoint)
        for learner in self.learners:
            learner.restore(checkpoint)
        self.step, self.best = checkpoint.step, checkpoint.state["best"] if is_resume else None

    def _start(self, output: Output, saver: Saver) -> bool:
        """Returns whether the run resumes."""
        train, job = self.config.train, self.layout.job
        newest = newest_intact(output, job, self.console)
        if newest and newest.step > self.step:
            require(not self.step, f"{output.folder} holds a run that is further along. Choose another output.")
            require(newest.step <= train.steps, f"{newest.folder} is past train.steps={train.steps}. Raise that key.")
            self.console.say(f"Resuming from {newest.folder}")
            self._restore(newest, is_resume=True)
        elif train.init_from and not self.step:
            self.load_checkpoint(train.init_from)
        require(newest or self.step < train.steps, f"The run starts after step {self.step}: raise train.steps.")
        if job.is_first:
            output.start_from(self.step, is_resume=newest is not None)
        # A best checkpoint that was damaged or deleted is no bar for later ones.
        if not self._agree(job.is_first and output.best.exists()):
            self.best = None
        if newest:
            if job.is_first:
                output.prune()
            # The job may have died between this step's best checkpoint and its numbered one.
            self._save(output, saver, is_best=False, is_last=self.step == train.steps)
        return newest is not None

    def _logged_step(self, output: Output) -> tuple[Metrics, bool]:
        """The step's row, and whether its evaluation is the best so far."""
        self.stopwatch.phase = "step"
        metrics = self.train_step()
        self.console.step(self.step, self.config.train.steps, metrics)
        is_best, start = False, time.perf_counter()
        if self._is_due(self.config.eval.every) and (evaluation := self._logged_evaluation(output)):
            metrics |= evaluation | {"time/eval": time.perf_counter() - start}
            value = self._deciding_value(evaluation)
            if is_best := value is not None and (self.best is None or value > self.best):
                self.best = value
        row = {"step": self.step, **metrics, "perf/peak_memory_gib": peak_memory_gib(self.layout.device)}
        self.stopwatch.phase = "log"
        if self.layout.job.is_first:
            output.append(output.metrics, row)
        return row, is_best

    def _logged_evaluation(self, output: Output) -> Metrics:
        self.stopwatch.phase = "eval"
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

    def _agree(self, holds: bool) -> bool:
        """Whether it holds on any rank."""
        return bool(self.layout.job.sum_(torch.tensor([int(holds)])))

    def _is_due(self, every: int) -> bool:
        return self.step == self.config.train.steps or (every > 0 and self.step % every == 0)

    def _save(self, output: Output, saver: Saver, is_best: bool, is_last: bool) -> None:
        """`is_last` says that no step follows, so that there is nothing to overlap with."""
        job, numbered, keys = self.layout.job, output.checkpoint(self.step), self.config.checkpoint
        self.stopwatch.phase = "save"
        saver.check()
        is_missing = (is_last or self._is_due(keys.every)) and not job.broadcast_object(numbered.exists())

        def tidy() -> None:
            if is_best and is_missing:
                Checkpoint(output.best).copy_to(numbered)
            output.prune()

        # The best one goes first, so that no numbered checkpoint remembers a best that was never saved.
        if is_best or is_missing:
            saver.save(output.best if is_best else numbered, self._contents(), keys.background and not is_last, tidy)


def _ignore(*_: object) -> None: ...
