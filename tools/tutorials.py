"""Reads the files and commands of a tutorial from its Markdown, for the tests and for `tools.check_install`.

A code block is a file if the sentence before it ends with "as `NAME`:". A block in `sh` holds commands. The part of a
page that needs GPUs starts at a heading "On GPUs", and is not read.
"""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

TUTORIALS = Path(__file__).parents[1] / "docs" / "tutorials"
_BLOCK = re.compile(
    r"(?:\sas\s`(?P<name>[\w.]+)`:\n\n)?^```(?P<language>\w+)\n(?P<text>.*?)^```", re.DOTALL | re.MULTILINE
)


@dataclass
class Tutorial:
    files: dict[str, str]
    commands: list[list[str]]

    def write_files(self, folder: Path) -> None:
        for name, text in self.files.items():
            (folder / name).write_text(text)


def read_tutorial(page: str) -> Tutorial:
    """`page` is the Markdown's text."""
    tutorial = Tutorial({}, [])
    for block in _BLOCK.finditer(page.partition("\n## On GPUs")[0]):
        if block["name"]:
            tutorial.files[block["name"]] = block["text"]
        elif block["language"] == "sh":
            lines = block["text"].replace("\\\n", "").splitlines()
            tutorial.commands += [words for line in lines if (words := shlex.split(line, comments=True))]
    return tutorial
