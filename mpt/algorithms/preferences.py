"""Losses on pairs of a chosen and a rejected answer."""

from torch import Tensor
from torch.nn.functional import logsigmoid


def pairwise_loss(margins: Tensor) -> Tensor:
    """The Bradley-Terry loss of each pair, from its margin: the chosen score minus the rejected. It cannot overflow."""
    return -logsigmoid(margins.float())
