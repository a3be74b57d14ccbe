"""megatron-core's own `GPTModel` and saver, on a CPU."""

import contextlib
import os
import queue
import warnings
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F


@contextlib.contextmanager
def megatron_on_cpu(store):
    """Answers the few questions that megatron-core asks of CUDA. None of its arithmetic or file writing is replaced."""
    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        from megatron.core import parallel_state, tensor_parallel

        stack.enter_context(mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"))
        dist.init_process_group("gloo", f"file://{store}", rank=0, world_size=1)
        stack.callback(dist.destroy_process_group)
        parallel_state.initialize_model_parallel()
        stack.callback(parallel_state.destroy_model_parallel)
        tracker = mock.Mock(fork=contextlib.nullcontext)
        stack.enter_context(mock.patch.object(tensor_parallel, "get_cuda_rng_tracker", lambda: tracker))
        stack.enter_context(mock.patch("torch.cuda.current_device", lambda: "cpu"))
        stack.enter_context(mock.patch("torch.cuda.synchronize", lambda: None))
        # Its router reads this name, which 0.16 leaves undefined without transformer-engine.
        stack.enter_context(mock.patch("megatron.core.transformer.moe.moe_utils.te_general_gemm", None, create=True))
        yield


def build(hf, seed=None):
    """The `GPTModel` of a transformers config, with its vocabulary padded to 128. A seed draws all its weights."""
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    is_llama, qk_norm = hf.model_type not in ("gpt2", "opt"), hf.model_type.startswith("qwen3")
    if is_llama:
        fields = {
            "ffn_hidden_size": hf.intermediate_size,
            "num_query_groups": hf.num_key_value_heads,
            "kv_channels": getattr(hf, "head_dim", None),
            "normalization": "RMSNorm",
            "layernorm_epsilon": hf.rms_norm_eps,
            "gated_linear_unit": True,
            "activation_func": F.silu,
            "add_bias_linear": getattr(hf, "mlp_bias", False),
            "add_qkv_bias": hf.model_type == "qwen2",
            "qk_layernorm": qk_norm,
        }
    elif hf.model_type == "opt":
        fields = {"ffn_hidden_size": hf.ffn_dim, "activation_func": F.relu}
    else:
        fields = {"activation_func": lambda x: F.gelu(x, approximate="tanh")}
    if experts := getattr(hf, "num_experts", None):
        sparse = [int(depth not in getattr(hf, "mlp_only_layers", ())) for depth in range(hf.num_hidden_layers)]
        fields |= {
            "num_moe_experts": experts,
            "moe_ffn_hidden_size": getattr(hf, "moe_intermediate_size", hf.intermediate_size),
            "moe_router_topk": hf.num_experts_per_tok,
            "moe_router_pre_softmax": not getattr(hf, "norm_topk_prob", True),
            "moe_layer_freq": 1 if all(sparse) else sparse,
        }
    config = TransformerConfig(
        num_layers=hf.num_hidden_layers,
        hidden_size=hf.hidden_size,
        num_attention_heads=hf.num_attention_heads,
        use_cpu_initialization=True,
        **fields,
    )
    spec = get_gpt_layer_local_spec(normalization=config.normalization, qk_layernorm=qk_norm)
    if experts:
        spec = get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization=config.normalization)
    model = GPTModel(
        config,
        spec,
        vocab_size=128,
        max_sequence_length=hf.max_position_embeddings,
        share_embeddings_and_output_weights=hf.tie_word_embeddings,
        position_embedding_type="rope" if is_llama else "learned_absolute",
    ).eval()
    if seed is not None:
        draw_weights(model, seed)
    return model


def draw_weights(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        parameter.data = torch.randn(parameter.shape, generator=generator) * 0.15 + name.endswith("norm.weight")


@torch.no_grad()
def logits(model, ids):
    blocked = torch.ones(1, 1, ids.shape[1], ids.shape[1], dtype=torch.bool).triu(1)
    return model(ids, torch.arange(ids.shape[1]).expand_as(ids), blocked)


def save_torch_dist(model, folder, metadata=None, **common):
    """As Megatron-LM saves, with something that stands for its optimizer state. `common` is saved beside them."""
    from megatron.core import dist_checkpointing

    moment = dist_checkpointing.ShardedTensor.from_rank_offsets("optimizer.state.exp_avg.decoder.x", torch.ones(3))
    state = {"model": model.sharded_state_dict(metadata=metadata), "optimizer": moment, "iteration": 7, **common}
    folder.mkdir(parents=True)
    with _inline_writers():
        dist_checkpointing.save(state, str(folder))


def _inline_writers():
    try:
        from megatron.core.dist_checkpointing.strategies import filesystem_async
    except ImportError:  # From 0.21 on, torch writes the files.
        return contextlib.nullcontext()
    # Its writers run in this process: it would wait forever for a forked one that failed, as they do without psutil.
    inline = mock.Mock(Queue=queue.Queue, JoinableQueue=queue.Queue)
    inline.Process = lambda target, kwargs: mock.Mock(start=lambda: target(**kwargs))
    # The queue's function lost its underscore in a later release.
    patches = {"_get_write_results_queue": queue.Queue, "get_write_results_queue": queue.Queue, "_process_memory": int}
    return mock.patch.multiple(filesystem_async, create=True, mp=mock.Mock(get_context=lambda _: inline), **patches)
