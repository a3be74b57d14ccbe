"""A run's output folder. The first rank writes these files, except for the rollouts."""

import contextlib
import functools
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from mpt.checkpoint.folders import is_checkpoint, recover, remove_checkpoint
from mpt.checkpoint.manifest import Manifest, readable_manifest
from mpt.checkpoint.run_inputs import require_inputs_apart
from mpt.checkpoint.same_run import changed_settings, is_from_first_release, stored_settings
from mpt.config.run import DEFAULT_KEEP, RunConfig
from mpt.config.settings import comparable_settings, load_config, to_yaml
from mpt.errors import UsageError, require
from mpt.files.atomic import staging
from mpt.files.ledger import Ledger
from mpt.files.lock import locked
from mpt.files.numbered import numbered
from mpt.files.ownership import file_facts
from mpt.reporting.logs import drop_rows_after, is_log, read_log, write_durably

HEADER = "# The resolved settings of an mpt run.\n"
_CHECKPOINT = r"checkpoint_\d+|best_checkpoint"
_OWN_NAME = rf"{_CHECKPOINT}|hf|eval_samples|config\.yaml|wandb_id|(metrics|eval|code_changes|failures|step_\d+)\.jsonl"
_UNFINISHED = re.compile(rf"\.+({_OWN_NAME})(\.\d+|\.partial|\.replaced|\.removed)*\.partial")
_OUTGOING = re.compile(rf"\.({_CHECKPOINT}|hf)\.(replaced|removed)")


class Output:
    def __init__(self, config: RunConfig, say: Callable[[str], None] = print) -> None:
        self.config = config
        self.say = say
        self.folder = Path(config.output).expanduser()
        self.ledger = Ledger(self.folder)

        self.settings = self.folder / "config.yaml"
        self.metrics = self.folder / "metrics.jsonl"
        self.evaluations = self.folder / "eval.jsonl"
        self.code_changes = self.folder / "code_changes.jsonl"
        self.failures = self.folder / "failures.jsonl"
        self.rollouts = self.folder / "rollouts"
        self.eval_samples = self.folder / "eval_samples"
        self.checkpoints = self.folder / "checkpoints"
        self.best = self.checkpoints / "best_checkpoint"
        self.export = self.folder / "hf"
        self.logs = (self.metrics, self.evaluations, self.code_changes, self.failures)
        self.subfolders = (self.rollouts, self.eval_samples, self.checkpoints, self.export)
        self.written = (self.settings, *self.logs, *self.subfolders)

    def check(self) -> None:
        """Refuses a folder that holds anything but an earlier part of this same run."""
        nearest = next(path for path in (self.folder, *self.folder.parents) if os.path.lexists(path))
        require(nearest.is_dir(), f"output={self.folder} cannot be a folder: {nearest} is a file or a broken link.")
        require_inputs_apart(self.config, self.written)
        newest = self._newest()
        is_run = newest or self._has_header() or self.ledger.has_written(self.settings)
        if is_run:
            foreign = [log for log in self.logs if not is_log(log)]
        else:
            # `mpt eval` may have left copies of its newest results, which a run can replace.
            copies = self.ledger.owned(self.evaluation_files())
            if all(path in copies for path in self.eval_samples.glob("*")):
                copies.append(self.eval_samples)
            foreign = [path for path in self.written if _is_taken(path) and path not in copies]
        foreign += [path for path in self.subfolders if _is_no_folder(path)]
        if foreign:
            advice = "This run needs that name, so rename it" if is_run else "Choose another output"
            raise UsageError(f"{foreign[0]} exists, but not from an mpt run. {advice}.")
        if newest:
            self._require_same_run(newest.state, f", with train.init_from={newest.folder} to carry on from this run")
        elif not (self.saved() or is_checkpoint(self.best) or any(self.checkpoints.glob(".*.replaced"))):
            self._check_unsaved_run()

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Holds the folder against other jobs, for as long as this process lives."""
        self.check()
        with locked(self.folder, self.folder):
            self._clean_up_after_crash()
            self.check()
            yield

    def start_from(self, step: int, logged_step: int) -> None:
        """Forgets what a killed job wrote after its last checkpoint, since those steps will run again.

        The rollouts stay up to `step`, and the logs' rows up to `logged_step`.
        """
        newest = self._newest()
        if newest and is_from_first_release(newest.state):
            self._adopt_unrecorded_files(newest)
        self._write_settings()
        for log in self.logs:
            drop_rows_after(log, logged_step)
        self._delete_unedited([path for number, path in self._saved_rollouts() if number > step])
        evaluated = numbered(self.eval_samples, "step_", ".jsonl")
        self._delete_unedited([path for number, path in evaluated if number > logged_step])

    def evaluation_files(self) -> list[Path]:
        """eval.jsonl and then the files of samples, as far as they exist."""
        samples = [path for _, path in numbered(self.eval_samples, "step_", ".jsonl")]
        return list(filter(os.path.lexists, [self.evaluations, *samples]))

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"checkpoint_{step}"

    def saved(self) -> list[Path]:
        """The numbered checkpoints, oldest first."""
        return [path for _, path in numbered(self.checkpoints, "checkpoint_", "") if is_checkpoint(path)]

    def newest_manifest(self) -> tuple[Path, dict[str, Any]] | None:
        """The folder and the state of the checkpoint that this run would resume from. Its files are not verified."""
        newest = self._newest()
        return (newest.folder, newest.state) if newest else None

    @functools.cached_property
    def keep(self) -> int | None:
        """How many checkpoints stay. A run that does not set the key carries on as it was."""
        if self.config.checkpoint.keep != "auto":
            return self.config.checkpoint.keep
        newest = self._newest()
        return newest.state["settings"]["checkpoint.keep"] if newest else DEFAULT_KEEP

    def prune(self) -> None:
        if self.keep is None:
            return
        # mpt makes no links, and only a manifest says which files are mpt's.
        own = [folder for folder in self.saved() if not folder.is_symlink() and readable_manifest(folder)]
        for folder in own[: -self.keep]:
            remove_checkpoint(folder)

    def write_rollouts(self, step: int, texts: Iterable[str]) -> str | None:
        """If a file of the user's had to make way, a sentence says so."""
        self.rollouts.mkdir(exist_ok=True)
        return self._write(self.rollouts / f"step_{step}.jsonl", texts)

    def adopt_rollouts(self, step: int, written: Path) -> str | None:
        """Like `write_rollouts`, for a file that several ranks have put on the disk. This one does not read it."""
        path = self.rollouts / f"step_{step}.jsonl"
        written.replace(staging(path))
        return self.ledger.publish(path, is_read=False)

    def write_eval_samples(self, step: int, texts: Iterable[str]) -> str | None:
        """Like `write_rollouts`, for the samples of the step's evaluation."""
        self.eval_samples.mkdir(exist_ok=True)
        return self._write(self.eval_samples / f"step_{step}.jsonl", texts)

    def prune_rollouts(self, last_step: int) -> None:
        """Deletes the rollouts up to that step, unless the user has edited them."""
        self._delete_unedited([path for number, path in self._saved_rollouts() if number <= last_step])

    def _delete_unedited(self, paths: list[Path]) -> None:
        for path in self.ledger.owned(paths):
            path.unlink(missing_ok=True)

    def _write(self, path: Path, texts: Iterable[str]) -> str | None:
        write_durably(staging(path), "w", texts)
        return self.ledger.publish(path)

    def _write_settings(self) -> None:
        """A file that the user has edited may be this run's input, so it is never replaced."""
        if not os.path.lexists(self.settings) or self.ledger.owned([self.settings]):
            if note := self._write(self.settings, [HEADER + to_yaml(self.config)]):
                self.say(note)
        elif self._settings_in_file() != stored_settings(self.config):
            self.say(f"{self.settings} was edited, so it stays as it is. The run's keys are in its checkpoints.")

    def _adopt_unrecorded_files(self, newest: Manifest) -> None:
        """The first release kept no ledger. Its files are recognised by what its checkpoint and its log say."""
        adopted = [self.settings] if self._has_unedited_settings(newest) else []
        logged = {row["step"] for row in read_log(self.metrics) if row["step"] > newest.step}
        for number, path in self._saved_rollouts():
            if number in logged and path.is_file() and path.stat().st_mtime_ns <= self.metrics.stat().st_mtime_ns:
                adopted.append(path)
        for path in adopted:
            self.ledger.record(path, file_facts(path))

    def _has_unedited_settings(self, newest: Manifest) -> bool:
        """Whether config.yaml holds the checkpoint's keys, and no comment but its header."""
        if not (self._has_header() and self.settings.read_bytes().count(b"#") == 1):
            return False
        try:
            in_file = load_config(self.settings, (), type(self.config))
        except UsageError:
            return False
        saved = comparable_settings(newest.state["settings"], in_file)
        written = stored_settings(in_file)
        return all(written.get(key, value) == value for key, value in saved.items())

    def _check_unsaved_run(self) -> None:
        """With no checkpoint, the run starts again. The log of a run with other keys must not be lost to that."""
        require(
            not _is_taken(self.export),
            f"{self.folder} holds a finished run whose checkpoints are gone. Choose another output.",
        )
        if read_log(self.metrics):
            before = self._settings_in_file()
            require(before, f"{self.folder} holds another kind of run. Choose another output.")
            self._require_same_run({"settings": before}, "")

    def _require_same_run(self, state: dict[str, Any], advice: str) -> None:
        kind = type(self.config).__name__
        require(state.get("kind", kind) == kind, f"{self.folder} holds another kind of run. Choose another output.")
        changes = ", ".join(changed_settings(state, self.config))
        require(not changes, f"{self.folder} holds a run with {changes}. Choose another output{advice}.")

    def _settings_in_file(self) -> dict[str, Any] | None:
        with contextlib.suppress(UsageError):
            return stored_settings(load_config(self.settings, (), type(self.config)))
        return None

    def _has_header(self) -> bool:
        return self.settings.is_file() and self.settings.read_bytes().startswith(HEADER.encode())

    def _newest(self) -> Manifest | None:
        last_numbered = next(filter(None, map(readable_manifest, reversed(self.saved()))), None)
        manifests = filter(None, [last_numbered, readable_manifest(self.best)])
        return max(manifests, key=lambda manifest: manifest.step, default=None)

    def _saved_rollouts(self) -> list[tuple[int, Path]]:
        return numbered(self.rollouts, "step_", ".jsonl")

    def _clean_up_after_crash(self) -> None:
        for parent in (self.folder, self.checkpoints, self.eval_samples, self.rollouts):
            for path in list(parent.glob(".*")):
                if outgoing := _OUTGOING.fullmatch(path.name):
                    recover(parent / outgoing[1])
                elif _UNFINISHED.fullmatch(path.name) and not path.is_symlink():
                    if path.is_dir():
                        shutil.rmtree(path)
                    else:
                        path.unlink()


def _is_taken(path: Path) -> bool:
    """An empty folder is free. It may be a link or a mount that leads to a larger disk."""
    return any(path.iterdir()) if path.is_dir() else os.path.lexists(path)


def _is_no_folder(path: Path) -> bool:
    return os.path.lexists(path) and not path.is_dir()
