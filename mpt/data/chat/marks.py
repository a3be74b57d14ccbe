"""Stand-ins that pass through any template unchanged, and that no user's text can contain."""

import re
import secrets

# Lower-case letters and digits survive JSON, repr and trimming. No result depends on which are drawn.
PREFIX = f"mpt{secrets.token_hex(6)}"


def mark(name: str | int) -> str:
    """No mark is the start of another."""
    return f"{PREFIX}{name}z0z"


ESCAPE = re.compile(mark("text([0-9a-f]+)"))


def escape(text: str) -> str:
    return mark(f"text{text.encode().hex()}")


def unescape(digits: str) -> str:
    return bytes.fromhex(digits).decode()


def readable(text: str) -> str:
    """For a message that quotes what a template was given."""
    return ESCAPE.sub(lambda found: unescape(found[1]), text).replace(PREFIX, "")
