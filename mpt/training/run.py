"""The one training loop: resume, then step, evaluate, log and save, and at the end export."""

import contextlib
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from mpt.checkpoint.best import best_step_line, deciding_metric, deciding_value, lower_is_better, require_known_metric
from mpt.checkpoint.final_model import existing_final_model, write_final_model
from mpt.checkpoint.manifest import Manifest, readable_manifest
from mpt.checkpoint.output import Output
from mpt.checkpoint.reading import Checkpoint
from mpt.checkpoint.rescue import Rescue
from mpt.checkpoint.resuming import newest_intact, open_checked, resume_notices
from mpt.checkpoint.saving import Contents, Saver
from mpt.errors import require
from mpt.reporting.logs import append_row, read_log
from mpt.reporting.metrics import Metrics
from mpt.reporting.profiler import StepProfiler
from mpt.reporting.trackers import Track, tracking
from mpt.runtime.devices import peak_memory_gib
from mpt.runtime.termination import STOP_SIGNALS, Termination, signal_name, stop_error
from mpt.training.callbacks import Callbacks

if TYPE_CHECKING:
    from mpt.training.trainer import Trainer

USER_PHASES = ("generate", "reward", "eval")
"""The phases that run tools and reward functions. None of them changes the weights."""


class Agreement(NamedTuple):
    """What any rank has got or asks for."""

    signal: int
    """0 if there is none."""
    save: bool
    stop: bool
    awaits_saves: bool
    """A callback is to be told once a checkpoint is on disk."""


class Run:
    """One call of `Trainer.train`. Every rank makes the same calls."""

    def __init__(self, trainer: "Trainer", output: Output, callbacks: Callbacks) -> None:
        self.trainer = trainer
        self.config = trainer.config
        self.job = trainer.layout.job
        self.output = output
        self.console = trainer.console
        self.stopwatch = trainer.stopwatch
        self.saver = Saver(trainer.layout)
        self.rescue = Rescue(self.saver, output, trainer.roles.optimizers_held)
        self.termination = Termination(self.job.is_first, self._can_drop_step)
        self.callbacks = callbacks
        self.profiler = StepProfiler(self.config.log, self.trainer.last_step, self.job, output.folder, output.say)
        self._is_stopped_by_callback = False
        self._deciding_metric: str | None = None
        self._newest_row: Metrics = {}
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
            stop = self._agree().signal
            if had_work and not stop:
                self._begin(held, is_resume)
            with trainer.roles.overlapping_gathers():
                while self._has_work() and not stop:
                    if trainer.unlogged is None:
                        self._step()
                    row, is_best = self._evaluate_and_log()
                    if keep_rows:
                        rows.append(row)
                    stop = self._end_step(is_best)
            self.saver.wait()
            self.console.end_bar()
            if self._has_work():
                advice = "The same command carries on from there."
                self.console.say(f"Stopped by {signal_name(stop)} after step {trainer.step}. {advice}")
            else:
                self._finish(had_work)
                # Only the first rank has written the model.
                self.job.barrier()
                self.callbacks.call("on_end", self._newest_row, self.output.export)
        if self._has_work():
            raise stop_error(stop)
        return rows

    def _has_work(self) -> bool:
        if self._is_stopped_by_callback:
            return False
        return self.trainer.step < self.trainer.last_step or self.trainer.unlogged is not None

    def rehearse(self) -> None:
        """Loads and checks what the run would carry on from, and writes nothing."""
        found = self.job.broadcast_object(self.output.newest_manifest() if self.job.is_first else None)
        self._carry_on(open_checked(found[0], self.job) if found else None)

    def _load(self) -> bool:
        """Loads what the run carries on from. Returns whether it resumes."""
        trainer = self.trainer
        output = self.output
        self._identity = trainer.identity(output)
        newest = newest_intact(output, self.job, self.console)
        trainer.undo_failed_step(newest)
        self._carry_on(newest)
        # If the best checkpoint was damaged or deleted, later ones need not beat its value.
        if not self._exists(output.best):
            trainer.best = None
        self.saver.newest_step = newest.step if newest else trainer.step
        # The job may have died between a step's best checkpoint and its numbered one.
        if newest and self.job.is_first and not readable_manifest(output.checkpoint(newest.step)):
            newest.copy_to(output.checkpoint(newest.step))
        return newest is not None

    def _carry_on(self, newest: Checkpoint | None) -> None:
        """Restores `newest`, or else `train.init_from`, and checks the run's length against it."""
        trainer = self.trainer
        train = self.config.train
        output = self.output
        if newest and newest.step > trainer.step:
            require(not trainer.step, f"{output.folder} holds a run that is further along. Choose another output.")
            is_within = train.epochs or newest.step <= train.steps
            require(is_within, f"{newest.folder} is past train.steps={train.steps}. Raise that key.")
            self.console.say(f"Resuming from {newest.folder}")
            trainer.restore(newest, is_resume=True)
            for notice in resume_notices(newest, self.config):
                self.console.say(notice)
        elif train.init_from and not trainer.step:
            trainer.load_checkpoint(train.init_from)
        require(newest or self._has_work(), f"The run starts after step {trainer.step}: raise {train.length_key}.")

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
        evaluations = read_log(output.evaluations) if self.job.is_first else []
        self._deciding_metric = self.job.broadcast_object(deciding_metric(keys, evaluations))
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
            self._call_back("on_evaluation", evaluation)

    def _step(self) -> None:
        trainer = self.trainer
        self.stopwatch.phase = "step"
        trainer.before_step = self.rescue.finished
        with self.profiler.step(trainer.step + 1):
            trainer.unlogged = trainer.train_step()
            self.rescue.finished = self._snapshot()
            trainer.before_step = None
        # Only now, so that the finished step is saved if its log could not be written.
        trainer.check_logs()
        self.console.step(trainer.step, trainer.last_step, trainer.unlogged)

    def _evaluate_and_log(self) -> tuple[Metrics, bool]:
        """The row of the step that has just finished, and whether its evaluation is the best so far."""
        trainer = self.trainer
        value = None
        start = time.perf_counter()
        row: Metrics = {"step": trainer.step, **(trainer.unlogged or {})}
        evaluation = self._evaluate() if self._is_due(self.config.eval.every) else {}
        if evaluation:
            row |= evaluation | {"time/eval": time.perf_counter() - start}
            value = deciding_value(self.config.eval, evaluation, self._deciding_metric)
        row["perf/peak_memory_gib"] = peak_memory_gib(trainer.layout.device)
        self.stopwatch.phase = "log"
        if self._track:
            append_row(self.output.metrics, row)
            self._track(trainer.step, row)
        # The step counts as logged only after these, so if one raises, a resume calls them again.
        self._call_back("on_step", row)
        if evaluation:
            self._call_back("on_evaluation", evaluation)
        self._newest_row = row
        is_best = value is not None and (trainer.best is None or value > trainer.best)
        if is_best:
            trainer.best = value
        trainer.unlogged = None
        return row, is_best

    def _evaluate(self) -> Metrics:
        self.stopwatch.phase = "eval"
        # A subclass's evaluation may read the weights in any way.
        self.trainer.roles.wait_for_weights()
        evaluation = self.trainer.evaluate()
        if evaluation and self.job.is_first:
            self.console.evaluation(self.trainer.step, evaluation)
            append_row(self.output.evaluations, {"step": self.trainer.step, **evaluation})
        return evaluation

    def _call_back(self, hook: str, metrics: Metrics) -> None:
        phase = self.stopwatch.phase
        self.stopwatch.phase = "callback"
        self.callbacks.call(hook, metrics, self.output.folder)
        self.stopwatch.phase = phase

    def _end_step(self, is_best: bool) -> int:
        """Saves if that is due or asked for. Returns the signal that stops the run, or 0."""
        step = self.trainer.step
        agreed = self._agree()
        if self._save(is_best, agreed) and agreed.awaits_saves:
            # `on_save` may have made requests too, and the best checkpoint alone does not meet them.
            agreed = self._agree()
            if (agreed.signal or agreed.save or agreed.stop) and not self._exists(self.output.checkpoint(step)):
                self._save(is_best=False, agreed=agreed)
        if agreed.stop and not agreed.signal and step < self.trainer.last_step:
            self._is_stopped_by_callback = True
            self.console.say(f"A callback has stopped the run after step {step}.")
        return agreed.signal

    def _save(self, is_best: bool, agreed: Agreement) -> bool:
        """Returns whether it has written a checkpoint, or has started to."""
        step = self.trainer.step
        output = self.output
        keys = self.config.checkpoint
        self.stopwatch.phase = "save"
        self.saver.check()
        assert self.rescue.finished
        logged = {"best": self.trainer.best, "unlogged": None}
        contents = replace(self.rescue.finished, state={**self.rescue.finished.state, **logged})
        is_last = bool(agreed.signal) or agreed.stop or step == self.trainer.last_step
        # If this step has a checkpoint already, a rescue wrote it before the step's evaluation.
        is_due = is_last or agreed.save or self._is_due(keys.every) or step == self.saver.newest_step

        def tidy() -> None:
            if is_best and is_due:
                Checkpoint(output.best).copy_to(output.checkpoint(step))
            output.prune()

        # The best one goes first, so that no numbered checkpoint remembers a best that was never saved.
        if is_best or is_due:
            target = output.best if is_best else output.checkpoint(step)
            in_background = keys.background and not (is_last or agreed.awaits_saves)
            self.saver.save(target, contents, background=in_background, then=tidy)
        self.rescue.finished = contents
        if not (is_best or is_due):
            return False
        self.callbacks.call("on_save", self._newest_row, output.checkpoint(step) if is_due else output.best)
        return True

    def _finish(self, had_work: bool) -> None:
        step = self.trainer.step
        output = self.output
        changed = self.trainer.changed_code
        if step > self.saver.newest_step:
            # The caller has run the last steps itself.
            self.rescue.finished = self._snapshot()
            self._save(is_best=False, agreed=Agreement(signal=0, save=True, stop=True, awaits_saves=True))
        self.stopwatch.phase = "export"
        existing = None
        if self.job.is_first and not had_work:
            existing = existing_final_model(output, Manifest(output.checkpoint(step)))
        if not self.job.broadcast_object(existing):
            write_final_model(output, step, self.job)
        if not self.job.is_first:
            return
        require(
            not changed,
            f"{' and '.join(changed)} changed after this run finished, so the model in {output.export} was not "
            "trained with the new version. Choose another output to start again, or raise "
            f"{self.config.train.length_key} to carry on.",
        )
        if existing:
            self.console.say(f"The run has finished already, at step {step}. {existing}")
        if line := best_step_line(self.config.eval, readable_manifest(output.best), read_log(output.evaluations)):
            self.console.say(line)

    def _exists(self, checkpoint: Path) -> bool:
        """The first rank looks for all, since other nodes may see a new folder late."""
        return self.job.broadcast_object(self.job.is_first and readable_manifest(checkpoint) is not None)

    def _snapshot(self) -> Contents:
        return self.trainer.snapshot(self._identity)

    def _can_drop_step(self) -> bool:
        return self.stopwatch.phase in USER_PHASES and self.rescue.is_possible()

    def _agree(self) -> Agreement:
        requests = self.callbacks.take_requests()
        signals = [self.termination.request.signal == number for number in STOP_SIGNALS]
        own = torch.tensor([*signals, requests.save, requests.stop, self.callbacks.awaits_saves], dtype=torch.int64)
        *signals, save, stop, awaits_saves = self.job.sum_(own).bool().tolist()
        signal = next((number for number, has_come in zip(STOP_SIGNALS, signals, strict=True) if has_come), 0)
        return Agreement(signal, save, stop, awaits_saves)

    def _is_due(self, every: int) -> bool:
        step = self.trainer.step
        return step == self.trainer.last_step or (every > 0 and step % every == 0)
