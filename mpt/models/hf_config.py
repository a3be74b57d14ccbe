"""config.json and generation_config.json: checked as they are read, and written so that transformers 4 reads them."""

import json
from pathlib import Path
from typing import Any

from mpt.data.hub_files import SIZE_LIMITS, loading, read_json
from mpt.errors import require
from mpt.models.families import FAMILIES
from mpt.models.families.rope import FULL

GENERATION_FILE = "generation_config.json"


def build_hf_config(path: str, fields: dict[str, Any]) -> Any:
    """transformers' config of a supported model, from the fields of its config.json."""
    from transformers import AutoConfig

    _check_supported(path, fields)
    # mpt runs the family's own architecture, and saves none of the code that this field names.
    fields = {name: value for name, value in fields.items() if name != "auto_map"}
    # Weights are dequantized as they load, so nothing that mpt writes is quantized.
    fields.pop("quantization_config", None)
    with loading("config.json", path):
        config = AutoConfig.for_model(**fields)
        # The class's default is some other model's token. An export would list it, and generation would stop there.
        if "eos_token_id" not in fields and hasattr(config, "eos_token_id"):
            config.eos_token_id = None
        # A config that cannot be written should fail now, and not at the first checkpoint.
        _portable_fields(config)
    return config


def text_config_of(config: Any) -> Any:
    """The part of a multimodal wrapper's config that describes the text model, or else the config itself."""
    return config.text_config if FAMILIES[config.model_type].vision_prefixes else config


def read_generation_config(path: str, fields: dict[str, Any], config: Any) -> dict[str, Any]:
    from transformers import GenerationConfig

    if generation := read_json(path, GENERATION_FILE, required=False):
        return generation
    # Older models keep these settings in config.json, and the config class drops them.
    settings = {name: fields[name] for name in vars(GenerationConfig()) if name in fields}
    is_dropped = any(not hasattr(config, name) for name in settings if not name.startswith("_"))
    return settings if is_dropped else {}


def write_configs(folder: Path, config: Any, generation: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(_portable_fields(config), indent=2, sort_keys=True) + "\n")
    if generation:
        (folder / GENERATION_FILE).write_text(json.dumps(generation, indent=2))


def read_token_ids(path: str, field: object) -> tuple[int, ...]:
    """The value of an `eos_token_id` field, which is null, one id or a list of them."""
    if field is None:
        return ()
    ids: list[Any] = field if isinstance(field, list) else [field]
    are_ids = all(type(each) is int and abs(each) < 1 << 31 for each in ids)
    require(are_ids, f"{path} has eos_token_id={field}, which is neither a token id nor a list of them.")
    return tuple(ids)


def _check_supported(path: str, fields: dict[str, Any]) -> None:
    model_type = str(fields.get("model_type"))
    require(model_type in FAMILIES, f"{path} has model_type={model_type}; mpt supports {', '.join(FAMILIES)}.")
    _check_section(path, fields)
    if isinstance(fields.get("text_config"), dict):
        _check_section(path, fields["text_config"])


def _check_section(path: str, fields: dict[str, Any]) -> None:
    require(fields.get("is_causal", True), f"{path} has is_causal=false; mpt supports only causal models.")
    require(not fields.get("per_layer_config"), f"{path} has a per_layer_config, which mpt does not support.")
    for name in SIZE_LIMITS:
        size = fields.get(name)
        is_size = size is None or (type(size) is int and size > 0)
        require(is_size, f"{path}/config.json has {name}={size!r}, which must be a whole number above 0.")


def _portable_fields(config: Any) -> dict[str, Any]:
    """The fields under the names of transformers 4, which transformers 5 reads too."""
    family = FAMILIES[config.model_type]
    fields = json.loads(config.to_json_string())
    fields = {family.published_fields.get(name, name): value for name, value in fields.items()}
    text_fields = fields["text_config"] if family.vision_prefixes else fields
    if "dtype" in fields:
        # A reader that takes the text model out of its wrapper sees only `text_config`.
        for section in (fields, text_fields):
            section["dtype"] = section["torch_dtype"] = fields["dtype"]
    rope = text_fields.get("rope_parameters")
    if isinstance(rope, dict) and rope.keys() & {"rope_theta", FULL}:
        text_fields.update(family.rope_fields(text_fields.pop("rope_parameters")))
    return fields
