"""The examples of a supervised run: checked and tokenised before the first step, and kept only as tokens."""

import functools
import hashlib
from array import array
from collections.abc import Iterable

import numpy as np

from mpt.data.example_formats import ExampleFormat, Text, Tokens, shared_length
from mpt.data.order import rows_at
from mpt.data.packing import Extents
from mpt.data.readers import is_unicode
from mpt.data.sample import Sample
from mpt.data.table import Table
from mpt.errors import UsageError, require

BATCH_ROWS = 1024


class ExampleSet:
    def __init__(self, tables: Iterable[Table], form: ExampleFormat, max_tokens: int, seed: int | None) -> None:
        """`max_tokens` is the model's context. Without a seed, the rows keep their order."""
        self.form, self.seed = form, seed
        self.dropped = self.cut = 0
        self._limit = min(max_tokens, form.config.max_tokens or max_tokens)
        self._tokens, self._trained, self._offsets = array("i"), bytearray(), array("q", [0])
        names: dict[str, None] = {}
        for table in tables:
            names[table.name] = None
            for start in range(0, len(table), BATCH_ROWS):
                self._add(table.renamed(form.config.columns), range(start, min(start + BATCH_ROWS, len(table))))
        cause = f"all {self.dropped} are over {self._limit} tokens" if self.dropped else "there are no rows"
        require(len(self), f"No examples in {', '.join(names)}: {cause}.")

    def __len__(self) -> int:
        return (len(self._offsets) - 1) // self.form.texts_per_row

    def __getitem__(self, index: int) -> list[Tokens]:
        tokens, trained = np.frombuffer(self._tokens, np.int32), np.frombuffer(self._trained, bool)
        texts = range(index * self.form.texts_per_row, (index + 1) * self.form.texts_per_row)
        return [(tokens[run], trained[run]) for run in (slice(self._offsets[i], self._offsets[i + 1]) for i in texts)]

    @functools.cached_property
    def fingerprint(self) -> str:
        return "".join(hashlib.sha256(each).hexdigest()[:20] for each in (self._tokens, self._trained, self._offsets))

    def share(self, positions: range, rank: int, ranks: int) -> list[Sample]:
        """One rank's part of the examples at these positions of the stream of epochs. The parts cost the same."""
        rows = zip(positions, rows_at(positions, len(self), self.seed), strict=True)
        samples = [sample for position, row in rows for sample in self.form.samples(self[row], position)]
        return samples[Extents.of(samples).split(ranks)[rank]]

    def _add(self, table: Table, rows: range) -> None:
        texts: list[Text] = []
        width = self.form.texts_per_row
        try:
            for row in rows:
                texts += self.form.texts({name: values[row] for name, values in table.columns.items()})
                is_valid = all(is_unicode(each.text) for each in texts[-width:])
                require(is_valid, "the text holds half of a surrogate pair, which is not valid Unicode.")
            encoded = self.form.tokenizer.encode_with_cuts([each.text for each in texts], [each.cuts for each in texts])
            for index, row in enumerate(rows):  # noqa: B007
                own = range(index * width, (index + 1) * width)
                example = [self._tokens_of(texts[i], *encoded[i]) for i in own]
                for ids, trained in self._fit(example):
                    self._tokens.frombytes(ids.tobytes())
                    self._trained += trained.tobytes()
                    self._offsets.append(len(self._tokens))
        except UsageError as error:
            raise UsageError(f"{table.where(row)}: {error}") from error.__cause__

    def _tokens_of(self, text: Text, bare: list[int], cuts: list[int]) -> Tokens:
        require(bare, "the text has no tokens.")
        tokenizer, ids = self.form.tokenizer, self.form.framed(bare, text.is_templated)
        shift = 0 if text.is_templated else len(tokenizer.with_bos(bare)) - len(bare)
        trained = np.zeros(len(ids), bool)
        for start, end in zip(cuts[::2], [*cuts[1::2], len(ids)], strict=False):
            trained[start + shift : end + shift] = True
        require(self.form.texts_per_row == 2 or trained[1:].any(), "the row has no token to learn from.")
        return np.array(ids, np.int32), trained

    def _fit(self, example: list[Tokens]) -> list[Tokens]:
        """Nothing if the example is dropped, or if cutting it leaves nothing to learn."""
        config, longest = self.form.config, max(len(ids) for ids, _ in example)
        if longest <= self._limit:
            return example
        require(
            config.overlong != "error",
            f"the example has {longest} tokens, over "
            f"{'data.max_tokens=' if self._limit == config.max_tokens else 'the context of '}{self._limit}. "
            "Set data.overlong to drop, cut_left or cut_right.",
        )
        bos, excess = len(self.form.tokenizer.chat_bos(example[0][0][:1].tolist())), longest - self._limit
        removed = slice(bos, bos + excess) if config.overlong == "cut_left" else slice(self._limit, None)
        cut = [(np.delete(ids, removed), np.delete(trained, removed)) for ids, trained in example]
        if len(example) == 1:
            is_useful = bool(cut[0][1][1:].any())
        else:
            # Both lose the same tokens of their prompt, or keep some of those in which they differ.
            shared = shared_length(example)
            is_useful = bos + excess < shared if config.overlong == "cut_left" else shared < self._limit
        if config.overlong == "drop" or not is_useful:
            self.dropped += 1
            return []
        self.cut += 1
        return cut
