"""What the tests of generation compare with."""

import torch

from mpt import Actor, Tokenizer
from mpt.generation import Engine, EngineConfig


def make_engine(path, layout=None, pages=None, burst=None, dtype=torch.float32, **config):
    engine = Engine(
        Actor.from_pretrained(path, layout, dtype=dtype).model, Tokenizer.load(path), EngineConfig(**config)
    )
    if pages:
        engine.cache.budget_gib = pages * engine.cache.page_bytes / 2**30
    engine.burst = burst or engine.burst
    return engine


def drain(engine):
    while not engine.is_idle:
        engine.step()


@torch.no_grad()
def next_logprobs(hf_model, ids, temperature=1.0):
    """`[len(ids), vocabulary]` from transformers' full pass: row i is the distribution of token i + 1."""
    return (hf_model(torch.tensor([list(ids)])).logits[0].double() / (temperature or 1)).log_softmax(1)


def token_logprobs(hf_model, prompt, tokens, temperature=1.0):
    rows = next_logprobs(hf_model, [*prompt, *tokens], temperature)[len(prompt) - 1 : -1]
    return rows[range(len(tokens)), tokens].tolist()
