"""The gated delta net's ops, against a recurrence in fp64 and against transformers' torch code for Qwen3.5."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5 import modeling_qwen3_5

from mpt.data.packing import pack_samples
from mpt.data.sample import Sample
from mpt_kernels import (
    AttentionPlan,
    DeltaGates,
    RecurrentPlan,
    causal_conv,
    causal_conv_step,
    checks,
    delta_rule,
    delta_rule_step,
)
from tests.gpu_path.host_syncs import no_syncs
from tests.kernels.backends import BACKENDS

backends = pytest.mark.parametrize("backend", BACKENDS)
WIDTH = 4
# The last two gradients, of `A_log` and `dt_bias`, are sums that mostly cancel. In 16 bits, and in transformers' fp32,
# only their terms have a small relative error. Those terms are the gradient of `decay`.
BEFORE_HEAD_SUMS = -2
# The root forks after 66 rows. Its second branch has one row, so a window after it spans three segments.
TREE = np.repeat([76, 69, 76, 72, 76, 77, 78, 79], [66, 3, 1, 2, 4, 1, 1, 1])


class Shape(NamedTuple):
    key_heads: int = 1
    value_heads: int = 2
    key_dim: int = 12
    value_dim: int = 10

    @property
    def widths(self):
        return [self.key_heads * self.key_dim] * 2 + [self.value_heads * self.value_dim]

    def split(self, x):
        sizes = (self.key_dim, self.key_dim, self.value_dim)
        return [part.unflatten(-1, (-1, size)) for part, size in zip(x.split(self.widths, -1), sizes, strict=True)]


SMALL = Shape()


class Inputs(NamedTuple):
    x: torch.Tensor
    decay: torch.Tensor
    beta: torch.Tensor
    weight: torch.Tensor
    A_log: torch.Tensor
    dt_bias: torch.Tensor

    @property
    def gates(self):
        return DeltaGates(self.decay, self.beta, self.A_log, self.dt_bias)

    def rows(self, rows):
        return self._replace(x=self.x[rows], decay=self.decay[rows], beta=self.beta[rows])


def draw(rows, device, shape=SMALL, dtype=torch.float32, seed=0):
    """The rows' tensors are views of one projection. The first head forgets slowly, and the last quickly."""
    generator = torch.Generator().manual_seed(seed)

    def randn(*sizes):
        return torch.randn(sizes, generator=generator).to(device, dtype)

    channels, heads = sum(shape.widths), shape.value_heads
    projected = randn(rows, channels + 2 * heads).split([channels, heads, heads], 1)
    return Inputs(*projected, randn(channels, WIDTH) / 2, torch.linspace(-5, 1, heads).to(device, dtype), randn(heads))


def make_plan(end, device, first_query=0, **slots):
    attention = AttentionPlan(end, np.zeros_like(end), torch.device(device), first_query=first_query)
    return RecurrentPlan(attention, WIDTH, **slots)


def make_pools(slots, device, shape=SMALL, dtype=torch.float32):
    windows = torch.randn(slots, WIDTH - 1, sum(shape.widths), device=device, dtype=dtype)
    return windows, torch.randn(slots, *shape[1:], device=device)


def packed(inputs, plan, backend, shape=SMALL, pools=(None, None)):
    x = causal_conv(inputs.x, inputs.weight, plan, windows=pools[0], backend=backend)
    return delta_rule(*shape.split(x), inputs.gates, plan, states=pools[1], backend=backend)


def stepped(inputs, pools, slots, backend, shape=SMALL, sources=None):
    x = causal_conv_step(inputs.x, inputs.weight, pools[0], slots, sources=sources, backend=backend)
    return delta_rule_step(*shape.split(x), inputs.gates, pools[1], slots, sources=sources, backend=backend)


def path_to(row, end):
    return np.flatnonzero(end[: row + 1] > row)


def log_decay(inputs):
    return -inputs.A_log.exp() * F.softplus(inputs.decay + inputs.dt_bias)


def token_by_token(inputs, end, shape=SMALL):
    paths = [path_to(row, end) for row in range(len(end))]
    taps = np.array([[-1] * (WIDTH - len(path)) + [*path[-WIDTH:]] for path in paths])
    q, k, v = shape.split(F.silu((F.pad(inputs.x, (0, 0, 0, 1))[taps] * inputs.weight.T).sum(1)))
    group = shape.value_heads // shape.key_heads
    q, k = ((x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt()).repeat_interleave(group, 1) for x in (q, k))
    states, outputs = {-1: v.new_zeros(shape[1:])}, []
    steps = zip(q[:, :, None], k[:, :, None], v[:, :, None], log_decay(inputs), inputs.beta.sigmoid(), strict=True)
    for row, (query, key, value, decay, beta) in enumerate(steps):
        state = states[taps[row, -2]] * decay.exp()[:, None, None]
        states[row] = state + beta[:, None, None] * key.mT * (value - key @ state)
        outputs.append(query @ states[row] * shape.key_dim**-0.5)
    return torch.stack(outputs).squeeze(2)


def with_transformers(inputs, shape=SMALL):
    """One sequence. It runs on the CPU, where transformers calls no other library's kernels."""
    device = inputs.x.device
    inputs = Inputs(*(x.cpu() for x in inputs))
    x = modeling_qwen3_5.causal_conv1d_fn(inputs.x.T[None], inputs.weight, activation="silu").mT
    gates = log_decay(inputs)[None], inputs.beta.sigmoid()[None]
    out, _ = modeling_qwen3_5.torch_chunk_gated_delta_rule(*shape.split(x), *gates, use_qk_l2norm_in_kernel=True)
    return out[0].to(device)


def both_passes(function, inputs, dtype=None):
    leaves = Inputs(*(x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs))
    out = function(leaves)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    return out, *torch.autograd.grad(out, leaves, grad)


def assert_near(results, expected, tolerance=checks.TOLERANCES[torch.float32]):
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert (result.double() - wanted).norm() <= tolerance * wanted.norm(), index


def assert_matches_fp64(end, backend, device, shape=SMALL, dtype=torch.float32, inputs=None):
    inputs = inputs or draw(len(end), device, shape, dtype)
    results = both_passes(lambda leaves: packed(leaves, make_plan(end, device), backend, shape), inputs)
    expected = both_passes(lambda leaves: token_by_token(leaves, end, shape), inputs, torch.float64)
    count = None if dtype == torch.float32 else BEFORE_HEAD_SUMS
    assert_near(results[:count], expected[:count], checks.TOLERANCES[dtype])


@backends
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.slow), torch.bfloat16])
def test_a_tree_with_padding_matches_fp64(dtype, backend, device):
    if (backend, dtype, device.type) == ("triton", torch.bfloat16, "cpu"):
        pytest.skip("Triton's interpreter multiplies bf16 wrongly")
    assert_matches_fp64(TREE, backend, device, dtype=dtype)


@pytest.mark.slow
def test_the_kernels_at_the_real_head_size(device):
    assert_matches_fp64(np.repeat([70, 68, 70], [65, 3, 2]), "triton", device, Shape(1, 1, 128, 128))


def random_forest(generator, start=0, depth=0):
    end = []
    for _ in range(generator.integers(0 if depth else 2, 4) if depth < 4 else 0):
        length = generator.choice([1, 1, 1, 2, 3, 7, 64, 65], p=[0.16] * 6 + [0.02] * 2)
        below = random_forest(generator, start + len(end) + length, depth + 1)
        end += [start + len(end) + length + len(below)] * length + below
    return end


@pytest.mark.parametrize("seed", range(3))
def test_random_forests_match_fp64(seed, device):
    assert_matches_fp64(np.array(random_forest(np.random.default_rng(seed))), "auto", device, Shape(2, 6, 5, 3))


def test_extreme_gates_and_repeated_keys_match_fp64(device):
    inputs = draw(100, device)
    inputs.x[40:] = inputs.x[40].clone()
    inputs.beta[30:] += 6
    inputs.decay[3] = 1e5
    assert_matches_fp64(np.full(100, 100), "auto", device, inputs=inputs)


@pytest.mark.parametrize("prompt_length", [1, 2, 3, 63, 64, 65, 66])
def test_a_shared_prompt_gives_the_gradients_of_separate_sequences(prompt_length, device):
    # Each id names a row of the inputs, so the copies of the prompt's last token share theirs.
    prompt = np.arange(prompt_length)
    answers = np.split(prompt_length + np.arange(72), [1, 6])
    pack = pack_samples([Sample(prompt, answer, np.ones(len(answer), bool), 0) for answer in answers], row_multiple=8)

    def shared(leaves):
        return packed(leaves.rows(pack.ids), make_plan(pack.end, device), "auto")[pack.scored_rows]

    def separate(leaves, alone=lambda own: packed(own, make_plan(np.full(len(own.x), len(own.x)), device), "auto")):
        outputs = [alone(leaves.rows(np.r_[prompt, answer[:-1]])) for answer in answers]
        return torch.cat([output[prompt_length - 1 :] for output in outputs])

    inputs = draw(prompt_length + 72, device)
    results = both_passes(shared, inputs)
    assert_near(results, both_passes(separate, inputs))
    theirs = both_passes(lambda leaves: separate(leaves, with_transformers), inputs)
    assert_near(results[:BEFORE_HEAD_SUMS], theirs[:BEFORE_HEAD_SUMS])


@backends
def test_editing_a_sample_changes_no_other(backend, device):
    end = np.repeat([4, 13, 9, 13, 15], [4, 2, 3, 4, 2])
    plan, inputs = make_plan(end, device), draw(len(end), device)
    before = packed(inputs, plan, backend)
    edited = np.r_[0:4, 6:9]
    for tensor in inputs[:3]:
        tensor[edited] = torch.nan
    with np.errstate(invalid="ignore"):
        after = packed(inputs, plan, backend)
    others = np.setdiff1d(np.arange(len(end)), edited)
    assert torch.equal(after[others], before[others]) and after[edited].isnan().all()


@backends
def test_prefill_in_pieces_and_decoding_equal_one_pass(backend, device):
    inputs, pools = draw(73, device), make_pools(4, device)
    expected = token_by_token(Inputs(*(x.double() for x in inputs)), np.full(73, 73))

    def prefill(rows, end, **options):
        out = packed(inputs.rows(rows), make_plan(np.array(end), device, **options), backend, pools=pools)
        assert_near([out], [expected[rows]])

    # The first pieces are shorter than the window, and the slots start with rubbish.
    prefill([0, 0], [1, 2], writes={1: 2})
    prefill([1], [2, 2], first_query=1, reads={0: 2}, writes={0: 2})
    prefill(np.arange(2, 69), [67] * 67, reads={0: 2}, writes={66: 3, 1: 1})
    # Two sequences swap their slots, and one of them is also forked.
    prefill([69, 70, 4, 69], [2, 2, 3, 4], reads={0: 3, 2: 1, 3: 3}, writes={1: 1, 2: 3, 3: 0})
    for rows, slots in [([71, 0, 5], [1, -1, 3]), ([0, 70, 6], [-1, 0, 3]), ([72, 71, 7], [1, 0, 3])]:
        is_live = np.array(slots) >= 0
        out = stepped(inputs.rows(rows), pools, torch.tensor(slots, device=device), backend)
        assert_near([out[is_live]], [expected[rows][is_live]])


@backends
@pytest.mark.parametrize("slots", [[-1, 0, -1], [-1, -1, 2], [-1, -1, -1]])
def test_an_idle_row_touches_no_slot(slots, backend, device):
    inputs, pools = draw(3, device), make_pools(3, device)
    is_idle = np.array(slots) < 0
    inputs.x[is_idle] = torch.nan
    before = [pool.clone() for pool in pools]
    out = stepped(inputs, pools, torch.tensor(slots, dtype=torch.int32, device=device), backend)
    assert not out[is_idle].any()
    for pool, old in zip(pools, before, strict=True):
        assert pool.isfinite().all()
        assert [not torch.equal(*pair) for pair in zip(pool, old, strict=True)] == [s in slots for s in range(3)]


@backends
def test_a_step_from_another_slot_equals_one_on_a_copy_of_it(backend, device):
    inputs, pools = draw(3, device), make_pools(4, device)
    copies = [pool.clone() for pool in pools]
    for pool in copies:
        pool[3] = pool[0]
    slots, sources = torch.tensor([[3, -1, 2], [0, 1, 2]], dtype=torch.int32, device=device)
    actual = stepped(inputs, pools, slots, backend, sources=sources)
    torch.testing.assert_close((actual, *pools), (stepped(inputs, copies, slots, backend), *copies), rtol=0, atol=0)


@backends
def test_nothing_waits_for_the_device(backend, device):
    place = "cuda" if device.type == "cuda" else "meta"
    inputs, pools = draw(len(TREE), place), make_pools(3, place)
    leaves = Inputs(*(x.detach().requires_grad_() for x in inputs))
    slots = torch.arange(2, device=place)
    with no_syncs(place) as launches:
        packed(leaves, make_plan(TREE, place), backend).sum().backward()
        names = [launch.name for launch in launches or ()]
        packed(inputs, make_plan(TREE, place, reads={0: 1}, writes={75: 2}), backend, pools=pools)
        # The reference's step reads the slots on the host, as decode attention's reads its tables.
        if backend == "triton":
            stepped(inputs.rows(slice(2)), pools, slots, backend)
    if launches:
        assert names.count("delta_states_backward") == 3


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton"])
def test_a_decode_step_replays_in_a_cuda_graph(backend, device):
    inputs, pools = draw(2, device), make_pools(3, device)
    slots = torch.tensor([-1, -1], device=device)
    stepped(inputs, pools, slots, backend)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = stepped(inputs, pools, slots, backend)
    eager_pools = [pool.clone() for pool in pools]
    for chosen in ([2, 0], [-1, 2]):
        slots.copy_(torch.tensor(chosen))
        graph.replay()
        torch.testing.assert_close((out, *pools), (stepped(inputs, eager_pools, slots, backend), *eager_pools))


def test_padding_rows_share_a_chunk():
    assert make_plan(np.r_[[5] * 5, 6:70], "cpu").num_chunks == 2


def test_misuse_is_refused():
    end, inputs, pools = np.full(3, 3), draw(3, "cpu"), make_pools(2, "cpu")
    for message, options in {
        "follows another row": {"reads": {1: 0}},
        "names a slot twice": {"writes": {0: 1, 2: 1}},
        "must map rows": {"writes": {3: 0}},
        "continues cached tokens": {"first_query": 1},
        "pool of 3 slots": {"writes": {2: 2}},
    }.items():
        with pytest.raises(ValueError, match=message):
            packed(inputs, make_plan(end, "cpu", **options), "torch", pools=pools)
    with pytest.raises(ValueError, match="forward only"):
        both_passes(lambda leaves: packed(leaves, make_plan(end, "cpu", reads={0: 0}), "torch", pools=pools), inputs)
    with pytest.raises(ValueError, match=r"states must be contiguous torch\.float32"):
        stepped(inputs, (pools[0], pools[1].bfloat16()), torch.tensor([0, 1, -1]), "torch")
