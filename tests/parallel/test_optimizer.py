"""The sharded optimizer, against torch's AdamW in fp64."""

import math
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn

from mpt.config.parallel import OptimConfig, ParallelConfig
from mpt.errors import UsageError
from mpt.models.config import GPTConfig
from mpt.models.gpt import GPTModel
from mpt.models.masks import PaddedBatch
from mpt.models.tuning import convert_to_lora_module
from mpt.parallel import buckets, optimizer
from mpt.parallel.layout import Layout
from mpt.parallel.optimizer import STORED_KINDS, ShardedAdam
from mpt.parallel.pipeline import run_backward
from mpt.parallel.shards import Part, model_parts
from mpt.parallel.weights import StoredShards, save_shards
from tests.ranks import rank_device, run_ranks

CONFIG = OptimConfig(beta1=0.8, beta2=0.95, eps=1e-3, weight_decay=0.3, clip_norm=2.0)
# Some steps are clipped and some are not, so that Adam cannot hide a wrong scale.
LOSS_SIZES = (3.0, 0.01, 1.0, 0.02)


def make_network(dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(7, 33), nn.LayerNorm(33), nn.Linear(33, 21), nn.Tanh(), nn.Linear(21, 5))
    network.dtype = dtype
    for parameter in network.parameters():
        nn.init.normal_(parameter, std=0.5)
    return network.to(device, dtype)


def network_loss(network, step, rows):
    inputs = torch.randn(6, 7, generator=torch.Generator().manual_seed(step))[list(rows)]
    return network(inputs.to(network[0].weight)).square().sum() * LOSS_SIZES[step] / 6


def train(layout, config=CONFIG, announced=range(4)):
    """The norms, and the weights at the end. Only the `announced` steps say how many passes they have."""
    network, rows, norms = make_network(device=layout.device), layout.dp.share(6), []
    with mock.patch.object(buckets, "BUCKET_ELEMENTS", 100):
        adam = ShardedAdam(network, layout, config)
    assert len(adam.buckets) >= 3
    for step in range(len(LOSS_SIZES)):
        if step in announced:
            adam.expect_backward(len(rows))
        else:
            # The first layer's bucket comes last, and here hears of a gradient before the others have theirs.
            (0 * network[0].weight.sum()).backward()
        for row in rows:
            network_loss(network, step, [row]).backward()
        norms.append(adam.step(0.01 * (step + 1)))
    return norms, [parameter.detach().cpu() for parameter in network.parameters()], adam


def train_with_torch(config, dtype):
    network, norms = make_network(dtype), []
    groups = [
        {"params": [each for each in network.parameters() if each.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, config.weight_decay), (1, 0))
    ]
    adam = torch.optim.AdamW(groups, betas=(config.beta1, config.beta2), eps=config.eps)
    for step in range(len(LOSS_SIZES)):
        adam.zero_grad()
        network_loss(network, step, range(6)).backward()
        norms.append(nn.utils.clip_grad_norm_(network.parameters(), config.clip_norm or math.inf).item())
        for group in adam.param_groups:
            group["lr"] = 0.01 * (step + 1)
        adam.step()
    return norms, nn.utils.parameters_to_vector(network.parameters()).detach()


def assert_matches_torch(norms, weights, config=CONFIG):
    expected_norms, expected = train_with_torch(config, torch.float64)
    assert min(expected_norms) < CONFIG.clip_norm < max(expected_norms)
    assert norms == pytest.approx(expected_norms, rel=1e-5)
    rounding = (train_with_torch(config, torch.float32)[1] - expected).abs().max()
    assert (nn.utils.parameters_to_vector(weights) - expected).abs().max() < 4 * rounding < 1e-4


@pytest.mark.parametrize("clip_norm", [CONFIG.clip_norm, None])
def test_one_process_matches_torch(clip_norm, device):
    config = replace(CONFIG, clip_norm=clip_norm)
    assert_matches_torch(*train(Layout(device), config)[:2], config)


def step_with(adam, network, gradient, lr):
    """One update in which each rank supplies `gradient` for every weight."""
    for parameter in network.parameters():
        parameter.grad.fill_(gradient * adam.counters.loss_scale)
    return adam.step(lr)


def snapshot(adam):
    return [each.clone() for bucket in adam.buckets for each in (bucket.weights, *map(bucket.state.get, STORED_KINDS))]


def _data_parallel(folder):
    layout = Layout.create(device=rank_device())
    *announced, adam = train(layout)
    result = {"announced": announced, "mixed": train(layout, announced=[0, 2])[:2]}
    for kind in STORED_KINDS:
        save_shards(adam.shards(kind), folder / f"{kind}.{layout.dp.rank}")
    result["state_bytes"] = sum(bucket.state["exp_avg"].untyped_storage().nbytes() for bucket in adam.buckets)
    result["weight_bytes"] = sum(bucket.weights.nbytes for bucket in adam.buckets)

    half = make_network(torch.float16, layout.device)
    adam = ShardedAdam(half, layout, CONFIG)
    before = snapshot(adam)
    # The overflow is on the last rank, in an element that the first rank owns.
    next(iter(adam.buckets[0].starts)).grad[0, 0] = math.inf if layout.dp.is_last else 1
    result["overflow"] = adam.step(0.1), all(map(torch.equal, before, snapshot(adam))), adam.counters.updates
    result["after_overflow"] = step_with(adam, half, 1, 0.1)
    return result


@pytest.fixture(scope="module")
def three_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    return run_ranks(3, _data_parallel, folder), folder


@pytest.mark.parametrize("run", ["announced", "mixed"])
def test_three_ranks_match_torch_and_each_other(three_ranks, run):
    results, _ = three_ranks
    assert_matches_torch(*results[0][run])
    for result in results[1:]:
        torch.testing.assert_close(result[run], results[0][run], rtol=0, atol=0)


def test_each_rank_keeps_a_third_of_the_state(three_ranks):
    results, folder = three_ranks
    assert all(3 * result["state_bytes"] == result["weight_bytes"] for result in results)
    alone = train(Layout())[2]
    for kind in STORED_KINDS:
        stored = StoredShards(folder.glob(f"{kind}.*"))
        for shard in alone.shards(kind):
            torch.testing.assert_close(stored.whole(shard.name), shard.data, rtol=1e-4, atol=1e-6)


def test_an_overflow_on_one_rank_is_skipped_by_all(three_ranks):
    count = sum(parameter.numel() for parameter in make_network().parameters())
    for result in three_ranks[0]:
        assert result["overflow"] == (None, True, 0)
        assert result["after_overflow"] == pytest.approx(3 * math.sqrt(count))


def _replicas():
    layout = Layout.create(ParallelConfig(tp=2, pp=2), rank_device())
    return {lora_rank: train_replica(layout, lora_rank) for lora_rank in (0, 2)}


def train_replica(layout, lora_rank):
    config = GPTConfig(200, 2, 16, 24, 4, 8, num_kv_heads=1, qk_norm=True, init_std=0.3)
    model = GPTModel(config, layout, dtype=torch.bfloat16)
    if lora_rank:
        convert_to_lora_module(model, lora_rank)
    adam = ShardedAdam(model, layout, CONFIG, model.tied_weight)
    ids = torch.randint(200, (2, 1, 8), generator=torch.Generator().manual_seed(0)).to(layout.device)
    batches = [PaddedBatch.pack(row, None, None, config, layout).batch for row in ids]

    def stage(index, virtual_stage, incoming):
        hidden = model.run_stage(batches[index], incoming)
        if not layout.pp.is_last:
            return hidden
        return -model.token_logprobs(model.head_input(hidden)[:8], ids[index, 0].roll(-1)).sum()

    def held():
        parts = [part for part in model_parts(model, layout.tp) if part.parameter.requires_grad]
        return {(part.name, part.offset): part.parameter.data.view(-1)[part.span()].cpu().clone() for part in parts}

    start = held()
    for _ in range(3):
        adam.expect_backward(2)
        run_backward(stage, [model.activation_shape(batches[0])] * 2, model.dtype, layout)
        adam.step(0.02)
    return start, held()


@pytest.fixture(scope="module")
def replicas():
    return run_ranks(4, _replicas)


def assert_copies_are_identical(runs):
    """Returns the names of the tensors that have copies."""
    copies = {}
    for start, end in runs:
        for place, values in end.items():
            assert not torch.equal(values, start[place]), place
            copies.setdefault(place, []).append(values)
    for place, values in copies.items():
        assert all(torch.equal(values[0], other) for other in values), place
    return {name for (name, _), values in copies.items() if len(values) > 1}


def test_replicas_stay_identical(replicas):
    shared = assert_copies_are_identical(rank[0] for rank in replicas)
    ends = ("attention.key.weight", "attention.value.bias", "attention.query_norm.weight", "mlp.down.bias")
    assert shared >= {"embedding.weight", "positions.weight", "final_norm.bias", *(f"layers.1.{end}" for end in ends)}


def test_replicas_of_lora_factors_stay_identical(replicas):
    shared = assert_copies_are_identical(rank[2] for rank in replicas)
    ends = ("attention.query.lora_A", "attention.key.lora_B", "mlp.up.lora_A", "mlp.down.lora_B")
    assert shared >= {f"layers.{layer}.{end}" for layer in (0, 1) for end in ends}


def test_shards_are_exactly_the_owned_elements_of_the_whole_tensor():
    rng = random.Random(0)
    for _ in range(500):
        local = [rng.randint(1, 6) for _ in range(rng.randint(1, 2))]
        rows = range(*sorted(rng.sample(range(local[0] + 1), 2)))
        shape, offset = tuple(rng.randint(1, 9) for _ in local), tuple(rng.randint(0, 4) for _ in local)
        start, stop = sorted(rng.choices(range(math.prod(local) + 1), k=2))
        # Each element holds its own flat index, and a rank's run can reach into the neighbouring parameters.
        start, stop = start - rng.choice([0, 3]), stop + rng.choice([0, 3])
        expected, found = torch.full(shape, math.nan), torch.full(shape, math.nan)
        for index in range(max(start, 0), min(stop, math.prod(local))):
            row, column = divmod(index, math.prod(local[1:]))
            place = tuple(at + extra for at, extra in zip(offset, (row - rows.start, column), strict=False))
            if row in rows and all(at < size for at, size in zip(place, shape, strict=True)):
                expected[place] = index
        flat = torch.arange(start, stop).float()
        for shard in Part("w", shape, offset, nn.Parameter(torch.zeros(local)), rows).shards(flat, start):
            assert found[shard.index].isnan().all()
            assert shard.data.untyped_storage().data_ptr() == flat.untyped_storage().data_ptr()
            found[shard.index] = shard.data
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_steps_too_small_for_bf16_add_up_across_a_resume(tmp_path):
    def start():
        network = nn.Linear(4, 4, dtype=torch.bfloat16)
        for parameter in network.parameters():
            nn.init.constant_(parameter, 2**-6)  # The next bf16 below is 6.1e-5 away.
        return network, ShardedAdam(network, Layout(), OptimConfig())

    (straight, straight_adam), (network, adam) = start(), start()
    for step in range(1, 101):
        step_with(straight_adam, straight, 0.1, 1e-6)
        step_with(adam, network, 0.1, 1e-6)
        if step % 20 == 0:
            (network, resumed), saved = start(), adam
            for kind in STORED_KINDS:
                save_shards(saved.shards(kind), tmp_path / kind)
                resumed.load(kind, StoredShards([tmp_path / kind]))
            adam, resumed.counters = resumed, saved.counters
    assert all(map(torch.equal, snapshot(adam), snapshot(straight_adam)))
    for shard in adam.shards("weight"):
        assert (2**-6 - shard.data).flatten().tolist() == pytest.approx([1e-4] * shard.data.numel(), rel=1e-3)
    assert (network.weight == torch.tensor(2**-6 - 1e-4).bfloat16()).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_step_at_rate_zero_changes_no_weight(dtype):
    network = make_network(dtype)
    adam = ShardedAdam(network, Layout(), CONFIG)
    step_with(adam, network, 0.5, 1e-3)
    before = snapshot(adam)
    step_with(adam, network, -2, 0.0)
    assert list(map(torch.equal, before, snapshot(adam))) == [True, True, False, False]


def test_the_loss_scale_does_not_reach_the_update():
    results = []
    for dtype in (torch.float16, torch.float32):
        network = make_network(torch.float16).to(dtype)
        network.dtype = dtype
        adam = ShardedAdam(network, Layout(), CONFIG)
        norms = [step_with(adam, network, gradient, 0.01) for gradient in (1e-3, 1.0)]
        results.append((norms, snapshot(adam)[1:]))
    torch.testing.assert_close(*results, rtol=1e-6, atol=0)


def test_the_loss_scale_has_hysteresis_and_grows(monkeypatch):
    monkeypatch.setattr(optimizer, "SCALE_GROWTH_INTERVAL", 3)
    network = make_network(torch.float16)
    adam, exponents = ShardedAdam(network, Layout(), CONFIG), []
    for event in "x..xx...x...":
        assert (step_with(adam, network, math.inf if event == "x" else 1, 1e-3) is None) == (event == "x")
        exponents.append(math.log2(adam.counters.loss_scale))
    assert exponents == [16, 16, 16, 15, 14, 14, 14, 15, 15, 15, 15, 16]
    assert adam.counters.updates == 8


def test_endless_skipping_is_an_error():
    network = make_network(torch.float16)
    adam = ShardedAdam(network, Layout(), CONFIG)
    with pytest.raises(UsageError, match=r"train\.precision=bf16"):
        for _ in range(20):
            step_with(adam, network, math.nan, 1e-3)
    assert adam.counters.updates == 0


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("clip_norm", [1.0, None])
def test_a_gradient_that_is_not_finite_never_reaches_the_weights(value, clip_norm):
    network = make_network(torch.bfloat16)
    adam = ShardedAdam(network, Layout(), replace(CONFIG, clip_norm=clip_norm))
    before = snapshot(adam)
    network[1].bias.grad[-1] = value
    with pytest.raises(UsageError, match="left as they were"):
        adam.step(0.1)
    assert all(map(torch.equal, before, snapshot(adam)))
    # A caller that catches the error can carry on with the next batch.
    network[1].bias.grad[0] += 3
    assert adam.step(0.1) == 3


@pytest.mark.parametrize(
    ("keys", "curve"),
    [
        ({}, [1, 1, 1]),
        ({"warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"schedule": "linear", "decay_steps": 1}, [1, 0]),
        ({"schedule": "linear", "warmup_steps": 2, "decay_steps": 6}, [0.5, 1, 1, 0.75, 0.5, 0.25, 0, 0]),
        (
            {"schedule": "cosine", "warmup_steps": 2, "decay_steps": 5, "min_lr_ratio": 0.2},
            [0.5, 1, 1, 0.8, 0.4, 0.2, 0.2, 0.2],
        ),
    ],
)
def test_the_rate_follows_its_curve(keys, curve):
    assert [OptimConfig(**keys).rate_factor(step + 1) for step in range(len(curve))] == pytest.approx(curve)


@pytest.mark.parametrize(
    "keys", [{"warmup_ratio": 2}, {"decay_steps": 5}, {"min_lr_ratio": 2}, {"beta2": 1}, {"implementation": "lion"}]
)
def test_wrong_keys_are_named(keys):
    with pytest.raises(UsageError, match=f"optim.{next(iter(keys))}"):
        OptimConfig(**keys)
