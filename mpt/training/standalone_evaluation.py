"""`mpt eval`: one evaluation by a job's own code, on models that are loaded without anything for training."""

import contextlib
import copy
import hashlib
import json
import os
from dataclasses import replace
from typing import Any

from mpt.checkpoint.evaluation_copies import copy_results
from mpt.checkpoint.locating import find_saved_role
from mpt.checkpoint.manifest import Manifest
from mpt.checkpoint.model_identity import model_digest
from mpt.checkpoint.output import Output
from mpt.checkpoint.same_run import binding_settings
from mpt.config.data import RowConfig
from mpt.config.parallel import RunLength
from mpt.config.rl import CriticConfig, PPOConfig, RLConfig
from mpt.config.run import RunConfig
from mpt.config.settings import to_yaml
from mpt.errors import UsageError, require
from mpt.files.atomic import write_atomically
from mpt.files.lock import locked
from mpt.parallel.nodes import on_first_rank
from mpt.parallel.rendezvous import join_job
from mpt.reporting.logs import json_line, read_log
from mpt.reporting.metrics import Metrics
from mpt.rollout.hybrid import HybridEngine
from mpt.runtime.watchdog import SLOW_FACTOR, watched
from mpt.training.evaluation_log import EvaluationLog
from mpt.training.roles import ReferenceRole
from mpt.training.trainer import Trainer

EVALUATIONS = "evaluations"
# The content of these is compared instead, or they do not affect an evaluation.
_UNCOMPARED = ("model.path", "lora.", "reference.", "optim.", "critic.")


def evaluate_alone(kind: type[Trainer[Any]], config: RunConfig, trained_reference: str | None = None) -> Metrics:
    """Every rank calls this. `trained_reference` is the fingerprint that the reference must have."""
    join_job(SLOW_FACTOR * config.parallel.timeout)
    with watched(config.parallel.timeout, lambda: ("load", 0)):
        trainer = kind.for_evaluation(_without_training(config))
        reference = trainer.roles.find(ReferenceRole)
        require(
            not (reference and trained_reference) or reference.fingerprint == trained_reference,
            "The model that this run started from has changed. Set reference.path to the original.",
        )
        evaluation = StandaloneEvaluation(trainer)
        trainer.layout.job.barrier()
    try:
        with trainer.watched():
            return evaluation.execute()
    finally:
        trainer.rest()
        trainer.close()


class StandaloneEvaluation:
    """It has a folder of its own, named by all that decides its results, so it can never resume another's."""

    def __init__(self, trainer: Trainer[Any]) -> None:
        self.trainer = trainer
        self.job = trainer.layout.job
        checkpoint = trainer.loader.origin.checkpoint
        trainer.step = Manifest(checkpoint).step if checkpoint else 0
        self.parent = Output(trainer.config)
        folder = self.parent.folder / EVALUATIONS / f"step_{trainer.step}_{self._digest()}"
        self.output = Output(replace(trainer.config, output=str(folder)), trainer.console.say)

    def execute(self) -> Metrics:
        console = self.trainer.console
        with contextlib.ExitStack() as held:
            metrics = on_first_rank(lambda: self._claim(held), self.job)
            if metrics is None:
                metrics = self._evaluate()
            else:
                console.say("This evaluation has finished before. To repeat it, delete its folder.")
            console.evaluation(self.trainer.step, metrics)
            if self.job.is_first:
                console.say(self._show_in_parent())
        return metrics

    def _claim(self, held: contextlib.ExitStack) -> Metrics | None:
        """Returns the metrics, if this evaluation has finished before."""
        output = self.output
        try:
            held.enter_context(locked(output.folder, output.folder))
        except OSError as error:
            raise UsageError(f"output={self.parent.folder} cannot be written: {error}. Choose another.") from None
        if not output.settings.exists():
            write_atomically(output.settings, "# The keys of this evaluation.\n" + to_yaml(self.trainer.config))
        rows = read_log(output.evaluations)
        return {name: value for name, value in rows[0].items() if name != "step"} if rows else None

    def _evaluate(self) -> Metrics:
        trainer = self.trainer
        log = EvaluationLog(self.output, is_standalone=True)
        if log.resume(self.job):
            trainer.console.say("Resuming the evaluation")
        trainer.output = self.output
        trainer.standalone_log = log
        trainer.stopwatch.phase = "eval"
        metrics = trainer.evaluate()
        # The row marks the evaluation as finished, so it follows the samples, which another rank may be writing.
        self.job.barrier()
        if self.job.is_first:
            write_atomically(self.output.evaluations, json_line({"step": trainer.step, **metrics}))
            log.forget()
        return metrics

    def _show_in_parent(self) -> str:
        """Copies the results to `output` itself, if that harms nothing. Returns a sentence on where they are."""
        own, parent = self.output.folder, self.parent.folder
        if obstacle := copy_results(self.output, self.parent):
            return f"The results are in {own}. They were not copied to {parent}, because {obstacle}."
        return f"The results are in {own}. A copy is in {parent}, until a later evaluation replaces it."

    def _digest(self) -> str:
        trainer = self.trainer
        loader = trainer.loader
        config = trainer.config
        state = trainer.job_state()
        settings = {key: value for key, value in binding_settings(config).items() if not key.startswith(_UNCOMPARED)}
        parts = [
            model_digest(loader.origin, loader.tokenizer, trainer.layout.world, config.model.random_init),
            [getattr(role, "fingerprint", None) for role in trainer.roles.loaded],
            loader.definitions,
            loader.precision,
            [state.get("data"), state.get("sources")],
            settings,
            config.train.steps,
            _sampling_keys(config) if isinstance(config, RLConfig) else None,
            sorted(trainer.code.values()),
        ]
        digest = hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
        return self.job.broadcast_object(digest[:12])


def _sampling_keys(config: RLConfig) -> list[object]:
    """These decide an evaluation's results, but a resume may change them, or a manifest may hide their values."""
    return [config.rollout.timeout, config.eval.prompts_per_round, list(config.rollout.stop)]


def _without_training(config: RunConfig) -> RunConfig:
    """A run's keys, less those that would open or start something that only training needs."""
    config = copy.deepcopy(config)
    if isinstance(config.data, RowConfig):
        config.data.weights = {}
    elif not getattr(config.data, "split", None):
        config.data.train = None
    config.train.init_from = None
    config.optim.implementation = "torch"
    config.log = type(config.log)()
    config.eval.metric = None
    config.model.num_layers_unfrozen = None
    if isinstance(config, PPOConfig):
        config.critic = CriticConfig()
    if isinstance(config, RLConfig):
        # A run may do without its samples to save space, but they are half of what this command is for.
        config.rollout.save = True
        _generate_in_place(config)
    saved = find_saved_role(str(config.model.path))
    length = Manifest(saved.folder).state.get("length") if saved else None
    if config.train.epochs and length:
        # Reward functions are told the run's length, which epochs give only together with the training data.
        config.train.steps = RunLength(*length).planned
    config.train.epochs = None
    return config


def _generate_in_place(config: RLConfig) -> None:
    """All ranks generate, with one copy of the weights, on the layout that the run generates on."""
    rollout = config.rollout
    processes = int(os.environ.get("WORLD_SIZE", 1))
    config.parallel = replace(rollout, ranks=0).own_layout(config.parallel, processes) or config.parallel
    config.rollout = replace(rollout, ranks=0, tp=None, pp=None, ep=None, max_staleness=0)
    if rollout.engine == "remote":
        # The servers may belong to a run that is still training, and would be given this model's weights.
        config.rollout = replace(config.rollout, engine=HybridEngine.name, servers=[], weights_dir=None)
