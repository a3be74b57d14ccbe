"""The language-model head: log-probs and entropy from hidden rows, without ever holding all the logits.

Shapes: `hidden` is `[N, H]`, the same on all ranks of `group`. `weight` is `[V_local, H]`, and rank r holds the ids
from `r * V_local` on. Ids from `vocab_size` on are padding, which the softmax leaves out.

A target of -100 is ignored: its log-prob (or loss) is 0 and passes no gradient, while the row's entropy is as usual.
Any other target outside the vocabulary is a ValueError on a CPU and a device-side assertion on a GPU.

If `weight.main_grad` is an fp32 tensor, backward adds the weight's gradient to it and leaves `weight.grad` alone.
The gradient of `hidden` is summed over the group; with `reduce_hidden_grad=False` it is this rank's term of that sum.
"""

import math

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mpt_kernels.backend import resolve_backend
from mpt_kernels.head import reference
from mpt_kernels.head.divergence import Divergence
from mpt_kernels.head.linear import Logprobs, TokenLoss, call_loss, needs_gradient, token_loss
from mpt_kernels.head.logits import logits_buffer, write_logits
from mpt_kernels.head.softmax import IGNORED, CrossEntropy, Softmax
from mpt_kernels.operands import unit_stride
from mpt_kernels.vocabulary import VocabShard

__all__ = [
    "IGNORED",
    "TokenLoss",
    "cross_entropy",
    "head_logits",
    "linear_divergence",
    "linear_logprobs",
    "linear_token_loss",
]

_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)


@torch.no_grad()
def head_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """This rank's fp32 logits `[N, V_local]`, rounded as in training. They are for sampling, and have no gradient."""
    _check_operands(hidden, weight)
    logits = logits_buffer(len(hidden), weight)
    shift = write_logits(hidden, weight, logits)
    return logits if shift is None else logits.float().add_(shift[:, None])


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    temperature: float = 1.0,
    vocab_size: int | None = None,
    group: ProcessGroup | None = None,
    entropy: bool = True,
    reduce_hidden_grad: bool = True,
    backend: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """The targets' log-probs and the rows' entropy: fp32 `[N]`, both differentiable, so any loss can follow."""
    _check_operands(hidden, weight)
    softmax = _softmax(len(weight), hidden, targets, temperature, vocab_size, group, backend)
    logprobs, entropies = Logprobs.apply(hidden, weight, targets.long(), softmax, entropy, reduce_hidden_grad)
    return logprobs, entropies if entropy else None


def linear_token_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    loss_fn: TokenLoss,
    *,
    temperature: float = 1.0,
    vocab_size: int | None = None,
    group: ProcessGroup | None = None,
    reduce_hidden_grad: bool = True,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a loss that is a sum over tokens, then the detached log-probs and entropy.

    Both passes together take one matmul less than with `linear_logprobs`.

    `loss_fn(logprobs, entropy, rows)` gets the values of a slice of rows and returns their sum of losses. It must treat
    other tensors as constants, and is not called when N is 0.
    """
    _check_operands(hidden, weight)
    softmax = _softmax(len(weight), hidden, targets, temperature, vocab_size, group, backend)
    # An fp16 gradient formed before the loss scale arrives would underflow, so fp16 recomputes.
    if needs_gradient(hidden, weight) and weight.dtype != torch.float16:
        return token_loss(hidden, weight, targets.long(), softmax, loss_fn, reduce_hidden_grad)
    logprobs, entropy = Logprobs.apply(hidden, weight, targets.long(), softmax, True, reduce_hidden_grad)
    loss = call_loss(loss_fn, logprobs, entropy, slice(0, len(hidden))) if len(hidden) else logprobs.sum()
    return loss, logprobs.detach(), entropy.detach()


def linear_divergence(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    beta: float = 1.0,
    temperature: float = 1.0,
    vocab_size: int | None = None,
    group: ProcessGroup | None = None,
    reduce_hidden_grad: bool = True,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the sum over rows of a divergence from the teacher, then each row's detached reverse KL and entropy.

    With p the student's distribution and q the teacher's, `beta` 1 is KL(p || q) and 0 is KL(q || p). Between them
    it is the generalised Jensen-Shannon divergence `beta KL(q || m) + (1 - beta) KL(p || m)`, where m is the mixture
    `(1 - beta) p + beta q`.

    The teacher may have another width, and gets no gradient. Its weight holds the same ids as the student's.
    """
    _check_operands(hidden, weight)
    _check_operands(teacher_hidden, teacher_weight)
    shapes = [
        (len(rows), len(head), head.dtype, head.device)
        for rows, head in ((hidden, weight), (teacher_hidden, teacher_weight))
    ]
    if shapes[0] != shapes[1]:
        raise ValueError(f"Student and teacher must share rows, vocabulary, type and device, but have {shapes}.")
    if not 0 <= beta <= 1:
        raise ValueError(f"beta must be from 0 to 1, not {beta}.")
    softmax = _softmax(len(weight), hidden, None, temperature, vocab_size, group, backend)
    teacher = teacher_hidden.detach(), teacher_weight.detach()
    return Divergence(softmax, float(beta)).of_rows(hidden, weight, *teacher, reduce_hidden_grad)


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    vocab_size: int | None = None,
    group: ProcessGroup | None = None,
    backend: str = "auto",
) -> Tensor:
    """The fp32 loss of each label, from this rank's logits `[..., V_local]`, which are left unchanged."""
    if logits.ndim == 0 or logits.dtype not in _FLOAT_TYPES:
        raise ValueError(f"logits must be [..., V] in fp32, bf16 or fp16, not {_describe(logits)}.")
    softmax = _softmax(logits.shape[-1], logits, labels, 1.0, vocab_size, group, backend)
    rows = logits.reshape(-1, logits.shape[-1])
    losses = CrossEntropy.apply(unit_stride(rows), labels.reshape(-1).long(), softmax)
    return losses.view(labels.shape)


def _softmax(
    width: int,
    rows: Tensor,
    targets: Tensor | None,
    temperature: float,
    vocab_size: int | None,
    group: ProcessGroup | None,
    backend: str,
) -> Softmax:
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive and finite, not {temperature}.")
    shard = VocabShard.of(width, vocab_size, group)
    if targets is not None:
        _check_targets(targets, rows, shard.vocab_size)
    if resolve_backend(backend, rows.device) == "torch":
        return Softmax(shard, 1 / temperature, reference)
    from mpt_kernels.head import kernel

    return Softmax(shard, 1 / temperature, kernel)


def _check_operands(hidden: Tensor, weight: Tensor) -> None:
    fit = hidden.ndim == weight.ndim == 2 and hidden.shape[1] == weight.shape[1] and hidden.device == weight.device
    if not fit or hidden.dtype != weight.dtype or hidden.dtype not in _FLOAT_TYPES:
        raise ValueError(
            "hidden [N, H] and weight [V, H] must share H, a device and one of fp32, bf16 and fp16, "
            f"but are {_describe(hidden)} and {_describe(weight)}."
        )
    main_grad = getattr(weight, "main_grad", None)
    if isinstance(main_grad, Tensor) and (main_grad.dtype != torch.float32 or main_grad.shape != weight.shape):
        raise ValueError(f"weight.main_grad must be fp32 in the weight's shape, not {_describe(main_grad)}.")


def _check_targets(targets: Tensor, rows: Tensor, vocab_size: int) -> None:
    fit = targets.shape == rows.shape[:-1] and targets.device == rows.device
    if not fit or targets.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"Expected one integer target for each row of {_describe(rows)}, not {_describe(targets)}.")
    valid = ((targets >= 0) & (targets < vocab_size)) | (targets == IGNORED)
    message = f"A target is outside the vocabulary of {vocab_size} tokens"
    if not targets.is_cpu:
        torch._assert_async(valid.all(), message)
    elif not valid.all():
        raise ValueError(f"{message}: {int(targets[~valid][0])}.")


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
