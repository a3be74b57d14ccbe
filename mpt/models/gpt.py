"""The one model behind every family and role, for training and for generation."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain, islice
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mpt import heartbeat
from mpt.errors import require
from mpt.models.batch import TokenBatch
from mpt.models.config import Adapter, GPTConfig
from mpt.models.layers.attention import AttentionSpec
from mpt.models.layers.block import Block
from mpt.models.layers.norm import Norm, NormSpec
from mpt.models.masks import PaddedBatch
from mpt.models.stages import stage_chunks
from mpt.parallel.axis import Axis
from mpt.parallel.functions import embed, gather_rows
from mpt.parallel.layers import VocabParallelEmbedding, padded_vocab_size, zero_parameter
from mpt.parallel.layout import Layout
from mpt.parallel.pipeline import run_forward
from mpt.parallel.residency import Residency
from mpt.parallel.shards import complete_copied_gradients
from mpt.parallel.weights import RandomWeights, WeightSource, fill_weights
from mpt_kernels.backend import Backend, resolve_backend
from mpt_kernels.head import linear_logprobs


class ReplicatedMatrix(nn.Module):
    """A matrix that every TP rank holds whole."""

    def __init__(self, rows: int, columns: int, layout: Layout, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = zero_parameter(layout, dtype, rows, columns)


class GPTModel(nn.Module):
    """This rank's part of a decoder.

    With `scores`, it ends in that many numbers per token instead of a vocabulary. With `value_head`, it ends in both.
    `shared` has weights of another model by name, which this one uses in place of its own.
    """

    rotary: Tensor | None
    window_rotary: Tensor | None
    adapter: Adapter | None = None
    frozen_layers: int | None = None
    """In a partly frozen model, the number of first blocks in which nothing trains."""
    trains_inputs = True
    """Whether anything before the first block trains."""
    added_tokens = 0
    """The number of last tokens that had no row in the checkpoint that the model started from."""

    def __init__(
        self,
        config: GPTConfig,
        layout: Layout | None = None,
        *,
        dtype: torch.dtype = torch.float32,
        kernels: str = "auto",
        weights: WeightSource | None = None,
        scores: int = 0,
        value_head: bool = False,
        recompute: bool = False,
        shared: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__()
        layout = layout or Layout()
        config.check_split(layout)
        self.config = config
        self.layout = layout
        self.ep = layout.ep if config.moe_specs else Axis()
        """The replicas that must make every pass of this model together. A dense model needs no others."""
        self.dtype = dtype
        self.recompute = recompute
        self.residency = Residency()
        self.kernels: Backend = resolve_backend(kernels, layout.device)
        self.padded_vocab_size = padded_vocab_size(config.vocab_size, layout.tp.size)
        self.has_vocabulary = value_head or not scores
        self.is_tied = config.tied_embeddings and self.has_vocabulary
        if value_head and not scores:
            scores = 1
        self.stage_chunks = stage_chunks(config, layout.pp.size, layout.virtual_stages, self.has_vocabulary)
        """For each pipeline stage, the depths of the blocks in each of its model chunks."""
        self.chunks = self.stage_chunks[layout.pp.rank]

        first = layout.pp.is_first
        last = layout.pp.is_last
        hidden = config.hidden_size
        width = config.embedding_size or hidden
        position_rows = config.max_positions + config.position_offset

        def vocabulary() -> VocabParallelEmbedding:
            return VocabParallelEmbedding(config.vocab_size, width, layout, dtype=dtype)

        def matrix(rows: int, columns: int) -> ReplicatedMatrix:
            return ReplicatedMatrix(rows, columns, layout, dtype)

        def norm(spec: NormSpec | None) -> Norm | None:
            return spec.build(layout, dtype, self.kernels) if spec else None

        # The optimizer's buckets follow the order of these modules, so it must be that of the forward pass.
        self.embedding = vocabulary() if first or (last and self.is_tied) else None
        self.project_in = matrix(hidden, width) if first and width != hidden else None
        self.embedding_norm = norm(config.embedding_norm) if first else None
        self.positions = matrix(position_rows, hidden) if first and config.learns_positions else None
        self.layers = nn.ModuleDict()
        for depth in chain(*self.chunks):
            # Sharing as it goes, the model never holds a second copy of more than one block.
            self._share(shared)
            self.layers[str(depth)] = config.layers[depth].build(depth, layout, dtype, self.kernels)
        self.final_norm = norm(config.final_norm) if last else None
        self.project_out = matrix(width, hidden) if last and width != hidden else None
        self.head = vocabulary() if last and self.has_vocabulary and not self.is_tied else None
        self.score = matrix(scores, width) if last and scores else None
        # These are not buffers, because `Module.to` would round a buffer to 16 bits.
        self.rotary, self.window_rotary = (
            spec.table(config.max_positions, layout.device) if spec else None
            for spec in (config.rotary, config.window_rotary)
        )
        # Gemma was trained with its factor rounded to the weights' type, and transformers rounds it too.
        self._embedding_scale = torch.tensor(config.embedding_scale, dtype=dtype, device="cpu").item()
        fill_weights(self, layout, weights or RandomWeights(std=config.init_std), skip=self._share(shared))
        complete_copied_gradients(self, layout.tp)

    @property
    def blocks(self) -> list[Block]:
        """This rank's blocks, in order of depth."""
        return cast(list[Block], list(self.layers.values()))

    @property
    def rotary_tables(self) -> list[Tensor]:
        return [table for table in (self.rotary, self.window_rotary) if table is not None]

    @property
    def num_weights(self) -> int:
        """The number of weights on this rank, padding included."""
        return sum(parameter.numel() for parameter in self.parameters())

    @property
    def head_weight(self) -> Tensor:
        table = self.embedding if self.is_tied else self.head
        require(table is not None, "This model or pipeline stage has no vocabulary head.")
        return table.weight  # type: ignore[union-attr]

    @property
    def tied_weight(self) -> nn.Parameter | None:
        return self.embedding.weight if self.is_tied and self.embedding else None

    def trains_earlier_chunks(self, virtual_stage: int) -> bool:
        return self.trains_inputs or (self.frozen_layers or 0) < self.chunks[virtual_stage].start

    @property
    def backward_blocks(self) -> list[Block]:
        """The blocks of this rank that the backward pass runs through."""
        if self.trains_inputs:
            return self.blocks
        return [block for block in self.blocks if block.depth >= (self.frozen_layers or 0)]

    def check_in_place(self) -> None:
        weight = next(self.parameters(), None)
        require(
            weight is None or (weight.device.type, weight.dtype) == (self.layout.device.type, self.dtype),
            "A model cannot be moved or cast once it is built. Give from_pretrained a dtype, and a layout: "
            "Layout.create() takes the GPU.",
        )

    def activation_shape(self, batch: TokenBatch) -> tuple[int, int]:
        """The shape of the hidden rows that pass between pipeline stages."""
        shares = self.layout.tp.size if batch.sequence_parallel else 1
        return len(batch.ids) // shares, self.config.hidden_size

    def run_stage(self, batch: TokenBatch, incoming: Tensor | None = None, virtual_stage: int = 0) -> Tensor:
        """This rank's layers of one virtual stage. The model's last chunk ends with the final norm."""
        heartbeat.beat()
        residency = self.residency
        residency.require_whole()
        if incoming is None:
            residency.wait_for(self.embedding, self.project_in, self.embedding_norm, self.positions)
            x, residual = self._embed(batch)
        else:
            x = incoming
            residual = None
        is_end = self.layout.ends_model(virtual_stage)
        start = sum(map(len, self.chunks[:virtual_stage]))
        stop = start + len(self.chunks[virtual_stage])
        # The last block skips the rows that nothing reads. It cannot under TP, whose shares of the rows must be
        # equal, or with dropout, whose masks are for all rows.
        can_drop_rows = is_end and self.layout.tp.size == 1 and not batch.dropout
        rows = None
        for index, block in islice(enumerate(self.blocks), start, stop):
            residency.wait_for(block)
            if can_drop_rows and index == stop - 1:
                rows = batch.read_rows
            cache = batch.cache[index] if batch.cache else None
            arguments = (batch.views.get(index, batch), self._rotary_of(block), cache, rows)
            if self.recompute and torch.is_grad_enabled():
                # A block's inputs are kept until the backward pass, and it needs only their sum.
                x = x if residual is None else x + residual
                residual = None
                x, residual = checkpoint(block, x, None, *arguments, use_reentrant=False, preserve_rng_state=False)
            else:
                x, residual = block(x, residual, *arguments)
        if is_end:
            # The caller reads the heads.
            residency.wait()
        if is_end and self.final_norm is not None:
            x = self.final_norm(x, residual)[0]
        elif residual is not None:
            x = x + residual
        elif x is incoming:
            # A stage with no layers still hands on a tensor of its own, since its input is a receive buffer.
            x = x.clone()
        if rows is not None:
            x = x.new_zeros(len(batch.ids), x.shape[1]).index_copy_(0, rows, x)
        if is_end and self.project_out is not None:
            x = F.linear(x, self.project_out.weight)
        return x

    def run_batches(
        self, batches: Sequence[TokenBatch], head: Callable[[int, Tensor], Tensor], as_in_training: bool = False
    ) -> list[Tensor]:
        """Runs all stages without gradients. The last stage returns `head` of each batch's index and hidden rows.

        With `as_in_training`, the rows round as those of an update do.
        """

        def stage(index: int, virtual_stage: int, incoming: Tensor | None) -> Tensor:
            # FP8 is on only in passes that record gradients. Each graph is dropped at once.
            with torch.set_grad_enabled(as_in_training):
                hidden = self.run_stage(batches[index], incoming, virtual_stage).detach()
            return head(index, hidden) if self.layout.ends_model(virtual_stage) else hidden

        return run_forward(stage, list(map(self.activation_shape, batches)), self.dtype, self.layout)

    def head_input(self, hidden: Tensor) -> Tensor:
        """All rows of a sequence-parallel result, for a head that returns only this rank's term of their gradient."""
        return gather_rows(hidden, self.layout.tp, partial_gradient=True)

    @property
    def head_options(self) -> dict[str, Any]:
        """The keywords with which the fused heads of `mpt_kernels` read `head_input` and `head_weight`."""
        group = self.layout.tp.group
        vocab_size = self.config.vocab_size
        return {"vocab_size": vocab_size, "group": group, "reduce_hidden_grad": False, "backend": self.kernels}

    def token_logprobs(self, rows: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        options = self.head_options
        return linear_logprobs(rows, self.head_weight, targets, temperature=temperature, entropy=False, **options)[0]

    def token_scores(self, hidden: Tensor) -> Tensor:
        """fp32 `[T, scores]` from a sequence-parallel result."""
        assert self.score is not None
        return gather_rows(F.linear(hidden.float(), self.score.weight.float()), self.layout.tp, partial_gradient=False)

    def forward(
        self,
        tokens: Tensor,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> Tensor:
        """Logits `[B, S, padded_vocab_size]`, lowest on the padding; or, given labels, the fp32 loss `[B, S]`.

        Labels are already shifted. The mask is one of `get_ltor_masks_and_position_ids`, or `[B, S]` of 0 and 1.
        """
        require(labels is None or labels.shape == tokens.shape, "Labels must have the shape of the token ids.")
        padded = PaddedBatch.pack(tokens, position_ids, attention_mask, self.config, self.layout)
        tp = self.layout.tp
        vocab_size = self.config.vocab_size

        def logits(hidden: Tensor) -> Tensor:
            own = F.linear(self.head_input(hidden), self.head_weight)
            whole = gather_rows(own.T, tp, partial_gradient=False).T
            padding = torch.arange(self.padded_vocab_size, device=own.device) >= vocab_size
            return whole.masked_fill(padding, torch.finfo(self.dtype).min)

        def losses(hidden: Tensor) -> Tensor:
            assert labels is not None
            rows = self.head_input(hidden)[: padded.count]
            targets = labels.to(hidden.device)[padded.kept]
            return -self.token_logprobs(rows, targets)

        return self.run_padded(padded, logits if labels is None else losses)

    def run_padded(self, padded: PaddedBatch, head: Callable[[Tensor], Tensor]) -> Tensor:
        """`head` of the final hidden rows, as `[B, S, ...]` on every rank."""
        self.check_in_place()
        pp = self.layout.pp
        batch = padded.batch
        if pp.size == 1:
            return padded.unpack(head(self.run_stage(batch)))
        require(
            not torch.is_grad_enabled(), "With pipeline stages, call a model under torch.no_grad(), or use a trainer."
        )
        ends = self.run_batches([batch], lambda _, hidden: hidden)
        result = padded.unpack(head(ends[0])).cpu() if pp.is_last else torch.empty(0)
        return pp.broadcast_object(result, pp.size - 1).to(self.layout.device)

    def _share(self, shared: Mapping[str, Tensor] | None) -> set[Tensor]:
        """Returns the parameters that now use the storage of their namesakes in `shared`."""
        if not shared:
            return set()
        pairs = [(parameter, shared[name]) for name, parameter in self.named_parameters() if name in shared]
        for parameter, theirs in pairs:
            parameter.data = theirs.data
        return {parameter for parameter, _ in pairs}

    def _rotary_of(self, block: Block) -> Tensor | None:
        mixer = block.spec.mixer
        has_window = isinstance(mixer, AttentionSpec) and mixer.window is not None
        return self.window_rotary if has_window and self.window_rotary is not None else self.rotary

    def _embed(self, batch: TokenBatch) -> tuple[Tensor, Tensor | None]:
        """Returns the first block's `x` and `residual`, whose sum is the hidden state."""
        assert self.embedding is not None
        tp = self.layout.tp
        x = self.embedding(batch.ids, batch.sequence_parallel)
        if self._embedding_scale != 1:
            x = x * self._embedding_scale
        if self.project_in is not None:
            x = F.linear(x, self.project_in.weight)
        if self.embedding_norm is not None:
            x = self.embedding_norm(x, None)[0]
        position_embedding = None
        if self.positions is not None:
            positions = batch.positions.view(tp.size, -1)[tp.rank] if batch.sequence_parallel else batch.positions
            if self.config.position_offset:
                positions = positions + self.config.position_offset
            position_embedding = embed(positions, self.positions.weight)
        if not batch.dropout:
            return x, position_embedding
        if position_embedding is not None:
            x = x + position_embedding
        return batch.dropout(x, 0), None
