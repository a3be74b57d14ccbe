"""The roles of RLHF, each a `GPTModel` that takes padded `input_ids` and any 0/1 `attention_mask`."""

import tempfile
import warnings
from collections.abc import Set
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from mpt.errors import UsageError, require
from mpt.files.ownership import Receipt, publish_into
from mpt.models.carried import CarriedRecord
from mpt.models.export import MergedWeights, export_model
from mpt.models.gpt import GPTModel
from mpt.models.masks import PaddedBatch
from mpt.models.pretrained import Pretrained, weight_holders, whole_shapes
from mpt.models.tuning import add_adapter
from mpt.parallel.layout import Layout
from mpt.parallel.weights import StoredShards, WeightSource, save_shards, unique_weights

_SAVED_MARK = "save_pretrained"


class RoleModel(nn.Module):
    scores = 0
    """How many numbers a new model of this role gives per token. At 0 it gives logits."""

    def __init__(
        self,
        model: GPTModel,
        origin: Pretrained | None = None,
        end_ids: Set[int] = frozenset(),
        carried: CarriedRecord | None = None,
    ) -> None:
        """`end_ids` are the tokens that end what the model writes, besides its EOS."""
        super().__init__()
        self.model = model
        self.origin = origin
        self.end_ids = end_ids
        self.carried = carried

    @classmethod
    def from_pretrained(cls, path: str | Path | Pretrained, layout: Layout | None = None, **options: Any) -> Self:
        """Reads this rank's slices of a Hugging Face model, or of `open_model`'s. `options` are `GPTModel`'s."""
        origin = path if isinstance(path, Pretrained) else Pretrained(path)
        origin.config.check_split(layout or Layout())
        imported = origin.imported
        if imported and imported.scores and cls.scores:
            scores, weights = imported.scores, origin.weights(imported.scores, new_score=True)
        else:
            scores, weights = cls.read(origin)
        if imported:
            weights = imported.over(weights, scores)
        model = GPTModel(origin.config, layout, weights=weights, scores=scores, **options)
        if imported:
            add_adapter(model, imported.adapter, weights)
        return cls(model, origin, carried=CarriedRecord.of(origin))

    @staticmethod
    def read(origin: Pretrained) -> tuple[int, WeightSource]:
        """The number of scores that the role gives per token, and its weights."""
        return 0, origin.weights()

    def save_pretrained(self, folder: str | Path) -> None:
        """Writes a Hugging Face folder, without the tokenizer. Every rank calls this, and all must see the folder."""
        require(self.origin, "Only a model that came from from_pretrained has a Hugging Face config to save.")
        assert self.origin
        layout = self.model.layout
        folder = Path(folder)
        # A custom training loop may save over a folder that this method wrote, even if it loaded the model from there.
        if Receipt.read(folder).source != _SAVED_MARK and Path(self.origin.path).resolve() == folder.resolve():
            raise UsageError(f"{folder} is where the model came from. Choose another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        holders = weight_holders(self.model)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            with self.model.residency.gathered():
                self.model.residency.wait()
                if holders.is_writer:
                    shards = unique_weights(self.model, layout, self.model.tied_weight)
                    save_shards(shards, Path(scratch, "shards.safetensors"))
            scratches = holders.ranks.gather_objects(scratch)
            if layout.world.is_first:
                stored = StoredShards(Path(each, "shards.safetensors") for each in scratches)
                scores = 0 if self.model.has_vocabulary else stored.shapes["score.weight"][0]
                shapes = whole_shapes(self.model.config, scores)
                weights = MergedWeights(shapes, stored, stored, self.model.adapter)
                # An adapter's product is too small to survive being added in 16 bits.
                dtype = torch.float32 if self.model.adapter else self.model.dtype
                staged = Path(scratch, "model")
                carried = self.carried.open() if self.carried else None
                export_model(weights, self.origin, dtype, staged, end_ids=self.end_ids, carried=carried)
                for note in publish_into(folder, staged, _SAVED_MARK, weights_only=True):
                    warnings.warn(note, stacklevel=2)
            layout.world.barrier()

    def _token_scores(self, input_ids: Tensor, attention_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        padded = PaddedBatch.pack(input_ids, None, attention_mask, self.model.config, self.model.layout)
        return self.model.run_padded(padded, self.model.token_scores), padded.kept


class Actor(RoleModel):
    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Logits `[B, S, vocab_size]`."""
        return self.model(input_ids, attention_mask=attention_mask)[..., : self.model.config.vocab_size]


class Critic(RoleModel):
    """Starts from a one-output reward model's head if the checkpoint has one, and otherwise from zeros."""

    scores = 1

    @staticmethod
    def read(origin: Pretrained) -> tuple[int, WeightSource]:
        return 1, origin.weights(scores=1, new_score=not origin.scores)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """fp32 values `[B, S]`."""
        return self._token_scores(input_ids, attention_mask)[0].squeeze(2)


class RewardModel(RoleModel):
    scores = 1

    @staticmethod
    def read(origin: Pretrained) -> tuple[int, WeightSource]:
        scores = origin.scores or 1
        return scores, origin.weights(scores)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """The fp32 score `[B]` at each row's last unmasked token; `[B, labels]` for a classifier with several."""
        scores, kept = self._token_scores(input_ids, attention_mask)
        require(kept.any(dim=1).all(), "A row of the attention mask is all zeros, so it has no last token.")
        sequences = torch.arange(len(kept), device=kept.device)
        last_tokens = kept.cumsum(1).argmax(1)
        return scores[sequences, last_tokens].squeeze(1)


def get_base_model(role: RoleModel) -> GPTModel:
    return role.model
