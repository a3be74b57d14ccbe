"""Records chosen steps with torch.profiler. The stopwatch names the phases in the trace."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from mpt.config.run import LogConfig
from mpt.errors import require
from mpt.files.atomic import staging
from mpt.files.ledger import Ledger
from mpt.parallel.axis import Axis


class StepProfiler:
    def __init__(self, config: LogConfig, steps: int, job: Axis, output: Path, say: Callable[[str], None]) -> None:
        for step in config.profile_steps:
            require(step <= steps, f"log.profile_steps has step {step}, but the run ends at step {steps}.")
        for rank in config.profile_ranks if config.profile_steps else ():
            require(rank < job.size, f"log.profile_ranks has rank {rank}, but the last rank is {job.size - 1}.")
        self._config = config
        self._rank = job.rank
        self._output = output
        self._say = say

    @contextlib.contextmanager
    def step(self, step: int) -> Iterator[None]:
        """A step that fails leaves no trace."""
        if step not in self._config.profile_steps:
            yield
            return
        folder = self._output / "profile"
        if self._rank in self._config.profile_ranks:
            with torch.profiler.profile() as profile, torch.profiler.record_function(f"mpt/step {step}"):
                yield
            self._write(profile, folder / f"step_{step}.rank_{self._rank}.json.gz")
        else:
            yield
        self._say(f"The trace of step {step} is in {folder}")

    def _write(self, profile: torch.profiler.profile, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        # torch compresses only a file whose name ends in .gz, which a staged file's name does not.
        with tempfile.TemporaryDirectory() as scratch:
            exported = Path(scratch, path.name)
            profile.export_chrome_trace(str(exported))
            shutil.copyfile(exported, staging(path))
        if note := Ledger(self._output).publish(path):
            self._say(note)
