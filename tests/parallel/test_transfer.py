"""A model that a transfer fills equals one that reads the same whole tensors by itself."""

import zlib

import pytest
import torch

from mpt import Layout, ParallelConfig
from mpt.models.families import FAMILIES
from mpt.models.gpt import GPTModel
from mpt.parallel.axis import Axis
from mpt.parallel.shards import Shard, model_parts
from mpt.parallel.transfer import Transfer, transfer
from tests.gpu_path.traffic import recording, replay
from tests.ranks import rank_device, run_ranks
from tests.tiny import make_config

BUFFER_BYTES = 20_000
GRIDS = {
    "tp4": ParallelConfig(tp=4),
    "tp2 ep2": ParallelConfig(tp=2, ep=2),
    "virtual": ParallelConfig(pp=2, virtual_stages=2),
}
# These have tied embeddings, copied KV heads, padded MLPs, experts, fp32 biases in a 16-bit model, and delta nets.
CASES = [
    ("llama", "virtual", "tp4"),
    ("llama", "tp4", "virtual"),
    ("glm4_moe", "tp2 ep2", "virtual"),
    ("glm4_moe", "tp4", "tp2 ep2"),
    ("qwen3_5_moe_text", "virtual", "tp2 ep2"),
]


class Noise:
    """Unlike `RandomWeights`, it gives biases and norms values that tell their elements apart."""

    def __init__(self, seed):
        self.seed = seed

    def fill(self, shard):
        generator = torch.Generator().manual_seed(zlib.crc32(shard.name.encode()) + self.seed)
        shard.data.copy_(torch.randn(shard.shape, generator=generator)[shard.index])


def shards_of(model):
    parts = model_parts(model, model.layout.tp)
    return [shard for part in parts for shard in part.shards(part.parameter.data.view(-1))]


def copy_models(layouts, configs):
    for family, source, target in CASES:
        sender, receiver, expected = (
            GPTModel(configs[family], layouts[grid], dtype=torch.bfloat16, weights=Noise(seed))
            for grid, seed in ((source, 0), (target, 1), (target, 0))
        )
        addresses = [weight.data_ptr() for weight in receiver.parameters()]
        layout = layouts[source]
        plan = Transfer(shards_of(sender), shards_of(receiver), layout.world, layout.device, BUFFER_BYTES)
        plan.run()
        torch.testing.assert_close(receiver.state_dict(), expected.state_dict(), rtol=0, atol=0)
        assert addresses == [weight.data_ptr() for weight in receiver.parameters()]
    return plan


def senders_of_rows(world):
    """Ranks 0 and 1 hold all of a table. Ranks 0, 2 and 3 each want a third."""
    whole = torch.arange(24.0, device=rank_device()).view(6, 4)
    first_row = {0: 0, 2: 2, 3: 4}.get(world.rank)
    sources = [Shard("table", (6, 4), (0, 0), whole)] if world.rank < 2 else []
    targets = [] if first_row is None else [Shard("table", (6, 4), (first_row, 0), torch.zeros_like(whole[:2]))]
    plan = Transfer(sources, targets, world, whole.device)
    plan.run()
    assert all(torch.equal(target.data, whole[target.index]) for target in targets)
    return [message.peer for messages in plan.rounds for message in messages if not message.is_outgoing]


def four_rank_checks(configs):
    first = Layout.create(device=rank_device())
    layouts = {name: first.with_other(name, grid, 4).of(name) for name, grid in GRIDS.items()}
    plan = copy_models(layouts, configs)
    with recording() as operations:
        senders = senders_of_rows(first.world)
        plan.run()
    return senders, operations


@pytest.fixture(scope="module")
def four_ranks():
    hf_configs = {family: make_config(family, vocab_size=401) for family, *_ in CASES}
    configs = {name: FAMILIES[name].read_config(hf) for name, hf in hf_configs.items()}
    return run_ranks(4, four_rank_checks, configs)


def test_any_layout_fills_any_other_in_bounded_rounds_that_cannot_deadlock(four_ranks):
    records = [operations for _, operations in four_ranks]
    replay(records)
    for record in records:
        rounds = [sum(each.signature[0][0][0] for each in batch) for batch in record if isinstance(batch, list)]
        assert len(rounds) > 3 and max(rounds) <= BUFFER_BYTES


def test_a_rank_copies_what_it_has_and_the_holders_share_the_rest(four_ranks):
    first, second, *others = (senders for senders, _ in four_ranks)
    assert first == second == []
    assert sorted(others) == [[0], [1]]


def test_a_target_that_the_sources_do_not_cover_is_an_error():
    source = Shard("table", (6, 4), (0, 0), torch.ones(3, 4))
    target = Shard("table", (6, 4), (2, 0), torch.zeros(2, 4))
    with pytest.raises(AssertionError, match="each element of table"):
        transfer([source], [target], Axis(), torch.device("cpu"))
