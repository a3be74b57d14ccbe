"""The error for mistakes that the user can mend."""

import difflib
from collections.abc import Collection


class UsageError(ValueError):
    """A wrong key, file or model. The message names the cause, so the command line shows no traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def require_choice(key: str, value: object, choices: Collection[str]) -> None:
    require(value in choices, f"{key}={value} is not one of: {', '.join(choices)}.")


def require_at_least(minimum: float, section: str, config: object, *names: str, inclusive: bool = True) -> None:
    """Checks the named fields of a config section. None passes, NaN does not."""
    for name in names:
        value = getattr(config, name)
        passes = value is None or value > minimum or (inclusive and value == minimum)
        require(passes, f"{section}.{name} must be {'at least' if inclusive else 'above'} {minimum}, not {value}.")


def require_default(section: str, config: object, *names: str, when: str) -> None:
    """Refuses keys that would be ignored. `when` completes "has no effect"."""
    for name in names:
        value = getattr(config, name)
        require(value == getattr(type(config), name), f"{section}.{name}={value} has no effect {when}.")


def suggestion(word: str, known: Collection[str]) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word, known, n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
