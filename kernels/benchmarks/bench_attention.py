"""Causal attention, forward and backward, with a shared prompt and on ragged batches.

SDPA and varlen flash cannot share a prompt, so they get a copy for each sample; SDPA also needs rows of one length.
Making those copies, and every contender's plan or block mask, is left out of the times.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from harness import Case, Run, Settings, unchecked
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from mpt_kernels.attention import AttentionPlan, attention

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Batch:
    name: str
    plan: AttentionPlan
    sequences: list[np.ndarray]  # The packed tokens that make up each whole sequence.


def cases(settings: Settings) -> Iterator[Case]:
    device = settings.device
    if settings.toy:
        shapes = {"toy": (4, 2, 32)}
        batches = [_shared_prompt(48, 3, 16, device), _ragged([40, 7, 81], device)]
    elif device.type == "cuda":
        shapes = {"Qwen2.5-0.5B": (14, 2, 64), "Llama-3.1-8B": (32, 8, 128)}
        mixed = np.random.default_rng(0).integers(128, 2048, 16).tolist()
        batches = [_shared_prompt(2048, 16, 256, device), _ragged(mixed, device), _ragged([8192] * 2, device)]
    else:
        shapes = {"SmolLM2-135M": (9, 3, 64)}
        batches = [_shared_prompt(250, 8, 32, device), _ragged(list(range(50, 100, 2)), device)]
    for batch in batches:
        for model, shape in shapes.items():
            yield _case(model, *shape, batch, settings)
    yield _sinks_case(*((64, 8, 64) if device.type == "cuda" and not settings.toy else (4, 2, 32)), batches[0], device)


def _shared_prompt(prompt: int, samples: int, new: int, device: torch.device) -> Batch:
    stops = prompt + new * np.arange(1, samples + 1)
    end = np.concatenate([np.full(prompt, stops[-1]), np.repeat(stops, new)])
    positions = np.concatenate([np.arange(prompt), np.tile(prompt + np.arange(new), samples)])
    sequences = [np.r_[:prompt, stop - new : stop] for stop in stops]
    return Batch(f"{samples} x {new} on a prompt of {prompt}", AttentionPlan(end, positions, device), sequences)


def _ragged(lengths: list[int], device: torch.device) -> Batch:
    sequences = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    name = f"{len(lengths)} sequences, {sum(lengths)} tokens"
    return Batch(name, AttentionPlan.from_lengths(lengths, device), sequences)


def _random_tensors(rows: int, heads: int, kv_heads: int, size: int, device: torch.device) -> list[Tensor]:
    return [torch.randn(rows, count, size, device=device).bfloat16() for count in (heads, kv_heads, kv_heads, heads)]


def _sinks_case(heads: int, kv_heads: int, size: int, batch: Batch, device: torch.device) -> Case:
    """No peer here has sinks, so the yardstick is the same call without them. On a GPU the heads are gpt-oss's."""
    tensors = _random_tensors(batch.plan.num_keys, heads, kv_heads, size, device)
    sinks = torch.randn(heads, device=device, requires_grad=True)

    def passes(tensors: list[Tensor], **options: Any) -> Run:
        return _both_passes(lambda *qkv: attention(*qkv, batch.plan, **options), tensors)

    return Case(
        f"attention with sinks, {heads} heads, {batch.name}",
        {"mpt": lambda: passes(tensors, sinks=sinks), "mpt, no sinks": lambda: unchecked(passes(tensors))},
        expected=passes([x.float() for x in tensors], sinks=sinks, backend="torch"),
        tolerance=1e-2,
    )


def _case(model: str, heads: int, kv_heads: int, size: int, batch: Batch, settings: Settings) -> Case:
    plan = batch.plan
    tensors = _random_tensors(plan.num_keys, heads, kv_heads, size, settings.device)
    return Case(
        f"attention, {model}, {batch.name}",
        {
            "mpt": lambda: _both_passes(lambda *qkv: attention(*qkv, plan), tensors),
            "SDPA cuDNN": lambda: _sdpa(SDPBackend.CUDNN_ATTENTION, tensors, batch, settings),
            "SDPA flash": lambda: _sdpa(SDPBackend.FLASH_ATTENTION, tensors, batch, settings),
            "varlen flash": lambda: _varlen(tensors, batch, settings),
            "FlexAttention": lambda: _flex(tensors, plan, settings),
        },
        expected=_both_passes(lambda *qkv: attention(*qkv, plan, backend="torch"), [x.float() for x in tensors]),
        tolerance=1e-2,  # A few bf16 roundings, of 2 ** -9 each.
        flops=14 * heads * size * int((plan.positions + 1).sum()),  # Two matmuls forward and five backward.
        bytes_moved=3 * sum(x.nbytes for x in tensors),
    )


def _both_passes(attend: Attend, tensors: list[Tensor]) -> Run:
    """`tensors` are q, k, v and the output's gradient; the call returns the output and the other three's gradients."""
    inputs = [x.detach().requires_grad_() for x in tensors[:3]]

    def run() -> list[Tensor]:
        out = attend(*inputs)
        return [out, *torch.autograd.grad(out, inputs, tensors[3])]

    return run


def _on_copies(attend: Attend, tensors: list[Tensor], tokens: np.ndarray) -> Run:
    """Time `attend` on the rows `tokens`, which may repeat, and report its results in packed form."""
    rows = torch.from_numpy(tokens).to(tensors[0].device)
    first_copy = torch.from_numpy(np.unique(tokens, return_index=True)[1]).to(rows.device)
    grad = tensors[3].new_zeros((len(rows), *tensors[3].shape[1:])).index_copy_(0, first_copy, tensors[3])
    run = _both_passes(attend, [x[rows] for x in tensors[:3]] + [grad])
    out, *grads = run()
    packed = [out[first_copy]]
    packed += [
        torch.zeros_like(x, dtype=torch.float32).index_add_(0, rows, g.float())
        for x, g in zip(tensors[:3], grads, strict=True)
    ]
    return lambda: (run(), packed)[1]


def _sdpa(backend: SDPBackend, tensors: list[Tensor], batch: Batch, settings: Settings) -> Run:
    if backend == SDPBackend.CUDNN_ATTENTION:
        settings.require_cuda()
    longest = max(map(len, batch.sequences))
    # Padding repeats a sequence's last token, after it, where causality hides it.
    tokens = np.concatenate([np.pad(sequence, (0, longest - len(sequence)), "edge") for sequence in batch.sequences])

    def attend(*qkv: Tensor) -> Tensor:
        q, k, v = (x.unflatten(0, (-1, longest)).transpose(1, 2) for x in qkv)
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(0, 1)

    return _on_copies(attend, tensors, tokens)


def _varlen(tensors: list[Tensor], batch: Batch, settings: Settings) -> Run:
    settings.require_cuda()
    from torch.nn.attention.varlen import varlen_attn

    lengths = [len(sequence) for sequence in batch.sequences]
    offsets = torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=settings.device)
    layout = (offsets, offsets, max(lengths), max(lengths))
    # Older versions take grouped heads without being asked.
    grouped = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
    return _on_copies(
        lambda *qkv: varlen_attn(*qkv, *layout, window_size=(-1, 0), **grouped),
        tensors,
        np.concatenate(batch.sequences),
    )


def _flex(tensors: list[Tensor], plan: AttentionPlan, settings: Settings) -> Run:
    settings.require_cuda()  # It has no backward pass on CPUs.
    settings.require_compiled()
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    end = torch.nn.functional.pad(plan.device_end, (0, 128))  # The mask is evaluated on whole blocks.

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < end[key])

    mask = create_block_mask(visible, None, None, plan.num_keys, plan.num_keys, device=settings.device)
    torch.compiler.reset()  # Or the shapes of earlier cases count towards the limit on recompilations.
    compiled = torch.compile(flex_attention, dynamic=False)

    def attend(*qkv: Tensor) -> Tensor:
        q, k, v = (x.transpose(0, 1)[None] for x in qkv)
        return compiled(q, k, v, block_mask=mask, enable_gqa=True).squeeze(0).transpose(0, 1)

    return _both_passes(attend, tensors)
