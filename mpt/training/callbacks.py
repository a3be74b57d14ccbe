"""The user's hooks into `Trainer.train`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mpt.errors import require
from mpt.reporting.metrics import Metrics

if TYPE_CHECKING:
    from mpt.training.trainer import Trainer

HOOKS = ("on_step", "on_evaluation", "on_save", "on_end")


@dataclass
class Requests:
    """What callbacks have asked for."""

    save: bool = False
    stop: bool = False


@dataclass(frozen=True)
class CallbackEvent:
    trainer: "Trainer"
    step: int
    """The number of completed steps."""
    metrics: Metrics
    """The evaluation's metrics in `on_evaluation`, and otherwise the newest step's row."""
    folder: Path
    """The checkpoint in `on_save`, the final model in `on_end`, and otherwise the run's output."""
    _requests: Requests = field(repr=False)

    @property
    def is_first_rank(self) -> bool:
        return self.trainer.layout.job.is_first

    def request_save(self) -> None:
        """Saves a checkpoint of this step. It is enough that one rank asks."""
        self._requests.save = True

    def request_stop(self) -> None:
        """Saves this step, exports its model, and makes `train` return. It is enough that one rank asks."""
        self._requests.stop = True


class Callback:
    """Override any of these. Every rank calls them, between steps and on its main thread."""

    def on_step(self, event: CallbackEvent) -> None:
        """After a step has been logged, with its evaluation if it has one."""

    def on_evaluation(self, event: CallbackEvent) -> None:
        """After each evaluation, also the one before step 1."""

    def on_save(self, event: CallbackEvent) -> None:
        """Once a checkpoint is on disk. A run with this hook waits for each save."""

    def on_end(self, event: CallbackEvent) -> None:
        """Once the final model is on disk. It is not called after an error or a signal."""


class Callbacks:
    """One rank's callbacks. The run makes the ranks agree on their requests."""

    def __init__(self, trainer: "Trainer", callbacks: Callback | Iterable[Callback]) -> None:
        self._trainer = trainer
        self._callbacks = [_checked(each) for each in (callbacks if isinstance(callbacks, Iterable) else [callbacks])]
        self._requests = Requests()

    @property
    def awaits_saves(self) -> bool:
        return any(getattr(each.on_save, "__func__", None) is not Callback.on_save for each in self._callbacks)

    def call(self, hook: str, metrics: Metrics, folder: Path) -> None:
        for callback in self._callbacks:
            # A callback may read any weight, and those of the last update may still be arriving.
            self._trainer.roles.wait_for_weights()
            # Each gets a copy, so that none changes what is logged.
            event = CallbackEvent(self._trainer, self._trainer.step, dict(metrics), folder, self._requests)
            getattr(callback, hook)(event)

    def take_requests(self) -> Requests:
        """A request to stop stays."""
        taken = Requests(self._requests.save, self._requests.stop)
        self._requests.save = False
        return taken


def _checked(callback: Any) -> Callback:
    hooks = ", ".join(HOOKS)
    require(
        isinstance(callback, Callback),
        f"callbacks takes instances of a subclass of mpt.Callback, with any of {hooks}. It got {callback!r:.200}.",
    )
    for name in dir(type(callback)):
        is_stray = name.startswith("on_") and name not in HOOKS and callable(getattr(callback, name))
        require(not is_stray, f"{type(callback).__name__}.{name} would never be called. The hooks are {hooks}.")
    return callback
