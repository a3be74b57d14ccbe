"""Recognises credentials, so that they stay out of files and messages."""

import os
import re
from collections.abc import Callable

HIDDEN = "***"
_SHORTEST_VALUE = 8  # A shorter value would be found in ordinary words.
_NAME = re.compile(
    r"(key|token|secret|password|passwd|credential)(?![a-z])|(?<![a-z])(pass|auth|sig|signature|secrets|credentials)(?![a-z])",
    re.IGNORECASE,
)
_IN_URL = re.compile(
    r"""
      (?P<user> ://[^\s/:@"]{0,256}: ) (?!\d+[/?\#,'\]]) (?P<password> (?:(?!://)[^\s"]){1,4096} ) (?=@)
    | (?<=://) (?P<token> [^\s/:@"]{1,4096} ) (?=@)
    | (?<=[?&]) (?P<name> [\w.-]{1,64}= ) (?P<value> [^\s&\#"']+ )
    """,
    re.VERBOSE,
)


def names_a_credential(name: str) -> bool:
    """True for OPENAI_API_KEY, HF_TOKEN and db_password, but not for TOKENIZER or max_tokens."""
    return bool(_NAME.search(name))


def hide_in_urls(text: str, substitute: Callable[[str], str] = lambda _: HIDDEN) -> str:
    """Replaces the credentials in `user:password@host`, `token@host` and `?api_key=value`."""

    def replace(match: re.Match[str]) -> str:
        if match["name"] and not names_a_credential(match["name"]):
            return match[0]
        return (match["user"] or match["name"] or "") + substitute(
            match["password"] or match["token"] or match["value"]
        )

    return _IN_URL.sub(replace, text) if "://" in text else text


def hide_credentials(text: str) -> str:
    """Hides the credentials in URLs, and the values of environment variables that are named like credentials."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_VALUE and value in text and names_a_credential(name):
            text = text.replace(value, HIDDEN)
    return hide_in_urls(text)
