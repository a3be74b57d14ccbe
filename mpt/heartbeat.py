"""Lets long work show that it is advancing, so that the watchdog can tell a slow rank from one that loops forever.

The count belongs to the process, as the watchdog's question does.
"""

_beats = 0


def beat() -> None:
    """Call this when a piece of work is done, and never from a loop that only waits."""
    global _beats
    _beats += 1


def count() -> int:
    return _beats
