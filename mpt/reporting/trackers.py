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
        board = run = None
        if config.log.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            board = stack.enter_context(SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1 if step else 0))
        if config.log.wandb:
            wandb, id_file = importlib.import_module("wandb"), folder / "wandb_id"
            if not id_file.exists():
                write_atomically(id_file, uuid.uuid4().hex)
            identity = {"project": config.log.wandb, "name": folder.name, "id": id_file.read_text(), "resume": "allow"}
            settings = wandb.Settings(quiet=True, console="off")
            run = stack.enter_context(
                wandb.init(**identity, dir=folder, config=flat_settings(config), settings=settings)
            )
            # Its own step cannot go back, as that of a resumed run may.
            run.define_metric("*", step_metric="step")

        def track(step: int, metrics: Mapping[str, float | None]) -> None:
            known = {name: value for name, value in metrics.items() if value is not None and name != "step"}
            if run:
                run.log(known | {"step": step})
            if board:
                for name, value in known.items():
                    board.add_scalar(name, value, step)
                board.flush()

        yield track
