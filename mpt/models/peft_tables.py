"""The embedding and the vocabulary head of a PEFT adapter, with whatever it changed in them merged in."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from mpt.errors import require
from mpt.models.files import TensorFiles
from mpt.models.pretrained import Pretrained
from mpt.models.vocabulary import EMBEDDING, HEAD
from mpt.parallel.shards import Shard

# A copy from `modules_to_save`, or a table that PEFT saved because it was resized or adapted.
_OWN_COPIES = ("modules_to_save.weight", "weight")
_BASE_COPIES = ("base_layer.weight", "token_adapter.base_layer.weight", "original_module.weight")
_FACTORS = {EMBEDDING: ("lora_embedding_A", "lora_embedding_B"), HEAD: ("lora_A.weight", "lora_B.weight")}
_TOKEN_ROWS = "token_adapter.trainable_tokens_delta"


@dataclass(frozen=True)
class _Changes:
    """The names of the adapter's tensors that make up one table."""

    copy: str | None = None
    """Takes the place of the base model's table."""
    factors: tuple[str, ...] = ()
    token_rows: str | None = None
    """Takes the place of the rows `tokens`."""
    tokens: tuple[int, ...] = ()


class PeftTables:
    """A weight source for the tables in `changed`. `fields` are the adapter's config, and `scale` is that of LoRA."""

    def __init__(self, files: TensorFiles, fields: dict[str, Any], base: Pretrained, scale: float) -> None:
        self.files, self.fields, self.base, self.scale = files, fields, base, scale
        (embedding_module,) = (name for name, ours in base.family.trunk.items() if ours == "embedding")
        self.modules = {EMBEDDING: base.family.trunk_prefix + embedding_module, HEAD: "lm_head"}
        self.tensors: set[str] = set()
        """The names in `files` that these tables account for."""
        embedding, head = self._find(EMBEDDING), self._find(HEAD)
        self.is_tied = False
        if base.config.tied_embeddings:
            embedding, head = self._share(embedding, head)
            self.is_tied = self._stay_tied(embedding, head)
        tables = {EMBEDDING: embedding} if self.is_tied else {EMBEDDING: embedding, HEAD: head}
        self.changed = {name: changes for name, changes in tables.items() if changes != _Changes()}
        copies = [changes.copy for changes in self.changed.values() if changes.copy]
        self.rows = files.rows(copies[0]) if copies else base.config.vocab_size
        for name, changes in self.changed.items():
            self._check_shapes(name, changes)

    def fill(self, shard: Shard) -> None:
        if shard.data.is_meta:
            return
        changes, (rows, columns) = self.changed[shard.name], shard.index
        values = torch.empty(shard.data.shape)
        if changes.copy:
            values.copy_(self.files.open(changes.copy)[rows, columns])
        else:
            self.base.with_vocabulary(self.rows, tied_embeddings=False).weights().fill(replace(shard, data=values))
        if changes.factors:
            down, up = (self.files.open(name)[:].float() for name in changes.factors)
            if shard.name == EMBEDDING:
                down, up = up.T, down.T
            values.addmm_(up[rows], down[:, columns], alpha=self.scale)
        if changes.token_rows:
            for token, row in zip(changes.tokens, self.files.open(changes.token_rows)[:], strict=True):
                if rows.start <= token < rows.stop:
                    values[token - rows.start] = row[columns]
        shard.data.copy_(values)

    def _find(self, table: str) -> _Changes:
        module = self.modules[table]

        def present(*endings: str) -> list[str]:
            names = [name for ending in endings if (name := f"{module}.{ending}") in self.files.shapes]
            self.tensors.update(names)
            return names

        copies = present(*_OWN_COPIES, *_BASE_COPIES)
        changes = _Changes(copies[0] if copies else None, tuple(present(*_FACTORS[table])))
        for name in present(_TOKEN_ROWS):
            changes = replace(changes, token_rows=name, tokens=self._tokens_of(module))
        return changes

    def _tokens_of(self, module: str) -> tuple[int, ...]:
        tokens = self.fields.get("trainable_token_indices")
        if isinstance(tokens, dict):
            # A tied head has no entry of its own.
            own = [each for name, each in tokens.items() if module.endswith(name)]
            tokens = next(iter(own or tokens.values()), None)
        is_valid = isinstance(tokens, list) and all(type(token) is int and token >= 0 for token in tokens)
        require(is_valid, f"{self.files.path} must list its token ids in trainable_token_indices.")
        return tuple(tokens or ())

    def _share(self, embedding: _Changes, head: _Changes) -> tuple[_Changes, _Changes]:
        """In a tied model, what replaces the base table or its rows reaches both of its uses."""
        shared = [each.copy for each in (embedding, head) if each.copy and each.copy.endswith(_BASE_COPIES)]
        if shared:
            embedding, head = (replace(each, copy=each.copy or shared[0]) for each in (embedding, head))
        if not head.token_rows and not self._is_saved_apart(HEAD):
            head = replace(head, token_rows=embedding.token_rows, tokens=embedding.tokens)
        return embedding, head

    def _is_saved_apart(self, table: str) -> bool:
        """PEFT trains a module in `modules_to_save` as a copy of its own, unless it is told to keep the tie."""
        saved = self.fields.get("modules_to_save")
        names = tuple(map(str, saved)) if isinstance(saved, list) else ()
        return self.modules[table].endswith(names) and not self.fields.get("ensure_weight_tying")

    def _stay_tied(self, embedding: _Changes, head: _Changes) -> bool:
        if embedding.factors or head.factors or any(map(self._is_saved_apart, self.modules)):
            return False
        pairs = (embedding.copy, head.copy), (embedding.token_rows, head.token_rows)
        return all(one == other or (one and other and self.files.are_equal(one, other)) for one, other in pairs)

    def _check_shapes(self, table: str, changes: _Changes) -> None:
        config, rank, path = self.base.config, self.fields["r"], self.files.path
        width = config.embedding_size or config.hidden_size
        inputs, outputs = (self.rows, width) if table == EMBEDDING else (width, self.rows)
        require(len(changes.factors) != 1, f"{path} has only one of the two factors of {self.modules[table]}.")
        require(max(changes.tokens, default=0) < self.rows, f"{path} trains tokens that its embedding has no row for.")
        wanted = {changes.copy: (self.rows, width), changes.token_rows: (len(changes.tokens), width)}
        wanted.update(zip(changes.factors, ((rank, inputs), (outputs, rank)), strict=False))
        for name in filter(None, wanted):
            found = self.files.shapes[name]
            require(found == wanted[name], f"{path}: {name} has shape {list(found)}, not {list(wanted[name])}.")
