"""The examples of a supervised run: checked and tokenised before the first step, and kept only as tokens."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from mpt.data.chat.encoding import Tokens
from mpt.data.example_formats import Example, ExampleFormat, PlainText, Side, shared_length
from mpt.data.long_text import BATCH_CHARACTERS, token_count
from mpt.data.order import row_order
from mpt.data.row_layouts import CHAT_COLUMNS, NamingRow
from mpt.data.schedule import Batch, Lengths
from mpt.data.sources import SourceCollector, Sources, source_column
from mpt.data.table import Table
from mpt.data.token_cache import TokenisedSet
from mpt.errors import UsageError, require

BATCH_ROWS = 1024


class ExampleSet:
    def __init__(
        self, tokenised: TokenisedSet, form: ExampleFormat, seed: int | None, weights: Mapping[str, float] | None = None
    ) -> None:
        """`tokenised` is from `tokenise_examples`. Without a seed, the rows keep their order. `weights` mix sources."""
        self.form = form
        arrays, facts = tokenised
        self._tokens, self._trained, self._omitted = arrays["tokens"], arrays["trained"], arrays["omitted"]
        self._offsets, self._sides = arrays["offsets"], arrays["sides"]
        self.sources = Sources.of(tokenised)
        self.order = row_order(self.sources, weights or {}, seed)
        self.dropped: int = facts["dropped"]
        self.cut: int = facts["cut"]
        self.without_prompt: int = facts["without_prompt"]
        self.unused: Counter[str] = Counter(facts["unused"])
        """What has no effect on training, with the number of rows that have it."""
        self.fingerprint: str = facts["fingerprint"]
        """Twenty digits each for the tokens, for which are trained, and for where whole sequences start."""

    def __len__(self) -> int:
        return (len(self._sides) - 1) // self.form.sides_per_row

    def __getitem__(self, index: int) -> list[Side]:
        sides = range(index * self.form.sides_per_row, (index + 1) * self.form.sides_per_row)
        return list(map(self._side, sides))

    @property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each sequence."""
        return np.diff(self._offsets) + self._omitted

    @staticmethod
    def text_fingerprint(fingerprint: str) -> str:
        """The part that does not depend on which tokens are trained."""
        return fingerprint[:20] + fingerprint[40:]

    def batch(self, positions: range) -> Batch:
        """The examples at these positions of the stream of epochs."""
        rows = zip(positions, self.order.rows(positions).tolist(), strict=True)
        samples = []
        for position, row in rows:
            for sample in self.form.samples(self[row], position):
                sample.source = self.sources.name_of(row)
                samples.append(sample)
        return Batch(Lengths.of(samples), samples.__getitem__)

    def _side(self, index: int) -> Side:
        side: Side = []
        for number in range(self._sides[index], self._sides[index + 1]):
            run = slice(self._offsets[number], self._offsets[number + 1])
            ids, trained = self._tokens[run], self._trained[run]
            if omitted := self._omitted[number]:
                ids = np.concatenate((side[-1].ids[:omitted], ids))
                trained = np.concatenate((np.zeros(omitted, bool), trained))
            side.append(Tokens(ids, trained))
        return side


def tokenise_examples(tables: Iterable[Table], form: ExampleFormat) -> TokenisedSet:
    """The tables have had `data.columns` applied."""
    encoder = _ExampleEncoder(form)
    names: dict[str, None] = {}
    for table in tables:
        names[table.name] = None
        if len(table):
            encoder.add(form.renderer.with_decoded_chats(form.renderer.without_padding(table, *CHAT_COLUMNS)))
    tokenised = encoder.result()
    cause = f"all {encoder.dropped} are over {form.limit} tokens" if encoder.dropped else "there are no rows"
    require(len(tokenised.arrays["tokens"]), f"No examples in {', '.join(names)}: {cause}.")
    return tokenised


class _ExampleEncoder:
    def __init__(self, form: ExampleFormat) -> None:
        self.form = form
        self.dropped = self.cut = 0
        self.unused: Counter[str] = Counter()
        self._sources = SourceCollector()
        self._tokens, self._trained = array("i"), bytearray()
        # A sequence is stored without its first tokens, if those are untrained and the one before it has them too.
        self._omitted = array("i")
        self._token_hash, self._trained_hash = hashlib.sha256(), hashlib.sha256()
        # Where each sequence starts in the tokens, and where each side starts in the sequences.
        self._offsets, self._sides = array("q", [0]), array("q", [0])

    def result(self) -> TokenisedSet:
        arrays: dict[str, np.ndarray] = {
            "tokens": np.frombuffer(self._tokens, np.int32),
            "trained": np.frombuffer(self._trained, bool),
            "omitted": np.frombuffer(self._omitted, np.int32),
            "offsets": np.frombuffer(self._offsets, np.int64),
            "sides": np.frombuffer(self._sides, np.int64),
        }
        starts = np.append(0, (np.diff(arrays["offsets"]) + arrays["omitted"]).cumsum())
        hashes = [self._token_hash, self._trained_hash, hashlib.sha256(starts.data)]
        if len(self._sides) != len(self._offsets):
            hashes.append(hashlib.sha256(self._sides))
        facts = {
            "dropped": self.dropped,
            "cut": self.cut,
            "without_prompt": self.form.without_prompt,
            "unused": dict(self.unused),
            "fingerprint": "".join(each.hexdigest()[:20] for each in hashes),
        }
        return self._sources.result().added_to(TokenisedSet(arrays, facts))

    def add(self, table: Table) -> None:
        kept = []
        for batch in self._batches(table):
            for row, sides in zip(batch, self._encoded(list(batch.values())), strict=True):
                with NamingRow(table, row):
                    fitted = self._fit(sides)
                if fitted:
                    self._store(fitted)
                    kept.append(row)
        self._sources.add(table, kept)

    def _batches(self, table: Table) -> Iterator[dict[int, Example]]:
        batch: dict[int, Example] = {}
        characters = 0
        of_sources = source_column(table)
        columns = {name: values for name, values in table.columns.items() if name != of_sources}
        for row in range(len(table)):
            cells = {name: values[row] for name, values in columns.items() if values[row] is not None}
            with NamingRow(table, row):
                example = batch[row] = self.form.example(cells)
            self.unused.update(example.unused)
            self.unused.update(
                f"the column {name!r:.60}" for name in cells.keys() - example.columns if _has(cells[name])
            )
            characters += sum(map(_characters, example.sides))
            if len(batch) == BATCH_ROWS or characters > BATCH_CHARACTERS or row == len(table) - 1:
                yield batch
                batch, characters = {}, 0

    def _encoded(self, examples: list[Example]) -> Iterator[list[Side]]:
        sides = [side for example in examples for side in example.sides]
        texts = [side for side in sides if isinstance(side, PlainText)]
        transcripts = [each for side in sides if not isinstance(side, PlainText) for each in side]
        cuts = [[each.prompt_length] for each in texts]
        encoded_texts = iter(self.form.tokenizer.encode_with_cuts([each.text for each in texts], cuts))
        encoded_transcripts = iter(self.form.renderer.encode_transcripts(transcripts, self.form.limit))
        for example in examples:
            encoded = [
                [self._plain_tokens(*next(encoded_texts))]
                if isinstance(side, PlainText)
                else [tokens for _ in side for tokens in next(encoded_transcripts)]
                for side in example.sides
            ]
            if list(map(len, encoded)) == [1, 1] and not isinstance(example.sides[0], PlainText):
                # What a pair shares is never scored. Checkpoints of 0.1.0 have fingerprints with it marked as trained.
                pair = [tokens for (tokens,) in encoded]
                for tokens in pair:
                    tokens.trained[: shared_length(pair)] = True
            yield encoded

    def _plain_tokens(self, bare: list[int], cuts: list[int]) -> Tokens:
        if not bare:
            return Tokens(np.zeros(0, np.int32), np.zeros(0, bool))
        ids = self.form.framed(bare)
        opening = len(self.form.tokenizer.with_bos(bare)) - len(bare)
        return Tokens(np.array(ids, np.int32), np.arange(len(ids)) >= opening + cuts[0])

    def _store(self, sides: list[Side]) -> None:
        for side in sides:
            for number, (ids, trained) in enumerate(side):
                self._token_hash.update(ids.tobytes())
                self._trained_hash.update(trained.tobytes())
                omitted = min(shared_length(side[number - 1 : number + 1]), int(trained.argmax())) if number else 0
                self._omitted.append(omitted)
                self._tokens.frombytes(ids[omitted:].tobytes())
                self._trained += trained[omitted:].tobytes()
                self._offsets.append(len(self._tokens))
            self._sides.append(len(self._offsets) - 1)

    def _fit(self, sides: list[Side]) -> list[Side]:
        """Applies `data.overlong`. Returns no sides if the example is dropped, or if a cut leaves nothing to learn."""
        config, limit = self.form.config, self.form.limit
        lengths = [len(each.ids) for side in sides for each in side]
        require(min(lengths), "the text has no tokens.")
        require(len(sides) == 2 or all(map(_trains, sides[0])), "the row has no token to learn from.")
        if max(lengths) <= limit:
            return sides
        if config.overlong == "error":
            raise UsageError(
                f"the example has {token_count(max(lengths), limit)}, over "
                f"{'data.max_tokens=' if limit == config.max_tokens else 'the context of '}{limit}. "
                "Set data.overlong to drop, cut_left or cut_right."
            )
        if config.overlong == "drop":
            cut = []
        elif len(sides) == 2:
            cut = self._cut_pair(sides)
        else:
            cut = self._cut(sides[0])
        if cut:
            self.cut += 1
        else:
            self.dropped += 1
        return cut

    def _cut(self, side: Side) -> list[Side]:
        cut = [self._shortened(each, len(each.ids) - self.form.limit) for each in side]
        useful = list(filter(_trains, cut))
        return [useful] if useful else []

    def _cut_pair(self, sides: list[Side]) -> list[Side]:
        """Both lose the same tokens of their prompt, or keep some of those in which they differ."""
        pair = [each for side in sides for each in side]
        if len(pair) > 2:
            return []
        excess = max(len(each.ids) for each in pair) - self.form.limit
        if self.form.config.overlong == "cut_left":
            is_useful = self._bos_length(pair[0]) + excess < shared_length(pair)
        else:
            is_useful = shared_length(pair) < self.form.limit
        return [[self._shortened(each, excess)] for each in pair] if is_useful else []

    def _shortened(self, tokens: Tokens, excess: int) -> Tokens:
        if self.form.config.overlong == "cut_left":
            start = self._bos_length(tokens)
            removed = slice(start, start + max(0, excess))
        else:
            removed = slice(self.form.limit, None)
        return Tokens(np.delete(tokens.ids, removed), np.delete(tokens.trained, removed))

    def _bos_length(self, tokens: Tokens) -> int:
        return len(self.form.tokenizer.chat_bos(tokens.ids[:1].tolist()))


def _trains(tokens: Tokens) -> bool:
    """Nothing predicts a sequence's first token."""
    return bool(tokens.trained[1:].any())


def _has(cell: object) -> bool:
    return not isinstance(cell, str | list | dict) or len(cell) > 0


def _characters(side: PlainText | list) -> int:
    return len(side.text) if isinstance(side, PlainText) else sum(len(each.text) for each in side)
