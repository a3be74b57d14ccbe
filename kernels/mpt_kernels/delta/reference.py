"""The reference implementations of the delta rule's state pass and of its decode step."""

import torch
from torch import Tensor

from mpt_kernels.delta.chunks import Transitions
from mpt_kernels.delta.gates import DeltaGates, normalise
from mpt_kernels.movable import Stored, tensor_of
from mpt_kernels.recurrence import NONE, RecurrentPlan
from mpt_kernels.slots import slot_runs


def state_pass(transitions: Transitions, plan: RecurrentPlan, initial: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    # Indexing in the loop would make the backward pass quadratic, since each index has a gradient of full size.
    keys, w, u, decay = (tensor.unbind() for tensor in transitions)
    segments = plan.segments
    count = len(segments.source)
    sources = {NONE: u[0].new_zeros(len(u[0]), w[0].shape[2], u[0].shape[2])}
    if initial is not None:
        sources.update(enumerate(initial, count))
    states, corrections = {}, {}
    for segment in range(count):
        state = sources[segments.source[segment]]
        for chunk in range(segments.first_chunk[segment], segments.stop_chunk[segment]):
            states[chunk] = state
            corrections[chunk] = torch.baddbmm(u[chunk], w[chunk], state, alpha=-1)
            state = torch.baddbmm(decay[chunk][:, None, None] * state, keys[chunk].mT, corrections[chunk])
        sources[segment] = state
    return _stack(states, plan.num_chunks), _stack(corrections, plan.num_chunks), _stack(sources, count)


def _stack(tensors: dict[int, Tensor], count: int) -> Tensor:
    return torch.stack([tensors[index] for index in range(count)])


def step(
    q: Tensor, k: Tensor, v: Tensor, gates: DeltaGates, states: Stored, slots: Tensor, sources: Tensor | None
) -> Tensor:
    states = tensor_of(states)
    log_decay, beta = gates.activate()
    group = v.shape[1] // k.shape[1]
    q, k = (x.repeat_interleave(group, 1)[:, :, None] for x in normalise(q, k))
    rows, runs = slot_runs(slots)
    if sources is not None:
        moved = rows[sources[rows] != slots[rows]]
        states[slots[moved]] = states[sources[moved]]
    inputs = (q, k, v[:, :, None], log_decay.exp()[..., None, None], beta[..., None, None])
    sizes = [run.stop - run.start for run in runs]
    results = []
    # The states are far larger than anything else here, so they are updated where they lie.
    for run, query, key, value, decay, share in zip(runs, *(x[rows].split(sizes) for x in inputs), strict=True):
        state = states[run].mul_(decay)
        state.addcmul_(key.mT, share * (value - key @ state))
        results.append(query @ state)
    out = torch.zeros_like(v, memory_format=torch.contiguous_format)
    if results:
        out[rows] = torch.cat(results).squeeze(2).to(v.dtype)
    return out
