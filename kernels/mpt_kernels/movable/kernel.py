"""How a kernel finds a `Movable` cache. No cache holds integers, so the type of its argument marks a place."""

import triton
import triton.language as tl

from mpt_kernels import movable

ALIGNMENT = tl.constexpr(movable.ALIGNMENT)


@triton.jit
def locate(Cache, DTYPE: tl.constexpr):
    """The pointer to a cache of this type, from its `launch_argument`."""
    if Cache.dtype.element_ty == tl.int64:
        # Triton sees the alignment of an argument by itself. Without it, no load or store would be vectorised.
        pointer = tl.multiple_of(tl.load(Cache).to(tl.pointer_type(DTYPE)), ALIGNMENT)
    else:
        pointer = Cache
    return pointer


@triton.jit
def element_count(Place):
    return tl.load(Place + 1)
