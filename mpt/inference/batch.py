"""`mpt generate` on a file. Replicas take the rows in turn, and each keeps its engine's queue filled to the end."""

import contextlib
import datetime
import itertools
import json
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import BinaryIO

from mpt.checkpoint.model_identity import model_digest
from mpt.config.generation import SamplingConfig, sampling_settings
from mpt.config.inference import GenerateConfig
from mpt.generation.api import DEFAULT_NEW_TOKENS
from mpt.generation.engine import Engine
from mpt.generation.scheduler import Generation
from mpt.generation.text import TextStream
from mpt.inference.batch_input import BatchInput, InputRow, Survey
from mpt.inference.batch_output import BatchOutput, Identity, log_line
from mpt.inference.loading import InferenceLoader
from mpt.parallel.layout import Layout
from mpt.parallel.nodes import on_first_rank
from mpt.parallel.rendezvous import join_job
from mpt.reporting.progress import progress_bar
from mpt.runtime.watchdog import SLOW_FACTOR, watched

COMPLETION = "completion"
COLLECTIVE_SECONDS = datetime.timedelta(days=14).total_seconds()
"""A replica may wait for another for as long as that makes progress. Hangs are for the watchdog to find."""


def generate_file(config: GenerateConfig) -> None:
    """Every rank calls this."""
    join_job(SLOW_FACTOR * config.parallel.timeout)
    job = BatchJob(config, Layout.create(replace(config.parallel, timeout=COLLECTIVE_SECONDS)))
    with watched(config.parallel.timeout, lambda: (job.phase, 0)):
        job.run()
        job.layout.world.barrier()


class BatchJob:
    def __init__(self, config: GenerateConfig, layout: Layout) -> None:
        self.config = config
        self.layout = layout
        self.output = BatchOutput(str(config.output))
        self.phase = "load"
        self._seed = config.train.seed or 0
        # The default length is set for each prompt, by the room that it leaves.
        self._sampling = SamplingConfig(**{"max_new_tokens": DEFAULT_NEW_TOKENS, **sampling_settings(config.rollout)})

    def run(self) -> None:
        world = self.layout.world
        loader = InferenceLoader(self.config, self.layout)
        with contextlib.ExitStack() as held:
            on_first_rank(lambda: held.enter_context(self.output.claim()), world)
            date = on_first_rank(self.output.start_date, world)
            source = BatchInput(self.config, loader.origin, loader.tokenizer, date)
            survey = source.survey(world)
            identity = self._identity(loader, survey)
            done = on_first_rank(lambda: self.output.begin(identity, date), world)
            if done is None:
                loader.say(f"{self.output.path} has these completions already.")
                return
            if survey.overlong:
                fate = "get a completion of null" if self.config.data.overlong == "drop" else "are cut"
                loader.say(f"{survey.overlong:,} overlong prompts {fate}")
            if done:
                loader.say(f"Resuming: {done:,} of {survey.rows:,} rows are done")
            if done < survey.rows:
                self._generate(loader, source, survey, done)
            self.phase = "save"
            world.barrier()
            on_first_rank(lambda: self.output.publish(survey.rows), world)
        loader.say(f"The {survey.rows:,} completions are in {self.output.path}")

    def _generate(self, loader: InferenceLoader, source: BatchInput, survey: Survey, done: int) -> None:
        layout = self.layout
        engine = Engine(loader.load().model, loader.tokenizer, self.config.rollout)
        if survey.longest:
            # The cache's budget may hold less than the model's context.
            engine.check([0] * survey.longest, self._new_tokens(engine, survey.longest))
        self.phase = "generate"
        with contextlib.ExitStack() as stack:
            log: BinaryIO | None = None
            if layout.replica.is_first:
                log = stack.enter_context(self.output.replica_log(layout.dp.rank))
            bar = stack.enter_context(progress_bar("data.input", survey.rows, done, "rows", layout.world.is_first))
            rows = source.rows(self._own_rows(survey.rows))
            for finished in self._finished_rows(engine, rows, survey.end_ids):
                if log:
                    log.writelines(_line(engine, row, generation) for row, generation in finished)
                    log.flush()
                # The bar assumes that the other replicas are as far as this one.
                bar.update(min(len(finished) * layout.dp.size, survey.rows - bar.n))
            engine.serve_peers()
            bar.update(survey.rows - bar.n)
        # NCCL cannot shut down while CUDA graphs hold its collectives.
        engine.free_memory()

    def _own_rows(self, total: int) -> Callable[[int], bool]:
        """Says of each row in turn whether it is this replica's. Rows that are done take no turn."""
        dp = self.layout.dp
        earlier = self.output.earlier_rows()
        next_done = next(earlier, None)
        turns = itertools.cycle(range(dp.size))

        def is_own(number: int) -> bool:
            nonlocal next_done
            if number == next_done:
                next_done = next(earlier, None)
                return False
            return number < total and next(turns) == dp.rank

        return is_own

    def _finished_rows(
        self, engine: Engine, rows: Iterator[InputRow], end_ids: frozenset[int]
    ) -> Iterator[list[tuple[InputRow, Generation | None]]]:
        """Steps the engine, and yields the rows that have ended, in input order."""
        max_batch = engine.config.max_batch
        started: deque[tuple[InputRow, Generation | None]] = deque()
        has_more = True
        while has_more or started:
            # A whole batch always waits, so the engine never runs below its limit before the input ends.
            if has_more and len(engine.scheduler.waiting) < max_batch:
                new = list(itertools.islice(rows, max_batch))
                has_more = len(new) == max_batch
                started += ((row, self._start(engine, row, end_ids)) for row in new)
            if not engine.is_idle:
                engine.step()
            finished = []
            while started and _has_ended(started[0][1]):
                finished.append(started.popleft())
            if finished:
                yield finished

    def _start(self, engine: Engine, row: InputRow, end_ids: frozenset[int]) -> Generation | None:
        if row.ids is None:
            return None
        # A base model's EOS is often not the token that ends a turn.
        stop_ids = sorted(end_ids) if row.is_chat and not self._sampling.ignore_eos else ()
        sampling = replace(self._sampling, max_new_tokens=self._new_tokens(engine, len(row.ids)), stop_ids=stop_ids)
        (generation,) = engine.add(row.ids, sampling, self._seed, first_index=row.number)
        return generation

    def _new_tokens(self, engine: Engine, prompt_tokens: int) -> int:
        room = engine.model.config.max_positions - prompt_tokens
        return self.config.rollout.max_new_tokens or min(DEFAULT_NEW_TOKENS, room)

    def _identity(self, loader: InferenceLoader, survey: Survey) -> Identity:
        sampling = asdict(self._sampling) | {"max_new_tokens": self.config.rollout.max_new_tokens}
        return {
            "the model": model_digest(loader.origin, loader.tokenizer, self.layout.world),
            "the input or its template": f"{survey.checksum:x} {sorted(survey.end_ids)}",
            "the sampling keys": json.dumps(sampling),
            "train.seed": str(self._seed),
            "train.precision": loader.precision,
        }


def _has_ended(generation: Generation | None) -> bool:
    return generation is None or generation.finish_reason is not None


def _line(engine: Engine, row: InputRow, generation: Generation | None) -> bytes:
    text = None
    if generation:
        assert engine.tokenizer
        stream = TextStream(engine.tokenizer, generation, row.opens_turn)
        text = stream.advance(len(generation.tokens), generation.finish_reason)
    columns = dict(row.columns)
    if COMPLETION in columns:
        name = COMPLETION
        while name in columns:
            name = f"original_{name}"
        columns[name] = columns.pop(COMPLETION)
    line = json.dumps(columns | {COMPLETION: text}) + "\n"
    return log_line(row.number, line.encode())
