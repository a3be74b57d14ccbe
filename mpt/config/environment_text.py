"""Text that came from `${oc.env:NAME}`, and the forms of it that may be stored, shown and compared."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from mpt.credentials import HIDDEN, hide_in_urls, names_a_credential

URL_PASSWORD_VARIABLE = "MPT_URL_PASSWORD"
_DIGEST = re.compile(r" \(digest ([0-9a-f]{8})\)$")


class Piece(NamedTuple):
    text: str
    variable: str | None = None
    """The environment variable that gave the text."""


class EnvironmentText(str):
    """A string that remembers which of its pieces came from the environment. Its repr names them instead."""

    pieces: tuple[Piece, ...]

    def __repr__(self) -> str:
        return repr(shown(self))


def joined(pieces: Iterable[Piece]) -> str:
    pieces = tuple(pieces)
    text = "".join(piece.text for piece in pieces)
    if not any(piece.variable for piece in pieces):
        return text
    marked = EnvironmentText(text)
    marked.pieces = pieces
    return marked


def pieces_of(text: str) -> tuple[Piece, ...]:
    return text.pieces if isinstance(text, EnvironmentText) else (Piece(text),)


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """Changes every string and path in a value, in the keys of mappings too."""
    if isinstance(value, Mapping):
        return {map_text(key, change): map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(item, change) for item in value]
    return change(os.fspath(value)) if isinstance(value, str | os.PathLike) else value


def variables_in(value: Any) -> dict[str, str]:
    """The environment variables that gave any text in a value, with what they gave."""
    found: dict[str, str] = {}

    def note(text: str) -> str:
        found.update({piece.variable: piece.text for piece in pieces_of(text) if piece.variable})
        return text

    map_text(value, note)
    return found


def escape(text: str) -> str:
    """Makes every `${` literal. The backslashes before it are doubled."""
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", text)


def expression(text: str, passwords: dict[str, str]) -> str:
    """What a config file holds to give `text` again. A URL's password is replaced by a variable for it.

    `passwords` collects the variable that stands for each password.
    """
    # Private-use characters hold the places of the variables while the URLs are searched.
    free = (character for character in map(chr, range(0xF0000, 0x110000)) if character not in text)
    references: dict[str, str] = {}

    def place(reference: str) -> str:
        holder = next(free)
        references[holder] = f"${{oc.env:{reference}}}"
        return holder

    def place_password(password: str) -> str:
        if all(character in references for character in password):
            return password
        name = f"{URL_PASSWORD_VARIABLE}_{len(passwords) + 1}" if passwords else URL_PASSWORD_VARIABLE
        return place(f"{passwords.setdefault(password, name)},hidden")

    held = "".join(place(piece.variable) if piece.variable else piece.text for piece in pieces_of(text))
    written = escape(hide_in_urls(held, place_password))
    if not references:
        return written
    before_holder = rf"(?<!\\)(\\*)([{''.join(references)}])"
    return re.sub(before_holder, lambda match: 2 * match[1] + references[match[2]], written)


def shown(text: str) -> str:
    """The text as messages show it: with the names of variables for their values, and without URLs' passwords."""
    pieces = pieces_of(text)
    if len(pieces) == 1 and not pieces[0].variable:
        return hide_in_urls(text)
    # The colon of a reference would look like the start of a password.
    held = "".join(f"${{oc.env\0{piece.variable}}}" if piece.variable else piece.text for piece in pieces)
    return hide_in_urls(held).replace("${oc.env\0", "${oc.env:")


def recorded(value: Any, name: str) -> Any:
    """A setting as manifests and trackers hold it. `name` is its key.

    Text from the environment is shown by its variable. Unless that is a credential, a digest makes a change noticed.
    """
    if isinstance(value, Mapping):
        return {recorded(key, ""): recorded(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [recorded(item, name) for item in value]
    if not isinstance(value, str | os.PathLike):
        return value
    text = os.fspath(value)
    if all(_is_credential(piece, name) for piece in pieces_of(text) if piece.variable):
        return shown(text)
    return f"{shown(text)} (digest {_digest(text, name)})"


def comparable(saved: Any, current: Any, name: str) -> Any:
    """A saved setting in a form that is safe to show, and that equals `recorded(current)` if it means the same.

    Checkpoints of version 0.1 hold the values of variables and the passwords of URLs.
    """
    if isinstance(saved, Mapping) and isinstance(current, Mapping):
        result = {}
        for key, item in saved.items():
            match = next((each for each in current if _is_same_key(key, each)), None)
            if match is None:
                result[recorded(key, "")] = comparable(item, None, str(key))
            else:
                result[recorded(match, "")] = comparable(item, current[match], str(key))
        return result
    if isinstance(saved, list) and isinstance(current, list | tuple):
        padded = [*current, *[None] * len(saved)]
        return [comparable(item, partner, name) for item, partner in zip(saved, padded, strict=False)]
    if not isinstance(saved, str):
        return recorded(saved, name)
    if isinstance(current, str) and _is_same_text(saved, current, name):
        return recorded(current, name)
    if "${oc.env:" in saved:
        return saved
    may_be_secret = isinstance(current, EnvironmentText) or names_a_credential(name)
    return HIDDEN if may_be_secret else hide_in_urls(saved)


def _is_credential(piece: Piece, name: str) -> bool:
    return piece.variable is not None and (names_a_credential(piece.variable) or names_a_credential(name))


def _meaning(text: str, name: str) -> str:
    """The text without its credentials."""
    return hide_in_urls("".join(HIDDEN if _is_credential(piece, name) else piece.text for piece in pieces_of(text)))


def _digest(text: str, name: str) -> str:
    return hashlib.sha256(_meaning(text, name).encode(errors="surrogatepass")).hexdigest()[:8]


def _is_same_key(saved: Any, current: Any) -> bool:
    """JSON has turned the keys that were numbers into text."""
    return _is_same_text(str(saved), current, "") if isinstance(current, str) else str(saved) == str(current)


def _is_same_text(saved: str, current: str, name: str) -> bool:
    digest = _DIGEST.search(saved)
    if saved == recorded(current, name) or (digest and digest[1] == _digest(current, name)):
        return True
    if not any(_is_credential(piece, name) for piece in pieces_of(current)):
        return hide_in_urls(saved) == _meaning(current, name)
    any_credential = ".*".join(map(re.escape, _meaning(current, name).split(HIDDEN)))
    return bool(re.fullmatch(any_credential, _DIGEST.sub("", saved), re.DOTALL))
