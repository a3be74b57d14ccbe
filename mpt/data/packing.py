"""Lays samples out as one run of rows, depth first, with what they share stored once.

A prompt's last token is repeated at the head of each of its samples, and so is any other token that has several
continuations. So every scored row predicts exactly one token, and a completion of n tokens takes at most n rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

import numpy as np

from mpt.data.sample import Sample
from mpt.data.tree import SHARED, branches, shared_rows


@dataclass(slots=True)
class Span:
    """Consecutive rows of a pack: those of a `Branch`, or those that a group shares."""

    sample: Sample
    start: int
    """The sample's token that the first row predicts."""
    length: int
    parent: int
    """The sample's token in the first row."""
    depth: int
    children: list["Span"]
    row: int = 0
    subtree_length: int = 0
    """Its rows, and those of all spans that grow from it."""
    users: int = 1
    """The number of samples that these rows stand for."""


@dataclass(frozen=True)
class Pack:
    """Key j is visible to query i exactly when `j <= i < end[j]`."""

    ids: np.ndarray
    positions: np.ndarray
    end: np.ndarray
    scored_rows: np.ndarray
    """In the order of the samples and of their tokens, which in a tree is not that of the rows."""
    targets: np.ndarray
    """The token that each scored row predicts."""
    padding: int
    """The number of last rows that belong to no sample. Each sees only itself."""
    spans: list[Span]

    def row_users(self) -> np.ndarray:
        """How many samples each row stands for. Sums with these weights do not depend on what was packed together."""
        users = np.zeros(len(self.ids), np.int64)
        for span in self.spans:
            users[span.row : span.row + span.length] = span.users
        return users

    def route_runs(self) -> Iterator[tuple[int, np.ndarray]]:
        """The samples' recorded routes, as runs with their first rows."""
        for span in self.spans:
            sample = span.sample
            prompt_length = len(sample.prompt_ids)
            stop = span.start + span.length
            if span.start < prompt_length and sample.prompt_routes is not None:
                yield span.row, sample.prompt_routes[span.start - 1 : min(stop, prompt_length) - 1]
            first = max(span.start, prompt_length)
            if first < stop and sample.routes is not None:
                yield span.row + first - span.start, sample.routes[first - prompt_length : stop - prompt_length]


def pack_samples(samples: Sequence[Sample], row_multiple: int = 1) -> Pack:
    """Pads to a multiple of `row_multiple` rows. A pack without samples still has that many."""
    spans, used = _place_spans(samples)
    length = max(1, used)
    length += -length % row_multiple
    numbers = np.arange(length)
    ids, positions, end = np.zeros(length, np.int64), np.zeros(length, np.int64), numbers + 1
    # These have a piece for each span's completion tokens. They are joined and masked once, which is faster.
    token_rows, targets, masks = [numbers[:0]], [numbers[:0]], [np.zeros(0, bool)]
    sample, tokens = None, ids
    for span in spans:
        if span.sample is not sample:
            sample = span.sample
            tokens = np.concatenate((sample.prompt_ids, sample.completion_ids))
        rows = slice(span.row, span.row + span.length)
        stop = span.start + span.length
        ids[rows] = tokens[span.start - 1 : stop - 1]
        if span.parent != span.start - 1:
            ids[span.row] = tokens[span.parent]
        positions[rows] = numbers[span.depth : span.depth + span.length]
        end[rows] = rows.stop
        if span.children:
            _show_to_children(end[rows], span)
        prompt_length = len(sample.prompt_ids)
        if stop <= prompt_length:
            continue
        first = max(span.start, prompt_length)
        completion_rows = slice(rows.stop - (stop - first), rows.stop)
        token_rows.append(numbers[completion_rows])
        targets.append(tokens[first:stop])
        masks.append(sample.loss_mask[first - prompt_length : stop - prompt_length])
        if sample.position_resets is not None or sample.attention_resets is not None:
            _reset_documents(sample, completion_rows, positions, end)
    mask = np.concatenate(masks)
    return Pack(
        ids, positions, end, np.concatenate(token_rows)[mask], np.concatenate(targets)[mask], length - used, spans
    )


def _place_spans(samples: Sequence[Sample]) -> tuple[list[Span], int]:
    """The spans that have rows, in the order of the samples and their tokens; and the number of rows."""
    spans: list[Span] = []
    row = 0
    for _, group in groupby(samples, lambda sample: sample.group):
        # A sample that trains no token has nothing to compute.
        members = [sample for sample in group if np.count_nonzero(sample.loss_mask)]
        if members:
            tree = _spans_of_group(members)
            _place_depth_first(tree, row)
            row += tree[0].subtree_length
            spans += [span for span in tree if span.length]
    return spans, row


def _spans_of_group(members: Sequence[Sample]) -> list[Span]:
    """The shared span is the first, and each other one comes after the span that it grows from."""
    shared = shared_rows(members)
    spans = [Span(members[0], start=1, length=shared, parent=0, depth=0, children=[], users=len(members))]
    for sample in members:
        first = len(spans)
        for start, stop, parent, depth, source in branches(sample, shared):
            span = Span(sample, start, stop - start, parent, depth, [])
            spans[0 if source == SHARED else first + source].children.append(span)
            spans.append(span)
    return spans


def _place_depth_first(spans: list[Span], first_row: int) -> None:
    """A span's children follow it, the deepest first. The rows that see any one row are then consecutive."""
    for span in reversed(spans):
        span.subtree_length = span.length
        for child in span.children:
            span.subtree_length += child.subtree_length
    spans[0].row = first_row
    for span in spans:
        if not span.children:
            continue
        span.children.sort(key=attrgetter("depth"), reverse=True)
        row = span.row + span.length
        for child in span.children:
            child.row = row
            row += child.subtree_length


def _show_to_children(end: np.ndarray, span: Span) -> None:
    """`end` is the span's part of the array. A row is visible through the last child that sees it."""
    done = 0
    for child in reversed(span.children):
        seen = child.depth - span.depth
        if seen > done:
            end[done:seen] = child.row + child.subtree_length
            done = seen


def _reset_documents(sample: Sample, rows: slice, positions: np.ndarray, end: np.ndarray) -> None:
    """`rows` are those that predict the completion."""
    assert sample.parents is None
    if sample.position_resets is not None:
        starts, lengths = _documents(sample.position_resets, len(sample.completion_ids))
        offsets = np.where(starts > 0, starts + positions[rows.start], 0)
        positions[rows] -= np.repeat(offsets, lengths)
    if sample.attention_resets is not None:
        starts, lengths = _documents(sample.attention_resets, len(sample.completion_ids))
        end[rows] = rows.start + np.repeat(starts + lengths, lengths)


def _documents(resets: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The first row and the length of each stretch between resets."""
    # A completion token's own row comes one after the row that predicts it.
    starts = np.concatenate(([0], resets + 1))
    return starts, np.diff(starts, append=rows)
