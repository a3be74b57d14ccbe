"""A Llama whose MLPs are split over pairs of DP ranks as well as over TP, against the same Llama in transformers."""

from dataclasses import asdict, dataclass, field, replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers

from mpt.config.parallel import OptimConfig, ParallelConfig
from mpt.models import Actor
from mpt.models.export import export_model
from mpt.models.families import FAMILIES, LLAMA
from mpt.models.layers import MLPSpec
from mpt.models.masks import PaddedBatch
from mpt.models.pretrained import Pretrained
from mpt.parallel.axis import Axis
from mpt.parallel.layout import Layout
from mpt.parallel.optimizer import ShardedAdam
from mpt.parallel.pipeline import run_backward
from mpt.parallel.weights import StoredShards, save_shards
from tests.ranks import rank_device, run_ranks
from tests.tiny import WIDE_VOCAB, save_model

RANKS = 8
# As (TP, PP). With DP 2 one rank holds each share of an MLP, and with DP 4 two ranks do.
LAYOUTS = [(2, 2), (2, 1), (1, 2)]
# With so large an epsilon, an update shows the scale of its gradient.
CONFIG = OptimConfig(lr=1.0, eps=1.0, clip_norm=None)
STEPS = torch.randint(len(WIDE_VOCAB), (2, 8, 7), generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True)
class SpreadMLPSpec(MLPSpec):
    """Like experts, the ranks of `holders` have different weights, and each computes on the rows of all of them."""

    holders: Axis = field(default_factory=Axis)
    peers: Axis = field(default_factory=Axis)
    """The DP ranks that hold the same weights as this one."""

    def build(self, layout, dtype, kernels):
        # mpt also builds the model on one rank, to learn the shapes of its whole tensors.
        holders = self.holders if layout.world.size > 1 else Axis()
        mlp = super().build(replace(layout, tp=holders), dtype, kernels)
        for linear in (mlp.up, mlp.down):
            linear.parts = self._naming_the_axis(linear.parts, mlp.down.bias)
        return mlp

    def _naming_the_axis(self, parts, replicated):
        def named(local):
            for part in parts(local):
                yield part if part.parameter is replicated else replace(part, reduction=self.peers)

        return named


def axis_of(groups):
    own = next(group for group in groups if dist.get_rank() in group)
    if len(own) == 1:
        return Axis()
    return Axis(len(own), own.index(dist.get_rank()), dist.new_subgroups_by_enumeration(groups)[0])


def load_spread(path, layout):
    grid = torch.arange(RANKS).view(layout.pp.size, -1, 2 * layout.tp.size)
    holders = axis_of(grid.flatten(0, 1).tolist())
    peers = axis_of(grid.transpose(1, 2).flatten(0, 1).tolist())

    def read_config(hf):
        config = LLAMA.read_config(hf)
        mlp = SpreadMLPSpec(**asdict(config.layers[0].feed_forward), holders=holders, peers=peers)
        return replace(config, layers=tuple(replace(layer, feed_forward=mlp) for layer in config.layers))

    with mock.patch.dict(FAMILIES, llama=replace(LLAMA, read_config=read_config)):
        return Actor.from_pretrained(path, layout)


def update(model, adam, sequences):
    """Each of this DP rank's sequences is a micro-batch."""
    layout = model.layout
    own = sequences[layout.dp.rank :: layout.dp.size].to(layout.device)
    batches = [PaddedBatch.pack(ids[None, :-1], None, None, model.config, layout).batch for ids in own]

    def stage(index, virtual_stage, incoming):
        hidden = model.run_stage(batches[index], incoming, virtual_stage)
        if not layout.ends_model(virtual_stage):
            return hidden
        return -model.token_logprobs(model.head_input(hidden), own[index, 1:]).sum() / sequences[:, 1:].numel()

    adam.expect_backward(len(batches))
    run_backward(stage, list(map(model.activation_shape, batches)), model.dtype, layout)
    return adam.step(CONFIG.lr)


def _train_and_save(path, folder):
    results = []
    for tp, pp in LAYOUTS:
        layout = Layout.create(ParallelConfig(tp, pp), rank_device())
        actor = load_spread(path, layout)
        adam = ShardedAdam(actor.model, layout, CONFIG, actor.model.tied_weight)
        norms = [update(actor.model, adam, sequences) for sequences in STEPS]
        actor.save_pretrained(folder / f"saved_{tp}_{pp}")
        save_shards(adam.shards("weight"), folder / f"shards_{tp}_{pp}.{dist.get_rank()}")
        results.append((norms, {bucket.axis.size for bucket in adam.buckets}))
    return results


def train_with_transformers(path):
    model = transformers.AutoModelForCausalLM.from_pretrained(path).double()
    adam = torch.optim.AdamW(model.parameters(), CONFIG.lr, eps=CONFIG.eps, weight_decay=0)
    norms = []
    for sequences in STEPS:
        adam.zero_grad()
        F.cross_entropy(model(sequences[:, :-1]).logits.flatten(0, 1), sequences[:, 1:].flatten()).backward()
        norms.append(torch.nn.utils.get_total_norm([each.grad for each in model.parameters()]).item())
        adam.step()
    return norms, model.float().state_dict()


@pytest.mark.slow
def test_training_and_both_exports_match_transformers_with_tp_and_pp(tmp_path):
    path = save_model(tmp_path / "start", vocab=WIDE_VOCAB)
    expected_norms, expected_weights = train_with_transformers(path)
    for results in run_ranks(RANKS, _train_and_save, path, tmp_path):
        for (tp, pp), (norms, axis_sizes) in zip(LAYOUTS, results, strict=True):
            dp = RANKS // (tp * pp)
            assert axis_sizes == {dp, dp // 2}
            assert norms == pytest.approx(expected_norms, rel=1e-5)

    for tp, pp in LAYOUTS:
        checkpoint = StoredShards(tmp_path.glob(f"shards_{tp}_{pp}.*"))
        export_model(checkpoint, Pretrained(path), torch.float32, tmp_path / f"exported_{tp}_{pp}")
        for kind in ("saved", "exported"):
            model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / f"{kind}_{tp}_{pp}")
            torch.testing.assert_close(model.state_dict(), expected_weights)
