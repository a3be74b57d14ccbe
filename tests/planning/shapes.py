"""The config.json of models that the recipes name, and ranks that have no peers."""

import contextlib
import json

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from mpt.parallel.axis import Axis
from mpt.parallel.layout import Layout, _group_table

_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_LLAMA = {"model_type": "llama", "vocab_size": 128256, "max_position_embeddings": 131072}
_QWEN = {"model_type": "qwen2", "vocab_size": 151936, "max_position_embeddings": 32768, "tie_word_embeddings": True}
_QWEN3_MOE = {"model_type": "qwen3_moe", "vocab_size": 151936, "max_position_embeddings": 40960, "head_dim": 128}
_QWEN3_MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True, "tie_word_embeddings": False}
_MOE_KEYS = (*_KEYS, "moe_intermediate_size")
_QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "head_dim": 128, "tie_word_embeddings": False}
SHAPES = {
    # Qwen3-8B reaches this many positions with YaRN.
    "qwen3-8b": _QWEN3 | dict(zip(_KEYS, (4096, 12288, 36, 32, 8), strict=True)) | {"max_position_embeddings": 131072},
    "qwen3-32b": _QWEN3 | dict(zip(_KEYS, (5120, 25600, 64, 64, 8), strict=True)) | {"max_position_embeddings": 40960},
    "0.5b": _QWEN | dict(zip(_KEYS, (896, 4864, 24, 14, 2), strict=True)),
    "8b": _LLAMA | dict(zip(_KEYS, (4096, 14336, 32, 32, 8), strict=True)),
    "70b": _LLAMA | dict(zip(_KEYS, (8192, 28672, 80, 64, 8), strict=True)),
    "30b-a3b": _QWEN3_MOE | dict(zip(_MOE_KEYS, (2048, 6144, 48, 32, 4, 768), strict=True)),
    "235b-a22b": _QWEN3_MOE | dict(zip(_MOE_KEYS, (4096, 12288, 94, 64, 4, 1536), strict=True)),
    # transformers' defaults are the other sizes of Qwen3.5-9B.
    "qwen3.5-9b": {"model_type": "qwen3_5", "text_config": {"max_position_embeddings": 262144}},
}


def config_folder(folder, fields):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields))
    return str(folder)


class _ReadsOne(TorchDispatchMode):
    """A meta tensor has no values, yet the gradient norm reads one."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return 1 if op is torch.ops.aten._local_scalar_dense.default and args[0].is_meta else op(*args, **kwargs or {})


@contextlib.contextmanager
def lone_rank(grid, stage):
    """The layout of a stage's first rank, on the meta device, with torch's fake process group."""
    size, rank = grid.tp * grid.pp * grid.dp, stage * grid.tp * grid.dp
    dist.init_process_group("cpu:fake,meta:fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        axes = {}
        ranks = torch.arange(size).reshape(grid.pp, -1, grid.ep, grid.tp).numpy()
        for name, rows in _group_table(ranks, grid.cp).items():
            if len(own := next((row for row in rows.tolist() if rank in row), [])) > 1:
                axes[name] = Axis(len(own), own.index(rank), dist.new_group(own))
        with _ReadsOne():
            yield Layout(torch.device("meta"), **axes, virtual_stages=grid.virtual_stages)
    finally:
        dist.destroy_process_group()
