"""The ops between matmuls against eager and compiled torch: forward at decode sizes, both passes at training sizes."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from harness import Case, Run, Settings
from torch import Tensor

from mpt_kernels.activation import bias_gelu, swiglu
from mpt_kernels.norm import add_norm
from mpt_kernels.rotary import rotary_qkv

Op = Callable[..., Tensor | tuple[Tensor, ...]]
EPS = 1e-5


def cases(settings: Settings) -> Iterator[Case]:
    if settings.toy:
        shape, decoded, trained = (4, 2, 16, 128), 2, 8
    elif settings.device.type == "cuda":
        shape, decoded, trained = (32, 8, 128, 14336), 128, 8192
    else:
        shape, decoded, trained = (9, 3, 64, 1536), 16, 2000
    for tokens, backward in (decoded, False), (trained, True):
        for name, ours, plain, shapes in _ops(tokens, *shape, settings.device):
            inputs = [torch.randn(size, device=settings.device).bfloat16() for size in shapes]
            title = f"{name}, {' x '.join(map(str, shapes[0]))}, {'both passes' if backward else 'forward'}"
            yield _case(title, ours, plain, inputs, backward, settings)


def _ops(
    tokens: int, heads: int, kv_heads: int, head_dim: int, width: int, device: torch.device
) -> Iterator[tuple[str, Op, Op, list[tuple[int, ...]]]]:
    """Each op's name, its mpt and torch forms, and its inputs' shapes."""
    hidden = heads * head_dim
    positions = torch.arange(tokens, device=device)
    angles = positions[:, None] * 1e4 ** -(torch.arange(0, head_dim, 2, device=device) / head_dim)
    table = torch.cat((angles.cos(), angles.sin()), 1)
    cos, sin = (part.repeat(1, 2)[:, None].bfloat16() for part in table.chunk(2, 1))

    def norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        total = x + residual
        if bias is None:
            return F.rms_norm(total, (hidden,), weight, EPS), total
        return F.layer_norm(total, (hidden,), weight, bias, EPS), total

    def our_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return add_norm(x, residual, weight, bias, eps=EPS, rms=bias is None)

    def rotary(qkv: Tensor) -> tuple[Tensor, ...]:
        q, k, v = qkv.split((heads, kv_heads, kv_heads), 1)
        half = head_dim // 2
        return *(x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin for x in (q, k)), v

    half_table = table.unflatten(1, (2, -1))[..., : head_dim // 4].flatten(1)
    half_cos, half_sin = (part[:, None].bfloat16() for part in half_table.chunk(2, 1))

    def half_rotary(qkv: Tensor) -> tuple[Tensor, ...]:
        def rotate(x: Tensor) -> Tensor:
            first, second, rest = x.tensor_split((head_dim // 4, head_dim // 2), -1)
            return torch.cat((first * half_cos - second * half_sin, second * half_cos + first * half_sin, rest), -1)

        q, k, v = qkv.split((heads, kv_heads, kv_heads), 1)
        return rotate(q), rotate(k), v

    def gated(gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, 1)
        return F.silu(gate) * up

    def gelu(x: Tensor, bias: Tensor) -> Tensor:
        return F.gelu(x + bias, approximate="tanh")

    rows, qkv = [(tokens, hidden)] * 2, (tokens, heads + 2 * kv_heads, head_dim)
    yield "residual + RMSNorm", our_norm, norm, [*rows, (hidden,)]
    yield "residual + LayerNorm", our_norm, norm, [*rows, (hidden,), (hidden,)]
    yield "rotary", lambda qkv: rotary_qkv(qkv, heads, table, positions), rotary, [qkv]
    yield "rotary on half of each head", lambda qkv: rotary_qkv(qkv, heads, half_table, positions), half_rotary, [qkv]
    yield "SwiGLU", swiglu, gated, [(tokens, 2 * width)]
    yield "bias + GELU", functools.partial(bias_gelu, approximate="tanh"), gelu, [(tokens, width), (width,)]


def _case(name: str, ours: Op, plain: Op, inputs: list[Tensor], backward: bool, settings: Settings) -> Case:
    def outputs_of(op: Op, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        outputs = op(*tensors)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    grads = [torch.randn_like(output) for output in outputs_of(plain, inputs)]

    def prepare(op: Op, dtype: torch.dtype = torch.bfloat16) -> Run:
        leaves = [x.detach().to(dtype).requires_grad_(backward) for x in inputs]

        def run() -> tuple[Tensor, ...]:
            outputs = outputs_of(op, leaves)
            # Gradients of parameters are left out of the check: torch's CPU LayerNorm sums them in bf16.
            return (*outputs, torch.autograd.grad(outputs, leaves, grads)[0]) if backward else outputs

        return run

    def compiled() -> Run:
        settings.require_compiled()
        return prepare(torch.compile(plain, dynamic=False))

    read, written = sum(x.nbytes for x in inputs), sum(grad.nbytes for grad in grads)
    # Backward reads the incoming gradients and writes one for the first input, which all but rotary also read again.
    backward_bytes = written + inputs[0].nbytes * (1 if name.startswith("rotary") else 2)
    return Case(
        name,
        {"mpt": lambda: prepare(ours), "torch": lambda: prepare(plain), "compiled": compiled},
        expected=lambda: prepare(plain, torch.float32)(),
        tolerance=2**-7,
        bytes_moved=read + written + backward * backward_bytes,
    )
