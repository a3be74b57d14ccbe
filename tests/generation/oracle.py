"""What the tests of generation compare with."""

import torch
import transformers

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


def processed(logits, text, output_start, sampling):
    """One row's scores after transformers' processors, in vLLM's order. It has none for OpenAI's two penalties."""
    ids, scores = torch.tensor([list(text)]), logits.double()[None]
    scores = transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(ids, scores)
    counts = ids[0, output_start:].bincount(minlength=len(logits))
    scores = scores - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
    scores = transformers.MinPLogitsWarper(sampling.min_p)(ids, scores / (sampling.temperature or 1))
    if sampling.top_k > 0:
        scores = transformers.TopKLogitsWarper(sampling.top_k)(ids, scores)
    return transformers.TopPLogitsWarper(sampling.top_p)(ids, scores)[0]
