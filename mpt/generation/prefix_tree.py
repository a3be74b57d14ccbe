"""A radix tree over the tokens in the KV cache, which evicts the least recently used.

The token at position p lies at offset `p % PAGE_SIZE` of its sequence's page `p // PAGE_SIZE`. Sequences share whole
pages, so nodes meet at page borders. A partly filled page is a leaf of its own, which is copied and never shared.

Token ids are held as bytes, which compare at the speed of memory and sort.
"""

from bisect import bisect_left
from collections import OrderedDict
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from mpt.generation.cache import PAGE_SIZE

TOKEN_BYTES = 4
PAGE_BYTES = PAGE_SIZE * TOKEN_BYTES
_KEY = attrgetter("key")


def as_text(ids: np.ndarray) -> bytes:
    return ids.astype(np.int32).tobytes()


@dataclass(eq=False, slots=True)
class Node:
    """A run of tokens with their pages. A root has neither."""

    parent: "Node | None"
    key: bytes
    """The text of the first page, or a root's salt."""
    text: bytearray
    pages: list[int]
    depth: int
    """The number of pages from the root to this node's end."""
    children: "list[Node]" = field(default_factory=list)
    """Sorted by key, so the child that shares the most with some text is next to that text's place."""
    users: int = 0
    """The sequences that have pinned this node, plus the children that have users."""
    is_lent: bool = False
    """The page belongs to a running sequence, which goes on writing after these tokens."""

    def path_pages(self) -> list[int]:
        """The pages from the root to this node's end."""
        runs = []
        node: Node | None = self
        while node:
            runs.append(node.pages)
            node = node.parent
        pages: list[int] = []
        for run in reversed(runs):
            pages += run
        return pages

    def shared_depth(self) -> int:
        """The number of pages on this pinned path that another sequence uses too."""
        node = self
        while node.users == 1 and node.parent:
            node = node.parent
        return node.depth

    def place_of(self, key: bytes) -> int:
        return bisect_left(self.children, key, key=_KEY)


class Match(NamedTuple):
    node: Node
    """Ends with the last whole page that matches. It has been pinned."""
    extra_tokens: int
    """So many further tokens match at the start of `extra_page`."""
    extra_page: int


class PrefixTree:
    """Owns the pages of its nodes, apart from the lent ones. A pinned node and its ancestors are never evicted.

    The methods that take pages away from the tree return them, for the caller to free.
    """

    def __init__(self) -> None:
        self.tokens = 0
        self.unused_pages = 0
        """The pages that eviction could free."""
        self._roots: dict[bytes, Node] = {}
        # Oldest first. A node always comes after its children, so the first is a leaf.
        self._unused: OrderedDict[Node, None] = OrderedDict()

    @property
    def unused_nodes(self) -> int:
        return len(self._unused)

    def match(self, salt: bytes, text: bytes) -> Match:
        """Finds the longest start of `text` that was stored with this salt."""
        if salt not in self._roots:
            self._roots[salt] = Node(None, salt, bytearray(), [], 0)
        node = self._descend(self._roots[salt], text)
        self._pin(node)
        key = _page_text(text, node.depth)
        place = node.place_of(key)
        best = Match(node, 0, 0)
        for child in node.children[max(place - 1, 0) : place + 1]:
            if (count := _common_tokens(child.key, key)) > best.extra_tokens:
                best = Match(node, count, child.pages[0])
        return best

    def extend(self, node: Node, text: bytes, pages: list[int]) -> tuple[Node, list[int]]:
        """Stores the whole pages of `text` after a pinned node on its path. `pages` has one page for each of them.

        The pin moves to the node that then ends with them. Returns that node, and the pages that were not needed.
        """
        if not pages:
            return node, []
        known = self._descend(node, text)
        self._move_pin(node, known)
        spare, new = pages[: known.depth - node.depth], pages[known.depth - node.depth :]
        if not new:
            return known, spare
        key = _page_text(text, known.depth)
        spare += self._drop_shorter_leaf(known, key)
        depth = known.depth + len(new)
        new_text = text[known.depth * PAGE_BYTES : depth * PAGE_BYTES]
        self.tokens += len(new) * PAGE_SIZE
        if known.parent and not known.children and known.users == 1:
            # Growing in place keeps the path of an episode short, however many turns it has.
            known.text += new_text
            known.pages += new
            known.depth = depth
            return known, spare
        child = Node(known, key, bytearray(new_text), new, depth)
        known.children.insert(known.place_of(key), child)
        self._move_pin(known, child)
        return child, spare

    def add_partial_page(self, node: Node, text: bytes, page: int, is_lent: bool) -> tuple[Node | None, list[int]]:
        """Stores the rest of `text`, less than a page, after the pinned node that ends with its whole pages.

        Returns the new leaf, or None if the tree needs none for those tokens, and the pages that it has replaced.
        """
        key = _page_text(text, node.depth)
        place = node.place_of(key)
        if not key or (place < len(node.children) and node.children[place].key.startswith(key)):
            return None, []
        replaced = self._drop_shorter_leaf(node, key)
        leaf = Node(node, key, bytearray(key), [page], node.depth + 1, is_lent=is_lent)
        node.children.insert(node.place_of(key), leaf)
        self.tokens += len(key) // TOKEN_BYTES
        if not is_lent:
            self._mark_unused(leaf)
        return leaf, replaced

    def remove(self, leaf: Node) -> list[int]:
        if leaf.parent:
            del leaf.parent.children[leaf.parent.place_of(leaf.key)]
        else:
            del self._roots[leaf.key]
        self.tokens -= len(leaf.text) // TOKEN_BYTES
        self._unmark_unused(leaf)
        return leaf.pages

    def unpin(self, pinned: Node) -> None:
        node: Node | None = pinned
        while node:
            node.users -= 1
            if node.users:
                return
            self._mark_unused(node)
            node = node.parent

    def evict(self, most_pages: int) -> list[int]:
        """Takes up to `most_pages` from the end of the oldest leaf, so that the start of its text can still match."""
        leaf = next(iter(self._unused))
        kept = len(leaf.pages) - most_pages
        if kept <= 0:
            return self.remove(leaf)
        evicted = leaf.pages[kept:]
        del leaf.pages[kept:]
        del leaf.text[kept * PAGE_BYTES :]
        leaf.depth -= most_pages
        self.tokens -= most_pages * PAGE_SIZE
        self.unused_pages -= most_pages
        return evicted

    def clear(self) -> None:
        """Forgets every node, pinned or not."""
        nodes = list(self._roots.values())
        while nodes:
            # Without their links to children, nodes are freed at once and not by the cycle collector.
            children = nodes.pop().children
            nodes += children
            children.clear()
        self._roots.clear()
        self._unused.clear()
        self.tokens = 0
        self.unused_pages = 0

    def _descend(self, node: Node, text: bytes) -> Node:
        """Follows the whole pages of `text` from `node`. The caller must pin the result, which may be a new node."""
        while len(key := _page_text(text, node.depth)) == PAGE_BYTES:
            place = node.place_of(key)
            if place == len(node.children) or node.children[place].key != key:
                break
            child = node.children[place]
            start = node.depth * PAGE_BYTES
            if not text.startswith(child.text, start):
                common = _common_tokens(child.text, text[start : start + len(child.text)])
                upper = node.children[place] = self._split(child, common // PAGE_SIZE)
                return upper
            node = child
        return node

    def _split(self, node: Node, pages: int) -> Node:
        """Moves the node's first pages to a new parent. The node keeps its end, so pins on it stay right."""
        border = pages * PAGE_BYTES
        depth = node.depth - len(node.pages) + pages
        upper = Node(node.parent, node.key, node.text[:border], node.pages[:pages], depth, [node], min(node.users, 1))
        node.parent = upper
        node.text = node.text[border:]
        node.pages = node.pages[pages:]
        node.key = bytes(node.text[:PAGE_BYTES])
        if not node.users:
            self.unused_pages -= pages
        return upper

    def _drop_shorter_leaf(self, node: Node, key: bytes) -> list[int]:
        """Removes a partly filled page that a new child with this key makes needless."""
        if place := node.place_of(key):
            leaf = node.children[place - 1]
            if key.startswith(leaf.key) and not leaf.is_lent:
                return self.remove(leaf)
        return []

    def _pin(self, pinned: Node) -> None:
        node: Node | None = pinned
        while node:
            node.users += 1
            if node.users > 1:
                return
            self._unmark_unused(node)
            node = node.parent

    def _move_pin(self, old: Node, new: Node) -> None:
        self._pin(new)
        self.unpin(old)

    def _mark_unused(self, node: Node) -> None:
        self._unused[node] = None
        self.unused_pages += len(node.pages)

    def _unmark_unused(self, node: Node) -> None:
        if node in self._unused:
            del self._unused[node]
            self.unused_pages -= len(node.pages)


def _page_text(text: bytes, page: int) -> bytes:
    return text[page * PAGE_BYTES : (page + 1) * PAGE_BYTES]


def _common_tokens(first: bytes | bytearray, second: bytes) -> int:
    """The number of tokens with which both texts start."""
    size = min(len(first), len(second))
    # As little-endian integers, the texts first differ at the lowest bit that is set here.
    difference = int.from_bytes(first[:size], "little") ^ int.from_bytes(second[:size], "little")
    if not difference:
        return size // TOKEN_BYTES
    return ((difference & -difference).bit_length() - 1) // (8 * TOKEN_BYTES)
