"""Checks and size arithmetic that the entry points and the launchers share."""

import torch
from torch import Tensor


def needs_grad(*tensors: Tensor | None) -> bool:
    """Whether autograd has to see a call. At decode sizes, a custom function costs as much as the op itself."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


# `triton.cdiv` and `triton.next_power_of_2` take several microseconds per call. The host can barely issue launches fast
# enough as it is, so the launchers use the two functions below.
def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


def power_of_two(count: int) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def unit_stride(tensor: Tensor) -> Tensor:
    """The kernels take any stride but the last, which must be 1 for their loads to be vectorised."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def check_sinks(sinks: Tensor | None, q: Tensor) -> None:
    """Attention sinks must be one logit for each head of `q [rows, heads, head_dim]`."""
    if sinks is not None and (sinks.shape != q.shape[1:2] or not sinks.is_floating_point() or sinks.device != q.device):
        raise ValueError(
            f"sinks must be floating-point [{q.shape[1]}] on {q.device}, "
            f"not {sinks.dtype} {list(sinks.shape)} on {sinks.device}."
        )


def check_cache(k_cache: Tensor, v_cache: Tensor, like: Tensor) -> None:
    """Both caches must be contiguous `[pages, page_size, kv_heads, head_dim]`, in the dtype and head size of `like`."""
    if k_cache.dim() != 4 or k_cache.shape != v_cache.shape or k_cache.shape[3] != like.shape[-1]:
        raise ValueError(
            f"Both caches must be [pages, page_size, kv_heads, {like.shape[-1]}], "
            f"not {list(k_cache.shape)} and {list(v_cache.shape)}."
        )
    if not k_cache.dtype == v_cache.dtype == like.dtype:
        raise ValueError(f"Both caches must have dtype {like.dtype}, not {k_cache.dtype} and {v_cache.dtype}.")
    if not (k_cache.is_contiguous() and v_cache.is_contiguous()):
        raise ValueError("Both caches must be contiguous.")
