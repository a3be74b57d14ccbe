"""Weights that are split over DP ranks and reduced over a second axis, against torch's AdamW in one process."""

from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

from mpt.generation.snapshot import Manifest, SnapshotWriter
from mpt.models import GPTConfig, GPTModel
from mpt.models.layers import MLPSpec
from mpt.parallel import buckets
from mpt.parallel.axis import Axis
from mpt.parallel.layers import zero_parameter
from mpt.parallel.layout import Layout
from mpt.parallel.optimizer import STORED_KINDS, ShardedAdam
from mpt.parallel.shards import model_parts
from mpt.parallel.weights import RandomWeights, StoredShards, fill_weights, read_whole, save_shards
from tests.parallel.test_optimizer import CONFIG, LOSS_SIZES
from tests.ranks import rank_device, run_ranks

RANKS, EXPERTS, WIDTH, ROWS, LR = 4, 4, 13, 8, 0.02
WEIGHTS = RandomWeights(std=0.4, device=torch.device("cpu"))


class Experts(nn.Module):
    """The DP ranks take turns in holding each run of experts. `peers` are those that hold the same ones."""

    def __init__(self, layout, peers):
        super().__init__()
        splits = layout.dp.size // peers.size
        self.peers, self.own = peers, Axis(splits, layout.dp.rank % splits).share(EXPERTS)
        self.weight = zero_parameter(layout, torch.float32, len(self.own) * WIDTH, WIDTH)

    def forward(self, x, expert):
        return self.weight.view(-1, WIDTH, WIDTH)[expert - self.own.start] @ x

    def parts(self, local):
        yield replace(local, shape=(EXPERTS * WIDTH, WIDTH), offset=(self.own.start * WIDTH, 0), reduction=self.peers)


class Network(nn.Module):
    def __init__(self, layout, peers):
        super().__init__()
        self.dense = nn.Linear(WIDTH, WIDTH, device=layout.device)
        self.first = Experts(layout, peers)
        self.middle = nn.Linear(WIDTH, WIDTH, device=layout.device)
        self.second = Experts(layout, peers)
        fill_weights(self, layout, WEIGHTS)

    def loss(self, step, row):
        x = torch.randn(WIDTH, generator=torch.Generator().manual_seed(step * ROWS + row)).to(self.middle.weight)
        x = self.middle(self.first(self.dense(x), row % EXPERTS).tanh())
        return self.second(x.tanh(), row % EXPERTS).square().sum() * LOSS_SIZES[step] / ROWS / WIDTH


@dataclass(frozen=True)
class ExpertsSpec(MLPSpec):
    def build(self, layout, dtype, kernels):
        return Experts(layout, Axis())


def start(layout, peers):
    network = Network(layout, peers)
    with mock.patch.object(buckets, "BUCKET_ELEMENTS", 300):
        return network, ShardedAdam(network, layout, CONFIG)


def train(network, adam, steps):
    peers = network.first.peers
    rows = [row for row in range(ROWS) if row % EXPERTS in network.first.own][peers.rank :: peers.size]
    norms = []
    for step in steps:
        adam.expect_backward(len(rows))
        for row in rows:
            network.loss(step, row).backward()
        norms.append(adam.step(LR))
    return norms


def _train_and_resume(folder):
    """Two ranks hold each expert until the checkpoint, and then one does, or the other way round."""
    layout = Layout.create(device=rank_device())
    pairs = Axis(2, layout.dp.rank // 2, dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0])
    results = []
    for before, after in ((pairs, Axis()), (Axis(), pairs)):
        network, adam = start(layout, before)
        norms = train(network, adam, (0, 1))
        for kind in STORED_KINDS:
            save_shards(adam.shards(kind), folder / f"{before.size}.{kind}.{layout.dp.rank}")
        layout.world.barrier()
        network, resumed = start(layout, after)
        for kind in STORED_KINDS:
            resumed.load(kind, StoredShards(folder.glob(f"{before.size}.{kind}.*")))
        resumed.counters = adam.counters
        norms += train(network, resumed, (2, 3))
        results.append((norms, network.first.own, network.state_dict()))

    config = GPTConfig(20, 1, 8, 8, 2, 8)
    config = replace(config, layers=(replace(config.layers[0], feed_forward=ExpertsSpec(8, 8)),))
    SnapshotWriter(GPTModel(config, layout, weights=WEIGHTS), folder).write(0)
    return results


def train_with_torch():
    network, norms = Network(Layout(), Axis()).double(), []
    groups = [
        {"params": [each for each in network.parameters() if each.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, CONFIG.weight_decay), (1, 0))
    ]
    adam = torch.optim.AdamW(groups, LR, betas=(CONFIG.beta1, CONFIG.beta2), eps=CONFIG.eps)
    for step in range(len(LOSS_SIZES)):
        adam.zero_grad()
        sum(network.loss(step, row) for row in range(ROWS)).backward()
        norms.append(nn.utils.clip_grad_norm_(network.parameters(), CONFIG.clip_norm).item())
        adam.step()
    return norms, network.state_dict()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("axes")
    return run_ranks(RANKS, _train_and_resume, folder), folder


def test_norms_and_weights_match_torch_across_a_resume_on_another_axis(ranks):
    expected_norms, expected = train_with_torch()
    assert min(expected_norms) < CONFIG.clip_norm < max(expected_norms)
    for results in ranks[0]:
        for norms, own, weights in results:
            assert norms == pytest.approx(expected_norms, rel=1e-5)
            for name, weight in weights.items():
                rows = slice(own.start * WIDTH, own.stop * WIDTH) if name.startswith(("first", "second")) else ...
                torch.testing.assert_close(weight, expected[name][rows].float())


def test_each_axis_splits_the_state_and_a_checkpoint_holds_each_element_once(ranks):
    total = sum(parameter.numel() for parameter in Network(Layout(), Axis()).parameters())
    for peers in (1, 2):
        files = [load_file(path) for path in ranks[1].glob(f"{peers}.exp_avg.*")]
        assert sum(tensor.numel() for file in files for tensor in file.values()) == total
        assert all(any(name.startswith("first") for name in file) for file in files)


def test_a_snapshot_holds_the_weights_of_all_dp_ranks(ranks):
    folder = ranks[1] / "mpt_weights_0"
    stored = Manifest.read(folder).shards(folder, lambda path: path)
    assert stored.shapes["layers.0.mlp.weight"] == (EXPERTS * WIDTH, WIDTH)
    for name, shape in stored.shapes.items():
        assert torch.equal(stored.whole(name), read_whole(WEIGHTS, name, shape)), name


def test_buckets_hold_one_axis_and_follow_the_backward_pass():
    layout = Layout(dp=Axis(RANKS))
    network = Network(layout, Axis(2))
    found = buckets.make_buckets(model_parts(network, layout.tp), None, layout)
    held = [(bucket.axis.size, {part.name.partition(".")[0] for part in bucket.parts}) for bucket in found]
    assert held == [(2, {"second", "first"}), (4, {"middle", "dense"})]
