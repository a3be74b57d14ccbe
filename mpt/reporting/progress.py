"""The progress bar of the commands that work through a data set."""

import sys

from tqdm import tqdm

from mpt.errors import printable

SECONDS_BETWEEN_LOG_LINES = 30


def progress_bar(title: str, total: int, done: int, unit: str, is_shown: bool) -> tqdm:
    """A bar on stderr. If that is a log file and no terminal, it is drawn only now and then."""
    interval = 0.2 if sys.stderr.isatty() else SECONDS_BETWEEN_LOG_LINES
    options = {"mininterval": interval, "maxinterval": SECONDS_BETWEEN_LOG_LINES, "miniters": 1, "smoothing": 0}
    return tqdm(desc=printable(title), total=total, initial=done, unit=f" {unit}", disable=not is_shown, **options)
