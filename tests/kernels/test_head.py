import importlib.util
import math
import random

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from mpt_kernels.head import IGNORED, cross_entropy, head_logits, linear, linear_logprobs, linear_token_loss
from mpt_kernels.matmul import add_product
from tests.kernels.backends import BACKENDS, rank_backends
from tests.ranks import rank_device, run_ranks

FORMS = ("logprobs", "token_loss")
each_backend = pytest.mark.parametrize("backend", BACKENDS)
each_form = pytest.mark.parametrize("form", FORMS)
# Triton's interpreter lets numpy warn about lanes that are masked out afterwards.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(linear, "CPU_CHUNK_ROWS", 4)
    monkeypatch.setattr(linear, "GPU_CHUNK_ROWS", 4)


def problem(device, rows=6, width=8, vocab=200, dtype=torch.float32, level=0.0, padded=None):
    """Real logits lie around `level`; padding rows are zero, and so give logits of 0."""
    torch.manual_seed(rows + vocab)
    hidden, weight = torch.randn(rows, width), torch.zeros(padded or vocab, width)
    weight[:vocab] = torch.randn(vocab, width) * 2 / math.sqrt(width)
    if level:
        hidden[:, 0], weight[:vocab, 0] = 1, level
    return hidden.to(device, dtype), weight.to(device, dtype), torch.randint(vocab, (rows,)).to(device)


def mixed_loss(logprobs, entropy, rows):
    """Each token has its own weights, of either sign."""
    index = torch.arange(rows.start, rows.stop, device=logprobs.device)
    return (logprobs * (index + 1).cos() + entropy * (3 * index + 1).sin()).sum()


def plain_loss(logprobs, entropy, rows):
    return logprobs.sum()


def plain_torch(hidden, weight, targets, loss_fn=mixed_loss, temperature=1.0, vocab_size=None, dtype=torch.float64):
    hidden, weight = hidden.detach().to(dtype).requires_grad_(), weight.detach().to(dtype).requires_grad_()
    everything = ((hidden @ weight[:vocab_size].T).double() / temperature).log_softmax(1)
    logprobs = -torch.nn.functional.nll_loss(everything, targets, reduction="none")
    entropy = -(everything.exp() * everything).sum(1)
    loss = loss_fn(logprobs, entropy, slice(0, len(hidden)))
    return logprobs, entropy, *torch.autograd.grad(loss * -0.3, (hidden, weight))


def forward(form, hidden, weight, targets, loss_fn=mixed_loss, **options):
    if form == "token_loss":
        return linear_token_loss(hidden, weight, targets, loss_fn, **options)
    logprobs, entropy = linear_logprobs(hidden, weight, targets, **options)
    return loss_fn(logprobs, entropy, slice(0, len(hidden))), logprobs, entropy


def fused(form, hidden, weight, targets, loss_fn=mixed_loss, **options):
    hidden, weight = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
    loss, logprobs, entropy = forward(form, hidden, weight, targets, loss_fn, **options)
    torch.testing.assert_close(loss, loss_fn(logprobs, entropy, slice(0, len(hidden))))
    return logprobs, entropy, *torch.autograd.grad(loss * -0.3, (hidden, weight))


def error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual.double() - expected).norm() / expected.norm().clamp_min(1e-30)).item()


def assert_match(actuals, expecteds, tolerance=1e-5):
    errors = [error(actual, expected) for actual, expected in zip(actuals, expecteds, strict=True)]
    assert all(value <= tolerance for value in errors), errors


@each_backend
@each_form
@pytest.mark.parametrize("seed", range(4))
def test_random_shapes_match_fp64(device, small_chunks, backend, form, seed):
    pick = random.Random(seed).randint
    vocab = pick(2, 9000)
    inputs = problem(device, pick(2, 19), pick(2, 12), vocab, padded=vocab + pick(0, 200))
    inputs[2][1] = IGNORED
    options = {"temperature": pick(5, 15) / 10, "vocab_size": vocab}
    assert_match(fused(form, *inputs, **options, backend=backend), plain_torch(*inputs, **options))


@each_backend
@pytest.mark.parametrize("vocab", [4095, 4096, 4097])
def test_targets_on_the_edges_of_a_tile(device, backend, vocab):
    hidden, weight, _ = problem(device, 3, vocab=vocab)
    inputs = hidden, weight, torch.tensor([0, vocab - 2, vocab - 1], device=device)
    assert_match(fused("token_loss", *inputs, backend=backend), plain_torch(*inputs))


@each_backend
@each_form
@pytest.mark.parametrize("loss_fn", [plain_loss, lambda logprobs, entropy, rows: entropy.sum()])
def test_strided_views_and_a_stride_0_gradient_for_one_output(device, backend, form, loss_fn):
    hidden, weight, targets = problem(device, 8)
    inputs = hidden[::2, ::2], weight.T.contiguous().T[:, :4], targets[::2]
    assert_match(fused(form, *inputs, loss_fn, backend=backend), plain_torch(*inputs, loss_fn))


@each_backend
@each_form
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_logits_far_from_zero_beat_plain_torch(device, small_chunks, backend, form, dtype):
    inputs = problem(device, 10, 32, 2500, dtype, level=-100, padded=2560)
    exact, rounded = plain_torch(*inputs, vocab_size=2500), plain_torch(*inputs, vocab_size=2500, dtype=dtype)
    ours = fused(form, *inputs, vocab_size=2500, backend=backend)
    for index in (0, 1, 3):
        assert error(ours[index], exact[index]) < error(rounded[index], exact[index]) / 4
    # The level's column of the hidden gradient is a sum that cancels, and only noise in both.
    assert error(ours[2][:, 1:], exact[2][:, 1:]) < error(rounded[2][:, 1:], exact[2][:, 1:]) / 4


@pytest.mark.parametrize("vocab", [101, 2500])
def test_sampling_logits_agree_with_training_in_bf16(device, vocab):
    hidden, weight, targets = problem(device, 9, 32, vocab, torch.bfloat16, level=-100, padded=vocab + 27)
    logits = head_logits(hidden.requires_grad_(), weight)
    assert logits.dtype == torch.float32 and not logits.requires_grad
    logprobs, entropy = linear_logprobs(hidden, weight, targets, vocab_size=vocab, entropy=False)
    assert entropy is None
    assert_match([-cross_entropy(logits, targets, vocab_size=vocab)], [logprobs])


@pytest.mark.hub
def test_bf16_head_keeps_the_ratio_on_distilgpt2(device):
    from transformers import AutoModel, AutoTokenizer

    text = "The film was far too long, but my sister, who had never seen New York, loved every minute of it."
    ids = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(text, return_tensors="pt").input_ids.to(device)
    model = AutoModel.from_pretrained("distilbert/distilgpt2", dtype=torch.bfloat16).to(device).requires_grad_(False)
    hidden, weight = model(ids).last_hidden_state[0], model.wte.weight
    exact = (hidden.float() @ weight.float().T).log_softmax(1)
    gap = (head_logits(hidden, weight).log_softmax(1) - exact).abs()
    assert (gap * exact.exp()).sum(1).mean() < 0.01
    assert gap.max() < math.log(1.2)


@each_backend
@each_form
@pytest.mark.parametrize("scale_inside", [False, True])
def test_fp16_loss_scale_saves_tiny_gradients(device, backend, form, scale_inside):
    hidden, weight, targets = problem(device, dtype=torch.float16)
    inner, outer = (2.0**20, 1) if scale_inside else (1, 2.0**20)
    loss_fn = lambda *args: mixed_loss(*args) * 2.0**-24 * inner  # noqa: E731
    loss = forward(form, hidden.requires_grad_(), weight.requires_grad_(), targets, loss_fn, backend=backend)[0]
    (loss * outer * -0.3).backward()
    assert_match([hidden.grad * 16, weight.grad * 16], plain_torch(hidden, weight, targets)[2:], 2**-10)


@each_form
@pytest.mark.parametrize("rows", [3, 21])
def test_main_grad_accumulates_in_backward_only(device, small_chunks, form, rows):
    hidden, weight, targets = problem(device, rows)
    weight.requires_grad_().main_grad = torch.ones_like(weight)
    loss = forward(form, hidden, weight, targets)[0] * -0.3
    assert (weight.main_grad == 1).all()
    loss.backward(retain_graph=True)
    loss.backward()
    assert weight.grad is None
    assert_match([weight.main_grad - 1], [2 * plain_torch(hidden, weight, targets)[3]])


class Watch(TorchDispatchMode):
    """Counts matmuls, and keeps the size of the largest tensor that any op returns."""

    matmuls = largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.matmuls += op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_)
        self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize(
    ("form", "train_weight", "grad_enabled", "matmuls"),
    [
        ("token_loss", True, True, 3),
        ("token_loss", False, True, 2),
        ("token_loss", True, False, 1),
        ("logprobs", True, True, 4),
        ("logprobs", False, True, 3),
    ],
)
def test_no_matmul_is_wasted(device, form, train_weight, grad_enabled, matmuls):
    hidden, weight, targets = problem(device)
    with Watch() as watch, torch.set_grad_enabled(grad_enabled):
        loss = forward(form, hidden.requires_grad_(), weight.requires_grad_(train_weight), targets)[0]
        if grad_enabled:
            loss.backward()
    assert watch.matmuls == matmuls


@each_form
def test_memory_does_not_grow_with_the_rows_and_the_host_never_waits(form):
    largest = []
    for rows in (4100, 8200):
        hidden, weight, targets = problem("meta", rows, vocab=1000, dtype=torch.bfloat16)
        with Watch() as watch:
            forward(form, hidden.requires_grad_(), weight.requires_grad_(), targets)[0].backward()
        largest.append(watch.largest)
    assert largest[0] == largest[1]


@each_backend
@each_form
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_no_rows_stay_in_the_graph(device, backend, form, dtype):
    hidden, weight, targets = problem(device, 0, dtype=dtype)
    logprobs, entropy, d_hidden, d_weight = fused(form, hidden, weight, targets, backend=backend)
    assert logprobs.shape == entropy.shape == (0,) and d_hidden.shape == hidden.shape and not d_weight.any()
    logits = head_logits(hidden, weight).requires_grad_()
    cross_entropy(logits, targets, backend=backend).sum().backward()
    assert logits.grad.shape == (0, 200)


@each_backend
def test_cross_entropy_with_masked_tiles_ignored_labels_and_a_view(device, backend):
    torch.manual_seed(0)
    logits = torch.randn(4200, 2, 3, device=device).permute(2, 1, 0)
    logits[..., :4100] = -math.inf
    labels = torch.tensor([[4100, IGNORED], [4199, 4150], [4101, 4102]], device=device)
    weights, exact = torch.randn(3, 2, device=device), logits.double().requires_grad_()
    expected = torch.nn.functional.cross_entropy(exact.transpose(1, 2), labels, reduction="none")
    loss = cross_entropy(logits.requires_grad_(), labels, backend=backend)
    assert_match(
        [loss, *torch.autograd.grad(loss, logits, weights)], [expected, *torch.autograd.grad(expected, exact, weights)]
    )


@each_backend
def test_a_near_certain_target_keeps_its_gradient(device, backend):
    logits = torch.full((1, 1000), -80.0, device=device)
    logits[0, 7] += math.log(999 * 999)
    labels, exact = torch.tensor([7], device=device), logits.double().requires_grad_()
    cross_entropy(logits.requires_grad_(), labels, backend=backend).sum().backward()
    torch.nn.functional.cross_entropy(exact, labels).backward()
    torch.testing.assert_close(logits.grad.double(), exact.grad, rtol=1e-3, atol=0)


@each_backend
def test_rows_beyond_32_bit_offsets(device, backend):
    # Only the pages of the three rows are ever touched.
    logits = torch.empty(2**31 + 64, dtype=torch.float16, device=device).as_strided((3, 64), (2**30, 1))
    logits.copy_(torch.randn(3, 64, generator=torch.manual_seed(0)))
    labels, compact = torch.tensor([0, 5, 63], device=device), logits.contiguous()
    losses = [cross_entropy(x.requires_grad_(), labels, backend=backend) for x in (logits, compact)]
    gradients = torch.autograd.grad(sum(losses).sum(), (logits, compact))
    assert_match([losses[0], gradients[0]], [losses[1], gradients[1]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": torch.full((6,), 200)}, "outside the vocabulary of 200 tokens: 200"),
        ({"targets": torch.full((6,), -1)}, "outside the vocabulary"),
        ({"targets": torch.full((6,), 150), "vocab_size": 150}, "outside the vocabulary"),
        ({"targets": torch.zeros(5, dtype=torch.long)}, "one integer target"),
        ({"targets": torch.zeros(6)}, "one integer target"),
        ({"hidden": torch.zeros(6, 9)}, "must share"),
        ({"hidden": torch.zeros(6, 8).bfloat16()}, "must share"),
        ({"temperature": 0}, "temperature"),
        ({"vocab_size": 201}, "vocab_size"),
        ({"loss_fn": lambda logprobs, entropy, rows: logprobs}, "scalar"),
    ],
)
def test_bad_input_is_named(change, message):
    hidden, weight, targets = problem("cpu")
    with pytest.raises(ValueError, match=message):
        linear_token_loss(**{"hidden": hidden, "weight": weight, "targets": targets, "loss_fn": plain_loss} | change)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_add_product_sums_in_fp32(device, dtype):
    a, b = (torch.randint(-3, 4, shape, device=device).to(dtype) for shape in ((7, 601), (7, 2000)))
    total = torch.full((601, 2000), 1e6, device=device)
    add_product(total, a.T, b)
    assert torch.equal(total, 1e6 + a.T.float() @ b.float())


def _check_shards():
    device, rank, group = rank_device(), dist.get_rank(), dist.group.WORLD
    mine = slice(128 * rank, 128 * (rank + 1))
    for vocab in (101, 129, 256):  # With 101 tokens the second rank is all padding.
        hidden, weight, targets = problem(device, vocab=vocab, level=-50, padded=256)
        targets[:4] = torch.tensor([IGNORED, min(127, vocab - 1), min(128, vocab - 1), vocab - 1])
        *expected, d_weight = plain_torch(hidden, weight, targets, temperature=0.7, vocab_size=vocab)
        for backend in rank_backends():
            for form in FORMS:
                options = {"temperature": 0.7, "vocab_size": vocab, "group": group, "backend": backend}
                ours = fused(form, hidden, weight[mine], targets, **options)
                assert_match(ours, [*expected, d_weight[mine]], 1e-4)
                partial = fused(form, hidden, weight[mine], targets, **options, reduce_hidden_grad=False)[2]
                dist.all_reduce(partial)
                assert_match([partial], [ours[2]])


def test_shards_match_one_process_and_padding_counts_for_nothing():
    run_ranks(2, _check_shards)


def _check_against_megatron():
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    torch.manual_seed(0)
    logits = torch.randn(2, 3, 2, 128)[dist.get_rank()].to(rank_device()).requires_grad_()
    labels, weights = torch.tensor([[0, 127], [128, 255], [5, 200]]).to(rank_device()), torch.randn(3, 2).to(logits)
    expected = vocab_parallel_cross_entropy(logits.clone(), labels)
    expected = expected, *torch.autograd.grad(expected, logits, weights)
    for backend in rank_backends():
        loss = cross_entropy(logits, labels, group=dist.group.WORLD, backend=backend)
        assert_match([loss, *torch.autograd.grad(loss, logits, weights)], expected)


def test_cross_entropy_matches_megatron_core_at_tp_2():
    if importlib.util.find_spec("megatron") is None:
        pytest.skip("needs megatron-core")
    run_ranks(2, _check_against_megatron)
