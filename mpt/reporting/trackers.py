"""Sends a run's metrics to TensorBoard and to Weights & Biases, on request."""

import contextlib
import importlib.util
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from mpt.config.run import LogConfig, RunConfig
from mpt.config.settings import flat_settings
from mpt.errors import require
from mpt.files.atomic import write_atomically

Track = Callable[[int, Mapping[str, float | None]], None]


def check_installed(config: LogConfig) -> None:
    for name in ("tensorboard", "wandb"):
        require(not getattr(config, name) or importlib.util.find_spec(name), f"log.{name} needs: pip install {name}")


@contextlib.contextmanager
def tracking(config: RunConfig, folder: Path, step: int) -> Iterator[Track]:
    """`step` is the last one that the run keeps from before. A resumed run carries on in the same curves."""
    with contextlib.ExitStack() as stack:
        trackers = []
        if config.log.tensorboard:
            trackers.append(stack.enter_context(_tensorboard(folder, step)))
        if config.log.wandb:
            trackers.append(stack.enter_context(_wandb(config, folder)))

        def track(step: int, metrics: Mapping[str, float | None]) -> None:
            known = {name: value for name, value in metrics.items() if value is not None and name != "step"}
            for tracker in trackers:
                tracker(step, known)

        yield track


@contextlib.contextmanager
def _tensorboard(folder: Path, last_kept_step: int) -> Iterator[Track]:
    from torch.utils.tensorboard import SummaryWriter

    purge_step = last_kept_step + 1 if last_kept_step else 0
    with SummaryWriter(str(folder / "tensorboard"), purge_step=purge_step) as writer:

        def track(step: int, metrics: Mapping[str, float | None]) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        yield track


@contextlib.contextmanager
def _wandb(config: RunConfig, folder: Path) -> Iterator[Track]:
    wandb = importlib.import_module("wandb")
    id_file = folder / "wandb_id"
    if not id_file.exists():
        write_atomically(id_file, uuid.uuid4().hex)
    with wandb.init(
        project=config.log.wandb,
        name=folder.name,
        id=id_file.read_text(),
        resume="allow",
        dir=folder,
        config=flat_settings(config),
        settings=wandb.Settings(quiet=True, console="off"),
    ) as run:
        # wandb's own step cannot go back, as that of a resumed run may.
        run.define_metric("*", step_metric="step")
        yield lambda step, metrics: run.log({**metrics, "step": step})
