"""`mpt preprocess`."""

import typer

from mpt.cli.keyed import add_keyed_command
from mpt.config.data import PreprocessConfig


def preprocess(config: PreprocessConfig) -> None:
    """Tokenise text for pretraining. To try it: mpt preprocess tiny_preprocess"""
    from mpt.data.preprocess import preprocess

    documents, tokens = preprocess(config)
    print(f"{documents:,} documents with {tokens:,} tokens are in {config.output}")


def add_to(app: typer.Typer) -> None:
    add_keyed_command(app, "preprocess", PreprocessConfig, preprocess)
