"""Warnings for the options that have never run on a GPU."""

from mpt.config.run import RunConfig


def untested_warnings(config: RunConfig) -> list[str]:
    options = {"optim.implementation=apex": config.optim.implementation == "apex", "train.fp8=true": config.train.fp8}
    return [
        f"Warning: {option} has never run on a GPU. Test it here with: python tools/gpu_check.py --only library"
        for option, is_on in options.items()
        if is_on
    ]
