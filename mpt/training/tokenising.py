"""Tokenises a run's data once: not on every rank, and not at every start."""

import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from mpt.config.data import RowConfig
from mpt.data.cache_keys import entry_key, recipe_digest
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.table import Table
from mpt.data.token_cache import FOLDER_VARIABLE, TokenCache, Tokenised, TokenisedSet
from mpt.errors import UsageError
from mpt.parallel.axis import Axis
from mpt.parallel.nodes import Node, sharing_errors
from mpt.reporting.console import Console

Sets = dict[str, TokenisedSet]


def tokenise_once(
    tokenise: Callable[[], Sets],
    renderer: ChatRenderer,
    config: RowConfig,
    ranks: Axis,
    console: Console,
    *,
    sources: Mapping[str, Any],
    tables: Mapping[str, Iterable[Table]],
    job: Any,
) -> Sets:
    """Every rank calls this, and gets what `tokenise` would give it, in memory that its node shares.

    Besides `renderer` and `config`, the result may depend only on the files of `sources`, on `tables` and on `job`.
    """
    cache = TokenCache(config.cache_gib)
    recipe = recipe_digest(renderer, config, tables, job)
    # Python code may give each rank other rows. Ranks share tokens only if they are known to want the same.
    node = Node(ranks, f"{recipe or uuid.uuid4().hex} {dict(sources)}")
    key = entry_key(recipe, sources) if node.is_leader and recipe and config.cache_gib else None

    def read() -> bytearray | None:
        found = cache.read(key) if key else None
        if found:
            console.say(f"The data's tokens come from the cache in {cache.folder}")
        return found

    def make() -> bytearray:
        made = Tokenised(tokenise(), renderer.templates_read).pack()
        # If a file has changed meanwhile, it is not known which content these tokens are of.
        if recipe and key and key == entry_key(recipe, sources):
            console.say(_store(cache, key, made))
        return made

    packed = read()
    is_missing = node.is_leader and packed is None
    # Of the nodes that would write the same entry to the same folder, the first tokenises and the others wait for it.
    folder = cache.identity() if is_missing and key else None
    entries = ranks.gather_objects((folder, key))
    waits = folder is not None and entries.index((folder, key)) != ranks.rank
    with sharing_errors(ranks):
        if is_missing and not waits:
            packed = make()
    with sharing_errors(ranks):
        if waits:
            packed = read() or make()

    sets, templates = Tokenised.unpack(node.share(packed) or make())
    renderer.note_templates(templates)
    return sets


def _store(cache: TokenCache, key: str, packed: bytearray) -> str:
    """Returns a sentence on the outcome. A run does not need its cache."""
    try:
        cache.write(key, packed)
    except (OSError, UsageError) as error:
        return f"The data's tokens are not cached: {error}. {FOLDER_VARIABLE} moves the cache from {cache.folder}."
    return f"The data's tokens are now cached in {cache.folder}"
