"""Speculative decoding that changes no sample.

Each drafted token gets a row of its own in a decode pass, and every row draws its next token with the noise of its
position, as plain decoding would. A row's draw is kept if all the drafted tokens before it were drawn too.
"""

from collections.abc import Sequence
from itertools import takewhile

from mpt.config.generation import EngineConfig
from mpt.generation.cache import KVCache
from mpt.generation.drafts import Drafter, Guess
from mpt.generation.pass_cost import PassEstimator, PassTimes
from mpt.generation.scheduler import Generation

AUTO_DRAFT_TOKENS = 7
# In a larger batch, the host could not read the new tokens in the time that the device takes to sample them.
MAX_AUTO_SEQUENCES = 64
# This bounds the memory that drafts add to a pass.
MAX_DRAFT_ROWS = 256
# In each step, the drafter reads this many older tokens besides the new ones.
CATCH_UP_TOKENS = 192
# Drafts must promise this share of a step's tokens beyond their cost, since the cost is only an estimate.
LEAST_GAIN = 0.03
# A batch takes as many passes as its slowest sequence, and drafts help the others more. So a guess counts for less.
GUESS_DISCOUNT = 1.5


class Speculator:
    """Its choices depend only on the tokens since the weights last changed, so a resumed run repeats them."""

    def __init__(self, cache: KVCache, config: EngineConfig) -> None:
        self._cache = cache
        self._cost = PassEstimator(cache) if config.speculation == "auto" else None
        self.most_tokens = AUTO_DRAFT_TOKENS if self._cost else config.fixed_draft_tokens
        self.reset()

    def reset(self) -> None:
        self._drafter = Drafter()

    def applies_to(self, rows: Sequence[Generation]) -> bool:
        return self.most_tokens > 0 and (self._cost is None or len(rows) <= MAX_AUTO_SEQUENCES)

    def read(self, rows: Sequence[Generation], steps: int) -> None:
        """Call this while the device decodes. The drafter then lags by one burst, but takes no time from it."""
        if self.most_tokens:
            self._drafter.follow(rows)
        if self.applies_to(rows):
            self._drafter.read(steps * (len(rows) + CATCH_UP_TOKENS))

    def choose(self, rows: Sequence[Generation], burst: int) -> list[list[int]] | None:
        """A draft for each row, or None if a plain burst is expected to be faster."""
        if not self.applies_to(rows):
            return None
        times = self._cost.of(rows, burst) if self._cost else None
        # A drafted token pays if its chance is worth more than its row costs, at the present price of a token.
        least_chance = GUESS_DISCOUNT * times.per_draft_token * len(rows) / times.plain if times else 0
        drafts = [self._draft(row, least_chance) for row in rows]
        drafts = _likeliest(drafts, self._spare_rows())
        length = _best_length(drafts, times) if times else max(map(len, drafts))
        return [[guess.token for guess in draft[:length]] for draft in drafts] if length else None

    def attach(self, rows: Sequence[Generation], drafts: list[list[int]]) -> None:
        """A recurrent state cannot be taken back, so each drafted token leaves its own in another slot."""
        for row, draft in zip(rows, drafts, strict=True):
            row.draft = draft
            row.draft_slots = self._cache.states.take(len(draft)) if self._cache.states else []

    def detach(self, row: Generation, kept: int) -> None:
        """`kept` is the number of tokens that the pass has added to the sequence."""
        if self._cache.states:
            slots = [row.slot, *row.draft_slots]
            row.slot = slots.pop(kept - 1)
            row.has_overrun = False
            self._cache.states.free += slots
        row.forget_draft()

    def _draft(self, row: Generation, least_chance: float) -> list[Guess]:
        guesses = self._drafter.draft(row, min(self.most_tokens, row.tokens_left - 1), least_chance)
        # Earlier answers come unchecked from the caller, and may hold padding that has no embedding.
        vocab_size = self._cache.model.config.vocab_size
        return list(takewhile(lambda guess: 0 <= guess.token < vocab_size, guesses))

    def _spare_rows(self) -> int:
        states = self._cache.states
        return min(MAX_DRAFT_ROWS, states.limit - states.used) if states else MAX_DRAFT_ROWS


def accepted(rows: Sequence[Generation], tokens: list[int]) -> list[slice]:
    """Which of a pass's drawn tokens plain decoding would have given each sequence."""
    runs = []
    start = 0
    for row in rows:
        count = 1
        while count <= len(row.draft) and tokens[start + count - 1] == row.draft[count - 1]:
            count += 1
        runs.append(slice(start, start + count))
        start += 1 + len(row.draft)
    return runs


def _likeliest(drafts: list[list[Guess]], count: int) -> list[list[Guess]]:
    """Keeps at most `count` guesses in all. Chances fall along a draft, so each keeps its start."""
    chances = sorted((guess.chance for draft in drafts for guess in draft), reverse=True)
    if len(chances) <= count:
        return drafts
    return [[guess for guess in draft if guess.chance > chances[count]] for draft in drafts]


def _best_length(drafts: list[list[Guess]], times: PassTimes) -> int:
    """The limit on the drafts' length that gives the most tokens per second. It is 0 if none beats a plain burst."""
    best_length, best_rate = 0, (1 + LEAST_GAIN) * len(drafts) / times.plain
    tokens, seconds = float(len(drafts)), times.verifying
    for position in range(max(map(len, drafts))):
        chances = [draft[position].chance for draft in drafts if position < len(draft)]
        tokens += sum(chances)
        seconds += len(chances) * times.per_draft_token + times.per_draft_position
        if tokens / seconds > best_rate:
            best_length, best_rate = position + 1, tokens / seconds
    return best_length
