"""Decides which sequences decode next, and what stays in the cache.

It reads no clock and no device, so all ranks decide alike. Nor does any decision depend on the numbers of pages or on
how far the cache has grown before, so a resumed run decides as the first one did.
"""

import sys
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from typing import NamedTuple, Protocol

import numpy as np

from mpt.config.generation import SamplingConfig
from mpt.data.routes import RouteLog
from mpt.generation.cache import PAGE_SIZE, SCRATCH_PAGE, KVCache, pages_for
from mpt.generation.pools import SCRATCH, Pool
from mpt.generation.prefill import Unread
from mpt.generation.prefix_tree import TOKEN_BYTES, Match, Node, PrefixTree, as_text

# A small model's budget holds so many pages that it would not bound what the tree keeps on the host.
MAX_UNUSED_NODES = 1 << 16
MAX_UNUSED_PAGES = 1 << 20
# Rows read their common pages together if those are at least this share of the pages that they have in the tree.
LEAST_TILE_SHARE = 0.25
# A draft's rows read a sequence's own pages together from this many on. Reading fewer again costs less than a tile.
LEAST_DRAFT_TILE_PAGES = 32
# The decode step stops a row's recurrent state at so many of its stop ids. The host finds any others after the burst.
DEVICE_STOP_IDS = 8
MOST_PAGES = attrgetter("most_pages")


class Reads(Protocol):
    """What prefill must do before the next burst."""

    @property
    def tokens(self) -> int: ...

    def prefill(self, cache: KVCache, max_tokens: int) -> None: ...


class Prefix(NamedTuple):
    """A prompt but for its last token and any earlier output: what a group's samples are sure to share."""

    salt: bytes = b""
    text: bytes = b""

    @property
    def page_count(self) -> int:
        return pages_for(len(self.text) // TOKEN_BYTES)


@dataclass(eq=False)
class Generation:
    """One sample in the making. While it runs, the cache holds all its tokens but the last, which a step writes."""

    prompt_ids: np.ndarray
    sampling: SamplingConfig
    seed: int
    stop_ids: frozenset[int]
    prefix: Prefix = field(default_factory=Prefix)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    """Of the distribution that gave each log-prob."""
    versions: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    generated: int = 0
    """So many of the prompt's last tokens are earlier output of this sample."""
    prefill_tokens: int = 0
    """The tokens that prefill has computed on this sample's account. A shared prompt counts for one of its samples."""
    cached_tokens: int = 0
    """The prompt tokens that were found in the cache when this sample was first admitted."""
    node: Node | None = field(default=None, repr=False)
    """Its pinned place in the prefix tree, after the whole pages that it had when it was admitted."""
    lent_leaf: Node | None = field(default=None, repr=False)
    """Lets others copy the tokens that the first of its own pages had then."""
    tree_pages: list[int] = field(default_factory=list)
    """The pages on the way to `node`."""
    pages: list[int] = field(default_factory=list)
    """Its own pages, which follow those. Until `forget_pages`, they only grow in number."""
    tile_pages: int = 0
    """So many of `tree_pages` are the decode kernel's shared prompt."""
    window_start: int = 0
    """The windowed layers keep its pages from this one on."""
    slot: int = SCRATCH
    """Its place among the recurrent states."""
    has_overrun: bool = False
    """The device has decoded past its last token, so its recurrent state has moved on."""
    steps_ahead: int = 0
    """The decode steps after its `tokens` that the device has been given already. Losing its pages voids them."""
    column_ahead: int = 0
    """Its place in the batch of those steps."""
    routes_from: int | None = None
    """Set this before the next step to get `routes` from this position on. It must be a position in the prompt."""
    routes: RouteLog = field(default_factory=RouteLog, repr=False)
    """Each position's routes as the cache first held them. Reading the sequence again does not change them."""
    earlier_answers: Sequence[np.ndarray] = field(default=(), repr=False)
    """What the model has answered to this prompt before. Set this before the next step to draft from it."""
    draft: list[int] = field(default_factory=list)
    """The guesses at its next tokens that the current pass verifies."""
    draft_slots: list[int] = field(default_factory=list)
    """For each of those, the slot that gets the recurrent state after it."""
    _page_numbers: "array[int]" = field(default_factory=lambda: array("i"), init=False, repr=False)

    @property
    def all_ids(self) -> np.ndarray:
        return np.concatenate((self.prompt_ids, np.array(self.tokens, np.int64)))

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.tokens)

    @property
    def last_token(self) -> int:
        return self.tokens[-1] if self.tokens else int(self.prompt_ids[-1])

    @property
    def tokens_left(self) -> int:
        return self.sampling.max_new_tokens - len(self.tokens)

    @property
    def device_stop_ids(self) -> list[int]:
        return sorted(token for token in self.stop_ids if 0 <= token < 2**31)[:DEVICE_STOP_IDS]

    @property
    def shared_pages(self) -> int:
        """The rows of a draft share all the sequence's whole pages, if that saves more reads than the prompt does."""
        if not self.draft:
            return self.tile_pages
        whole = (self.length - 1) // PAGE_SIZE
        own = whole - self.tile_pages
        return whole if own >= LEAST_DRAFT_TILE_PAGES and own * len(self.draft) > self.tile_pages else self.tile_pages

    @property
    def tile(self) -> int:
        """Is the same for rows with the same shared pages, since a page also stands for all the pages before it."""
        shared, in_tree = self.shared_pages, len(self.tree_pages)
        if shared > in_tree:
            return self.pages[shared - in_tree - 1]
        return self.tree_pages[shared - 1] if shared else SCRATCH_PAGE

    @property
    def most_cached(self) -> int:
        """The tokens that the cache holds if it runs to its limit. The last one is never written."""
        return len(self.prompt_ids) + self.sampling.max_new_tokens - 1

    @property
    def most_pages(self) -> int:
        """Enough to finish alone, with one page to spare."""
        return pages_for(len(self.prompt_ids) + self.sampling.max_new_tokens) + 1

    def last_tokens(self, count: int) -> list[int]:
        if len(self.tokens) >= count:
            return self.tokens[-count:]
        return (self.prompt_ids[-count:].tolist() + self.tokens)[-count:]

    def page_numbers(self) -> "array[int]":
        """`tree_pages + pages` as int32. Each burst needs them, so only the new ones are converted."""
        numbers = self._page_numbers
        if not numbers:
            numbers.fromlist(self.tree_pages)
        numbers.fromlist(self.pages[len(numbers) - len(self.tree_pages) :])
        return numbers

    def pages_missing(self, steps: int) -> int:
        new_tokens = min(len(self.tokens) + steps, self.sampling.max_new_tokens)
        return max(0, pages_for(len(self.prompt_ids) + new_tokens - 1) - len(self.tree_pages) - len(self.pages))

    def unread_routes(self, new_tokens: int = 0) -> range:
        """The positions that are not yet in `routes`, and have been computed once it has so many more tokens."""
        assert self.routes_from is not None
        return range(self.routes_from + len(self.routes), self.length - 1 + min(new_tokens, self.tokens_left))

    def unread_route_slots(self, steps: int) -> list[int]:
        """The cache's slots for all the routes that a burst of so many steps can leave unread."""
        pages = self.tree_pages + self.pages
        positions = self.unread_routes(self.steps_ahead + steps + len(self.draft))
        return [pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE for position in positions]

    def routes_of(self, start: int, stop: int) -> np.ndarray | None:
        """The routes of the rows that predict these sampled tokens. From token 0 on, the prompt's come first."""
        if self.routes_from is None or start == stop:
            return None
        prompt_rows = len(self.prompt_ids) - 1 - self.routes_from
        return self.routes.rows(prompt_rows + start if start else 0, prompt_rows + stop)

    def forget_pages(self) -> None:
        self.node = None
        self.lent_leaf = None
        self.tree_pages = []
        self.pages = []
        del self._page_numbers[:]
        self.steps_ahead = 0
        self.forget_draft()

    def forget_draft(self) -> None:
        self.draft = []
        self.draft_slots = []


class Scheduler:
    """First come, first served. A sequence that stops running leaves its tokens in the prefix tree.

    When pages run out, the tree's unused ones go first. After that the newest sequence yields its own.
    """

    def __init__(self, cache: KVCache, max_batch: int, keeps_tokens: bool) -> None:
        """Without `keeps_tokens`, the tree holds only the prompts of running sequences."""
        self.cache = cache
        self.max_batch = max_batch
        self.tree = PrefixTree()
        self.waiting: deque[Generation] = deque()
        self.running: list[Generation] = []
        self.preemptions = 0
        self.grows_to_keep = False
        """Whether the cache grows to keep finished sequences. Otherwise they get only the room that is left over."""
        self._keeps_tokens = keeps_tokens

    def nothing_unread(self) -> Reads:
        return Unread()

    def demands(self, pages_of: Callable[[Generation], int] = MOST_PAGES) -> dict[Pool, int]:
        """The entries of each pool with which nothing would wait for memory."""
        live = [*self.running, *self.waiting]
        prefixes = self._largest_batch(prefix.page_count for prefix in {each.prefix for each in live})
        own = self._largest_batch(pages_of(each) - each.prefix.page_count for each in live)
        return {self.cache: prefixes + own}

    def reserve(self) -> None:
        """Grows the cache ahead of need, since each growth copies it."""
        for pool, demand in self.demands().items():
            pool.reserved = max(pool.reserved, demand)
            pool.reserve(pool.reserved)

    def schedule(self, steps: int) -> Reads:
        """Gives the running sequences pages for `steps` tokens and admits more. Returns what must be read first."""
        self._serve_running(steps)
        unread = Unread()
        self._admit(lambda generation, headroom: self._place(generation, steps, headroom, unread))
        return unread

    def batch(self) -> list[Generation]:
        """The running sequences, with those that share a prompt adjacent."""
        tiles: dict[int, list[Generation]] = {}
        for generation in self.running:
            tiles.setdefault(generation.tile, []).append(generation)
        return [generation for rows in tiles.values() for generation in rows]

    def retire_finished(self) -> None:
        for generation in self.running:
            if generation.finish_reason:
                self._release(generation)
        self.running = [generation for generation in self.running if not generation.finish_reason]

    def empty_cache(self) -> None:
        """Running sequences go back to the queue, and will be read again."""
        for generation in reversed(self.running):
            generation.forget_pages()
            if not generation.finish_reason:
                self.waiting.appendleft(generation)
        self.running = []
        self.tree.clear()
        for pool in self.cache.pools:
            pool.free_all()

    def _largest_batch(self, sizes: Iterable[int]) -> int:
        return sum(sorted(sizes, reverse=True)[: self.max_batch])

    def _serve_running(self, steps: int) -> None:
        # There is usually room for all, and one request for their pages takes far less time than one for each.
        wanted = {each: missing for each in self.running if (missing := each.pages_missing(steps))}
        if not wanted or self._add_pages(wanted):
            return
        served = 0
        while served < len(self.running):
            generation = self.running[served]
            missing = generation.pages_missing(steps)
            if not missing or self._add_pages({generation: missing}):
                served += 1
            else:
                self._preempt_newest()
                self.preemptions += 1

    def _add_pages(self, wanted: dict[Generation, int]) -> bool:
        """Gives each sequence so many pages, or none to any. Returns whether there was room."""
        total = sum(wanted.values())
        if not self._has_room(total):
            return False
        pages = iter(self._take(total))
        for generation, count in wanted.items():
            generation.pages += islice(pages, count)
        return True

    def _preempt_newest(self) -> None:
        generation = self.running.pop()
        self._release(generation)
        self.waiting.appendleft(generation)

    def _has_room(self, pages: int) -> bool:
        return self.cache.used_pages - self.tree.unused_pages + pages <= self.cache.limit

    def _take(self, pages: int) -> list[int]:
        cache = self.cache
        allowed = cache.allowance(self.grows_to_keep)
        while self.tree.unused_pages and (excess := cache.used_pages + pages - allowed) > 0:
            self._free(self.tree.evict(excess))
        return cache.take(pages)

    def _free(self, pages: list[int]) -> None:
        self.cache.free += pages

    def _evict_down_to(self, nodes: int, pages: int) -> None:
        while self.tree.unused_nodes > nodes or self.tree.unused_pages > pages:
            self._free(self.tree.evict(sys.maxsize))

    def _admit(self, place: Callable[[Generation, int], bool]) -> None:
        """`place` takes a sequence and the pages to leave free, and returns whether there was room."""
        if not self.waiting:
            return
        count_before = len(self.running)
        # A page in hand for each sequence that will still grow, so that a newcomer is not preempted at once.
        headroom = sum(each.pages_missing(each.tokens_left) > 0 for each in self.running)
        while self.waiting and len(self.running) < self.max_batch:
            generation = self.waiting[0]
            if not place(generation, headroom):
                break
            headroom += generation.pages_missing(generation.tokens_left) > 0
            self.running.append(self.waiting.popleft())
        if len(self.running) > count_before:
            self._choose_tiles()

    def _place(self, generation: Generation, steps: int, headroom: int, unread: Unread) -> bool:
        """Gives a sequence its pages, if there is room."""
        ids = generation.all_ids[:-1]
        text = as_text(ids)
        match = self.tree.match(generation.prefix.salt, text)
        missing = generation.pages_missing(steps) - match.node.depth
        if not self._has_room(missing + headroom):
            self._unpin(match.node)
            return False
        matched_pages = match.node.path_pages()
        pages = matched_pages + self._take(missing)
        found = unread.add(ids, pages, len(matched_pages), match.extra_tokens, match.extra_page)
        self._enter_tree(generation, text, match, pages, found)
        return True

    def _enter_tree(self, generation: Generation, text: bytes, match: Match, pages: list[int], found: int) -> None:
        """A sequence's tokens enter the tree before they are read, for the next one to match."""
        tree, length = self.tree, len(text) // TOKEN_BYTES
        generation.prefill_tokens += length - found
        if not generation.tokens:
            generation.cached_tokens = found

        whole = length // PAGE_SIZE
        generation.tree_pages = pages[:whole]
        generation.pages = pages[whole:]
        generation.node, spare = tree.extend(match.node, text, pages[match.node.depth : whole])
        generation.lent_leaf, replaced = tree.add_partial_page(generation.node, text, pages[whole], is_lent=True)
        self._free(spare + replaced)

    def _choose_tiles(self) -> None:
        for generation in self.running:
            assert generation.node
            shared = generation.node.shared_depth()
            all_pages = generation.node.depth
            generation.tile_pages = shared if shared >= LEAST_TILE_SHARE * all_pages else all_pages

    def _release(self, generation: Generation) -> None:
        node = generation.node
        assert node
        if generation.lent_leaf:
            self.tree.remove(generation.lent_leaf)
        spare = generation.pages
        if self._keeps_tokens:
            node, spare = self._store(node, generation)
        self._free(spare)
        generation.forget_pages()
        self._unpin(node)

    def _store(self, node: Node, generation: Generation) -> tuple[Node, list[int]]:
        """Hands the tree a sequence's own pages. Returns the node that is now pinned, and the pages left over."""
        # A row that ended inside a burst has written past its last token, and those slots do not count.
        ids = generation.all_ids[:-1]
        text = as_text(ids)
        whole = len(ids) // PAGE_SIZE - node.depth
        node, spare = self.tree.extend(node, text, generation.pages[:whole])
        rest = generation.pages[whole:]
        if rest:
            leaf, replaced = self.tree.add_partial_page(node, text, rest[0], is_lent=False)
            spare += replaced + (rest[1:] if leaf else rest)
        return node, spare

    def _unpin(self, node: Node) -> None:
        self.tree.unpin(node)
        if self._keeps_tokens:
            self._evict_down_to(MAX_UNUSED_NODES, MAX_UNUSED_PAGES)
        else:
            self._evict_down_to(0, 0)
