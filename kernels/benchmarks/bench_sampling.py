"""One decode step's sampling with log-probs, against torch's multinomial and transformers' filters.

Samplers draw different tokens, so each is checked on whether its log-prob is its token's and its token is allowed.
"""

import functools
from collections.abc import Callable, Iterator

import torch
from harness import Case, Run, Settings
from torch import Tensor

from mpt_kernels.sampling import sample

TEMPERATURE, TOP_K, TOP_P = 0.8, 50, 0.9
Sampler = Callable[[], tuple[Tensor, Tensor]]


def cases(settings: Settings) -> Iterator[Case]:
    if settings.toy:
        shapes = [(4, 1000)]
    else:
        shapes = [(64, 151936), (256, 151936)] if settings.device.type == "cuda" else [(32, 50304)]
    for rows, vocab in shapes:
        logits = 3 * torch.randn(rows, vocab, device=settings.device)
        yield _case(logits, settings, filters=False)
        yield _case(logits, settings, filters=True)


def _case(logits: Tensor, settings: Settings, filters: bool) -> Case:
    rows, vocab = logits.shape
    reference = (logits.double() / TEMPERATURE).log_softmax(1)
    floor = reference.topk(TOP_K if filters else vocab).values[:, -1]

    def checked(make: Callable[[], Sampler]) -> Run:
        sampler = make()
        tokens, logprobs = sampler()
        wanted = reference.gather(1, tokens[:, None])[:, 0]
        # The verdict is reached here, so that reaching it is not timed.
        verdict = (((logprobs - wanted).abs() < 1e-4) & (wanted >= floor)).float()
        return lambda: (sampler(), verdict)[1]

    def compiled() -> Sampler:
        settings.require_compiled()
        return torch.compile(_multinomial(logits, filters))

    makers = {
        "mpt": functools.partial(_mpt, logits, filters),
        "transformers" if filters else "torch": functools.partial(_multinomial, logits, filters),
        "compiled": compiled,
    }
    return Case(
        f"sampling{' with top-k and top-p' if filters else ''}, {rows} x {vocab}",
        {name: functools.partial(checked, make) for name, make in makers.items()},
        expected=lambda: logits.new_ones(rows),
        tolerance=0,
        bytes_moved=logits.nbytes,
    )


def _mpt(logits: Tensor, filters: bool) -> Sampler:
    seeds = torch.arange(len(logits), device=logits.device)
    values = (TEMPERATURE, TOP_K, TOP_P) if filters else (TEMPERATURE,)
    per_row = [torch.full(seeds.shape, value, device=logits.device) for value in values]
    return lambda: sample(logits, seeds, seeds, *per_row)


def _multinomial(logits: Tensor, filters: bool) -> Sampler:
    warpers = []
    if filters:
        from transformers import TopKLogitsWarper, TopPLogitsWarper

        warpers = [TopKLogitsWarper(TOP_K), TopPLogitsWarper(TOP_P)]

    def sampler() -> tuple[Tensor, Tensor]:
        scores = logprobs = (logits / TEMPERATURE).log_softmax(1)
        for warper in warpers:
            scores = warper(None, scores)
        tokens = torch.multinomial(scores.exp(), 1)
        return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]

    return sampler
