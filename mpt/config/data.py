"""The `data.*` keys of each kind of job, and those of `mpt preprocess`."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mpt.errors import UsageError, require, require_at_least, require_choice, require_default

OVERLONG_CHOICES = ("error", "drop", "cut_left", "cut_right")


@dataclass
class SourceConfig:
    """What the data of every job has."""

    train: Any = None
    """A file, a glob, a hub id (owner/name, owner/name:split or owner/name:subset:split), or a list of these."""
    eval: Any = None
    """Data to evaluate on, given like data.train, or a mapping of names to several such sets."""
    shuffle: bool = True
    """Visit the training data in a new random order each epoch."""
    chat_template: str | None = None
    """A Jinja chat template, as a file or as text, that replaces the tokenizer's and is saved with the model."""

    def sources(self) -> dict[str, Any]:
        """Each set that is given, by its key."""
        return keyed_sets(self.train, self.eval)


@dataclass
class RowConfig(SourceConfig):
    train: Any = None
    """A file, a glob, a hub id (owner/name[:subset][:split]), a list of these, or a mapping of source names to them."""
    weights: dict[str, float] = field(default_factory=dict)
    """Each source's weight in the mix of rows that are drawn: data.weights.math=3. Without any, sizes decide."""
    as_chat: bool = False
    """Makes each plain-text prompt a user's message, so that the chat template applies."""
    system: str | None = None
    """A system message for rows that have none. It implies data.as_chat."""
    columns: dict[str, str] = field(default_factory=dict)
    """Renames columns, from mpt's name to the file's: data.columns.prompt=question."""
    overlong: str = "error"
    """What happens to a row over the length limit: error, drop, cut_left or cut_right."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Arguments for the chat template, such as enable_thinking. A row's own column of this name overrides them."""
    cache_gib: float = 20.0
    """The size of the cache of tokenised data, in MPT_CACHE_DIR or ~/.cache/mpt. 0 neither reads nor writes it."""

    def __post_init__(self) -> None:
        for key, source in self.sources().items():
            if key == "data.train" and isinstance(source, Mapping):
                _check_named_sources(source)
            else:
                source_names(source, key)
        require_choice("data.overlong", self.overlong, OVERLONG_CHOICES)
        require_at_least(0, "data", self, "cache_gib")
        for name, weight in self.weights.items():
            require(0 <= weight < math.inf, f"data.weights.{name} must be a finite number, 0 or more, not {weight}.")
        require(not self.weights or any(self.weights.values()), "data.weights needs a weight above 0.")
        require(self.system is None or self.system.strip(), "data.system is empty. Give a text, or null for none.")

    @property
    def makes_chats(self) -> bool:
        return self.as_chat or self.system is not None


@dataclass
class DataConfig(RowConfig):
    """Prompts, for RL."""

    max_prompt_tokens: int | None = None
    """The longest prompt allowed. The room that the model's context leaves is always a limit too."""
    skip_solved_after: int | None = None
    """Stops sampling a prompt once all its samples have reached data.solved_reward on this many visits in a row."""
    solved_reward: float = 1.0
    """A sample solves its prompt when its reward is at least this."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, "data", self, "max_prompt_tokens", "skip_solved_after")
        require(math.isfinite(self.solved_reward), "data.solved_reward must be a finite number.")
        if self.skip_solved_after is None:
            require_default("data", self, "solved_reward", when="without data.skip_solved_after")


@dataclass
class ExampleConfig(RowConfig):
    max_tokens: int | None = None
    """The longest example allowed, prompt and answer together. The model's context is always a limit too."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(2, "data", self, "max_tokens")


@dataclass
class CorpusConfig(SourceConfig):
    train: Any = None
    """A folder from mpt preprocess or a .bin/.idx prefix; a list of them; or a blend such as [0.3, a, 0.7, b]."""
    split: str | None = None
    """Shares of each dataset's documents for training, validation and test, such as 900,50,50."""
    sequence_length: int | None = None
    """Tokens in a sequence; null takes the model's context."""
    tokenizer: str | None = None
    """The tokenizer that made the data; null takes the one that mpt preprocess stored, or else the model's."""
    reset_position_ids: bool = False
    """Positions start again after each end-of-document token."""
    reset_attention_mask: bool = False
    """Tokens attend only to their own document."""
    eod_mask_loss: bool = False
    """No loss on what follows an end-of-document token."""

    def __post_init__(self) -> None:
        require_at_least(1, "data", self, "sequence_length")
        for key, source in self.sources().items():
            weighted_prefixes(source, key)
        require(self.split is None or self.eval is None, "Set data.split or data.eval, not both.")
        self.split_edges()

    def split_edges(self) -> list[float]:
        """Where the training, validation and test parts start and end, from 0 to 1."""
        parts = "1" if self.split is None else self.split
        is_valid = re.fullmatch(r" *\d*\.?\d+( *, *\d*\.?\d+){0,2} *", parts) and float(parts.split(",")[0])
        require(is_valid, f"data.split={parts} must be up to three numbers, the first above 0, as in 900,50,50.")
        shares = [float(part) for part in parts.split(",")]
        return [sum(shares[:count]) / sum(shares) for count in range(4)]


@dataclass
class TextConfig:
    train: Any = None
    """The documents: a file, a glob, a hub id, or a list of these."""
    columns: dict[str, str] = field(default_factory=dict)
    """Names the column that holds them, if it is not text: data.columns.text=content."""


@dataclass
class TokenizerConfig:
    path: str | None = None
    """A hub id, a folder (vocab.json and merges.txt are enough) or a sentencepiece model file."""
    vocab_size: int | None = None
    """Trains a sentencepiece tokenizer of this size on the documents instead."""


@dataclass
class PreprocessConfig:
    output: str = "runs/tokens"
    """A new folder for tokens.bin, tokens.idx and the tokenizer."""
    workers: int | None = None
    """Processes that tokenise; null takes one for each core."""
    data: TextConfig = field(default_factory=TextConfig)
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)

    def __post_init__(self) -> None:
        require(self.workers is None or self.workers > 0, f"workers must be at least 1, not {self.workers}.")
        require_at_least(1, "tokenizer", self.tokenizer, "vocab_size")


def keyed_sets(train: Any, evaluation: Any) -> dict[str, Any]:
    """The sets that are given, as data.train and data.eval or data.eval.NAME."""
    if isinstance(evaluation, Mapping):
        sets = {f"data.eval.{name}": each for name, each in evaluation.items()}
    else:
        sets = {} if evaluation is None else {"data.eval": evaluation}
    return sets if train is None else {"data.train": train} | sets


def _check_named_sources(sources: Mapping[Any, Any]) -> None:
    require(sources, "data.train names no source.")
    for name, files in sources.items():
        require(name and isinstance(name, str), f"data.train: a source's name must be text, not {name!r:.60}.")
        source_names(files, f"data.train.{name}")


def weighted_prefixes(source: Any, key: str) -> list[tuple[str, float | None]]:
    """The datasets of a blend. Without weights, each counts by its size."""
    if isinstance(source, Mapping):
        source = [item for prefix, weight in source.items() for item in (weight, prefix)]
    if not (isinstance(source, Sequence) and any(isinstance(item, int | float) for item in source)):
        return [(prefix, None) for prefix in source_names(source, key)]
    weights = source[::2]
    require(
        len(source) % 2 == 0 and all(isinstance(each, int | float) and 0 < each < math.inf for each in weights),
        f"{key} must have a weight above 0 before each dataset, as in [0.3, a, 0.7, b], not {source!r:.80}.",
    )
    return list(zip(source_names(source[1::2], key), weights, strict=True))


def source_names(source: Any, key: str) -> list[str]:
    """The files, globs and hub ids that the value of a config key names."""
    names = source if isinstance(source, Sequence) and not isinstance(source, str) else [source]
    if not names or not all(name and isinstance(name, str | os.PathLike) for name in names):
        raise UsageError(f"{key} must be a file, a glob, a hub id or a list of these, not {source!r:.80}.")
    return [os.fspath(name) for name in names]
