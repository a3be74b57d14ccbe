"""Sampling from vocabulary-parallel logits, with log-probs.

Gumbel-max picks a block of 128 tokens by the blocks' total probabilities, then a token inside it. That is exact, and
needs few random numbers. Those numbers depend only on a row's seed, its position and global token ids. So a row's token
is the same on any sharding, in any batch and with either backend.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mpt_kernels.backend import resolve_backend
from mpt_kernels.sampling import filters, reference, sharded
from mpt_kernels.sampling.penalties import Penalties, penalized
from mpt_kernels.sampling.sharded import top_logprobs
from mpt_kernels.vocabulary import VocabShard

__all__ = ["Penalties", "sample", "top_logprobs"]

_INTEGERS = (torch.int32, torch.int64)


@torch.no_grad()
def sample(
    logits: Tensor,
    seeds: Tensor,
    positions: Tensor,
    temperature: Tensor,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    *,
    min_p: Tensor | None = None,
    penalties: Penalties | None = None,
    entropy_out: Tensor | None = None,
    vocab_size: int | None = None,
    group: ProcessGroup | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """An int64 token and its fp32 log-prob for each row of fp32 `logits [B, V_local]`, the same on all ranks.

    The other tensors are `[B]`. Temperature 0 is greedy, and its log-prob is taken at temperature 1. A row's logits
    pass through its penalties, the temperature, min-p, top-k and top-p, in that order. `min_p = 0`, `top_k <= 0` and
    `top_p >= 1` turn a row's filters off. Pass None for what no row uses, since each of them costs time.

    The log-prob is that of the distribution without penalties and filters, whose entropy is written to `entropy_out`.
    It is NaN if a logit is NaN. Ids from `vocab_size` on are padding. A CUDA graph can capture this call.
    """
    _check(logits, seeds, positions, temperature, top_k, top_p, min_p, penalties)
    shard = VocabShard.of(logits.shape[1], vocab_size, group)
    if shard.group is not None and shard.width % reference.BLOCK:
        raise ValueError(f"A shard of the vocabulary must be a multiple of {reference.BLOCK} wide, not {shard.width}.")
    draw, filtered, weigh = _passes(backend, logits.device)

    drawn = draw(logits, seeds, positions, temperature, shard)
    if any(each is not None for each in (top_k, top_p, min_p, penalties)):
        scale = reference.inverse_temperature(temperature)
        if shard.group is None:
            shard = VocabShard.of(shard.vocab_size, None, None)
            kept = _kept_logits(logits[:, : shard.width], positions, scale, top_k, top_p, min_p, penalties, filtered)
        else:
            kept = sharded.kept_logits(logits, positions, scale, top_k, top_p, min_p, penalties, shard, weigh)
        # Of the first draw, only the normaliser and the entropy of the unfiltered distribution are used.
        drawn[:3] = draw(kept, seeds, positions, temperature, shard)[:3]
        if penalties is not None:
            # A rank that holds only padding has drawn no token of its own, and cannot win.
            columns = (drawn[1].long() - shard.first).clamp_min(0)
            drawn[2] = logits.gather(1, columns[:, None])[:, 0].double() * scale
    if shard.group is None:
        _, token, log_weight, log_mass, entropy = drawn
    else:
        # Each rank has drawn from its own shard, and the rank whose block has the highest noisy log-mass wins.
        draws = shard.gather(drawn)
        winner = draws[:, :1].argmax(0, keepdim=True)
        _, token, log_weight = draws.gather(0, winner.expand(1, 3, -1))[0]
        log_mass = draws[:, 3].logsumexp(0)
        shares = (draws[:, 3] - log_mass).exp()
        entropy = (shares * draws[:, 4] - shares.xlogy(shares)).sum(0)
    if entropy_out is not None:
        entropy_out.copy_(entropy)
    return token.long(), (log_weight - log_mass).float()


def _kept_logits(
    logits: Tensor,
    positions: Tensor,
    scale: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
    penalties: Penalties | None,
    filtered: Callable[..., Tensor],
) -> Tensor:
    """Whole rows after the penalties, with -inf for what the filters drop."""
    kept = logits if penalties is None else penalized(logits, positions, penalties)
    if min_p is not None:
        kept = filters.above_min_p(kept, kept.amax(1), scale, min_p)
    if top_k is not None or top_p is not None:
        kept = filtered(kept, scale, top_k, top_p)
    return kept


def _passes(backend: str, device: torch.device) -> tuple[Callable[..., Tensor], ...]:
    if resolve_backend(backend, device) == "torch":
        return reference.draw, filters.filtered, filters.weights
    from mpt_kernels.sampling import filter_kernel, kernel

    return kernel.draw, filter_kernel.filtered, filter_kernel.weights


def _check(
    logits: Tensor,
    seeds: Tensor,
    positions: Tensor,
    temperature: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
    penalties: Penalties | None,
) -> None:
    if logits.ndim != 2 or logits.dtype != torch.float32:
        raise ValueError(f"logits must be float32 [B, V], not {logits.dtype} {list(logits.shape)}.")
    per_row: list[tuple[str, Tensor | None, tuple[torch.dtype, ...]]] = [
        ("seeds", seeds, (torch.int64,)),
        ("positions", positions, _INTEGERS),
        ("temperature", temperature, (torch.float32,)),
        ("top_k", top_k, _INTEGERS),
        ("top_p", top_p, (torch.float32,)),
        ("min_p", min_p, (torch.float32,)),
    ]
    if penalties is not None:
        tokens = penalties.tokens
        if tokens.ndim != 2 or len(tokens) != len(logits) or tokens.dtype not in _INTEGERS:
            raise ValueError(f"The penalties' tokens must be integers of shape [{len(logits)}, any width].")
        per_row.append(("output_starts", penalties.output_starts, _INTEGERS))
        for name in ("presence", "frequency", "repetition"):
            per_row.append((name, getattr(penalties, name), (torch.float32,)))
    for name, tensor, dtypes in per_row:
        if tensor is not None and not (
            isinstance(tensor, Tensor)
            and tensor.shape == logits.shape[:1]
            and tensor.dtype in dtypes
            and tensor.device == logits.device
        ):
            raise ValueError(f"{name} must be a {dtypes[-1]} tensor of shape [{len(logits)}] on {logits.device}.")
    if logits.is_cpu and not (temperature >= 0).all():
        raise ValueError("temperature must be 0 or more.")
