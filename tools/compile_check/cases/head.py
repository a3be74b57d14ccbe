"""Each form of the head, with and without entropy."""

import torch

from mpt_kernels.head import cross_entropy, linear_divergence, linear_logprobs, linear_token_loss
from tools.compile_check.cases import ModelShape


def run(model: ModelShape) -> None:
    width = -(-model.vocab // 128) * 128
    hidden = model.empty(3001, model.hidden, requires_grad=True)
    weight = model.empty(width, model.hidden, requires_grad=True)
    targets = model.empty(3001, dtype=torch.int64)
    options = {"vocab_size": model.vocab, "backend": "triton"}
    linear_logprobs(hidden, weight, targets, entropy=False, **options)[0].sum().backward()
    linear_token_loss(hidden, weight, targets, lambda a, b, _: (a + b).sum(), **options)[0].backward()
    for beta in (1.0, 0.0, 0.5):
        linear_divergence(hidden, weight, hidden, weight, beta=beta, **options)[0].backward()
    cross_entropy(model.empty(3001, model.vocab, requires_grad=True), targets, backend="triton").sum().backward()
