"""`mpt eval`."""

from typing import Annotated

import typer

import mpt
from mpt.cli.eval_settings import read_evaluation
from mpt.cli.jobs import JOBS

Words = Annotated[
    list[str] | None,
    typer.Argument(metavar="[RUN | CHECKPOINT | RECIPE | FILE.yaml] [KEY=VALUE]...", show_default=False),
]
Job = Annotated[
    str | None, typer.Option(help=f"{', '.join(JOBS)}. By default the run, the keys or the data say which.")
]


def evaluate(words: Words = None, job: Job = None) -> None:
    """Evaluate a model on data.eval, and train nothing.

    It takes the keys of a training job, which mpt JOB --help lists. The same command again resumes the evaluation.
    """
    kind, config, trained_reference = read_evaluation(words or [], job)
    from mpt.training.standalone_evaluation import evaluate_alone

    evaluate_alone(getattr(mpt, kind.trainer), config, trained_reference)


def add_to(app: typer.Typer) -> None:
    app.command("eval", context_settings={"ignore_unknown_options": True})(evaluate)
