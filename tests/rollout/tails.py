"""Streams whose answers have scripted lengths, so that decode steps can be counted without running a model."""

import numpy as np

from mpt import Actor, Tokenizer
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.prompts import Prompt
from mpt.rollout import RolloutConfig, build_rollout
from mpt.rollout.stream import RolloutStream
from tests.tiny import EOS, save_model

PROMPT_TOKENS = 3
LONGEST = 400


def save_long_model(folder):
    return save_model(folder, num_hidden_layers=1, max_position_embeddings=512)


class Scripted:
    """A group's answers have `length_of(group)` tokens, which depend on their seeds and positions."""

    def __init__(self, path, layout, length_of, knows_lengths=False, **keys):
        keys = {"samples_per_prompt": 4, "max_new_tokens": LONGEST, "speculation": "off"} | keys
        config, tokenizer = RolloutConfig(**keys), Tokenizer.load(path)
        backend = build_rollout(config, Actor.from_pretrained(path, layout), tokenizer)
        self.engine = backend.engine
        self.engine._run_passes = self.without_prefill(self.engine._run_passes)
        self.engine.decoder.decode = self.decode
        self.length_of = length_of
        expected = (lambda groups: list(map(length_of, groups))) if knows_lengths else None
        self.stream = RolloutStream(
            config, backend, layout, ChatRenderer(tokenizer), self.prompt_at, 0, 512, expected_tokens=expected
        )

    @staticmethod
    def prompt_at(position):
        return Prompt("", np.array([1 + position % 90, 1 + position // 90, 5], np.int32), {})

    @property
    def steps(self):
        return self.engine.decode_passes

    def without_prefill(self, run_passes):
        return lambda _, *arguments: run_passes(self.engine.scheduler.nothing_unread(), *arguments)

    def decode(self, rows, steps, *_):
        history = np.zeros((steps, 3, len(rows)))
        for column, row in enumerate(rows):
            group = row.prompt_ids[0] - 1 + 90 * (row.prompt_ids[1] - 1)
            for step in range(steps):
                count = row.length + step + 1 - PROMPT_TOKENS
                history[step, 0, column] = EOS if count == self.length_of(group) else 1 + (row.seed + count) % 90
        return history

    def take(self, step=0):
        """Each sample's group and tokens."""
        self.stream.sync_weights(step)
        return [(sample.group, sample.completion_ids.tolist()) for sample in self.stream.take(step)]
