"""What the training commands share."""

import pkgutil

from mpt.errors import require
from mpt.training.config import RunConfig


def run_job(trainer_class: str, config: RunConfig) -> None:
    """The trainer is named as `module:class`, so that what can be checked without torch is checked before it loads."""
    from mpt.training.output import Output

    require(config.model.path, "Set model.path to a hub id or a folder, or name a recipe, as in: mpt ppo sentiment")
    Output(config).check()
    from mpt.parallel.rendezvous import join_job
    from mpt.training.watchdog import SLOW_FACTOR, watched

    build = pkgutil.resolve_name(trainer_class)
    join_job(SLOW_FACTOR * config.parallel.timeout)
    with watched(config.parallel.timeout, lambda: ("load", 0)):
        trainer = build(config)
        trainer.layout.job.barrier()
    trainer.train(keep_rows=False)
    trainer.close()
