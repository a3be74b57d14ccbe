"""Compares the arguments that Megatron-LM saved with the model that its weights are about to become.

Names and shapes are checked elsewhere. These are the settings that tensors do not show. An argument that the saving
version did not have is not compared.
"""

import copy
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mpt.errors import UsageError, require
from mpt.models.config import GPTConfig
from mpt.models.layers import AttentionSpec, MLPSpec, MoESpec
from mpt.models.pretrained import Pretrained

Arguments = Mapping[str, Any]

# Any other value of these means something that no family here expresses.
NEUTRAL_VALUES = {"rotary_percent": 1, "softmax_type": "vanilla"}
MUST_BE_OFF = (
    *("apply_layernorm_1p", "layernorm_zero_centered_gamma", "apply_residual_connection_post_layernorm"),
    *("rotary_interleaved", "qk_l2_norm", "attention_output_gate", "attn_logit_softcapping", "use_mup"),
    *("squared_relu", "quick_geglu", "glu_linear_offset", "activation_func_clamp_value"),
    *("activation_func_tanh_clamp_scale", "activation_func_tanh_clamp_scale_linear"),
    *("multi_latent_attention", "experimental_attention_variant", "enable_mhc_connections"),
)
# These apply only to a model with experts.
NEUTRAL_FOR_EXPERTS = {"moe_router_score_function": "softmax", "moe_router_topk_scaling_factor": 1}
OFF_FOR_EXPERTS = (
    *("moe_router_group_topk", "moe_router_enable_expert_bias", "moe_apply_probs_on_input"),
    *("moe_shared_expert_intermediate_size", "moe_latent_size"),
)
POSITION_TYPES = ("learned_absolute", "rope", "yarn")


def first_sublayers(config: GPTConfig) -> tuple[AttentionSpec, MLPSpec]:
    """Megatron's arguments describe one layer, which the model repeats. For a mixture, the MLP is one expert."""
    mixer = config.layers[0].mixer
    mlp = config.layers[0].feed_forward
    if isinstance(mlp, MoESpec):
        mlp = MLPSpec(mlp.hidden_size, mlp.ffn_size, "silu", gated=True, bias=mlp.bias)
    if isinstance(mixer, AttentionSpec) and isinstance(mlp, MLPSpec):
        return mixer, mlp
    raise UsageError(
        "Only models whose layers are attention and an MLP or experts can be exchanged with megatron-core."
    )


def check_arguments(arguments: Arguments, folder: Path, origin: Pretrained) -> None:
    try:
        inexpressible = list(_inexpressible(arguments))
        differences = [] if inexpressible else list(_differences(arguments, origin))
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise UsageError(f"The arguments in {folder} cannot be read: {error}") from None
    require(
        not inexpressible,
        f"{folder} was trained with {' and '.join(inexpressible)}, which mpt's models cannot express.",
    )
    require(
        not differences,
        f"{folder} was not trained as architecture={origin.path} says. Correct that config.json: "
        f"{'; '.join(differences)}.",
    )


def _inexpressible(arguments: Arguments) -> Iterator[str]:
    yield from (_flag(name) for name in MUST_BE_OFF if arguments.get(name))
    yield from (_flag(name) for name, neutral in NEUTRAL_VALUES.items() if arguments.get(name, neutral) != neutral)
    skipped_layers = arguments.get("no_rope_freq")
    skips_rotary = any(skipped_layers) if isinstance(skipped_layers, list) else bool(skipped_layers)
    if skips_rotary:
        yield _flag("no_rope_freq")
    kind = _position_type(arguments)
    if kind not in (None, *POSITION_TYPES):
        yield f"{_flag('position_embedding_type')} {kind}"
    if arguments.get("rotary_seq_len_interpolation_factor") and (arguments.get("use_rope_scaling") or kind == "yarn"):
        yield f"{_flag('rotary_seq_len_interpolation_factor')} beside other rotary scaling"
    if arguments.get("num_experts"):
        yield from _inexpressible_routing(arguments)


def _inexpressible_routing(arguments: Arguments) -> Iterator[str]:
    yield from (_flag(name) for name in OFF_FOR_EXPERTS if arguments.get(name))
    for name, neutral in NEUTRAL_FOR_EXPERTS.items():
        if arguments.get(name) not in (None, neutral):
            yield f"{_flag(name)} {arguments[name]}"
    # This argument is one name or a list. Unlike the other kinds of balancing, Sinkhorn's changes the weights.
    if "sinkhorn" in (arguments.get("moe_router_load_balancing_type") or ()):
        yield f"{_flag('moe_router_load_balancing_type')} sinkhorn"


def _differences(arguments: Arguments, origin: Pretrained) -> Iterator[str]:
    config = origin.config
    kind = _position_type(arguments)
    attention, mlp = first_sublayers(config)
    norm = config.layers[0].norm
    heads = arguments.get("num_attention_heads")
    is_grouped = arguments.get("group_query_attention", True)
    epsilon = arguments.get("layernorm_epsilon", arguments.get("norm_epsilon"))
    compared: dict[str, tuple[Any, Any]] = {
        "the number of heads": (heads, attention.heads),
        "the number of KV heads": (arguments.get("num_query_groups") if is_grouped else heads, attention.kv_heads),
        "the head size": (arguments.get("kv_channels"), attention.head_dim),
        "the norm": (arguments.get("normalization"), "RMSNorm" if norm.rms else "LayerNorm"),
        "the norms' epsilon": (epsilon, norm.eps),
        "the activation": (_activation(arguments, mlp), mlp.activation),
        "the attention scale": (arguments.get("softmax_scale") or attention.head_dim**-0.5, attention.softmax_scale),
        "each layer's sliding window": (_windows(arguments, config), _own_windows(config)),
        "the use of rotary positions": (kind and kind != "learned_absolute", config.rotary_frequencies is not None),
    }
    moe = next(iter(config.moe_specs.values()), None)
    compared["the number of experts"] = (arguments.get("num_experts"), moe.experts if moe else 0)
    if moe and arguments.get("num_experts"):
        compared["num_experts_per_tok"] = (arguments.get("moe_router_topk"), moe.top_k)
        # A softmax over only the chosen experts normalizes their weights.
        compared["norm_topk_prob"] = (not arguments.get("moe_router_pre_softmax"), moe.router.rule.normalize)
    for name, (theirs, ours) in compared.items():
        is_close = isinstance(ours, float) and theirs is not None and math.isclose(theirs, ours, rel_tol=1e-6)
        if theirs is not None and theirs != ours and not is_close:
            yield f"{name} was {theirs}, not {ours}"
    if config.rotary_frequencies is not None and kind != "learned_absolute":
        yield from _rotary_difference(arguments, origin)


def _position_type(arguments: Arguments) -> str | None:
    return "rope" if arguments.get("use_rotary_position_embeddings") else arguments.get("position_embedding_type")


def _activation(arguments: Arguments, mlp: MLPSpec) -> str | None:
    if "swiglu" not in arguments:
        return None
    if arguments["swiglu"]:
        return "silu"
    # The fused kernels use the tanh form. Only the legacy model honoured --openai-gelu.
    if arguments.get("bias_gelu_fusion") or arguments.get("use_te_activation_func"):
        return "gelu_tanh"
    is_either_form = arguments.get("openai_gelu") or "bias_gelu_fusion" not in arguments
    return "gelu_tanh" if is_either_form and mlp.activation == "gelu_tanh" else "gelu"


def _windows(arguments: Arguments, config: GPTConfig) -> list[int | None] | None:
    if "window_size" not in arguments:
        return None
    # Megatron counts the earlier positions that a query sees, and takes -1 for all of them.
    earlier = arguments["window_size"][0] if arguments["window_size"] else -1
    skipped = arguments.get("window_attn_skip_freq")
    layers = range(config.num_layers)
    if isinstance(skipped, int):
        is_windowed = [(depth + 1) % skipped != 0 for depth in layers]
    else:
        is_windowed = [skipped is None or bool(skipped[depth]) for depth in layers]
    return [_within_context(earlier + 1 if each else None, config) for each in is_windowed]


def _own_windows(config: GPTConfig) -> list[int | None]:
    return [_within_context(window, config) for window in config.windows]


def _within_context(window: int | None, config: GPTConfig) -> int | None:
    """A window as long as the context is the same as no window."""
    return window if window and window < config.max_positions else None


def _rotary_difference(arguments: Arguments, origin: Pretrained) -> Iterator[str]:
    """Compares the tables, since several configs give the same one."""
    if "rotary_base" not in arguments:
        return
    hf_config = copy.deepcopy(origin.hf_config)
    ours = origin.config
    hf_config.rope_parameters = _rope_parameters(arguments)
    described = json.dumps(hf_config.rope_parameters)
    theirs = origin.family.read_config(hf_config)
    values = [(*(each.rotary_frequencies or ()), each.rotary_amplitude) for each in (theirs, ours)]
    if not all(math.isclose(one, other, rel_tol=1e-5) for one, other in zip(*values, strict=True)):
        yield f"--rotary-base and the rotary scaling gave rope_parameters={described}"


def _rope_parameters(arguments: Arguments) -> dict[str, Any]:
    """Translates the arguments into transformers' `rope_parameters`, with megatron-core's defaults."""
    base = {"rope_theta": arguments["rotary_base"]}
    if _position_type(arguments) == "yarn":
        factor = arguments.get("rotary_scaling_factor") or 1.0
        scales = (arguments.get("mscale", 1.0), arguments.get("mscale_all_dim", 0.0))
        gain, divisor = (1 + 0.1 * scale * math.log(max(factor, 1)) for scale in scales)
        return base | {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": arguments.get("yarn_original_max_position_embeddings") or 4096,
            "beta_fast": arguments.get("yarn_beta_fast") or 32.0,
            "beta_slow": arguments.get("yarn_beta_slow") or 1.0,
            "truncate": arguments.get("yarn_correction_range_round_to_int") is not False,
            "attention_factor": gain / divisor,
        }
    if arguments.get("use_rope_scaling"):
        return base | {
            "rope_type": "llama3",
            "factor": arguments.get("rope_scaling_factor", 8.0),
            "original_max_position_embeddings": 8192,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
        }
    if factor := arguments.get("rotary_seq_len_interpolation_factor"):
        return base | {"rope_type": "linear", "factor": float(factor)}
    return base | {"rope_type": "default"}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
