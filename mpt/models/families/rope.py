"""Reads transformers' `rope_parameters`, and writes them in the forms that transformers 4 reads."""

import math
from typing import Any, NamedTuple

from mpt.errors import require
from mpt.models.rotary import RotarySpec

# Within the model's context each of these is one fixed table.
ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")
FULL = "full_attention"
SLIDING = "sliding_attention"


class Rope(NamedTuple):
    max_positions: int
    rotary: RotarySpec
    window_rotary: RotarySpec | None = None


def read_head_dim(hf: Any) -> int:
    return getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads


def read_rope(hf: Any, partial: bool = False, kinds: tuple[str, ...] = ROPE_TYPES) -> Rope:
    """With `partial`, the family can rotate a part of each head."""
    rotary = _read_rotary(hf, None, partial, kinds)
    return Rope(_read_max_positions(hf, hf.rope_parameters), rotary)


def read_rope_by_layer_type(hf: Any) -> Rope:
    """For the families whose layers with a window have rope parameters of their own."""
    main_type = FULL if FULL in hf.layer_types else SLIDING
    rotary = _read_rotary(hf, main_type)
    window_rotary = None
    if SLIDING in hf.layer_types:
        require(hf.sliding_window is not None, f"layer_types has {SLIDING}, so sliding_window must be set.")
        window_rotary = _read_rotary(hf, SLIDING)
    max_positions = _read_max_positions(hf, hf.rope_parameters[main_type])
    return Rope(max_positions, rotary, None if window_rotary == rotary else window_rotary)


def _read_rotary(
    hf: Any, layer_type: str | None, partial: bool = False, kinds: tuple[str, ...] = ROPE_TYPES
) -> RotarySpec:
    rope = hf.rope_parameters[layer_type] if layer_type else hf.rope_parameters
    kind = rope.get("rope_type", "default")
    require(kind in kinds, f"mpt does not support rope_type={kind}; it has {', '.join(kinds)}.")
    share = rope.get("partial_rotary_factor", 1)
    require(partial or share == 1, f"mpt does not support a partial_rotary_factor in {hf.model_type} models.")
    head_dim = read_head_dim(hf)
    rotated = int(head_dim * share)
    is_whole_pairs = share == 1 or rotated in range(2, head_dim + 1, 2)
    require(is_whole_pairs, f"partial_rotary_factor={share} must leave an even number of a head's {head_dim} features.")
    for name in ("rope_theta", "factor", "original_max_position_embeddings"):
        value = rope.get(name)
        is_valid = value is None or (type(value) in (int, float) and 0 < value < math.inf)
        require(is_valid, f"{name} must be a number above 0, not {value!r}.")
    if kind == "default":
        return RotarySpec(tuple(rope["rope_theta"] ** (-pair / rotated) for pair in range(0, rotated, 2)))
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](hf, layer_type=layer_type)
    return RotarySpec(tuple(frequencies.tolist()), amplitude)


def _read_max_positions(hf: Any, rope: dict[str, Any]) -> int:
    kind = rope.get("rope_type")
    if kind == "longrope" and rope["short_factor"] != rope["long_factor"]:
        # A longer sequence would get other angles at all of its positions, so a token's log-prob would depend on how
        # many tokens follow it. The sampler cannot know that.
        return min(hf.max_position_embeddings, rope["original_max_position_embeddings"])
    if kind == "yarn" and rope["factor"] is not None:
        # YaRN stretches the original context by its factor. Qwen's recipe leaves `max_position_embeddings` as it was.
        return max(hf.max_position_embeddings, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return hf.max_position_embeddings


def flat_rope_fields(rope: dict[str, Any]) -> dict[str, Any]:
    """The fields of config.json that stand for `rope_parameters` in both transformers 4 and 5.

    transformers 4 would ignore `rope_parameters` without a word, and use a rotary base of 10,000.
    """
    scaling = dict(rope)
    fields = {name: scaling.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in scaling}
    return fields | {"rope_scaling": None if scaling.get("rope_type", "default") == "default" else scaling}


def layered_rope_fields(rope: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 reads the parameters by layer type. Version 4 reads those of full attention, beside them."""
    return {"rope_parameters": rope} | flat_rope_fields(rope[FULL])
