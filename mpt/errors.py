"""The error for mistakes that the user can mend."""

import difflib
import re
from collections.abc import Collection

from mpt.credentials import hide_credentials

MAX_MESSAGE_CHARACTERS = 4000
# Control characters but tab and newline, the marks that reverse the direction of text, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class UsageError(ValueError):
    """A wrong key, file or model. The message names the cause, so the command line shows no traceback."""

    def __init__(self, message: object = "") -> None:
        super().__init__(printable(str(message)))


def printable(text: str, limit: int = MAX_MESSAGE_CHARACTERS) -> str:
    """Text that is safe to show: credentials are hidden, control characters escaped, and a long middle left out."""
    if len(text) > limit:
        kept = limit // 3
        # Hidden before the cut, which could leave a part of a credential that is no longer recognised.
        start, end = hide_credentials(text[:limit])[:kept], hide_credentials(text[-limit:])[-kept:]
        text = f"{start} [... {len(text) - 2 * kept:,} characters ...] {end}"
    else:
        text = hide_credentials(text)
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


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
    nearest = difflib.get_close_matches(word[:200], known, n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
