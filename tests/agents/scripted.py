"""Episodes whose policy writes given texts, so that any template can be tried without a model."""

import asyncio

import numpy as np

from mpt.config.generation import SamplingConfig
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.prompts import Prompt
from mpt.rollout.episode import Episode, SharedByEpisodes
from mpt.rollout.turn import Piece, Progress


class Script:
    def __init__(self, tokenizer, turns, prompt="", budget=99_999, positions=99_999, columns=None, **arguments):
        """Each turn is a text, or a list of ids. One that does not fit its limit is cut."""
        self.tokenizer, self.turns, self.contexts, self.sampled, self.names = tokenizer, list(turns), [], [], []
        self.renderer = ChatRenderer(tokenizer, None, arguments)
        self.prompt = Prompt(prompt, np.array([1], np.int32), columns or {})
        shared = SharedByEpisodes(self.renderer, positions)
        self.episode = Episode(self.prompt, SamplingConfig(budget), shared, self._sample, Progress())

    def chat(self, *arguments, **options):
        return asyncio.run(self.episode.chat(*arguments, **options))

    def sample(self):
        return self.episode.progress.sample(self.prompt.ids, 0)

    async def _sample(self, context, sampling, name, unrouted):
        turn = self.turns.pop(0)
        whole = self.tokenizer.text_to_ids(turn) if isinstance(turn, str) else turn
        ids = whole[: sampling.max_new_tokens]
        self.contexts.append(context.tolist())
        self.sampled.append(ids)
        self.names.append(name)
        return Piece(ids, [-1.0] * len(ids), [0] * len(ids), ids == whole)


def contexts_of(sample):
    """Each trained token, in order, with the ids before it."""
    ids = [*sample.prompt_ids.tolist(), *sample.completion_ids.tolist()]
    parents = list(range(-1, len(ids) - 1))
    if sample.parents is not None:
        parents[len(sample.prompt_ids) :] = sample.parents.tolist()
    found = []
    for token in np.flatnonzero(sample.loss_mask) + len(sample.prompt_ids):
        context, node = [], parents[token]
        while node >= 0:
            context.append(ids[node])
            node = parents[node]
        found.append((context[::-1], ids[token]))
    return found


def assert_each_token_is_trained_once_in_its_context(script):
    pairs = zip(script.contexts, script.sampled, strict=True)
    expected = [(context + ids[:index], ids[index]) for context, ids in pairs for index in range(len(ids))]
    assert contexts_of(script.sample()) == expected
