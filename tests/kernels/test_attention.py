import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from mpt_kernels.attention import AttentionPlan, attention
from mpt_kernels.attention.schedule import schedule_by_key, schedule_by_query

CPU, META = torch.device("cpu"), torch.device("meta")
both_backends = pytest.mark.parametrize("backend", ["torch", "triton"])


def forest(trees, device, first_query=0):
    """A tree is a length, or a tuple of a length and the trees that continue it."""
    end, positions = [], []

    def lay_out(tree, position):
        length, *children = tree if isinstance(tree, tuple) else (tree,)
        start = len(end)
        end.extend([0] * length)
        positions.extend(range(position, position + length))
        for child in children:
            lay_out(child, position + length)
        end[start : start + length] = [len(end)] * length

    for tree in trees:
        lay_out(tree, 0)
    return AttentionPlan(np.array(end), np.array(positions), device, first_query=first_query)


def random_tree(rng, longest, depth=2):
    children = [random_tree(rng, longest, depth - 1) for _ in range(rng.integers(3) if depth else 0)]
    return (int(rng.integers(1, longest)), *children)


def random_tensors(plan, heads=2, kv_heads=1, size=16, dtype=torch.float32):
    """q, k and v as views of one projection, and a gradient of mixed signs for the output."""
    generator = torch.Generator().manual_seed(0)
    fused = torch.randn(plan.num_keys, 2 * heads + 2 * kv_heads, size, generator=generator).to(plan.device, dtype)
    q, k, v, grad = fused.split([heads, kv_heads, kv_heads, heads], dim=1)
    return q[plan.first_query :], k, v, grad[plan.first_query :]


def dense_mask(plan, window=None):
    keys = np.arange(plan.num_keys)
    queries = keys[plan.first_query :, None]
    distance = plan.positions[queries] - plan.positions
    return (keys <= queries) & (queries < plan.end) & (distance < (window or np.inf)), distance


def dense_attention(q, k, v, plan, scale=None, alibi_slopes=None, window=None):
    visible, distance = (torch.from_numpy(x).to(q.device) for x in dense_mask(plan, window))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * (scale or q.shape[2] ** -0.5)
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes.double()[:, None, None] * distance).to(q.dtype)
    return torch.einsum("hij,jhd->ihd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v)


def both_passes(function, tensors, plan, **options):
    inputs = [x.detach().requires_grad_() for x in tensors[:3]]
    out = function(*inputs, plan, **options)
    return [out.detach(), *torch.autograd.grad(out, inputs, tensors[3])]


def assert_matches_dense(tensors, plan, backend, **options):
    actual = both_passes(attention, tensors, plan, backend=backend, **options)
    expected = both_passes(dense_attention, [x.double() for x in tensors], plan, **options)
    assert actual[0].is_contiguous()
    for got, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(got, wanted.float(), rtol=1e-5, atol=2e-5)


def assert_as_exact_as_plain_torch(tensors, plan, backend, **options):
    exact = both_passes(dense_attention, [x.double() for x in tensors], plan, **options)
    plain = both_passes(dense_attention, tensors, plan, **options)
    actual = both_passes(attention, tensors, plan, backend=backend, **options)
    for got, yardstick, wanted in zip(actual, plain, exact, strict=True):
        assert got.dtype == tensors[0].dtype
        assert (got - wanted).norm() <= (yardstick - wanted).norm()


def slopes(heads, device):
    return 0.5 ** torch.arange(1, heads + 1, device=device)


@both_backends
@pytest.mark.parametrize("seed", range(8))
def test_random_forests_match_dense_attention(seed, backend, device):
    rng = np.random.default_rng(seed)
    plan = forest([random_tree(rng, 40), *[1] * rng.integers(20), random_tree(rng, 30)], device)
    heads, kv_heads = [(1, 1), (2, 1), (3, 1), (2, 2), (4, 2)][seed % 5]
    options = {
        "scale": rng.uniform(0.1, 0.3),
        "alibi_slopes": slopes(heads, device) if seed & 1 else None,
        "window": int(rng.integers(2, 50)) if seed & 2 else None,
    }
    assert_matches_dense(random_tensors(plan, heads, kv_heads, size=rng.choice([8, 16, 32])), plan, backend, **options)


@both_backends
@pytest.mark.parametrize("window", [None, 23])
def test_deep_trees_match_dense_attention(window, backend, device):
    # Each of twelve levels has a side branch, so positions fall and rise many times within a tile.
    tree = 3
    for level in range(12):
        side = (1 + level % 4, 2, 1)
        tree = (2 + level % 5, tree, side) if level % 3 else (1, side, tree)
    plan = forest([tree], device)
    assert_matches_dense(random_tensors(plan), plan, backend, alibi_slopes=slopes(2, device) / 8, window=window)


@both_backends
@pytest.mark.parametrize("size", [64, 80, 96, 128, 256])
def test_head_sizes(size, backend, device):
    plan = forest([(33, 20, 14)], device)
    assert_matches_dense(random_tensors(plan, 1, 1, size), plan, backend)


@both_backends
@pytest.mark.parametrize("length", [1, 31, 32, 33, 63, 64, 65])
def test_lengths_around_a_tile(length, backend, device):
    plan = AttentionPlan.from_lengths([length], device)
    assert_matches_dense(random_tensors(plan), plan, backend)


@both_backends
@pytest.mark.parametrize(("alibi", "window"), [(True, None), (False, 70), (True, 1)])
def test_distances_follow_positions_in_a_group(alibi, window, backend, device):
    # The window is shorter than the prompt, and the last sample lies far from the prompt in the packed order.
    plan = forest([(75, 40, 40, 9)], device)
    options = {"alibi_slopes": slopes(2, device) / 8 if alibi else None, "window": window}
    assert_matches_dense(random_tensors(plan), plan, backend, **options)


@both_backends
def test_rows_that_see_nothing_in_a_tile_stay_finite(backend, device):
    plan = forest([40, *[1] * 200, 3], device)
    assert_matches_dense(random_tensors(plan, 1, 1), plan, backend)


@pytest.mark.parametrize("splits", [1, 2, 4])
def test_any_split_of_a_group_gives_the_same_key_gradients(splits, device, monkeypatch):
    monkeypatch.setattr("mpt_kernels.attention.launch._group_splits", lambda *_: splits)
    plan = forest([(33, 20, 12)], device)
    assert_matches_dense(random_tensors(plan, 8, 2), plan, "triton", alibi_slopes=slopes(8, device))


@both_backends
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("size", "window"), [(64, None), (128, None), (80, 100), (256, None)])
def test_16_bit_error_is_within_that_of_plain_torch(size, window, dtype, backend, device):
    if (backend, dtype, device.type) == ("triton", torch.bfloat16, "cpu"):
        pytest.skip("the interpreter cannot multiply bfloat16")
    plan = forest([(130, 70, 57), 4], device) if size < 256 else forest([(40, 20, 10)], device)
    tensors = random_tensors(plan, 2, 1, size, dtype)
    options = {"window": window, "alibi_slopes": slopes(2, device) if window else None}
    assert_as_exact_as_plain_torch(tensors, plan, backend, **options)


@pytest.mark.parametrize("size", [64, 128, 256])
def test_hopper_tiles_under_the_interpreter_too(size, device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr("mpt_kernels.backend.cuda_capability", lambda _: 90)
    plan = forest([(200, 70, 5)], device)
    assert_as_exact_as_plain_torch(random_tensors(plan, 1, 1, size, torch.float16), plan, "triton")


@both_backends
def test_scores_far_from_zero(backend, device):
    plan = forest([(40, 20, 20)], device)
    q, k, v, _ = random_tensors(plan)
    q[..., 0], k[..., 0] = torch.tensor([30.0, -30.0], device=device), 30.0  # Scores near +225 and -225.
    wanted = dense_attention(q.double(), k.double(), v.double(), plan)
    error = (attention(q, k, v, plan, backend=backend) - wanted).norm()
    assert error <= 2 * (dense_attention(q, k, v, plan) - wanted).norm()


@both_backends
@pytest.mark.parametrize("new", [1, 3, 70])
@pytest.mark.parametrize("window", [None, 45])
def test_new_tokens_over_a_cache_equal_the_full_pass(new, window, backend, device):
    trees = [20, (70, 10, 50)]
    whole = forest(trees, device)
    q, k, v, _ = random_tensors(whole)
    options = {"alibi_slopes": slopes(2, device), "window": window}
    out = attention(q[-new:], k, v, forest(trees, device, len(k) - new), backend=backend, **options)
    torch.testing.assert_close(
        out, dense_attention(q.double(), k.double(), v.double(), whole, **options)[-new:].float()
    )


@both_backends
def test_a_cache_has_no_gradient(backend, device):
    plan = forest([9], device, first_query=4)
    with pytest.raises(ValueError, match="forward only"):
        both_passes(attention, random_tensors(plan), plan, backend=backend)


@both_backends
def test_editing_a_sample_changes_no_other(backend, device):
    plan = forest([(20, 10, 15, 10), 12], device)
    q, k, v, _ = random_tensors(plan)
    before = attention(q, k, v, plan, backend=backend)
    for x in (q, k, v):
        x[30:45] += 5
    changed = (attention(q, k, v, plan, backend=backend) != before).flatten(1).any(1)
    assert changed.nonzero().flatten().tolist() == list(range(30, 45))


@both_backends
def test_strides_do_not_change_a_bit(backend, device):
    plan = forest([(20, 10, 15)], device)
    q, k, v, grad = random_tensors(plan, 2, 2)
    views = [q, k.transpose(0, 1).contiguous().transpose(0, 1), v.mT.contiguous().mT, grad[0, 0, 0].expand_as(q)]
    copies = [x.contiguous() for x in views]
    results = [both_passes(attention, tensors, plan, backend=backend) for tensors in (views, copies)]
    assert all(torch.equal(a, b) for a, b in zip(*results, strict=True))


@both_backends
def test_both_passes_repeat_bit_for_bit(backend, device):
    plan = forest([(1000, *[200] * 8) if device.type == "cuda" else (33, 33, 20)], device)
    tensors = random_tensors(plan, 2, 1, 64, torch.float16)
    first, second = (both_passes(attention, tensors, plan, backend=backend) for _ in range(2))
    assert all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def test_offsets_beyond_32_bits(device):
    plan = AttentionPlan.from_lengths([200, 100], device)
    q, k, v, grad = random_tensors(plan, 1, 1, 16, torch.float16)
    spread = torch.empty(300, 2**23, dtype=q.dtype, device=device)  # 4.7 GiB, of which a CPU touches only a few pages.
    views = spread[:, :48].unflatten(1, (3, 16)).copy_(torch.cat([q, k, v], dim=1)).split(1, dim=1)
    far, near = (both_passes(attention, [*qkv, grad], plan, backend="triton") for qkv in (views, (q, k, v)))
    assert all(torch.equal(a, b) for a, b in zip(far, near, strict=True))


@both_backends
def test_an_empty_batch(backend, device):
    plan = AttentionPlan.from_lengths([], device)
    tensors = random_tensors(plan)
    shapes = [x.shape for x in both_passes(attention, tensors, plan, backend=backend)]
    assert shapes == [(0, 2, 16), (0, 2, 16), (0, 1, 16), (0, 1, 16)]


def test_autocast_does_not_round_the_reference_implementation(device):
    plan = forest([(40, 20, 20)], device)
    with torch.autocast(device.type, torch.bfloat16):
        assert_matches_dense(random_tensors(plan), plan, "torch")


def test_what_the_reference_implementation_keeps_for_backward_is_linear_in_the_tokens():
    def kept(length):
        plan, sizes = AttentionPlan.from_lengths([length], CPU), []
        q, k, v, _ = (x.requires_grad_() for x in random_tensors(plan))
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x):
            attention(q, k, v, plan)
        return sum(sizes)

    assert kept(2048) <= 4 * kept(512)


def test_the_reference_implementation_takes_a_scaled_fp16_gradient():
    plan = forest([20], CPU)
    q, k, v, grad = random_tensors(plan, 1, 1, 64, torch.float16)
    assert_as_exact_as_plain_torch([q, k, v, grad], plan, "torch")
    assert all(x.isfinite().all() for x in both_passes(attention, [q, k, v + 8, grad + 200], plan))


def test_the_reference_implementation_recomputes_wide_probabilities_and_centres_far_values():
    plan = forest([(400, 60, 30)], CPU)
    q, k, v, grad = random_tensors(plan, 2, 1, 64, torch.bfloat16)
    exact, actual = (
        both_passes(attention, [x.to(dtype) for x in (q, k, v + 20, grad)], plan) for dtype in (torch.float64, q.dtype)
    )
    assert_matches_dense([x.float() for x in (q, k, v, grad)], plan, "torch")
    assert all((got - wanted).norm() <= 2**-7 * wanted.norm() for got, wanted in zip(actual, exact, strict=True))


@pytest.mark.parametrize("seed", range(30))
def test_schedules_visit_what_is_visible_once_and_mask_all_the_rest(seed):
    rng = np.random.default_rng(seed)
    trees = [random_tree(rng, 60) for _ in range(3)]
    block_q, block_k = rng.choice([4, 8, 16], 2).tolist()
    window = int(rng.integers(1, 60)) if seed % 2 else None
    cached = forest(trees, CPU, int(rng.integers(forest(trees, CPU).num_keys)))
    for build, plan in [(schedule_by_query, cached), (schedule_by_key, forest(trees, CPU))]:
        visible = np.pad(dense_mask(plan, window)[0], (0, 16))
        visible, block = (visible, block_q) if build is schedule_by_query else (visible.T, block_k)
        visits = np.zeros_like(visible, dtype=int)
        schedule = build(plan, block_q, block_k, window)
        for start, first, first_edge, stop in schedule.programs.tolist():
            for index, (low, high) in enumerate(schedule.runs[first:stop].tolist(), first):
                visits[start : start + block, low:high] += 1
                assert index >= first_edge or visible[start : start + block, low:high].all()
        assert visits.max() == 1
        assert visits[visible].all()


def test_schedules_skip_hidden_tiles_and_start_with_the_longest():
    plan = forest([(32, 16, 16)], CPU)
    schedule = schedule_by_key(plan, 16, 16, None)
    assert (schedule.total, schedule.longest) == (4 + 3 + 1 + 1, 4)
    assert schedule_by_query(plan, 16, 16, None).programs[:, 0].tolist() == [32, 48, 16, 0]
    assert schedule_by_key(plan, 16, 16, 8).total == 2 + 3 + 1 + 1


def test_new_lengths_reuse_the_kernels_and_views_are_not_copied():
    # A fresh process, because under the interpreter Triton does not specialise.
    script = """
from tools.compile_check.compiler import record_launches, specialise
import torch
from mpt_kernels.attention import AttentionPlan, attention

seen = set()
for lengths, window in [([1], 1), ([16], 16), ([17, 3], 5), ([4096], 4096), ([100] * 700, 99)]:
    plan = AttentionPlan.from_lengths(lengths, torch.device("meta"))
    fused = torch.empty(plan.num_keys, 12, 64, dtype=torch.bfloat16, device="meta", requires_grad=True)
    with record_launches() as launches:
        attention(*fused.split([8, 2, 2], dim=1), plan, window=window, backend="triton").sum().backward()
    assert all(launch.arguments[f"{x}_row"] == 12 * 64 for launch in launches for x in "qkv")
    seen |= {repr(specialise(launch, 90)) for launch in launches}
print(len(seen))
"""
    assert run_python(script) == "3"


def test_the_reference_implementation_does_not_import_triton():
    script = """
import sys, torch
from mpt_kernels.attention import AttentionPlan, attention

attention(*torch.ones(3, 5, 1, 8), AttentionPlan.from_lengths([5], torch.device("cpu")))
print("triton" in sys.modules)
"""
    assert run_python(script) == "False"


def run_python(script):
    root = Path(__file__).parents[2]
    return subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True).strip()


def test_exactly_the_nested_ends_are_accepted():
    for end in itertools.product(*(range(token + 1, 7) for token in range(6))):
        if all(end[i] <= end[j] for j in range(6) for i in range(j, end[j])):
            assert AttentionPlan(np.array(end), np.arange(6), CPU).end.tolist() == list(end)
        else:
            with pytest.raises(ValueError, match="not nested"):
                AttentionPlan(np.array(end), np.arange(6), CPU)


def test_from_lengths():
    plan = AttentionPlan.from_lengths([2, 0, 3], CPU)
    assert (plan.end.tolist(), plan.positions.tolist()) == ([2, 2, 5, 5, 5], [0, 1, 0, 1, 2])


@pytest.mark.parametrize(
    ("end", "positions", "first_query", "message"),
    [
        ([1, 1], [0, 0], 0, r"end\[1\] is 1"),
        ([3, 3], [0, 1], 0, r"end\[0\] is 3"),
        ([2.0, 2.0], [0, 1], 0, "integers"),
        ([2, 2], [0], 0, "positions has 1"),
        ([2, 2], [-1, 0], 0, "positions must lie"),
        ([2, 2], [0, 1], 3, "first_query"),
    ],
)
def test_bad_plans_are_refused(end, positions, first_query, message):
    with pytest.raises(ValueError, match=message):
        AttentionPlan(np.array(end), np.array(positions), CPU, first_query=first_query)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.ones(4, 3, 8)}, "multiple of the 2 KV heads"),
        ({"q": torch.ones(5, 2, 8)}, "plan is for 4 queries"),
        ({"v": torch.ones(4, 2, 16)}, "Expected q"),
        ({"k": torch.ones(4, 2, 8).half()}, "dtype"),
        ({"plan": AttentionPlan.from_lengths([4], META)}, "device"),
        ({"scale": 0}, "scale"),
        ({"window": 0}, "window"),
        ({"alibi_slopes": torch.ones(3)}, "alibi_slopes"),
        ({"backend": "flash"}, "Unknown kernels"),
    ],
)
def test_bad_calls_are_refused(change, message):
    arguments = dict.fromkeys("qkv", torch.ones(4, 2, 8)) | {"plan": AttentionPlan.from_lengths([4], CPU)}
    with pytest.raises(ValueError, match=message):
        attention(**arguments | change)


def test_triton_refuses_what_it_would_get_wrong(device):
    plan = AttentionPlan.from_lengths([4], device)
    cases = [(512, torch.float16, "up to 256"), (16, torch.float64, "float64")]
    if device.type == "cpu":
        cases.append((16, torch.bfloat16, "interpreter"))
    for size, dtype, message in cases:
        with pytest.raises(ValueError, match=message):
            attention(*random_tensors(plan, size=size, dtype=dtype)[:3], plan, backend="triton")
