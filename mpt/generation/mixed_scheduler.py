"""The scheduler of a model with recurrent or windowed layers.

Those layers keep too little to continue from every cached token. A sequence resumes at the last matching position at
which a snapshot of the recurrent state is kept, and the window's pages too. It reads the tokens after that again.
"""

from collections import Counter
from collections.abc import Callable
from itertools import compress
from typing import NamedTuple

import numpy as np

from mpt.generation.cache import PAGE_SIZE, SCRATCH_PAGE, KVCache, pages_for
from mpt.generation.pools import SCRATCH, Anchor, Pool, Snapshot
from mpt.generation.prefix_tree import PAGE_BYTES, TOKEN_BYTES, Match, Node, as_text
from mpt.generation.scheduler import MOST_PAGES, Generation, Scheduler
from mpt.generation.staged_prefill import BEFORE_THIS_STEP, Placement, Read, StagedUnread

# Fewer shared tokens than this are not worth another stage of prefill, so they are read again.
LEAST_SHARED_TOKENS = 64
# Dividing the budget anew empties the cache. It is done only if a pool that is too small would grow by this factor.
LEAST_QUOTA_GAIN = 1.5
# A request's limit is often the whole context, which says little about its length. It is expected to grow by this much.
EXPECTED_TOKENS = 1024


class Resumption(NamedTuple):
    """The reads of a sequence that is being admitted."""

    start: int
    snapshot: Snapshot | None
    """The recurrent state at `start`. Without one, a recurrent model starts at 0."""
    forks: list[int]
    """The positions after `start` at which other sequences will be able to resume."""
    after: int
    """The stage of prefill that completes the pages that it shares."""


class MixedScheduler(Scheduler):
    def __init__(self, cache: KVCache, max_batch: int, keeps_tokens: bool) -> None:
        super().__init__(cache, max_batch, keeps_tokens)
        self._is_budget_divided = False
        # These last for one admission, so that nothing is evicted which its prefill has yet to use.
        self._held_pages: list[int] = []
        self._new_snapshots: list[Snapshot] = []
        self._pages_without_window = 0

    def nothing_unread(self) -> StagedUnread:
        return StagedUnread()

    def demands(self, pages_of: Callable[[Generation], int] = MOST_PAGES) -> dict[Pool, int]:
        cache, live = self.cache, [*self.running, *self.waiting]
        demands = super().demands(pages_of)
        samples = Counter(each.prefix for each in live)
        if cache.window:
            # A sequence's window lies across one more page, and a burst can add another.
            most = cache.window_pages + 2
            prompts = (min(prefix.page_count, most) for prefix, count in samples.items() if count > 1)
            # A prompt that has one sample leaves the window as the output enters it.
            own = (
                min(pages_of(each) - (each.prefix.page_count if samples[each.prefix] > 1 else 0), most) for each in live
            )
            has_long_read = any(pages_for(each.length) > cache.window_pages + 1 for each in live)
            ring = 2 * cache.window_pages if has_long_read else 0
            demands[cache.window] = self._largest_batch(prompts) + self._largest_batch(own) + ring
        if cache.states:
            groups = sum(count > 1 for count in samples.values())
            demands[cache.states] = min(len(live), self.max_batch) + min(groups, self.max_batch)
        return demands

    def reserve(self) -> None:
        if not (live := [*self.running, *self.waiting]):
            return
        needs = self.cache.needs(max(map(_next_pages, live)))
        expected = self.demands(_expected_pages)
        quotas = self.cache.divide_budget(needs, expected, self.demands())
        if self._is_budget_divided and any(
            pool.limit < needs[pool] or (pool.limit < expected[pool] and LEAST_QUOTA_GAIN * pool.limit <= quota)
            for pool, quota in quotas.items()
        ):
            self.preemptions += len(self.running)
            self.empty_cache()
        if not self._is_budget_divided:
            self.cache.set_quotas(quotas)
            self._is_budget_divided = True
        super().reserve()

    def schedule(self, steps: int) -> StagedUnread:
        if self.cache.window:
            for generation in self.running:
                self._slide_window(generation)
        preemptions = self.preemptions
        self._serve_running(steps)
        if self.preemptions > preemptions:
            # The sequences may have outgrown the division of the budget.
            self.reserve()
        unread = StagedUnread()
        self._admit(lambda generation, headroom: self._resume(generation, steps, headroom, unread))
        self._end_admission(unread)
        return unread

    def empty_cache(self) -> None:
        super().empty_cache()
        self._is_budget_divided = False
        self._held_pages = []
        self._new_snapshots = []
        self._pages_without_window = 0

    def _slide_window(self, generation: Generation) -> None:
        window = self.cache.window
        first = self.cache.first_window_page(generation.length - 1)
        if window and first > generation.window_start:
            pages = generation.tree_pages + generation.pages
            window.unhold(pages[generation.window_start : first])
            # The end of the prompt stays, for other samples. Nobody is likely to resume inside the output.
            window.forget(pages[max(generation.window_start, len(generation.tree_pages)) : first])
            generation.window_start = first

    def _add_pages(self, wanted: dict[Generation, int]) -> bool:
        window = self.cache.window
        if (window and not window.has_room(sum(wanted.values()))) or not super()._add_pages(wanted):
            return False
        if window:
            new_pages = [page for generation, count in wanted.items() for page in generation.pages[-count:]]
            window.hold(new_pages, self.grows_to_keep)
        return True

    def _resume(self, generation: Generation, steps: int, headroom: int, unread: StagedUnread) -> bool:
        """Gives a sequence its pages and its slot, if there is room, and plans its reads."""
        cache = self.cache
        ids = generation.all_ids[:-1]
        text = as_text(ids)
        match = self.tree.match(generation.prefix.salt, text)
        shared = match.node.path_pages()
        page_count = generation.pages_missing(steps)
        plan = self._plan(generation, text, match, shared, unread)
        if not self._fits(plan, len(ids), shared, page_count, headroom):
            plan = plan._replace(forks=[])
            if not self._fits(plan, len(ids), shared, page_count, headroom):
                self._unpin(match.node)
                return False

        # Taking pages may evict the one that is copied, so its place and stage are looked up first.
        copied_stage = unread.stage_of_pages([match.extra_page])
        copied_place = int(cache.window.places(np.array(match.extra_page))) if cache.window else SCRATCH
        pages = shared + self._take(page_count - len(shared))
        self._enter_tree(generation, text, match, pages, plan.start)
        full = Placement(pages, np.arange(page_count) >= len(shared))
        windowed, is_changed = self._hold_windows(generation, plan, pages, full.is_written)
        if plan.start > len(shared) * PAGE_SIZE:
            unread.add_copy(cache, pages[len(shared)], match.extra_page, copied_stage)
            if cache.window and windowed:
                unread.add_copy(cache.window, windowed.pages[len(shared)], copied_place, copied_stage)
            plan = plan._replace(after=max(plan.after, copied_stage))
        self._add_reads(generation, plan, Read(ids, plan.start, len(ids), full, windowed, None), is_changed, unread)
        return True

    def _plan(
        self, generation: Generation, text: bytes, match: Match, shared: list[int], unread: StagedUnread
    ) -> Resumption:
        length = len(text) // TOKEN_BYTES
        matched = len(shared) * PAGE_SIZE + match.extra_tokens
        pages = [*shared, match.extra_page] if match.extra_tokens else shared
        start, snapshot = self._last_resumable(generation.prefix.salt, text[: matched * TOKEN_BYTES], pages)
        awaited = unread.stage_of_pages(pages[: pages_for(start)])
        if snapshot:
            awaited = max(awaited, unread.stage_of_slot(snapshot.slot))
        if awaited > BEFORE_THIS_STEP and start < min(length, LEAST_SHARED_TOKENS):
            start, snapshot = 0, None

        forks = []
        prompt_end = len(generation.prefix.text) // TOKEN_BYTES
        # Two prompts have parted here, so a third is likely to.
        parting = len(shared) * PAGE_SIZE
        if matched < prompt_end and parting - start >= LEAST_SHARED_TOKENS:
            forks.append(parting)
        has_sibling = len(self.waiting) > 1 and self.waiting[1].prefix == generation.prefix
        is_wanted = has_sibling or (self.grows_to_keep and self._keeps_tokens)
        if is_wanted and (start < prompt_end == length or prompt_end - start >= LEAST_SHARED_TOKENS):
            forks.append(prompt_end)
        return Resumption(start, snapshot, forks, unread.stage_of_pages(shared))

    def _last_resumable(self, salt: bytes, text: bytes, pages: list[int]) -> tuple[int, Snapshot | None]:
        """The last position in the cached `text` from which all layers can continue, and the state there."""
        cache, length = self.cache, len(text) // TOKEN_BYTES
        lacks_window = np.zeros(len(pages), bool)
        if cache.window:
            lacks_window = cache.window.places(np.array(pages, np.int64)) == SCRATCH
        lacking_before = np.concatenate(([0], lacks_window.cumsum()))

        def has_window(position: int) -> bool:
            return bool(lacking_before[pages_for(position)] == lacking_before[cache.first_window_page(position)])

        borders = range(length - length % PAGE_SIZE, -1, -PAGE_SIZE)
        if not cache.states:
            return next(filter(has_window, (length, *borders))), None
        for border in borders:
            rest = text[border * TOKEN_BYTES : border * TOKEN_BYTES + PAGE_BYTES]
            for snapshot in cache.states.snapshots(_anchor(salt, pages, border), rest):
                position = border + len(snapshot.tail) // TOKEN_BYTES
                if has_window(position):
                    return position, snapshot
        return 0, None

    def _fits(self, plan: Resumption, length: int, shared: list[int], page_count: int, headroom: int) -> bool:
        window, states = self.cache.window, self.cache.states
        if not self._has_room(page_count - len(shared) + headroom):
            return False
        if states and not states.has_room(1 + len(plan.forks)):
            return False
        if not window:
            return True
        is_held = self._window_mask(plan, length, page_count)
        held_already = sum(page in window.holders for page in compress(shared, is_held))
        ring = self._ring_size(int(np.count_nonzero(~is_held[plan.start // PAGE_SIZE :])))
        return window.has_room(int(is_held.sum()) - held_already + ring + headroom)

    def _window_mask(self, plan: Resumption, length: int, page_count: int) -> np.ndarray:
        """Which of a sequence's pages are in a window at which one of its reads starts or stops."""
        is_held = np.zeros(page_count, bool)
        for position in (plan.start, *plan.forks):
            is_held[self.cache.first_window_page(position) : pages_for(position)] = True
        is_held[self.cache.first_window_page(length) :] = True
        return is_held

    def _ring_size(self, more_pages: int = 0) -> int:
        return min(2 * self.cache.window_pages, self._pages_without_window + more_pages)

    def _hold_windows(
        self, generation: Generation, plan: Resumption, pages: list[int], is_own: np.ndarray
    ) -> tuple[Placement | None, np.ndarray]:
        """Returns the sequence's place in the window's pool, and which of its pages prefill changes in any pool."""
        window = self.cache.window
        if not window:
            return None, is_own
        is_held = self._window_mask(plan, generation.length - 1, len(pages))
        is_new = np.zeros(len(pages), bool)
        is_new[is_held] = window.hold(list(compress(pages, is_held)), self.grows_to_keep)
        generation.window_start = self.cache.first_window_page(generation.length - 1)
        self._held_pages += compress(pages[: generation.window_start], is_held)
        self._pages_without_window += int(np.count_nonzero(~is_held[plan.start // PAGE_SIZE :]))
        places = np.where(is_held, window.places(np.array(pages)), SCRATCH_PAGE)
        return Placement(places.tolist(), is_new | ~is_held), is_own | is_new

    def _add_reads(
        self, generation: Generation, plan: Resumption, whole: Read, is_changed: np.ndarray, unread: StagedUnread
    ) -> None:
        """Cuts the sequence's read at its forks. Each part starts from a copy of the state that the last one left."""
        states, salt, pages = self.cache.states, generation.prefix.salt, whole.full.pages
        start, after = plan.start, plan.after
        source = plan.snapshot.slot if plan.snapshot else SCRATCH
        if states and plan.snapshot:
            states.note_use(plan.snapshot)
        for fork in (*plan.forks, None):
            read = whole._replace(start=start, stop=whole.stop if fork is None else fork)
            if states:
                source_stage = unread.stage_of_slot(source)
                (slot,) = states.claim(1, self.grows_to_keep)
                # A read from the first token starts from zeros by itself.
                if start or not read.stop:
                    unread.add_copy(states, slot, source, source_stage)
                after = max(after, source_stage)
                read = read._replace(slot=slot)
                source = slot
                if fork is None:
                    generation.slot = slot
                else:
                    self._add_snapshot(_snapshot(salt, pages, whole.ids[:fork], slot, is_parked=False))
            # If a fork is at the very end, nothing is left to write after it.
            own = slice(0) if plan.forks and start == read.stop else slice(start // PAGE_SIZE, pages_for(read.stop))
            after = unread.add_read(read, list(compress(pages[own], is_changed[own])), after)
            start = read.stop

    def _add_snapshot(self, snapshot: Snapshot) -> None:
        assert self.cache.states
        self.cache.states.add(snapshot)
        self._new_snapshots.append(snapshot)

    def _end_admission(self, unread: StagedUnread) -> None:
        """What is let go here stays intact for prefill, since nothing more is taken before it runs."""
        window, states = self.cache.window, self.cache.states
        if window:
            unread.ring_pages = window.claim(self._ring_size(), self.grows_to_keep)
            window.free += unread.ring_pages
            window.unhold(self._held_pages)
        if states:
            for snapshot in self._new_snapshots:
                states.allow_eviction(snapshot)
        self._held_pages = []
        self._new_snapshots = []
        self._pages_without_window = 0

    def _release(self, generation: Generation) -> None:
        window, states = self.cache.window, self.cache.states
        if window:
            window.unhold((generation.tree_pages + generation.pages)[generation.window_start :])
        if states and (generation.has_overrun or not self._keeps_tokens):
            states.free.append(generation.slot)
        super()._release(generation)

    def _store(self, node: Node, generation: Generation) -> tuple[Node, list[int]]:
        node, spare = super()._store(node, generation)
        states = self.cache.states
        if states and not generation.has_overrun:
            ids = generation.all_ids[:-1]
            parked = _snapshot(generation.prefix.salt, node.path_pages(), ids, generation.slot, is_parked=True)
            states.add(parked)
            states.allow_eviction(parked)
        return node, spare

    def _free(self, pages: list[int]) -> None:
        super()._free(pages)
        for pool in (self.cache.window, self.cache.states):
            if pool:
                pool.forget(pages)


def _next_pages(generation: Generation) -> int:
    """Enough for one more burst, with a page to spare."""
    return min(generation.most_pages, pages_for(generation.length) + 2)


def _expected_pages(generation: Generation) -> int:
    return min(generation.most_pages, pages_for(generation.length + EXPECTED_TOKENS) + 1)


def _anchor(salt: bytes, pages: list[int], position: int) -> Anchor:
    return pages[position // PAGE_SIZE - 1] if position >= PAGE_SIZE else salt


def _snapshot(salt: bytes, pages: list[int], ids: np.ndarray, slot: int, is_parked: bool) -> Snapshot:
    tail = as_text(ids[len(ids) - len(ids) % PAGE_SIZE :])
    return Snapshot(_anchor(salt, pages, len(ids)), tail, slot, is_parked)
