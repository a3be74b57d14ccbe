"""What the supervised jobs share: each step is one update on the next batch of a fixed set."""

import functools
import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from mpt.algorithms.losses import LossResult
from mpt.checkpoint.best import require_known_metric
from mpt.config.data import keyed_sets
from mpt.config.supervised import SupervisedConfig
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.example_formats import ExampleFormat
from mpt.data.examples import BATCH_ROWS, ExampleSet, tokenise_examples
from mpt.data.readers import stream_tables
from mpt.data.sample import Sample
from mpt.data.schedule import Batch
from mpt.data.table import Renames, Table
from mpt.data.tree import paths
from mpt.errors import require
from mpt.models.gpt import GPTModel
from mpt.models.scoring import Microbatch, plan_schedule
from mpt.reporting.metrics import Metrics, NamedSums
from mpt.reporting.preview import CLOSE, OPEN, epochs_line, example_lines, size_line, source_lines
from mpt.seeds import derive_seed
from mpt.training.data_sets import DataSets
from mpt.training.evaluation_log import EvaluationLog
from mpt.training.experts import routed_update
from mpt.training.length import DataProgress
from mpt.training.roles import Role, Roles, annotate_on_own_layout
from mpt.training.supervised.by_source import with_means_by_source
from mpt.training.throughput import FLOPS, rates
from mpt.training.tokenising import Sets, tokenise_once
from mpt.training.trainer import Trainer

Config = TypeVar("Config", bound=SupervisedConfig)
Rows = Iterable[Any] | None
EvalRows = Rows | Mapping[str, Iterable[Any]]
BATCHES_PER_ROUND = 16
"""An interrupted `mpt eval` loses at most this many batches."""


class BatchSource(Protocol):
    @property
    def fingerprint(self) -> str: ...

    def __len__(self) -> int: ...

    def batch(self, positions: range) -> Batch: ...


class SupervisedTrainer(Trainer[Config]):
    """A job sets `data`, calls `_load_roles` and then `_announce`, and supplies `objective`."""

    data: DataSets[BatchSource]
    reported: tuple[str, ...]
    """The names of an evaluation's metrics."""
    unit = "examples"
    data_position = 0
    dropout = 0.0
    balancing_coef = 0.0
    reported_sources: Sequence[str] = ()
    """The training sources that get metrics of their own."""

    @property
    def sets(self) -> Mapping[str, BatchSource]:
        """By key: data.train, and data.eval or data.eval.NAME."""
        return self.data.sets

    @abstractmethod
    def objective(
        self, model: GPTModel, microbatch: Microbatch, hidden: Tensor, count: int, sources: Sequence[str] = ()
    ) -> LossResult:
        """A micro-batch's sums of the loss and of each metric, divided by `count`. `sources` get their own too."""

    def count(self, samples: Sequence[Sample]) -> int:
        """The number of terms that these samples add to the loss."""
        return sum(int(sample.loss_mask.sum()) for sample in samples)

    def prepare(self, samples: Sequence[Sample], microbatches: Sequence[Microbatch]) -> None:
        """Adds to the samples what the objective needs from frozen models."""
        for role in self.roles.all:
            if role.model.layout is not self.layout:
                self._annotate_on_own_layout(role, samples)
            elif role.learner is None:
                with role.active():
                    role.annotate(samples, microbatches)

    def train_step(self) -> Metrics:
        learner, train = self.learners[0], self.config.train
        step = self.step + 1
        with self.stopwatch("data"):
            positions = range(self.data_position, self.data_position + train.batch_size)
            dropout = self.dropout, derive_seed(train.seed, "dropout")
            batch = self.sets["data.train"].batch(positions)
            samples, microbatches = self._own_share(batch, dropout)
            count = int(self.layout.dp.sum_(torch.tensor([self._own_count(samples)])))
        with self.stopwatch("update"):
            self.prepare(samples, microbatches)
            objective = functools.partial(self.objective, count=max(1, count), sources=self.reported_sources)
            update = routed_update(learner, microbatches, objective, step, balancing_coef=self.balancing_coef)
        self.step = step
        self.data_position = positions.stop
        update = with_means_by_source(update, self.reported_sources)
        metrics: Metrics = {name.replace(f"{learner.name}/", "train/"): value for name, value in update.items()}
        metrics["train/epoch"] = self.data_position / self.data_progress().epoch_rows
        seconds = self.stopwatch.take()
        metrics |= rates(metrics.pop(FLOPS) or 0, seconds["time/update"], self.layout, self.config.log)
        tokens = batch.lengths.total
        return metrics | seconds | {"perf/tokens": tokens, "perf/tokens_per_second": tokens / seconds["time/step"]}

    def evaluate(self) -> Metrics:
        log = self._evaluation_log()
        return {
            f"{_metric_prefix(key)}/{name}": value
            for key, source in self.sets.items()
            if key != "data.train" and (key != "data.test" or self.step == self.last_step)
            for name, value in self._measure(key, source, log).items()
        }

    def preview(self) -> list[str]:
        lines = [
            size_line(key, len(each), self.unit, each.lengths)
            if isinstance(each, ExampleSet)
            else f"{key}: {len(each):,} {self.unit}"
            for key, each in self.sets.items()
        ]
        first = self.sets["data.train"].batch(range(1))
        return lines + self._example_lines([path for sample in first for path in paths(sample)])

    def data_progress(self) -> DataProgress:
        train = self.sets["data.train"]
        rows = len(train.order if isinstance(train, ExampleSet) else train)
        return DataProgress(rows, self.config.train.batch_size, self.data_position)

    def job_state(self) -> dict[str, Any]:
        return self.data.state() | {"data_position": self.data_position}

    def restore_job(self, state: dict[str, Any], is_resume: bool) -> None:
        self.data.restore(state, is_resume)
        self.data_position = state["data_position"]

    def _annotate_on_own_layout(self, reference: Role, samples: Sequence[Sample]) -> None:
        # All ranks of a CP group have the same samples, so only the first sends them.
        cp = self.layout.cp
        sent = samples if cp.is_first else []
        annotate_on_own_layout(reference, sent, self.layout, self.microbatch_tokens)
        for sample, logprobs in zip(samples, cp.broadcast_object([each.ref_logprobs for each in sent]), strict=True):
            sample.ref_logprobs = logprobs

    def _seed_of(self, key: str) -> int | None:
        """Only the training set is shuffled."""
        return self.config.train.seed if key == "data.train" and self.config.data.shuffle else None

    def _read_examples(self, form_of: Callable[[ChatRenderer], ExampleFormat], rows: Rows, eval_rows: EvalRows) -> None:
        data = self.config.data
        # A resume may have to read the rows again, which an iterator would not allow.
        given = {
            key: [*each] if isinstance(each, Iterator) else each for key, each in keyed_sets(rows, eval_rows).items()
        }
        files = keyed_sets(data.train if rows is None else None, data.eval if eval_rows is None else None)
        require("data.train" in files | given or not self.trains, "Set data.train to a file of examples.")
        unread = None if self.trains else files.pop("data.train", None)

        def read(renderer: ChatRenderer) -> dict[str, BatchSource]:
            in_memory = {key: [Table.from_python("examples", each, "text")] for key, each in given.items()}
            form = form_of(renderer)
            refuses_media = self.loader.origin.is_multimodal

            def tokenise() -> Sets:
                tables = {key: stream_tables(each, BATCH_ROWS) for key, each in files.items()} | in_memory
                renames = Renames(data.columns, refuses_media)
                # A format counts what it sees, so each set gets its own.
                sets = {key: tokenise_examples(map(renames.apply, tables[key]), form_of(renderer)) for key in tables}
                renames.require_all_used(stream_tables(unread, BATCH_ROWS) if unread else ())
                return sets

            job = [type(form).__qualname__, form.limit, refuses_media]
            world = self.layout.world
            sets = tokenise_once(
                tokenise, renderer, data, world, self.console, sources=files, tables=in_memory, job=job
            )
            weights = {"data.train": data.weights}
            return {key: ExampleSet(each, form, self._seed_of(key), weights.get(key)) for key, each in sets.items()}

        self.data = DataSets(self.loader, self.console, read)
        for key, examples in self.sets.items():
            assert isinstance(examples, ExampleSet)
            if key == "data.train":
                self.reported_sources = examples.sources.reported()
            self.data.say_what_is_left_out(key, "examples", examples.dropped, examples.cut, examples.unused)
            if count := examples.without_prompt:
                self.console.say(f"{key}: {count} pairs have no prompt column, so their sides are taken as whole")

    def _example_lines(self, samples: list[Sample]) -> list[str]:
        heading = f"The first of the {self.unit}, with what is trained in {OPEN}brackets{CLOSE}:"
        return [heading, *example_lines(self.loader.tokenizer, samples, map(self._sample_title, samples))]

    def _sample_title(self, sample: Sample) -> str:
        return f"{len(sample.prompt_ids) + len(sample.completion_ids):,} tokens, {sample.loss_mask.sum():,} trained"

    def _load_roles(self) -> None:
        require(len(self.sets) > 1 or not self.config.eval.metric, "eval.metric needs data.eval.")
        prefixes = [_metric_prefix(key) for key in self.sets if key not in ("data.train", "data.test")]
        require_known_metric(self.config.eval.metric, [f"{each}/{name}" for each in prefixes for name in self.reported])
        self.roles = Roles(self.role_specs, self.loader)

    def _announce(self, job: str) -> None:
        self._finish_loading(job)
        if not self.trains:
            return
        train, batch, steps = self.sets["data.train"], self.config.train.batch_size, self.last_step
        if isinstance(train, ExampleSet):
            for line in source_lines(train.sources, self.config.data.weights, self.unit, steps * batch):
                self.console.say(line)
        self.console.say(epochs_line(self.data_progress().epoch_rows, self.unit, steps, batch))

    def _own_share(
        self, batch: Batch, dropout: tuple[float, int] | None = None
    ) -> tuple[list[Sample], list[Microbatch]]:
        """Reads and packs the samples that the schedule gives this rank. They are in the micro-batches' order."""
        model, layout = self.learners[0].model, self.layout
        schedule = plan_schedule(batch.lengths, model.config, layout, self.microbatch_tokens, model.has_vocabulary)
        # A corpus is read fastest in rising order.
        own = {index: batch.read(index) for index in schedule.shares[layout.cp_groups.rank].tolist()}
        microbatches = [
            Microbatch([own[index] for index in indices.tolist()], layout, dropout)
            for indices in schedule.microbatches(layout.cp_groups.rank)
        ]
        return [sample for microbatch in microbatches for sample in microbatch.samples], microbatches

    def _own_count(self, samples: Sequence[Sample]) -> int:
        """All ranks of a CP group have the same samples, so only the first counts them."""
        return self.count(samples) if self.layout.cp.is_first else 0

    def _measure(self, key: str, source: BatchSource, log: EvaluationLog) -> dict[str, float]:
        """The means of the loss and of each metric over an evaluation set."""
        size, batches = self.config.train.batch_size, self.config.eval.batches
        layout = self.layout
        total = min(len(source), size * batches) if batches else len(source)
        for rows in log.rounds(key, total, BATCHES_PER_ROUND, layout.world, granule=size):
            own = Counter[str]()
            for start in range(0, len(rows), size):
                samples, microbatches = self._own_share(source.batch(rows[start : start + size]))
                self.prepare(samples, microbatches)
                own.update(self._sums(microbatches))
                if layout.pp.is_last:
                    own["count"] += self._own_count(samples)
                log.advance(size)
            summed = NamedSums(layout.world)(own if layout.tp.is_first else {})
            sums = {name: [value] for name, value in summed.items()}
            log.finish_round(key, rows, layout.world, sums if layout.world.is_first else {})
        totals = {name: math.fsum(values) for name, values in log.values(key).items()}
        count = max(1, totals.pop("count"))
        return {name: total / count for name, total in totals.items()}

    def _sums(self, microbatches: Sequence[Microbatch]) -> dict[str, float]:
        """The last stage's sums of the loss and of each metric."""
        model = self.learners[0].model
        names = ["loss"]

        def head(index: int, hidden: Tensor) -> Tensor:
            loss, metrics = self.objective(model, microbatches[index], hidden, 1)
            names[1:] = metrics
            return torch.stack([loss, *map(torch.as_tensor, metrics.values())])

        results = model.run_batches([microbatch.batch for microbatch in microbatches], head)
        return dict(zip(names, torch.stack(results).sum(0).tolist(), strict=True)) if results else {}


def _metric_prefix(key: str) -> str:
    """data.eval.NAME gives eval/NAME."""
    return key.removeprefix("data.").replace(".", "/", 1)
