"""Guesses a sequence's next tokens from what followed the same last tokens before. It needs no model.

The samples of a prompt share one table of n-grams. It covers the prompt, all their output, and any earlier answers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mpt.generation.scheduler import Generation, Prefix

# The lengths of the contexts that are looked up. The longest that has been seen before gives the guess.
ORDERS = (6, 3, 2, 1)
# The tables share these evenly, and a full one starts again empty. An entry takes some 150 bytes.
MAX_ENTRIES = 1 << 20
# A busy server can keep one prompt running for good, so its oldest finished samples are dropped.
MAX_TEXTS = 64
# Beyond this count, having seen a context more often makes no other kind of evidence.
OFTEN = 3
# The prior of a kind of evidence weighs as much as this many guesses.
PRIOR_GUESSES = 4

Entry = tuple[int, int, int]
"""The likeliest next token, its lead in a running majority vote, and how often the context was seen."""
Evidence = tuple[int, int, int]
"""The length of a context, and its entry's lead and count, both at most `OFTEN`."""


class Guess(NamedTuple):
    token: int
    chance: float
    """The estimated probability that this token is drawn, and the earlier ones of its draft too."""


@dataclass(slots=True)
class _Text:
    """Tokens on their way into a table. A running sequence's list grows."""

    tokens: list[int] | np.ndarray
    context: tuple[int, ...]
    """The tokens just before the next one to enter."""
    is_sampled: bool
    entered: int = 0


@dataclass
class _Group:
    table: dict[int, Entry] = field(default_factory=dict)
    """By the hash of a context. Python hashes integers alike in every process, and a collision only spoils a guess."""
    running: dict[Generation, _Text] = field(default_factory=dict)
    others: list[_Text] = field(default_factory=list)
    """The texts that have stopped growing, and are not yet wholly in the table."""


class Drafter:
    """It checks a guess against every sampled token that enters a table, whether or not that guess was used.

    So its estimates follow the model and the task, also while they are too low for any draft to be tried.
    """

    def __init__(self) -> None:
        self._groups: dict[Prefix, _Group] = {}
        self._records: dict[Evidence, list[float]] = {}
        """The right guesses and all guesses on each kind of evidence."""

    def follow(self, rows: Sequence[Generation]) -> None:
        """Takes the running sequences. A prompt's table lasts for as long as one of its samples is among them."""
        members: dict[Prefix, list[Generation]] = {}
        for row in rows:
            members.setdefault(row.prefix, []).append(row)
        self._groups = {prefix: self._groups.get(prefix) or _new_group(own[0]) for prefix, own in members.items()}
        for prefix, group in self._groups.items():
            # A preempted sequence keeps its text, or it would be guessed from itself when it returns.
            for row in [row for row in group.running if row.finish_reason]:
                group.others.append(group.running.pop(row))
            group.running |= {row: _output_of(row, group) for row in members[prefix] if row not in group.running}
            del group.others[:-MAX_TEXTS]

    def read(self, budget: int) -> None:
        """Enters up to `budget` tokens into the tables, those of running sequences first."""
        for group in self._groups.values():
            for text in group.running.values():
                budget -= self._enter(group.table, text, budget)
        for group in self._groups.values():
            while group.others and budget:
                text = group.others[-1]
                budget -= self._enter(group.table, text, budget)
                if text.entered == len(text.tokens):
                    group.others.pop()

    def draft(self, row: Generation, most_tokens: int, least_chance: float) -> list[Guess]:
        if (group := self._groups.get(row.prefix)) is None:
            return []
        context = tuple(row.last_tokens(ORDERS[0]))
        guesses: list[Guess] = []
        chance = 1.0
        while len(guesses) < most_tokens and (found := _look_up(group.table, context)):
            token, evidence = found
            right, tried = self._record(evidence)
            chance *= right / tried
            if chance <= least_chance:
                break
            guesses.append(Guess(token, chance))
            context = _shifted(context, token)
        return guesses

    def _enter(self, table: dict[int, Entry], text: _Text, budget: int) -> int:
        """Returns the number of tokens that it entered."""
        tokens = text.tokens[text.entered : text.entered + budget]
        if len(table) * len(self._groups) > MAX_ENTRIES:
            table.clear()
        for token in map(int, tokens):
            if text.is_sampled and (found := _look_up(table, text.context)):
                record = self._record(found[1])
                record[0] += found[0] == token
                record[1] += 1
            for order in ORDERS:
                if order <= len(text.context):
                    key = hash(text.context[-order:])
                    table[key] = _voted(table.get(key), token)
            text.context = _shifted(text.context, token)
        text.entered += len(tokens)
        return len(tokens)

    def _record(self, evidence: Evidence) -> list[float]:
        if evidence not in self._records:
            order, lead, seen = evidence
            prior = lead / (seen + 6 / order)
            self._records[evidence] = [prior * PRIOR_GUESSES, PRIOR_GUESSES]
        return self._records[evidence]


def _new_group(first: Generation) -> _Group:
    prompt = first.prompt_ids[: len(first.prompt_ids) - first.generated]
    opening = _context_after(prompt)
    answers = [_Text(answer, opening, is_sampled=True) for answer in first.earlier_answers]
    return _Group(others=[_Text(prompt, (), is_sampled=False), *answers])


def _output_of(row: Generation, group: _Group) -> _Text:
    """A continued sample has its earlier output at the end of its prompt. That becomes a text of its own."""
    start = len(row.prompt_ids) - row.generated
    if row.generated:
        group.others.append(_Text(row.prompt_ids[start:], _context_after(row.prompt_ids[:start]), is_sampled=True))
    return _Text(row.tokens, _context_after(row.prompt_ids), is_sampled=True)


def _context_after(ids: np.ndarray) -> tuple[int, ...]:
    return tuple(ids[-ORDERS[0] :].tolist())


def _look_up(table: dict[int, Entry], context: tuple[int, ...]) -> tuple[int, Evidence] | None:
    for order in ORDERS:
        if order <= len(context) and (entry := table.get(hash(context[-order:]))):
            token, lead, seen = entry
            counted = min(seen, OFTEN)
            return token, (order, lead * counted // seen, counted)
    return None


def _voted(entry: Entry | None, token: int) -> Entry:
    """Boyer and Moore's vote finds the token that follows in most cases, if there is one, with a single counter."""
    leader, lead, seen = entry or (token, 0, 0)
    if token == leader or not lead:
        return token, lead + 1, seen + 1
    return leader, lead - 1, seen + 1


def _shifted(context: tuple[int, ...], token: int) -> tuple[int, ...]:
    return (*context[1 - ORDERS[0] :], token)
