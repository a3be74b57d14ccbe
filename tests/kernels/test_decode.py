import dataclasses
import random

import numpy as np
import pytest
import torch

from mpt_kernels.decode import PageTables, decode_attention, group_tiles, plan, rows_per_tile
from tests.kernels.rounding import round_like_a_gpu


@pytest.fixture(params=["torch", "triton"])
def backend(request, monkeypatch):
    if request.param == "triton":
        round_like_a_gpu(monkeypatch)
    return request.param


def make_step(groups, heads, head_dim, device, dtype=torch.float32, page_size=16, tile=None, spare_pages=2):
    """`groups` holds (prompt length, [each row's own length]). Pages are shuffled, and unused slots hold junk."""
    torch.manual_seed(0)
    query_heads, kv_heads = heads
    prompt_lens = [prompt for prompt, owns in groups for _ in owns]
    own_lens = [own for _, owns in groups for own in owns]
    group_ids = np.array([index for index, (_, owns) in enumerate(groups) for _ in owns])
    widths = [-(-max(lens) // page_size) + spare_pages for lens in (prompt_lens, own_lens)]
    sizes = [len(groups) * widths[0], len(own_lens) * widths[1]]
    prompt_pages, own_pages = torch.randperm(sum(sizes)).split(sizes)
    tile = tile or rows_per_tile(*heads)
    columns = (
        prompt_pages.view(len(groups), widths[0])[group_ids],
        prompt_lens,
        own_pages.view(len(own_lens), -1),
        own_lens,
        group_tiles(group_ids, tile),
    )
    tables = PageTables(*(torch.as_tensor(column).to(device, torch.int32) for column in columns), tile)
    k_cache, v_cache = torch.randn(2, sum(sizes), page_size, kv_heads, head_dim).to(device, dtype)
    qkv = torch.randn(len(own_lens), query_heads + 2 * kv_heads, head_dim).to(device, dtype)
    return qkv[:, :query_heads], k_cache, v_cache, tables


def reference(q, k_cache, v_cache, tables, dtype=torch.float64, scale=None, alibi_slopes=None, window=None):
    """Row by row. Scores have at least 32 bits; the weights and the result are rounded to `dtype`."""
    wide = torch.promote_types(dtype, torch.float32)
    rows = []
    for row, query in enumerate(q):
        spans = (tables.prompt_pages[row], tables.prompt_lens[row]), (tables.own_pages[row], tables.own_lens[row])
        k, v = (
            torch.cat([cache[pages].flatten(0, 1)[:length] for pages, length in spans]).repeat_interleave(
                q.shape[1] // cache.shape[2], 1
            )
            for cache in (k_cache, v_cache)
        )
        scores = torch.einsum("hd,nhd->hn", query.to(wide), k.to(wide)) * (scale or q.shape[2] ** -0.5)
        distance = torch.arange(len(k), device=q.device).flip(0)
        if alibi_slopes is not None:
            scores -= alibi_slopes[:, None].to(wide) * distance
        if window is not None:
            scores[:, distance >= window] = -torch.inf
        rows.append(torch.einsum("hn,nhd->hd", scores.softmax(-1).to(dtype), v.to(dtype)))
    return torch.stack(rows)


def check(step, backend, **options):
    out = decode_attention(*step, backend=backend, **options)
    assert out.is_contiguous() and out.dtype == step[0].dtype
    torch.testing.assert_close(out.double(), reference(*step, **options), rtol=1e-5, atol=1e-5)


def slopes(heads, device):
    return torch.linspace(0.002, 0.3, heads, device=device)


@pytest.mark.parametrize("seed", range(6))
def test_random_shapes(seed, backend, device):
    rng = random.Random(seed)
    heads = [(2, 2), (6, 2), (7, 1)][seed % 3]
    groups = [(rng.choice([0, 1, 16, 45, 130]), rng.choices(range(1, 70), k=rng.randint(1, 3))) for _ in range(2)]
    head_dim = [8, 16, 32, 80, 96, 256][seed]
    step = make_step([*groups, (0, [1])], heads, head_dim, device, page_size=rng.choice([16, 64]))
    alibi_slopes = rng.choice([None, slopes(heads[0], device)])
    check(step, backend, scale=rng.choice([None, 0.1]), alibi_slopes=alibi_slopes, window=rng.choice([None, 40]))


def test_lengths_around_pages_and_blocks(backend, device):
    groups = [(15, [63]), (16, [64]), (17, [65]), (63, [15]), (64, [16]), (65, [17])]
    check(make_step(groups, (2, 1), 16, device, spare_pages=0), backend)


def test_no_prompts_and_no_prompt_table(backend, device):
    check(make_step([(0, [1, 20])], (2, 1), 16, device, spare_pages=0), backend)


@pytest.mark.parametrize("window", [None, 1, 20, 290])
def test_split_contexts_under_alibi_and_windows(window, backend, device):
    """Short windows hide the prompt from some rows of a tile, so that whole blocks and splits see nothing."""
    step = make_step([(300, [1, 270, 19])], (8, 1), 32, device)
    check(step, backend, alibi_slopes=slopes(8, device), window=window)


@pytest.mark.parametrize("programs", [1, 12])
def test_rows_of_a_tile_pool_their_programs(programs, device, monkeypatch):
    """As in a large batch, where a row has fewer programs than its prompt has parts."""
    monkeypatch.setattr("mpt_kernels.decode.kernel.TARGET_PROGRAMS", programs)
    check(make_step([(5, [2]), (420, [1, 140, 7, 3, 9])], (2, 1), 16, device, tile=3), "triton")


@pytest.mark.parametrize(("heads", "tile"), [((24, 1), None), ((12, 1), 8), ((33, 1), None)])
def test_groups_and_tiles_larger_than_a_block(heads, tile, backend, device):
    check(make_step([(20, [3, 9, 1])], heads, 16, device, tile=tile), backend)


@pytest.mark.parametrize("overhead", [0, 1 << 12, 1 << 15, 1 << 30])
@pytest.mark.parametrize("heads", [(2, 2), (10, 2)])
def test_reference_implementation_is_right_however_it_buckets(heads, overhead, device, monkeypatch):
    monkeypatch.setattr(plan, "BUCKET_OVERHEAD", overhead)
    rng = random.Random(0)
    groups = [(rng.randrange(200), rng.choices(range(1, 90), k=rng.randint(1, 6))) for _ in range(12)]
    step = make_step(groups, heads, 16, device)
    for window in None, 50:  # as layers of two kinds would, on the same tables
        check(step, "torch", alibi_slopes=slopes(heads[0], device), window=window)


def test_reference_implementation_gathers_a_shared_prompt_once(device):
    step = make_step([(256, [8] * 8)] * 2, (9, 3), 64, device)
    check(step, "torch")
    (made,) = step[3].plans.values()
    assert sum(len(keys.slots) for bucket in made.buckets for keys in bucket.key_lists) == 3 * 2 * (256 + 8 * 8)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scale", [None, 4.0])
def test_16_bit_error_is_near_that_of_torch(scale, dtype, backend, device):
    """At the large scale, scores reach the hundreds and must not be rounded to 16 bits."""
    step = make_step([(400, [5, 70, 33, 1, 8, 2, 4]), (9, [20])], (4, 1), 64, device, dtype)
    exact = reference(*step, scale=scale)
    error = (decode_attention(*step, scale=scale, backend=backend) - exact).norm()
    assert error <= 2 * (reference(*step, dtype, scale=scale) - exact).norm()


def test_strided_operands_give_the_same_bits(backend, device):
    q, k_cache, v_cache, tables = make_step([(20, [3, 18])], (4, 2), 16, device)

    def spread(tensor):
        return torch.stack((tensor, tensor), -1)[..., 0]

    columns = tables.prompt_pages, tables.prompt_lens, tables.own_pages, tables.own_lens, tables.tile_rows
    strided = PageTables(*map(spread, columns), tables.rows_per_tile)
    alibi = slopes(4, device)
    assert torch.equal(
        decode_attention(spread(q), k_cache, v_cache, strided, alibi_slopes=spread(alibi), backend=backend),
        decode_attention(q, k_cache, v_cache, tables, alibi_slopes=alibi, backend=backend),
    )


def test_no_rows(backend, device):
    q, k_cache, v_cache, tables = make_step([(3, [1])], (2, 1), 16, device)
    pages, lens = tables.own_pages[:0], tables.own_lens[:0]
    empty = PageTables(pages, lens, pages, lens, lens, 4)
    assert decode_attention(q[:0], k_cache, v_cache, empty, backend=backend).shape == (0, 2, 16)


@pytest.mark.gpu
def test_a_captured_graph_follows_the_lengths(device):
    step = make_step([(300, [40, 290])], (4, 2), 64, device)
    decode_attention(*step)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = decode_attention(*step)
    step[3].prompt_lens.sub_(200)
    step[3].own_lens.add_(7)
    graph.replay()
    torch.testing.assert_close(out.double(), reference(*step), rtol=1e-5, atol=1e-5)


def test_tiles():
    assert group_tiles(np.array([7, 7, 7, 7, 7, 2, 7, 7]), 3).tolist() == [3, 0, 0, 2, 0, 1, 2, 0]
    assert group_tiles(np.array([], dtype=int), 3).tolist() == []
    assert [rows_per_tile(*heads) for heads in [(12, 12), (14, 2), (71, 1)]] == [32, 9, 1]


def test_bad_input_names_its_cause(device):
    q, k, v, tables = make_step([(20, [3, 4])], (4, 2), 16, device)

    def changed(**columns):
        return decode_attention(q, k, v, dataclasses.replace(tables, **columns), backend="torch")

    for cause, call in {
        "multiple of 2 heads": lambda: decode_attention(q[:, :3], k, v, tables),
        "2 rows": lambda: decode_attention(q[:1], k, v, tables),
        "dtype": lambda: decode_attention(q.half(), k, v, tables),
        "contiguous": lambda: decode_attention(q, k[::2], v[::2], tables),
        "page size": lambda: decode_attention(q, k.view(-1, 8, 2, 16), v.view(-1, 8, 2, 16), tables),
        "alibi_slopes": lambda: decode_attention(q, k, v, tables, alibi_slopes=slopes(2, device)),
        "window": lambda: decode_attention(q, k, v, tables, window=0),
        "own_lens must be a 1-D int32": lambda: changed(own_lens=tables.own_lens.long()),
        "fit their page tables": lambda: changed(own_lens=tables.own_lens + 100),
        "cover each row once": lambda: changed(tile_rows=tables.tile_rows + 1),
    }.items():
        with pytest.raises(ValueError, match=cause):
            call()
