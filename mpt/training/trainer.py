"""What every job shares: its state, and saving and restoring it. A job supplies its steps and its evaluation."""

import contextlib
import copy
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from mpt.checkpoint.best import lower_is_better
from mpt.checkpoint.continuity import require_same_definitions, require_same_reference, require_same_token_ids
from mpt.checkpoint.manifest import readable_manifest
from mpt.checkpoint.output import Output
from mpt.checkpoint.reading import Checkpoint
from mpt.checkpoint.rescue import Rescue
from mpt.checkpoint.resuming import open_checked
from mpt.checkpoint.run_inputs import Fingerprints, changed_code, code_fingerprints, require_inputs_apart
from mpt.checkpoint.same_run import saved_direction
from mpt.checkpoint.saving import Contents, Saver
from mpt.config.parallel import RunLength
from mpt.config.rl import RLConfig
from mpt.config.run import RunConfig
from mpt.config.settings import checked_copy, flat_settings
from mpt.config.supervised import DPOConfig
from mpt.errors import require
from mpt.models.gpt import GPTModel
from mpt.models.roles import Actor, Critic
from mpt.parallel.layout import Layout
from mpt.parallel.rendezvous import WATCHED_WAIT, join_job
from mpt.parallel.shards import Shard
from mpt.plugins import forget_edited_files
from mpt.reporting.console import Console
from mpt.reporting.metrics import Metrics
from mpt.reporting.stopwatch import Stopwatch
from mpt.reporting.trackers import check_installed
from mpt.runtime.devices import choose_microbatch_tokens, untested_warnings
from mpt.runtime.termination import Termination
from mpt.runtime.watchdog import SLOW_FACTOR, watched
from mpt.tracebacks import start_at_users_code
from mpt.training.callbacks import Callback, Callbacks
from mpt.training.evaluation_log import EvaluationLog
from mpt.training.learner import Learner
from mpt.training.length import DataProgress, changed_rate_notice, run_length
from mpt.training.loader import ModelLoader
from mpt.training.role_specs import role_specs
from mpt.training.roles import ActorRole, CriticRole, ReferenceRole, Roles, RoleSpec
from mpt.training.run import Run

Config = TypeVar("Config", bound=RunConfig)


@dataclass(frozen=True)
class RankState:
    json: Any = None
    """With None, the rank writes no file of its own."""
    tensors: Callable[[], Mapping[str, Iterable[Shard]]] = dict
    """Gives what is too large for JSON, by the name under which `Checkpoint.tensors` finds it."""


class Trainer(ABC, Generic[Config]):
    """Every rank builds one and makes the same calls."""

    roles: Roles
    """A job loads these once it has checked its data."""
    trains = True
    """False for a trainer from `for_evaluation`."""

    def __init__(self, config: Config, layout: Layout | None = None) -> None:
        config = checked_copy(config)
        self.config = config
        check_installed(config.log)
        forget_edited_files()
        if layout is None:
            join_job(SLOW_FACTOR * config.parallel.timeout)
        self.layout = self._with_other_layouts(layout or self._create_layout())
        self.role_specs: list[RoleSpec] = []
        self._limit_collectives()
        self.loader = ModelLoader(config, self.layout, self.trains)
        self.role_specs = role_specs(config, self.loader)
        self._limit_collectives()
        self.console = Console(self.layout.job.is_first)
        self.stopwatch = Stopwatch(self.layout.device, self.layout.job)
        self.step = 0
        """The number of completed steps."""
        self.best: float | None = None
        self.output: Output | None = None
        """Set while `train` runs."""
        self.standalone_log: EvaluationLog | None = None
        """Set while `mpt eval` runs."""
        self.given_functions: Mapping[str, Any] = {}
        """The functions that Python code passed, by argument, so that a resume notices an edit to them."""
        self.code_rank = 0
        """The job's first rank that runs the user's tools and rewards, and so knows them."""
        self.termination: Termination | None = None
        """Set while `train` runs."""
        self.changed_code: list[str] = []
        """The user's code that differs from what the resumed checkpoint was trained with."""
        self.code: Fingerprints = {}
        self.unlogged: Metrics | None = None
        """The metrics of a finished step whose evaluation or row is still to come."""
        self.before_step: Contents | None = None
        """Set while `train` runs a step, so it outlives a step that fails."""

    @classmethod
    def for_evaluation(cls, config: Config, **arguments: Any) -> Self:
        """A trainer that can only `evaluate`. It needs no `data.train`, and holds no optimizer state or idle model."""
        trainer = cls.__new__(cls)
        trainer.trains = False
        cls.__init__(trainer, config, **arguments)
        return trainer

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

    def data_progress(self) -> DataProgress:
        """As of the last finished step. It is the same on all ranks, and takes no collective."""
        require(self.config.train.epochs is None, "This job has no data to count epochs of. Set train.steps.")
        return DataProgress(epoch_rows=1, batch_rows=1)

    def rank_state(self) -> RankState:
        """What only this rank knows and a resumed run needs."""
        return RankState()

    def restore_ranks(self, checkpoint: Checkpoint) -> None:
        """On a resume, after `restore_job`: takes up `checkpoint.rank_states()`."""

    def check_logs(self) -> None:
        """Raises if a log that the last step wrote in the background has failed."""

    def rest(self) -> None:
        """Frees what the next step can make again. NCCL cannot shut down while CUDA graphs hold its collectives."""

    def close(self) -> None:
        """Frees what the job holds besides its models."""

    def run_length(self) -> RunLength:
        return run_length(self.config.train, self.data_progress(), self.step)

    @property
    def last_step(self) -> int:
        """The step at which the run ends, by `train.steps` or `train.epochs`, as far as is known now."""
        return self.run_length().last

    @property
    def learners(self) -> list[Learner]:
        """The first is the one that is exported."""
        return self.roles.learners

    @property
    def actor(self) -> Actor | None:
        """Each of these three is None if the job has no such role, or if other ranks hold it."""
        role = self.roles.find(ActorRole)
        return role.module if role else None

    @property
    def critic(self) -> Critic | None:
        role = self.roles.find(CriticRole)
        return role.module if role else None

    @property
    def reference(self) -> GPTModel | None:
        role = self.roles.find(ReferenceRole)
        return role.model if role else None

    @property
    def microbatch_tokens(self) -> int:
        return self.config.train.microbatch_tokens or self._chosen_tokens

    @property
    def _reference_fingerprint(self) -> str | None:
        role = self.roles.find(ReferenceRole)
        return role.fingerprint if role else None

    def _evaluation_log(self) -> EvaluationLog:
        return self.standalone_log or EvaluationLog(self.output)

    def _create_layout(self) -> Layout:
        return Layout.create(self.config.parallel)

    def _with_other_layouts(self, layout: Layout) -> Layout:
        return layout

    def _finish_loading(self, job: str) -> None:
        """Every rank calls this once its models are loaded."""
        loader = self.loader
        path = loader.origin.checkpoint or self.config.model.path
        train = self.config.train
        models = [each.model for each in self.learners]
        self._chosen_tokens = choose_microbatch_tokens(train, models, self.layout, self.roles.lent_bytes)
        # A cycle of references would keep a dropped trainer's models on the device until a collection.
        trainer = weakref.proxy(self)
        for learner in self.learners:
            learner.run_length = lambda: trainer.run_length()
        task = job if self.trains else f"{job} evaluation"
        summary = f"{task} on {path}: {self.layout}, {loader.precision}, {loader.kernels} kernels"
        if self.layout.device.type == "cuda":
            summary += f", {self.microbatch_tokens:,} tokens a pass"
        self.console.say(summary)
        if self.trains and loader.origin.imported and not self.config.lora.path:
            self.console.say("model.path brings a LoRA adapter, so the base model's weights stay as they are")
        for warning in untested_warnings(self.config):
            self.console.say(warning)
        knows_code = self.layout.job.rank == self.code_rank
        fingerprints = code_fingerprints(self.config, self.given_functions) if knows_code else {}
        self.code = self.layout.job.broadcast_object(fingerprints, self.code_rank)

    def train(self, keep_rows: bool = True, *, callbacks: Callback | Iterable[Callback] = ()) -> list[Metrics]:
        """Resumes `output` if it has a checkpoint, and runs to `last_step`. Returns the rows of the steps it ran.

        Without `keep_rows` they are only in metrics.jsonl, and memory stays flat.
        After SIGTERM or Ctrl-C it saves at the end of a step, and raises SystemExit or KeyboardInterrupt.
        After an error it saves the last finished step, unless the failed one had begun to update the weights.
        """
        require(self.trains, "This trainer was made for evaluation, and has no optimizer.")
        self.output = Output(self.config, self.console.say)
        try:
            return Run(self, self.output, Callbacks(self, callbacks)).execute(keep_rows)
        except Exception as error:
            start_at_users_code(error)
            raise
        finally:
            self.output = self.termination = None
            self.rest()

    def rehearse(self) -> None:
        """Makes the checks that `train` makes before its first step, for a dry run."""
        Run(self, Output(self.config, self.console.say), Callbacks(self, ())).rehearse()

    @contextlib.contextmanager
    def watched(self, termination: Termination | None = None, rescue: Rescue | None = None) -> Iterator[None]:
        """Wrap your own loop in this on every rank, so that a failed, dead or stuck rank ends the job."""
        self._limit_collectives(WATCHED_WAIT)
        self.termination = termination
        with watched(self.config.parallel.timeout, lambda: (self.stopwatch.phase, self.step), termination, rescue):
            yield
            self.layout.job.barrier()
        self._limit_collectives()

    def save_checkpoint(self, folder: str | Path) -> None:
        """Replaces an earlier checkpoint in `folder`, but nothing else."""
        self.stopwatch.phase = "save"
        target = Path(folder).expanduser().resolve()
        is_free = not target.is_file() and (readable_manifest(target) or not any(target.glob("*")))
        require(is_free, f"{folder} exists and is not a checkpoint. Choose a new folder.")
        require_inputs_apart(self.config, [target])
        # After a step that failed, the data position has moved on without the weights.
        contents = self._before_failed_step() or self.snapshot(self.identity(Output(self.config)))
        require(contents.is_intact(), f"Step {self.step + 1} failed during its updates, so there is no step to save.")
        Saver(self.layout).save(target, contents, background=False)

    def load_checkpoint(self, folder: str | Path, is_resume: bool = False) -> None:
        """Loads a checkpoint of any layout. With `is_resume`, the data must match and the best evaluation is kept."""
        self.stopwatch.phase = "load"
        self.restore(open_checked(Path(folder).expanduser(), self.layout.job), is_resume)

    def identity(self, output: Output) -> dict[str, Any]:
        """The part of a manifest's state that is the same at every step."""
        keep = self.layout.job.broadcast_object(output.keep if self.layout.job.is_first else None)
        settings = flat_settings(self.config) | {"checkpoint.keep": keep}
        kind = type(self.config).__name__
        device = self.layout.device.type
        definitions = self.loader.definitions
        return {"kind": kind, "settings": settings, "code": self.code, "definitions": definitions, "device": device}

    def snapshot(self, identity: Mapping[str, Any]) -> Contents:
        """The state between two steps. Its tensors are the live ones, and stay valid until the next update."""
        learners = self.learners
        writes = [learner.optimizer.writes_begun for learner in learners]
        job = copy.deepcopy(self.job_state()) | {"reference": self._reference_fingerprint}
        own = self.rank_state()

        def tensors() -> dict[str, Iterable[Shard]]:
            trained = {group: shards for learner in learners for group, shards in learner.tensors().items()}
            return {**trained, **own.tensors()}

        return Contents(
            step=self.step,
            state={**identity, "best": self.best, "unlogged": self.unlogged, "job": job, "length": self.run_length()},
            optimizers={learner.name: learner.state() for learner in learners},
            rank_state=own.json,
            tensors=tensors,
            describe=self.loader.describe,
            is_intact=lambda: writes == [learner.optimizer.writes_begun for learner in learners],
        )

    def restore(self, checkpoint: Checkpoint, is_resume: bool) -> None:
        state = checkpoint.state
        kind = type(self.config).__name__
        require(
            state.get("kind", kind) == kind and all(learner.name in state["optimizers"] for learner in self.learners),
            f"{checkpoint.folder} is from another kind of job, or has other models than this one. To start from its "
            "weights, set model.path to its run's hf folder, or to what mpt export makes of it.",
        )
        self.changed_code = changed_code(state.get("code", {}), self.code) if is_resume else []
        self.restore_job(state["job"], is_resume)
        if isinstance(self.config, RLConfig | DPOConfig):
            saved = state["job"].get("reference")
            path = self.config.reference.path
            require_same_reference(saved, self._reference_fingerprint, is_resume, path)
        if is_resume:
            self.loader.require_same_models(checkpoint.folder)
            require_same_definitions(state.get("definitions", {}), self.loader.definitions)
            self.restore_ranks(checkpoint)
        else:
            require_same_token_ids(checkpoint.folder, self.loader.tokenizer)
        for learner in self.learners:
            learner.restore(checkpoint)
        self.step = checkpoint.step
        self.best = None
        self.unlogged = None
        self._forget_failed_step()
        if is_resume:
            self.best = state["best"]
            self.unlogged = state.get("unlogged")
        if is_resume and "length" in state:
            before = RunLength(*state["length"])
            if notice := changed_rate_notice(self.config.optim, before, self.run_length(), self.step):
                self.console.say(notice)
        # The stored value has its sign turned if lower was better.
        if self.best and saved_direction(state["settings"], self.config) != lower_is_better(self.config.eval):
            self.best = -self.best

    def undo_failed_step(self, newest: Checkpoint | None) -> None:
        """Lets `train` be called again after a step has failed. `newest` is the run's newest checkpoint."""
        before = self._before_failed_step()
        if not before:
            return
        if newest:
            self.restore(newest, is_resume=True)
            return
        require(
            before.is_intact() and not before.rank_state,
            f"Step {self.step + 1} failed half way, and there is no checkpoint to go back to. Make a new trainer.",
        )
        self.restore_job(before.state["job"], is_resume=True)
        self._forget_failed_step()

    def _before_failed_step(self) -> Contents | None:
        return self.before_step if self.before_step and self.before_step.step == self.step else None

    def _forget_failed_step(self) -> None:
        if self.before_step:
            self.before_step = None
            self.stopwatch.reset()
            for learner in self.learners:
                learner.optimizer.zero_gradients()

    def _limit_collectives(self, limit: timedelta | None = None) -> None:
        """The default is long too: hangs are for the watchdog to find, which knows the phase and can name the rank."""
        layouts = [self.layout, *(spec.layout for spec in self.role_specs if spec.layout)]
        for axis in (axis for layout in layouts for axis in layout.axes()):
            if axis.group:
                axis.group.set_timeout(limit or timedelta(seconds=2 * SLOW_FACTOR * self.config.parallel.timeout))
