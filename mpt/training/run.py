"""The one training loop: resume, then step, evaluate, log and save, and at the end export."""

import contextlib
import time
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from mpt.checkpoint.best import deciding_value, lower_is_better, require_known_metric
from mpt.checkpoint.final_model import existing_final_model, write_final_model
from mpt.checkpoint.manifest import Manifest, readable_manifest
from mpt.checkpoint.output import Output
from mpt.checkpoint.reading import Checkpoint
from mpt.checkpoint.rescue import Rescue
from mpt.checkpoint.resuming import newest_intact, resume_notices
from mpt.checkpoint.saving import Contents, Saver
from mpt.errors import require
from mpt.reporting.logs import append_row
from mpt.reporting.metrics import Metrics
from mpt.reporting.trackers import Track, tracking
from mpt.runtime.devices import peak_memory_gib
from mpt.runtime.termination import STOP_SIGNALS, Termination, signal_name, stop_error

if TYPE_CHECKING:
    from mpt.training.trainer import Trainer

USER_PHASES = ("generate", "reward", "eval")
"""The phases that run tools and reward functions. None of them changes the weights."""


class Run:
    """One call of `Trainer.train`. Every rank makes the same calls."""

    def __init__(self, trainer: "Trainer", output: Output) -> None:
        self.trainer = trainer
        self.config = trainer.config
        self.job = trainer.layout.job
        self.output = output
        self.console = trainer.console
        self.stopwatch = trainer.stopwatch
        self.saver = Saver(trainer.layout)
        self.rescue = Rescue(self.saver, output, trainer.roles.optimizers_held)
        self.termination = Termination(self.job.is_first, self._can_drop_step)
        self._identity: dict[str, object] = {}
        self._track: Track | None = None

    def execute(self, keep_rows: bool) -> list[Metrics]:
        trainer = self.trainer
        rows = []
        self.stopwatch.phase = "load"
        # The claim on the folder outlasts the watch, since a rescue writes there as the watch ends.
        with self.termination, contextlib.ExitStack() as held, trainer.watched(self.termination, self.rescue):
            if self.job.is_first:
                held.enter_context(self.output.claim())
            is_resume = self._load()
            had_work = self._has_work()
            stop = self._agreed_signal()
            if had_work and not stop:
                self._begin(held, is_resume)
            while self._has_work() and not stop:
                if trainer.unlogged is None:
                    self._step()
                row, is_best = self._evaluate_and_log()
                if keep_rows:
                    rows.append(row)
                stop = self._agreed_signal()
                self._save(is_best, is_stopping=bool(stop))
            self.saver.wait()
            if self._has_work():
                advice = "The same command carries on from there."
                self.console.say(f"Stopped by {signal_name(stop)} after step {trainer.step}. {advice}")
            else:
                self._finish(had_work)
        if self._has_work():
            raise stop_error(stop)
        return rows

    def _has_work(self) -> bool:
        return self.trainer.step < self.config.train.steps or self.trainer.unlogged is not None

    def _load(self) -> bool:
        """Loads what the run carries on from. Returns whether it resumes."""
        trainer = self.trainer
        train = self.config.train
        output = self.output
        self._identity = trainer.identity(output)
        newest = newest_intact(output, self.job, self.console)
        trainer.undo_failed_step(newest)
        if newest and newest.step > trainer.step:
            require(not trainer.step, f"{output.folder} holds a run that is further along. Choose another output.")
            require(newest.step <= train.steps, f"{newest.folder} is past train.steps={train.steps}. Raise that key.")
            self.console.say(f"Resuming from {newest.folder}")
            trainer.restore(newest, is_resume=True)
            for notice in resume_notices(newest, self.config):
                self.console.say(notice)
        elif train.init_from and not trainer.step:
            trainer.load_checkpoint(train.init_from)
        require(newest or self._has_work(), f"The run starts after step {trainer.step}: raise train.steps.")
        # If the best checkpoint was damaged or deleted, later ones need not beat its value.
        if not self.job.broadcast_object(self.job.is_first and readable_manifest(output.best) is not None):
            trainer.best = None
        self.saver.newest_step = newest.step if newest else trainer.step
        # The job may have died between a step's best checkpoint and its numbered one.
        if newest and self.job.is_first and not readable_manifest(output.checkpoint(newest.step)):
            newest.copy_to(output.checkpoint(newest.step))
        return newest is not None

    def _begin(self, held: contextlib.ExitStack, is_resume: bool) -> None:
        """Makes the first changes to the folder, now that a step follows."""
        trainer = self.trainer
        output = self.output
        logged_step = trainer.step if trainer.unlogged is None else trainer.step - 1
        if self.job.is_first:
            output.start_from(trainer.step, logged_step if is_resume else -1)
            self._track = held.enter_context(tracking(self.config, output.folder, logged_step))
        if self.job.is_first and trainer.changed_code:
            append_row(output.code_changes, {"step": logged_step + 1, "changed": trainer.changed_code})
            self.console.say(
                f"Warning: {' and '.join(trainer.changed_code)} changed since the checkpoint. The run uses the new "
                f"version from step {logged_step + 1} on, as {output.code_changes} records."
            )
        trainer.changed_code = []
        keys = self.config.eval
        if keys.metric and keys.lower_is_better is None:
            end, other = ("lowest", "false") if lower_is_better(keys) else ("highest", "true")
            self.console.say(
                f"The best checkpoint has the {end} {keys.metric}; eval.lower_is_better={other} reverses that"
            )
        if not (is_resume or trainer.unlogged):
            self._evaluate_start()
        self.rescue.finished = self._snapshot()

    def _evaluate_start(self) -> None:
        evaluation = self._evaluate()
        if evaluation:
            require_known_metric(self.config.eval.metric, evaluation)
            if self._track:
                self._track(self.trainer.step, evaluation)

    def _step(self) -> None:
        trainer = self.trainer
        self.stopwatch.phase = "step"
        trainer.before_step = self.rescue.finished
        trainer.unlogged = trainer.train_step()
        self.rescue.finished = self._snapshot()
        trainer.before_step = None
        # Only now, so that the finished step is saved if its log could not be written.
        trainer.check_logs()
        self.console.step(trainer.step, self.config.train.steps, trainer.unlogged)

    def _evaluate_and_log(self) -> tuple[Metrics, bool]:
        """The row of the step that has just finished, and whether its evaluation is the best so far."""
        trainer = self.trainer
        value = None
        start = time.perf_counter()
        row: Metrics = {"step": trainer.step, **(trainer.unlogged or {})}
        evaluation = self._evaluate() if self._is_due(self.config.eval.every) else {}
        if evaluation:
            row |= evaluation | {"time/eval": time.perf_counter() - start}
            value = deciding_value(self.config.eval, evaluation)
        row["perf/peak_memory_gib"] = peak_memory_gib(trainer.layout.device)
        self.stopwatch.phase = "log"
        if self._track:
            append_row(self.output.metrics, row)
            self._track(trainer.step, row)
        is_best = value is not None and (trainer.best is None or value > trainer.best)
        if is_best:
            trainer.best = value
        trainer.unlogged = None
        return row, is_best

    def _evaluate(self) -> Metrics:
        self.stopwatch.phase = "eval"
        evaluation = self.trainer.evaluate()
        if evaluation and self.job.is_first:
            self.console.evaluation(self.trainer.step, evaluation)
            append_row(self.output.evaluations, {"step": self.trainer.step, **evaluation})
        return evaluation

    def _save(self, is_best: bool, is_stopping: bool) -> None:
        step = self.trainer.step
        output = self.output
        keys = self.config.checkpoint
        self.stopwatch.phase = "save"
        self.saver.check()
        assert self.rescue.finished
        logged = {"best": self.trainer.best, "unlogged": None}
        contents = replace(self.rescue.finished, state={**self.rescue.finished.state, **logged})
        is_last = is_stopping or step == self.config.train.steps
        # If this step has a checkpoint already, a rescue wrote it before the step's evaluation.
        is_due = is_last or self._is_due(keys.every) or step == self.saver.newest_step

        def tidy() -> None:
            if is_best and is_due:
                Checkpoint(output.best).copy_to(output.checkpoint(step))
            output.prune()

        # The best one goes first, so that no numbered checkpoint remembers a best that was never saved.
        if is_best or is_due:
            target = output.best if is_best else output.checkpoint(step)
            self.saver.save(target, contents, background=keys.background and not is_last, then=tidy)
        self.rescue.finished = contents

    def _finish(self, had_work: bool) -> None:
        step = self.trainer.step
        output = self.output
        changed = self.trainer.changed_code
        if step > self.saver.newest_step:
            # The caller has run the last steps itself.
            self.rescue.finished = self._snapshot()
            self._save(is_best=False, is_stopping=True)
        self.stopwatch.phase = "export"
        if not self.job.is_first:
            return
        existing = None if had_work else existing_final_model(output, Manifest(output.checkpoint(step)))
        if not existing:
            write_final_model(output, step)
        require(
            not changed,
            f"{' and '.join(changed)} changed after this run finished, so the model in {output.export} was not "
            "trained with the new version. Choose another output to start again, or raise train.steps to carry on.",
        )
        if existing:
            self.console.say(f"The run has finished already, at step {step}. {existing}")

    def _snapshot(self) -> Contents:
        return self.trainer.snapshot(self._identity)

    def _can_drop_step(self) -> bool:
        return self.stopwatch.phase in USER_PHASES and self.rescue.is_possible()

    def _agreed_signal(self) -> int:
        """A signal that any rank has got, or 0."""
        own = torch.tensor([int(self.termination.request.signal == number) for number in STOP_SIGNALS])
        counts = self.job.sum_(own).tolist()
        return next((number for number, count in zip(STOP_SIGNALS, counts, strict=True) if count), 0)

    def _is_due(self, every: int) -> bool:
        step = self.trainer.step
        return step == self.config.train.steps or (every > 0 and step % every == 0)
