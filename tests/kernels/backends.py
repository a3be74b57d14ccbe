import torch

from tests.ranks import rank_device

BACKENDS = ("torch", "triton")


def rank_backends():
    """With too few GPUs, ranks run on the CPU while Triton's interpreter is off."""
    return ("torch",) if torch.cuda.is_available() and rank_device().type == "cpu" else BACKENDS
