"""What turns a layer's projections into the inputs of the delta rule."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

NORM_EPS = 1e-6


class DeltaGates(NamedTuple):
    """The gates before their activations, which the decode step fuses."""

    decay: Tensor
    """`[rows, value_heads]`. The state decays by `exp(-exp(A_log) * softplus(decay + dt_bias))` at each token."""
    beta: Tensor
    """`[rows, value_heads]`. Its sigmoid is the share of the error that the token corrects."""
    A_log: Tensor
    """`[value_heads]`, as is `dt_bias`."""
    dt_bias: Tensor

    def activate(self) -> tuple[Tensor, Tensor]:
        """The log of the decay, and beta, in fp32."""
        log_decay = -self.A_log.float().exp() * F.softplus(self.decay.float() + self.dt_bias.float())
        return log_decay, self.beta.float().sigmoid()


def normalise(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """In fp32: keys of length 1, and queries of length one over the root of their size."""
    return _with_length(q.float(), q.shape[-1] ** -0.5), _with_length(k.float(), 1.0)


def _with_length(x: Tensor, length: float) -> Tensor:
    return x * (length * torch.rsqrt(x.square().sum(-1, keepdim=True) + NORM_EPS))
