"""The calls whose Triton launches `python -m tools.compile_check` compiles.

Every module here defines `run(model: ModelShape) -> None`, which calls public entry points with `backend="triton"` on
meta tensors, backward passes included. It is called once for each model and GPU. A module may list its own
`MODELS`.
"""

from dataclasses import dataclass

import torch

from mpt_kernels import Movable

META = torch.device("meta")


@dataclass(frozen=True)
class ModelShape:
    name: str
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    intermediate: int
    vocab: int
    dtype: torch.dtype

    def empty(self, *shape: int, dtype: torch.dtype | None = None, requires_grad: bool = False) -> torch.Tensor:
        """A meta tensor, in the model's dtype unless another is given."""
        return torch.empty(shape, dtype=dtype or self.dtype, device=META, requires_grad=requires_grad)


def movable(cache: torch.Tensor) -> Movable:
    """The form in which a CUDA graph has a cache."""
    return Movable(cache, cache.new_empty(2, dtype=torch.int64))


MODELS = (
    ModelShape("qwen2.5-0.5b", 896, 14, 2, 64, 4864, 151936, torch.bfloat16),
    ModelShape("llama-3.1-8b", 4096, 32, 8, 128, 14336, 128256, torch.bfloat16),
    ModelShape("gpt2", 768, 12, 12, 64, 3072, 50257, torch.float16),
)
