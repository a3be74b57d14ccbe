"""Writes the table of keys in docs/configuration.md from the config classes."""

from collections import defaultdict
from pathlib import Path

import typer

from mpt.cli.main import build_app
from mpt.config.schema import schema_keys

PAGE = Path(__file__).parents[1] / "docs" / "configuration.md"
MARK = "<!-- Written by tools/write_key_reference.py from here on. -->\n"


def schemas() -> dict[str, type]:
    """The config class of each command that takes keys."""
    commands = typer.main.get_command(build_app()).commands
    return {name: command.schema for name, command in commands.items() if hasattr(command, "schema")}


def page() -> str:
    sections: dict[str, dict[tuple[str, str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for command, schema in schemas().items():
        for name, key in schema_keys(schema).items():
            section = name.partition(".")[0] if "." in name else ""
            sections[section][name, key.default_text, key.meaning].append(command)
    lines = []
    for section, rows in sorted(sections.items()):
        lines += ["", f"## {section or 'Top level'}", "", "| Key | Default | Meaning | Commands |", "|---|---|---|---|"]
        for (name, default, meaning), commands in sorted(rows.items()):
            lines.append(
                f"| `{name}` | `{default or ' '}` | {meaning.replace('|', '/')} | {', '.join(sorted(commands))} |"
            )
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
