"""Reads and writes a tokenizer's files. Importing transformers takes seconds, so it waits until needed."""

import functools
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from mpt.data.hub_files import fetch, loading, read_json, read_model_config, require_at_most_mib
from mpt.data.hub_turns import ask_once

CONFIG_FILE = "tokenizer_config.json"
BACKEND_FILE = "tokenizer.json"
SENTENCEPIECE_FILE = "tokenizer.model"
TEKKEN_FILE = "tekken.json"
MAX_FILE_MIB = 256
_VOCABULARY_FILES = (BACKEND_FILE, SENTENCEPIECE_FILE, TEKKEN_FILE, "vocab.json", "merges.txt")
_OTHER_FILES = ("added_tokens.json", "special_tokens_map.json", "chat_template.jinja")
# These describe one process's way of loading, or code that is not saved.
_UNSAVED_FIELDS = ("backend", "is_local", "local_files_only", "from_slow", "auto_map", "fix_mistral_regex")


def load_tokenizer(path: str | os.PathLike[str]) -> Any:
    """A folder or a hub id gives a tokenizer of the `tokenizers` library wherever transformers can make one."""
    with loading("a tokenizer", path):
        path = os.path.expanduser(path)
        if os.path.isfile(path):
            hf = _load_sentencepiece(path)
        else:
            hf = ask_once(path, "the tokenizer", functools.partial(_load_folder, path))
        # For a folder with only a config.json, transformers makes up a tokenizer with no words.
        if len(hf) <= len(hf.all_special_ids) + 1:
            raise ValueError("it has no tokenizer files")
        # Some fields are first read when a text is encoded.
        hf.encode("")
    return hf


def save_tokenizer(hf: Any, folder: str | os.PathLike[str]) -> None:
    """Writes files from which transformers 4 and 5 get the same tokens as `hf` gives."""
    hf = _converted_from_sentencepiece(hf)
    folder = Path(folder)
    hf.save_pretrained(folder)
    if hf.is_fast:
        fields = _portable_config(hf, json.loads((folder / CONFIG_FILE).read_bytes()))
        (folder / CONFIG_FILE).write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n")
        _save_vocabulary(hf, folder)


def _portable_config(hf: Any, saved: dict[str, Any]) -> dict[str, Any]:
    fields = {name: value for name, value in saved.items() if name not in _UNSAVED_FIELDS}
    # Only this class takes tokenizer.json as it is in both versions. The others rebuild parts of it, each in its way.
    fields["tokenizer_class"] = "PreTrainedTokenizerFast"
    fields |= {name: getattr(hf, name) for name in ("model_input_names", "padding_side", "truncation_side")}
    # transformers 4 sets the pre-tokenizer's option from this field.
    pre_tokenizer = hf.backend_tokenizer.pre_tokenizer
    if hasattr(pre_tokenizer, "add_prefix_space"):
        fields["add_prefix_space"] = pre_tokenizer.add_prefix_space
    # transformers 5 renamed both of these, and still reads the old names.
    if unnamed := fields.pop("extra_special_tokens", None):
        fields["additional_special_tokens"] = unnamed
    if named := fields.pop("model_specific_special_tokens", None):
        fields["extra_special_tokens"] = named
    return fields


def _save_vocabulary(hf: Any, folder: Path) -> None:
    """Adds the files that slow tokenizers and converters read instead of tokenizer.json."""
    from tokenizers import decoders, models

    backend = hf.backend_tokenizer
    target = folder / SENTENCEPIECE_FILE
    if isinstance(backend.model, models.BPE) and isinstance(backend.decoder, decoders.ByteLevel):
        backend.model.save(str(folder))
    elif hf.can_save_slow_tokenizer:
        source = Path(getattr(hf, "vocab_file", None) or "")
        if source.name == SENTENCEPIECE_FILE and source.resolve() != target.resolve():
            shutil.copyfile(source, target)


def _load_folder(path: str, is_cached: bool) -> Any:
    import transformers

    model_fields = read_model_config(path, required=False)
    fields = read_json(path, CONFIG_FILE, required=False)
    backend_file = fetch(path, BACKEND_FILE, required=False)
    for file in (backend_file, *(Path(path, name) for name in _VOCABULARY_FILES + _OTHER_FILES)):
        if file and file.is_file():
            require_at_most_mib(file, MAX_FILE_MIB)
    # With nothing but a vocabulary, the kind of file says more than the model's type does.
    if not fields and not backend_file:
        if tekken_file := fetch(path, TEKKEN_FILE, required=False):
            return _load_tekken(tekken_file)
        if fetch(path, SENTENCEPIECE_FILE, required=False):
            return transformers.TokenizersBackend.from_pretrained(path, local_files_only=is_cached)
        if not model_fields and fetch(path, "merges.txt", required=False):
            return transformers.GPT2Tokenizer.from_pretrained(path, local_files_only=is_cached)
    # mistral-common's backend has no chat template and no offsets, and takes no added tokens.
    options = {"trust_remote_code": False, "mistral_format": False, "local_files_only": is_cached}
    hf = transformers.AutoTokenizer.from_pretrained(path, **options)
    invented = _invented_tokens(hf, fields, backend_file) if backend_file else []
    if invented:
        # Setting these special tokens to None keeps the class from adding them.
        hf = transformers.AutoTokenizer.from_pretrained(path, **options, **dict.fromkeys(invented))
    return _converted_from_sentencepiece(hf)


def _invented_tokens(hf: Any, fields: dict[str, Any], backend_file: Path) -> list[str]:
    """The special tokens that the tokenizer's class added by default, and that the model therefore never had."""
    added = {
        name: token
        for name, token in hf.special_tokens_map.items()
        if name not in fields and hf.convert_tokens_to_ids(token) >= hf.vocab_size
    }
    if not added:
        return []
    declared = {token["content"] for token in json.loads(backend_file.read_bytes())["added_tokens"]}
    legacy_fields = read_json(hf.name_or_path, "special_tokens_map.json", required=False)
    return [name for name, token in added.items() if token not in declared and name not in legacy_fields]


def _load_tekken(file: Path) -> Any:
    from transformers.integrations.mistral import convert_tekken_tokenizer

    hf = convert_tekken_tokenizer(str(file))
    # Mistral's models read BOS before every text.
    hf.add_bos_token = True
    return hf


def _load_sentencepiece(path: str) -> Any:
    import sentencepiece
    from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

    require_at_most_mib(Path(path), MAX_FILE_MIB)
    try:
        model = sentencepiece.SentencePieceProcessor(model_file=path)
    except RuntimeError:
        raise ValueError("it is not a sentencepiece model. For other tokenizers, name the folder.") from None
    ids = {"unk": model.unk_id(), "bos": model.bos_id(), "eos": model.eos_id(), "pad": model.pad_id()}
    special = {f"{name}_token": model.id_to_piece(token) for name, token in ids.items() if token >= 0}
    return SentencePieceBackend(vocab_file=path, special_tokens_pattern="none", **special)


def _converted_from_sentencepiece(hf: Any) -> Any:
    """Converts a bare sentencepiece model, for which transformers 4 has no class. Others are returned as they are."""
    import transformers

    if type(hf).__name__ != "SentencePieceBackend":
        return hf
    with tempfile.TemporaryDirectory() as folder:
        hf.save_pretrained(folder)
        converted = transformers.TokenizersBackend.from_pretrained(folder)
    converted.vocab_file = hf.vocab_file
    return converted
