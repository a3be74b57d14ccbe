"""Generation in one call. With several ranks, those of a replica make the same call and get the same result.

With expert parallelism, all replicas of an EP group make a call. Each gives its own prompts, which may be none.
"""

import dataclasses
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mpt.config.data import DataConfig
from mpt.config.generation import EngineConfig, SamplingConfig
from mpt.data.chat.messages import opens_turn
from mpt.data.prompt_encoder import PromptEncoder
from mpt.data.tokenizer import Chat, Tokenizer
from mpt.errors import UsageError, require, suggestion
from mpt.generation.engine import Engine
from mpt.generation.scheduler import Generation
from mpt.generation.text import TextStream
from mpt.models.roles import Actor

DEFAULT_NEW_TOKENS = 256
# Each prompt gets one sample.
_SETTINGS = [each.name for each in dataclasses.fields(SamplingConfig) if each.name != "n_samples_per_prompt"]


def generate(
    actor: Actor,
    input_ids: Tensor | str | Chat | Sequence[str | Chat],
    max_length: int | None = None,
    *,
    attention_mask: Tensor | None = None,
    pad_token_id: int | None = None,
    **options: Any,
) -> Any:
    """Continues a text, a chat, a list of those, or padded ids. `options` are those of `start`.

    Texts and chats give the new text. Ids `[B, P]` give `[B, max_length]`: the input, its continuation, then padding.
    """
    if isinstance(input_ids, Tensor):
        return _generate_padded(actor, input_ids, attention_mask, max_length, pad_token_id, options)
    require(attention_mask is None, "attention_mask goes only with a tensor of ids.")
    is_single = isinstance(input_ids, str) or any(isinstance(each, dict) for each in input_ids)
    prompts: Any = [input_ids] if is_single else input_ids
    engine, generations = start(actor, prompts, max_length=max_length, **options)
    engine.finish()
    texts = [
        _text_stream(engine, each, prompt).advance(len(each.tokens), each.finish_reason)
        for prompt, each in zip(prompts, generations, strict=True)
    ]
    return texts[0] if is_single else texts


def stream(actor: Actor, prompt: str | Chat, **options: Any) -> Iterator[str]:
    """The pieces of `generate`'s text, as they are sampled."""
    engine, (generation,) = start(actor, [prompt], **options)
    text = _text_stream(engine, generation, prompt)
    try:
        while not engine.is_idle:
            known = len(generation.tokens)
            engine.step()
            # A step can sample several tokens, and each still gets a piece of its own.
            for count in range(known + 1, len(generation.tokens) + 1):
                is_last = count == len(generation.tokens)
                if piece := text.advance(count, generation.finish_reason if is_last else None):
                    yield piece
    except GeneratorExit:
        # The caller has left early, but the rest of an EP group still needs this replica's experts.
        engine.cancel([generation])
    engine.serve_peers()


def start(
    actor: Actor,
    prompts: Sequence[str | Chat | Tensor],
    *,
    max_length: int | None = None,
    max_new_tokens: int | None = None,
    do_sample: bool = True,
    seed: int | None = None,
    tokenizer: Tokenizer | None = None,
    data: DataConfig | None = None,
    engine: EngineConfig | None = None,
    **settings: Any,
) -> tuple[Engine, list[Generation]]:
    """A new engine with a sample queued for each prompt. Without a seed, torch's generator draws one.

    `settings` are fields of `SamplingConfig`, such as `temperature`. One that is None keeps its default.
    """
    sampling = _sampling_of(settings, do_sample)
    require(max_length is None or max_new_tokens is None, "Give max_length or max_new_tokens, not both.")
    if tokenizer is None and (sampling.stop or not all(isinstance(prompt, Tensor) for prompt in prompts)):
        if actor.origin is None:
            raise UsageError("Pass tokenizer=..., since this model did not come from from_pretrained.")
        tokenizer = Tokenizer.load(actor.origin.tokenizer_path)
    if seed is None:
        seed = actor.model.layout.replica.broadcast_object(int(torch.randint(2**62, ())))
    encoder: Any = tokenizer and PromptEncoder(tokenizer, data or DataConfig())
    runner, generations = Engine(actor.model, tokenizer, engine), []
    for index, prompt in enumerate(prompts):
        ids = prompt.tolist() if isinstance(prompt, Tensor) else encoder.encode_within(prompt, {}, sys.maxsize)
        is_chat = not isinstance(prompt, Tensor | str)
        # A base model's EOS is often not the token that ends a turn.
        turn_ends = encoder.renderer.end_ids() if is_chat and not sampling.ignore_eos else ()
        budget = max_new_tokens if max_length is None else _room(max_length, len(ids))
        if budget is None:
            budget = max(1, min(DEFAULT_NEW_TOKENS, runner.max_length - len(ids)))
        own = dataclasses.replace(sampling, max_new_tokens=budget, stop_ids=[*sampling.stop_ids, *turn_ends])
        generations += runner.add(ids, own, seed, first_index=index)
    return runner, generations


def _sampling_of(settings: dict[str, Any], do_sample: bool) -> SamplingConfig:
    """Its length is a placeholder, since each prompt leaves room for another."""
    for name in settings:
        require(name in _SETTINGS, f"{name} is not an option of generation.{suggestion(name, _SETTINGS)}")
    given = {name: value for name, value in settings.items() if value is not None}
    if not do_sample:
        given["temperature"] = 0.0
    return SamplingConfig(1, **given)


def _generate_padded(
    actor: Actor, ids: Tensor, mask: Tensor | None, max_length: int | None, pad_id: int | None, options: dict[str, Any]
) -> Tensor:
    require(ids.ndim == 2 and not ids.is_floating_point(), f"input_ids must be 2-D integers, not {tuple(ids.shape)}.")
    mask = torch.ones_like(ids) if mask is None else mask
    require(mask.shape == ids.shape, f"attention_mask {tuple(mask.shape)} does not match {tuple(ids.shape)}.")
    if max_length is not None:
        require("max_new_tokens" not in options, "Give max_length or max_new_tokens, not both.")
        options["max_new_tokens"] = _room(max_length, ids.shape[1])
    prompts = [row[kept] for row, kept in zip(ids.cpu(), mask.cpu().bool(), strict=True)]
    engine, generations = start(actor, prompts, **options)
    engine.finish()
    width = max((each.sampling.max_new_tokens for each in generations), default=0)
    pad_id = min(engine.eos_ids, default=0) if pad_id is None else pad_id
    rows = [each.tokens + [pad_id] * (width - len(each.tokens)) for each in generations]
    return torch.cat((ids, ids.new_tensor(rows).view(len(ids), width)), dim=1)


def _room(max_length: int, length: int) -> int:
    require(max_length > length, f"max_length={max_length} leaves no room after a prompt of {length} tokens.")
    return max_length - length


def _text_stream(engine: Engine, generation: Generation, prompt: str | Chat) -> TextStream:
    assert engine.tokenizer
    return TextStream(engine.tokenizer, generation, opens_turn(prompt))
