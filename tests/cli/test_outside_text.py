"""Text from a model, a file or a key is shown, and never acts on the terminal."""

import os

import pytest

from mpt.cli.failure import ending_the_job_on_failure
from mpt.errors import UsageError
from mpt.reporting.console import Console

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b1m\r\u202e\udc80"


class Hostile(Exception):
    def __repr__(self):
        return HOSTILE


def assert_is_text(printed):
    assert "title" in printed
    assert all(line.isprintable() for line in printed.split("\n"))


def test_the_console_escapes_everything(capsys):
    console = Console(True)
    console.say(HOSTILE)
    console.evaluation(1, {f"eval/{HOSTILE}/reward": 1.0})
    assert_is_text(capsys.readouterr().out)


@pytest.mark.parametrize("kind", [UsageError, RuntimeError, Hostile])
def test_errors_and_tracebacks_are_escaped(capsys, monkeypatch, kind):
    monkeypatch.setattr(os, "_exit", (codes := []).append)
    error = kind(HOSTILE)
    error.add_note(HOSTILE)
    with ending_the_job_on_failure():
        raise error from ValueError(HOSTILE)
    assert codes == [2 if kind is UsageError else 1]
    assert_is_text(capsys.readouterr().err)
