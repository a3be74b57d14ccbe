"""A completion as text: exactly what the policy wrote, kept apart from what an episode appended."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mpt.data.chat.messages import Message, opens_turn
from mpt.data.prompts import Prompt
from mpt.data.sample import Sample
from mpt.data.tokenizer import Chat, Tokenizer
from mpt.rewards.functions import Completion


def completions_of(tokenizer: Tokenizer, prompts: Mapping[int, Prompt], samples: Sequence[Sample]) -> list[Completion]:
    """The samples as reward functions see them. `prompts` has the prompt of each group."""
    return [_completion_of(tokenizer, prompts[sample.group], sample) for sample in samples]


def _completion_of(tokenizer: Tokenizer, prompt: Prompt, sample: Sample) -> Completion:
    if sample.columns:
        # What an episode returned joins the row's columns.
        prompt = replace(prompt, columns=prompt.columns | sample.columns)
    ids = sample.completion_ids.tolist()
    record = sample.episode
    if record and record.prompt:
        prompt = replace(prompt, content=record.prompt)
    if record and record.messages:
        turns: Chat | None = record.messages
        text = next(message["content"] for message in reversed(record.messages) if message["role"] == "assistant")
    else:
        turns = turns_of(tokenizer, prompt.content, sample)
        text = written_text(tokenizer, ids, opens_turn(prompt.content))
    completion = Completion(prompt, ids, text, sample.finish_reason, turns)
    if record:
        completion.has_failed = record.failure is not None
        completion.episode_rewards = record.rewards
        completion.environment = record.lease and record.lease.instance
    return completion


def as_appended(message: Message) -> Message:
    """As rewards and checkpoints get it: plain JSON, and never in the assistant's name, which is the policy's alone."""
    role = "tool" if message["role"] == "assistant" else message["role"]
    return json.loads(json.dumps(message | {"role": role}, default=str))


def written_text(tokenizer: Tokenizer, ids: Sequence[int], is_new_message: bool) -> str:
    """Only end tokens are hidden. Some tokenizers drop a text's opening space, which is right only for a message."""
    shown = [token for token in ids if token not in tokenizer.end_ids]
    return tokenizer.ids_to_text(shown) if is_new_message else tokenizer.continued_text(shown)


def turns_of(tokenizer: Tokenizer, prompt: str | Chat, sample: Sample) -> Chat | None:
    """Sampled text as assistant messages, and appended text as tool messages. None if all was sampled."""
    if sample.loss_mask.all():
        return None
    ids = sample.completion_ids.tolist()
    appended = sample.episode.appended if sample.episode else []
    given = {start: messages for start, _, messages in appended}
    edges = {0, len(ids), *(np.flatnonzero(np.diff(sample.loss_mask)) + 1).tolist()}
    edges.update(edge for start, stop, _ in appended for edge in (start, stop))
    turns: Chat = []
    is_new_message = opens_turn(prompt)
    for start, stop in itertools.pairwise(sorted(edges)):
        if start in given:
            turns += given[start]
        else:
            text = written_text(tokenizer, ids[start:stop], is_new_message)
            turns.append({"role": "assistant" if sample.loss_mask[start] else "tool", "content": text})
        is_new_message = start in given
    # Many reward functions read the first message as the answer, so that one is never appended text.
    return turns if sample.loss_mask[0] else [{"role": "assistant", "content": ""}, *turns]
