"""The `data.*` keys."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mpt.errors import UsageError

OVERLONG_CHOICES = ("error", "drop", "cut_left", "cut_right")


@dataclass
class DataConfig:
    train: Any = None
    """A file, a glob, a hub id (owner/name, owner/name:split or owner/name:subset:split), or a list of these."""
    eval: Any = None
    """Prompts to evaluate on, given like data.train, or a mapping of names to several such sets."""
    columns: dict[str, str] = field(default_factory=dict)
    """Renames columns, from mpt's name to the file's: data.columns.prompt=question."""
    shuffle: bool = True
    """Visit the training rows in a new random order each epoch."""
    max_prompt_tokens: int | None = None
    """The longest prompt allowed. The room that the model's context leaves is always a limit too."""
    overlong: str = "error"
    """What happens to a prompt over the limit: error, drop, cut_left or cut_right."""
    chat_template: str | None = None
    """A Jinja chat template, as a file or as text, to use instead of the tokenizer's."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Arguments for the chat template, such as enable_thinking. A row's own column of this name overrides them."""

    def __post_init__(self) -> None:
        if self.train is not None:
            source_names(self.train, "data.train")
        if isinstance(self.eval, Mapping):
            for name, source in self.eval.items():
                source_names(source, f"data.eval.{name}")
        elif self.eval is not None:
            source_names(self.eval, "data.eval")
        if self.max_prompt_tokens is not None and self.max_prompt_tokens < 1:
            raise UsageError(f"data.max_prompt_tokens must be at least 1, not {self.max_prompt_tokens}.")
        if self.overlong not in OVERLONG_CHOICES:
            raise UsageError(f"data.overlong must be one of {', '.join(OVERLONG_CHOICES)}, not {self.overlong!r}.")


def source_names(source: Any, key: str) -> list[str]:
    """The files, globs and hub ids that the value of a config key names."""
    names = source if isinstance(source, Sequence) and not isinstance(source, str) else [source]
    if not names or not all(name and isinstance(name, str | os.PathLike) for name in names):
        raise UsageError(f"{key} must be a file, a glob, a hub id or a list of these, not {source!r:.80}.")
    return [os.fspath(name) for name in names]
