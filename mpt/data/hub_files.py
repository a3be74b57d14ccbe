"""Finds and reads the small files of a model's folder or hub repository. Their content is not trusted."""

import contextlib
import json
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpt.data.hub_turns import ask_once
from mpt.errors import UsageError, require

HUB_ADVICE = "Check the spelling and the connection. A gated or private model needs access, and `hf auth login`."
MAX_JSON_MIB = 32
MAX_JSON_DEPTH = 32
MAX_VOCAB_SIZE = 1 << 22
MAX_POSITIONS = 1 << 24
SIZE_LIMITS = {
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers"), 1024),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_decoder_layers"), 1024),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "n_head", "head_dim"), 4096),
    **dict.fromkeys(("hidden_size", "n_embd", "n_embed", "word_embed_proj_dim"), 1 << 17),
    **dict.fromkeys(("intermediate_size", "n_inner", "ffn_dim", "moe_intermediate_size"), 1 << 20),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"), 4096),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 4096),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 4096),
    "linear_conv_kernel_dim": 64,
    "shared_expert_intermediate_size": 1 << 20,
    **dict.fromkeys(("max_position_embeddings", "n_positions"), MAX_POSITIONS),
    "vocab_size": MAX_VOCAB_SIZE,
    "num_labels": 1 << 16,
}
"""The largest value of each size in config.json. transformers builds lists of some of them as it reads the file."""


def fetch(path: str, filename: str, required: bool = True) -> Path | None:
    """Returns the local path of a file of a folder or hub repository, or None if it is neither there nor required."""
    from transformers.utils import cached_file

    path = os.path.expanduser(path)
    require(not os.path.isfile(path), f"{path} is a file. Name the model's folder.")

    def find(is_cached: bool) -> str | None:
        return cached_file(path, filename, local_files_only=is_cached, _raise_exceptions_for_missing_entries=False)

    try:
        found = ask_once(path, filename, find)
    except (OSError, ValueError) as error:
        # The hub's rules for ids would not help someone who mistyped a folder.
        is_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path)
        cause = f": {str(error).strip().splitlines()[0]} {HUB_ADVICE}" if is_id else f" (looked from {Path.cwd()})."
        raise UsageError(f"{path} is neither a folder nor a model that the hub will serve{cause}") from None
    unserved = "" if os.path.isdir(path) else f" It is no folder, so the hub was asked. {HUB_ADVICE}"
    require(found or not required, f"{path} has no {filename}.{unserved}")
    return Path(found) if found else None


def require_at_most_mib(file: Path, limit: int) -> None:
    require(file.stat().st_size <= limit << 20, f"{file} is larger than the limit of {limit} MiB.")


def read_json(path: str, filename: str, required: bool = True) -> dict[str, Any]:
    """A JSON object. It is empty if the file is neither there nor required."""
    file = fetch(path, filename, required)
    if file is None:
        return {}
    require_at_most_mib(file, MAX_JSON_MIB)
    too_deep = f"{file} is nested deeper than the limit of {MAX_JSON_DEPTH} levels."
    try:
        fields = json.loads(file.read_bytes())
    except RecursionError:
        raise UsageError(too_deep) from None
    except (ValueError, OSError) as error:
        raise UsageError(f"{file} cannot be read as JSON: {error}") from None
    require(isinstance(fields, dict), f"{file} must hold a JSON object.")
    require(sum(1 for _ in _levels(fields)) <= MAX_JSON_DEPTH, too_deep)
    return fields


def read_model_config(path: str, required: bool = True) -> dict[str, Any]:
    """The fields of a config.json whose sizes, also those of its sub-models, are within the limits."""
    fields = read_json(path, "config.json", required)
    sections = (each for level in _levels(fields) for each in level if isinstance(each, dict))
    for section in sections:
        for name in section.keys() & SIZE_LIMITS.keys():
            size = section[name]
            limit = SIZE_LIMITS[name]
            if isinstance(size, int | float):
                require(size <= limit, f"{path}/config.json has {name}={size}, over the limit of {limit:,}.")
    return fields


@contextlib.contextmanager
def loading(what: str, path: str | os.PathLike[str]) -> Iterator[None]:
    """Turns any failure to load from `path` into a UsageError.

    It also keeps transformers quiet, whose warnings repeat the text of the files unescaped.
    """
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except BaseException as error:
        # A bad file can raise any type. Rust's panics are not even an Exception, and their class cannot be imported.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise UsageError(f"Cannot load {what} from {os.fspath(path)}: {_cause(error)}") from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _cause(error: BaseException) -> str:
    first, _, rest = str(error).strip().partition("\n")
    if first.endswith(":"):
        first += " " + rest.strip().partition("\n")[0]
    return first if isinstance(error, OSError | ValueError | ImportError) else f"{type(error).__name__}: {first}"


def _levels(value: Any) -> Iterator[list[Any]]:
    """The objects and arrays of a JSON value, by depth."""
    level = [value]
    while level:
        yield level
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        level = [child for child in children if isinstance(child, dict | list)]
