"""Commands whose arguments are a recipe or a file, and then `key=value` pairs."""

import os
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer

from mpt.config.foreign_keys import foreign_key_hint
from mpt.config.schema import schema_keys
from mpt.errors import UsageError

Config = TypeVar("Config")
Settings = Annotated[
    list[str] | None, typer.Argument(metavar="[RECIPE | FILE.yaml] [KEY=VALUE]...", show_default=False)
]


def listing_keys(config_class: type) -> type[typer.core.TyperCommand]:
    """A kind of command whose help ends with the keys of `config_class`."""

    class ListingKeys(typer.core.TyperCommand):
        schema = config_class
        ignore_unknown_options = True  # `read_settings` explains them.

        def format_epilog(self, ctx: Any, formatter: Any) -> None:
            rows = [(f"{name}={key.default_text}", key.meaning) for name, key in schema_keys(self.schema).items()]
            with formatter.section("Keys, with their defaults"):
                formatter.write_dl(rows, col_max=36)

    return ListingKeys


def read_settings(words: list[str] | None, schema: type[Config]) -> Config:
    from mpt.config.settings import load_config

    words = words or []
    for word in words:
        if word.startswith("--"):
            option = word.partition("=")[0]
            hint = foreign_key_hint(option.removeprefix("--").replace("-", "_"), None, schema_keys(schema))
            advice = "Keys take no dashes, as in key=value; --help lists the keys and the options."
            raise UsageError(f"{option} is not an option.{hint} {advice}")
    has_source = bool(words) and ("=" not in words[0] or os.path.isfile(words[0]))
    if has_source:
        return load_config(words[0], words[1:], schema)
    return load_config(None, words, schema)


def add_keyed_command(app: typer.Typer, name: str, schema: type[Config], run: Callable[[Config], None]) -> None:
    """`run` gets the checked config. Its docstring is the command's help."""

    @app.command(name, cls=listing_keys(schema), help=run.__doc__)
    def command(settings: Settings = None) -> None:
        run(read_settings(settings, schema))
