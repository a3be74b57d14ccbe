import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from mpt.generation import SamplingConfig
from mpt_kernels.sampling import Penalties, filter_kernel, filters, noise, sample, sharded, top_logprobs
from mpt_kernels.sampling.filters import filtered
from mpt_kernels.vocabulary import VocabShard
from tests.generation.oracle import processed
from tests.kernels.backends import BACKENDS, rank_backends
from tests.ranks import rank_device, run_ranks

each_backend = pytest.mark.parametrize("backend", BACKENDS)
with_and_without_filters = pytest.mark.parametrize("arguments", [4, 6])
# Triton's interpreter lets numpy warn about empty blocks and the hash's intended overflow.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")


def batch(device, vocab, padded=None):
    """The arguments for six rows of every mode. Real logits lie near -50, far below the padding's."""
    logits = torch.zeros(6, padded or vocab)
    logits[:, :vocab] = 2 * torch.randn(6, vocab, generator=torch.manual_seed(vocab)) - 50
    per_row = (
        [0, 1, 2**63 - 1, 2**32, 77, 77],
        [0, 5, 2**31 - 1, 3, 1, 2],
        [1.0, 0.0, 0.5, 1.5, 1.0, 2.0],
        [0, 3, -1, 10, 10**6, 20],
        [1.0, 0.5, 0.9, 1.0, 0.3, 0.8],
    )
    return [logits.to(device), *(torch.tensor(values, device=device) for values in per_row)]


def warped(logits, temperature, top_k, top_p):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    scores = logits.double() / temperature
    return TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k if top_k > 0 else logits.shape[1])(None, scores))


def with_penalties(logits, seeds, positions, temperature, top_k, top_p, vocab):
    """The same rows with short texts of their likeliest tokens, and the options that penalize them."""
    device = logits.device
    picks = torch.randint(6, (6, 12), generator=torch.manual_seed(0)).to(device)
    tokens = logits[:, :vocab].topk(6).indices.gather(1, picks)
    positions, min_p, *per_row = (
        torch.tensor(values, device=device)
        for values in (
            [0, 11, 7, 9, 11, 5],
            [0.1, 0.5, 0.0, 0.3, 1.0, 0.05],
            [1, 4, 0, 3, 6, 2],
            [2.0, 1.0, 0.0, -0.5, 0.0, 0.3],
            [2.0, 0.5, 0.0, 0.7, 1.0, -0.4],
            [1.2, 1.0, 1.0, 0.9, 1.5, 1.03],
        )
    )
    options = {"min_p": min_p, "penalties": Penalties(tokens, *per_row)}
    return [logits, seeds, positions, temperature, top_k, top_p], options


def assert_same(actual, expected):
    assert torch.equal(actual[0], expected[0])
    torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=1e-5)


def assert_fits(counts, probabilities):
    """Chi-square, with the rare cells pooled. The bound is about five standard deviations."""
    assert not counts[probabilities == 0].any()
    expected = probabilities * counts.sum()
    rare = expected < 5
    counts, expected = (torch.cat([x[~rare], x[rare].sum()[None]]) for x in (counts, expected))
    statistic, freedom = ((counts - expected) ** 2 / expected.clamp_min(1e-9)).sum(), len(counts) - 1
    assert statistic < freedom + 5 * math.sqrt(2 * freedom)


@pytest.mark.parametrize("varying", ["seed", "position"])
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, 0, 1.0), (0.5, 0, 1.0), (1.5, 20, 1.0), (1.0, 0, 0.7), (0.8, 30, 0.8)]
)
def test_tokens_follow_the_distribution(device, varying, temperature, top_k, top_p):
    draws, logits = 10000, batch(device, 300)[0][:1]
    counter = torch.arange(draws, device=device)
    streams = (counter, counter * 0) if varying == "seed" else (counter * 0 + 5, counter)
    values = (temperature, top_k, top_p) if top_k or top_p < 1 else (temperature,)
    tokens, _ = sample(logits.expand(draws, -1), *streams, *(torch.full((draws,), x, device=device) for x in values))
    assert_fits(tokens.bincount(minlength=300), warped(logits, temperature, top_k, top_p).softmax(1)[0])


def test_neighbouring_seeds_and_positions_are_independent(device):
    counter, logits = torch.arange(10000, device=device), torch.zeros(10000, 8, device=device)
    ones = torch.ones(10000, device=device)
    for seed_step, position_step in ((1, 0), (0, 1), (-1, 1)):
        first = sample(logits, counter + 1, counter, ones)[0]
        second = sample(logits, counter + 1 + seed_step, counter + position_step, ones)[0]
        assert_fits((first * 8 + second).bincount(minlength=64), torch.full((64,), 1 / 64, device=device))


def test_noise_is_the_published_splitmix64_stream():
    uniform = torch.tensor(
        [(bits >> 12) + 0.5 for bits in (0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4)], dtype=torch.float64
    )
    torch.testing.assert_close(noise.gumbel(torch.tensor(0), torch.arange(2)), -(-(uniform / 2**52).log()).log())


@with_and_without_filters
@pytest.mark.parametrize(("vocab", "padded"), [(1, 1), (101, 256), (127, 127), (128, 128), (129, 129), (2049, 2176)])
def test_backends_agree_and_logprobs_are_the_full_distributions(device, arguments, vocab, padded):
    inputs = batch(device, vocab, padded)[:arguments]
    tokens, logprobs = sample(*inputs, vocab_size=vocab, backend="torch")
    logits, temperature = inputs[0][:, :vocab].double(), inputs[3][:, None]
    exact = (logits / torch.where(temperature == 0, 1, temperature)).log_softmax(1).gather(1, tokens[:, None])[:, 0]
    assert tokens[1] == logits[1].argmax()
    assert_same((tokens, logprobs), (tokens, exact.float()))
    assert_same(sample(*inputs, vocab_size=vocab, backend="triton"), (tokens, logprobs))


def assert_exact_entropy(whole_logits, logits, seeds, positions, temperature, *filters, **options):
    entropy = torch.empty_like(temperature)
    sample(logits, seeds, positions, temperature, *filters, entropy_out=entropy, **options)
    scaled = whole_logits.double() / torch.where(temperature == 0, 1, temperature)[:, None]
    torch.testing.assert_close(entropy, torch.special.entr(scaled.softmax(1)).sum(1).float(), rtol=0, atol=1e-5)


@each_backend
@with_and_without_filters
@pytest.mark.parametrize(("vocab", "padded"), [(1, 1), (101, 384), (700, 700)])
def test_the_entropy_is_the_full_distributions(device, backend, arguments, vocab, padded):
    inputs = batch(device, vocab, padded)[:arguments]
    inputs[0][3, 1:300] = -math.inf
    assert_exact_entropy(inputs[0][:, :vocab], *inputs, vocab_size=vocab, backend=backend)


def awkward_rows(seed, device):
    """Logits with ties, signed zeros, holes and extreme spreads, and a scale, a top-k and a top-p for each row."""
    generator = torch.manual_seed(seed)
    logits = torch.randn(8, 1500, generator=generator) * torch.tensor([0, 1e-6, 0.1, 1, 3, 30, 1e4, 2])[:, None]
    logits[3], logits[4, ::3], logits[7, 5:] = logits[3].round(), -math.inf, -math.inf
    top_k = torch.tensor([0, 1, 2, 40, 1001, 1499, 1500, 9])[torch.randperm(8, generator=generator)]
    top_p = torch.tensor([1, 1e-9, 0.1, 0.5, 0.9, 0.99, 0.999, 1])[torch.randperm(8, generator=generator)]
    return [x.to(device) for x in (logits, torch.linspace(0.5, 2, 8), top_k, top_p)]


@pytest.mark.parametrize("seed", range(4))
def test_bisection_finds_what_the_sort_finds(seed, device, monkeypatch):
    monkeypatch.setattr(filter_kernel, "TILE", 128)
    logits, scale, top_k, top_p = awkward_rows(seed, device)
    for limits in (top_k, None), (None, top_p), (top_k, top_p):
        assert torch.equal(filter_kernel.filtered(logits, scale, *limits), filtered(logits, scale, *limits))


@pytest.mark.parametrize("filtered", [filtered, filter_kernel.filtered], ids=BACKENDS)
def test_filters_keep_what_transformers_keeps(filtered, device):
    logits, _, _, temperature, top_k, top_p = batch(device, 50257)
    temperature = temperature.clamp_min(0.3)
    kept = filtered(logits, 1 / temperature, top_k, top_p).isfinite()
    for row, settings in enumerate(zip(temperature.tolist(), top_k.tolist(), top_p.tolist(), strict=True)):
        assert torch.equal(kept[row], warped(logits[row, None], *settings)[0].isfinite())


@each_backend
def test_a_row_ignores_its_batch_and_strides(device, backend):
    inputs = batch(device, 700)
    tokens, logprobs = sample(*inputs, backend=backend)
    inputs[0] = inputs[0].T.contiguous().T
    assert_same(sample(*(x[::2] for x in inputs), backend=backend), (tokens[::2], logprobs[::2]))
    assert_same(sample(*(x[:1] for x in inputs[:4]), backend=backend), (tokens[:1], logprobs[:1]))


@each_backend
@with_and_without_filters
def test_nan_shows_in_the_logprob_and_masked_logits_are_never_drawn(device, backend, arguments):
    inputs = batch(device, 300, 512)[:arguments]
    logits = inputs[0]
    logits[0], logits[1, 5], logits[2, 299], logits[3] = math.nan, math.nan, math.nan, -math.inf
    logits[4, :299], logits[5, 300:] = -math.inf, math.nan
    tokens, logprobs = sample(*inputs, vocab_size=300, backend=backend)
    assert ((tokens >= 0) & (tokens < 300)).all() and tokens[4] == 299
    assert logprobs.isnan().tolist() == [True, True, True, True, False, False]


@each_backend
@with_and_without_filters
def test_no_rows(device, backend, arguments):
    tokens, logprobs = sample(*(x[:0] for x in batch(device, 300)[:arguments]), backend=backend)
    assert tokens.shape == logprobs.shape == (0,)


@with_and_without_filters
def test_the_host_never_waits(arguments):
    tokens, logprobs = sample(*batch("meta", 300)[:arguments])
    assert (tokens.dtype, logprobs.dtype) == (torch.int64, torch.float32)


@each_backend
@with_and_without_filters
def test_min_p_and_penalties_draw_from_transformers_scores_and_leave_the_logprob(device, backend, arguments):
    inputs, options = with_penalties(*batch(device, 300, 384), vocab=300)
    inputs[0][::2, :300] += 48  # The repetition penalty treats positive and negative logits differently.
    logits, seeds, positions, temperature, top_k, top_p = (each.cpu() for each in inputs)
    texts, starts, *strengths = (each.tolist() for each in options["penalties"])
    scores = []
    for row, (presence, frequency, repetition) in enumerate(zip(*strengths, strict=True)):
        limits = {"top_k": int(top_k[row]), "top_p": float(top_p[row])} if arguments == 6 else {}
        sampling = SamplingConfig(
            1,
            float(temperature[row]),
            min_p=float(options["min_p"][row]),
            presence_penalty=presence,
            frequency_penalty=frequency,
            repetition_penalty=repetition,
            **limits,
        )
        scores.append(processed(logits[row, :300], texts[row][: positions[row] + 1], starts[row], sampling))
    plain = (logits[:, :300] / temperature.where(temperature > 0, 1)[:, None]).log_softmax(1)
    for shift in range(20 if backend == "torch" else 2):
        expected, _ = sample(torch.stack(scores).float(), seeds ^ shift, positions, temperature.sign())
        shifted = [inputs[0], inputs[1] ^ shift, *inputs[2:arguments]]
        tokens, logprobs = sample(*shifted, **options, vocab_size=300, backend=backend)
        assert tokens.tolist() == expected.tolist()
        torch.testing.assert_close(logprobs.cpu(), plain[range(6), expected], rtol=0, atol=2e-5)


@pytest.mark.gpu
@with_and_without_filters
def test_a_cuda_graph_replays_with_new_positions(device, arguments):
    inputs = batch(device, 5000)[:arguments]
    sample(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = sample(*inputs)
    inputs[2] += 1
    graph.replay()
    assert_same(outputs, sample(*inputs))


def one_shard(inputs, options, weigh):
    """The code for split rows, on one rank that holds them whole."""
    logits, _, positions, temperature, top_k, top_p = inputs
    shard = VocabShard.of(logits.shape[1], None, None)
    scale = 1 / temperature.clamp_min(0.3)
    return sharded.kept_logits(logits, positions, scale, top_k, top_p, *options.values(), shard, weigh)


def test_the_host_never_waits_for_split_rows():
    inputs, options = with_penalties(*batch("meta", 300), vocab=300)
    assert one_shard(inputs, options, filters.weights).shape == (6, 300)


@pytest.mark.gpu
def test_a_cuda_graph_replays_the_filters_of_split_rows(device):
    inputs, options = with_penalties(*batch(device, 5000), vocab=5000)
    one_shard(inputs, options, filter_kernel.weights)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kept = one_shard(inputs, options, filter_kernel.weights)
    inputs[0].mul_(0.5)
    graph.replay()
    assert torch.equal(kept, one_shard(inputs, options, filters.weights))


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (0, torch.zeros(6, 300).bfloat16(), "logits"),
        (1, torch.zeros(6), "seeds"),
        (2, torch.zeros(5, dtype=torch.long), "positions"),
        (3, 1.0, "temperature"),
        (3, -torch.ones(6), "temperature"),
    ],
)
def test_bad_input_is_named(index, value, message):
    inputs = batch("cpu", 300)
    inputs[index] = value
    with pytest.raises(ValueError, match=message):
        sample(*inputs)


def _check_shards():
    rank, group = dist.get_rank(), dist.group.WORLD
    for vocab, width in ((101, 128), (500, 256)):  # With 101 tokens the second rank is all padding.
        logits, *rest = batch(rank_device(), vocab, 2 * width)
        logits[1, [7, vocab - 1]] = -20  # A greedy tie goes to the lower id.
        mine = logits[:, rank * width : (rank + 1) * width]
        for per_row in (rest[:3], rest):
            expected = sample(logits[:, :vocab], *per_row)
            assert expected[0][1] == 7
            for backend in rank_backends():
                assert_same(sample(mine, *per_row, vocab_size=vocab, group=group, backend=backend), expected)
        for backend in rank_backends():
            assert_exact_entropy(logits[:, :vocab], mine, *rest[:3], vocab_size=vocab, group=group, backend=backend)
        (_, *per_row), options = with_penalties(logits, *rest, vocab)
        expected = sample(logits[:, :vocab], *per_row, **options)
        assert_same(sample(mine, *per_row, **options, vocab_size=vocab, group=group), expected)
    logits[0, 300] = math.nan
    tokens, logprobs = sample(mine, *rest[:3], vocab_size=vocab, group=group)
    assert logprobs[0].isnan() and 0 <= tokens[0] < vocab
    with pytest.raises(ValueError, match="multiple of 128"):
        sample(mine[:, :100], *rest, group=group)


def _check_floors():
    rank, group, device = dist.get_rank(), dist.group.WORLD, rank_device()
    shard = VocabShard.of(768, 1500, group)

    def own(rows, padding):
        return torch.nn.functional.pad(rows, (0, 36), value=padding).chunk(2, 1)[rank]

    for seed in range(12):
        logits, scale, top_k, top_p = awkward_rows(seed, device)
        weigh = filter_kernel.weights if seed < 2 and "triton" in rank_backends() else filters.weights
        for limits in (top_k, None), (None, top_p), (top_k, top_p):
            kept = sharded.kept_logits(own(logits, 1e9), top_k, scale, *limits, None, None, shard, weigh)
            assert torch.equal(kept, own(filtered(logits, scale, *limits), -math.inf))

    logits = logits[[0, 2, 3, 4, 7]]
    targets = torch.tensor([0, 767, 768, 1499, 3], device=device)
    exact = logits.double().log_softmax(1)
    for count in (0, 5, 2000):
        of_targets, likeliest, ids = top_logprobs(own(logits, 1e9), targets, count, shard)
        assert torch.equal(ids, logits.sort(descending=True, stable=True).indices[:, :count])
        torch.testing.assert_close(likeliest, exact.gather(1, ids).float())
        torch.testing.assert_close(of_targets, exact[range(5), targets].float())


def _elements_sent(vocab):
    logits, *rest = batch(rank_device(), vocab)
    (_, *per_row), options = with_penalties(logits, *rest, vocab)
    with (
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sums,
    ):
        sample(logits.chunk(2, 1)[dist.get_rank()], *per_row, **options, group=dist.group.WORLD)
    return sum(call.args[-1].numel() for call in gathers.call_args_list + sums.call_args_list)


def _check_split_rows():
    _check_shards()
    _check_floors()
    assert _elements_sent(512) == _elements_sent(32768) == 6 * (8 * 255 + 7)


def test_shards_pick_the_tokens_of_one_process_without_gathering_logits():
    run_ranks(2, _check_split_rows)
