import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from mpt_kernels.activation import bias_gelu, swiglu
from mpt_kernels.norm import add_norm
from mpt_kernels.rotary import HeadNorms, rotary_qkv
from tests.kernels.rounding import round_like_a_gpu

# In a sigmoid, where the infinity is meant.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp")
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])


@pytest.fixture(params=["torch", "triton"])
def backend(request, monkeypatch):
    if request.param == "triton":
        round_like_a_gpu(monkeypatch)
    return request.param


@pytest.fixture
def randn(device):
    torch.manual_seed(0)
    return lambda *shape, dtype=torch.float32: torch.randn(shape).to(device, dtype)


def values_and_gradients(function, inputs, dtype=None):
    """The incoming gradients have mixed signs, and are exact in every dtype."""
    leaves = [None if x is None else x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    outputs = function(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    grads = [torch.randn(out.shape, generator=generator).bfloat16().to(out) for out in outputs]
    return [*outputs, *torch.autograd.grad(outputs, [x for x in leaves if x is not None], grads)]


def check(op, reference, *inputs):
    """Compare with the reference in fp64. In 16 bits, its own error in that dtype sets the bound."""
    results = values_and_gradients(op, inputs)
    exact = values_and_gradients(reference, inputs, torch.float64)
    for result, expected, plain in zip(results, exact, values_and_gradients(reference, inputs), strict=True):
        assert result.shape == plain.shape and result.dtype == plain.dtype
        if inputs[0].dtype == torch.float32:
            assert (result - expected).norm() <= 2e-6 * expected.norm()
        else:
            assert (result - expected).norm() <= 2 * (plain - expected).norm()
    with torch.no_grad():
        inference = op(*inputs)
    assert torch.equal(inference[0] if isinstance(inference, tuple) else inference, results[0])


def norm_pair(rms, backend):
    def reference(x, residual, weight, bias):
        total = x if residual is None else x + residual
        if not rms:
            return F.layer_norm(total, weight.shape, weight, bias, 1e-3), total
        normed = F.rms_norm(total, weight.shape, weight, 1e-3)
        return normed if bias is None else normed + bias, total

    return lambda *inputs: add_norm(*inputs, eps=1e-3, rms=rms, backend=backend), reference


def angles(positions, head_dim):
    frequencies = 1e4 ** -(torch.arange(0, head_dim, 2, dtype=torch.float64, device=positions.device) / head_dim)
    return positions[:, None] * frequencies


def rotary_table(head_dim, device):
    turn = angles(torch.arange(4096, device=device), head_dim)
    return torch.cat((turn.cos(), turn.sin()), 1).float()


def rotary_pair(query_heads, head_dim, positions, backend, rotate=True):
    table = rotary_table(head_dim, positions.device) if rotate else None

    def reference(qkv):
        turn = angles(positions, head_dim).repeat(1, 2)[:, None] * rotate
        q, kv = qkv[:, :query_heads], qkv[:, query_heads:]
        k, v = kv.chunk(2, 1)
        return *(x * turn.cos().to(x) + quarter_turn(x) * turn.sin().to(x) for x in (q, k)), v

    return lambda qkv: rotary_qkv(qkv, query_heads, table, positions, backend=backend), reference


def quarter_turn(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def swiglu_pair(backend):
    return lambda x: swiglu(x, backend=backend), lambda x: F.silu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1]


def gelu_pair(approximate, backend):
    return (
        lambda x, bias: bias_gelu(x, bias, approximate=approximate, backend=backend),
        lambda x, bias: F.gelu(x if bias is None else x + bias, approximate=approximate),
    )


@dtypes
@pytest.mark.parametrize("rms", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_norm(seed, rms, dtype, backend, randn):
    tokens, size = random.Random(seed).randint(2, 12), [24, 255, 256, 2049][seed]
    x, residual = randn(2, tokens, size, dtype=dtype) + 0.5
    weight, bias = randn(2, size, dtype=dtype)
    check(*norm_pair(rms, backend), x, residual if seed % 2 else None, weight, bias if seed < 2 else None)


@pytest.mark.parametrize("rms", [False, True])
def test_norm_over_the_heads_of_a_fused_projection(rms, backend, randn):
    q = randn(37, 7, 80)[:, :3]
    check(*norm_pair(rms, backend), q, None, randn(80), None)
    assert add_norm(q, None, randn(80), None, eps=1e-5, rms=rms, backend=backend)[1] is q


@pytest.mark.parametrize("rms", [False, True])
def test_norm_with_one_output_used_or_frozen_weights(rms, backend, randn):
    op, reference = norm_pair(rms, backend)
    x, residual, weight, bias = randn(5, 40), randn(5, 40), randn(40), randn(40)
    check(lambda *inputs: op(*inputs)[0], lambda *inputs: reference(*inputs)[0], x, residual, weight, bias)
    for used in 0, 1:
        check(
            lambda x, used=used: op(x, residual, weight, bias)[used],
            lambda x, used=used: reference(x, residual.to(x), weight.to(x), bias.to(x))[used],
            x,
        )


def test_layer_norm_far_from_zero(backend, randn):
    """A variance taken as E[x^2] - E[x]^2 would lose all its digits here."""
    op, reference = norm_pair(False, backend)
    inputs = randn(4, 96) + 3000, None, randn(96), randn(96)
    exact = values_and_gradients(reference, inputs, torch.float64)
    results, plain = values_and_gradients(op, inputs), values_and_gradients(reference, inputs)
    for index in 0, 2, 3:  # the normed rows, and the gradients of x and the weight
        assert (results[index] - exact[index]).norm() <= 4 * (plain[index] - exact[index]).norm()


def test_parameter_gradients_are_summed_in_fp32(backend, randn, monkeypatch):
    if backend == "triton":  # so that each program loops over several blocks
        monkeypatch.setattr("mpt_kernels.norm.kernel.BACKWARD_PROGRAMS", 3)
    x = randn(1000, 16, dtype=torch.bfloat16)
    weight, bias = (randn(16, dtype=torch.bfloat16).requires_grad_() for _ in range(2))
    normed, _ = add_norm(x, None, weight, bias, eps=1e-5, rms=False, backend=backend)
    d_weight, d_bias = torch.autograd.grad(normed.sum(), (weight, bias))
    assert d_bias.tolist() == [1000] * 16
    torch.testing.assert_close(d_weight.double(), F.layer_norm(x.double(), (16,)).sum(0), rtol=2**-8, atol=1e-4)


@dtypes
@pytest.mark.parametrize(("query_heads", "kv_heads", "head_dim"), [(2, 2, 8), (9, 3, 64), (33, 1, 80), (4, 2, 256)])
def test_rotary(query_heads, kv_heads, head_dim, dtype, backend, randn, device):
    positions = torch.tensor([4095, 0, 17, 17, 900], device=device)
    qkv = randn(5, query_heads + 2 * kv_heads, head_dim, dtype=dtype)
    check(*rotary_pair(query_heads, head_dim, positions, backend), qkv)


@dtypes
@pytest.mark.parametrize(("query_heads", "kv_heads", "head_dim"), [(33, 1, 80), (4, 2, 128)])
def test_rotary_with_head_norms(query_heads, kv_heads, head_dim, dtype, backend, randn, device):
    positions, heads = torch.tensor([4095, 0, 17], device=device), (query_heads, kv_heads, kv_heads)
    table, rotate = rotary_table(head_dim, device), rotary_pair(query_heads, head_dim, positions, backend)[1]

    def op(qkv, *weights):
        return rotary_qkv(qkv, query_heads, table, positions, norms=HeadNorms(*weights, 0.5), backend=backend)

    def reference(qkv, *weights):
        q, k, v = qkv.split(heads, 1)
        q, k = (F.rms_norm(x, (head_dim,), weight, 0.5) for x, weight in zip((q, k), weights, strict=True))
        return rotate(torch.cat((q, k, v), 1))

    check(op, reference, 3 * randn(3, sum(heads), head_dim, dtype=dtype), *randn(2, head_dim, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("head_dim", "rotated", "normed"), [(128, 64, False), (256, 64, True), (20, 14, True)])
def test_partial_rotary_matches_transformers(head_dim, rotated, normed, dtype, backend, randn, device):
    from transformers.models.glm4_moe.modeling_glm4_moe import apply_rotary_pos_emb

    positions, table = torch.tensor([4095, 0, 17], device=device), rotary_table(rotated, device)

    def op(qkv, *weights, **options):
        norms = HeadNorms(*weights, 0.5) if weights else None
        return rotary_qkv(qkv, 3, table, positions, norms=norms, backend=backend, **options)

    def reference(qkv, *weights):
        q, k, v = qkv.split((3, 2, 2), 1)
        if weights:
            q, k = (F.rms_norm(x, (head_dim,), weight, 0.5) for x, weight in zip((q, k), weights, strict=True))
        turn = angles(positions, rotated).repeat(1, 2)
        return *apply_rotary_pos_emb(q, k, turn.cos().to(q), turn.sin().to(q)), v

    inputs = 3 * randn(3, 7, head_dim, dtype=dtype), *randn(2 * normed, head_dim, dtype=dtype)
    check(op, reference, *inputs)
    cache, slots = randn(2, 1, 16, 2, head_dim, dtype=dtype), torch.tensor([9, 0, 15], device=device)
    _, k, v = op(*inputs, cache=tuple(cache), slots=slots)
    assert torch.equal(k, op(*inputs)[1])
    assert torch.equal(cache[:, 0, slots], torch.stack((k, v)))


def test_a_zero_centered_weight_keeps_the_digits_that_its_gain_would_lose_in_bf16(backend, randn, device):
    x, weight = randn(3, 4, 256), (randn(256) / 1000).bfloat16()
    positions = torch.zeros(3, dtype=torch.long, device=device)

    def reference(x):
        return F.rms_norm(x, (256,), 1 + weight.to(x), 1e-3)

    def in_rotary(x):
        norms = HeadNorms(weight, weight, 1e-3, zero_centered=True)
        return rotary_qkv(x, 2, None, positions, norms=norms, backend=backend)[:2]

    check(
        lambda x: add_norm(x, None, weight, None, eps=1e-3, rms=True, zero_centered=True, backend=backend)[0],
        reference,
        x,
    )
    check(in_rotary, lambda x: reference(x).split((2, 1, 1), 1)[:2], x)


def test_no_table_means_no_rotation(backend, randn, device):
    check(*rotary_pair(4, 16, torch.arange(3, device=device), backend, rotate=False), randn(3, 8, 16))


def test_rotary_is_rounded_once_at_position_4095(backend, randn, device):
    op, reference = rotary_pair(6, 64, torch.tensor([4095], device=device), backend)
    qkv = randn(1, 8, 64, dtype=torch.bfloat16)
    torch.testing.assert_close(op(qkv)[0].double(), reference(qkv.double())[0], rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_cache_write(index_dtype, rotate, backend, randn, device):
    qkv, cache = randn(5, 10, 24), randn(2, 3, 16, 3, 24)
    positions = torch.tensor([3, 4, 90, 0, 0], device=device, dtype=index_dtype)
    slots = torch.tensor([47, 16, 15, 0, 0], device=device, dtype=index_dtype)  # two padding rows share slot 0
    expected = rotary_pair(4, 24, positions, backend, rotate)[1](qkv.double())
    wanted = cache.clone().flatten(1, 2)
    table = rotary_table(24, device) if rotate else None
    q, k, v = rotary_qkv(qkv, 4, table, positions, cache=tuple(cache), slots=slots, backend=backend)
    torch.testing.assert_close((q, k, v), tuple(x.float() for x in expected))
    wanted[:, slots] = torch.stack((k, v))
    assert torch.equal(cache.flatten(1, 2)[:, 1:], wanted[:, 1:])


@dtypes
@pytest.mark.parametrize(("tokens", "width"), [(1, 255), (33, 256), (5, 1025)])
def test_activations(tokens, width, dtype, backend, randn):
    check(*swiglu_pair(backend), 3 * randn(tokens, 2 * width, dtype=dtype))
    for approximate in "tanh", "none":
        bias = None if tokens == 1 else randn(width, dtype=dtype)
        check(*gelu_pair(approximate, backend), 3 * randn(tokens, width, dtype=dtype), bias)


def test_gelu_reference_implementation_across_chunks(randn):
    check(*gelu_pair("tanh", "torch"), randn(301, 1000), randn(1000))


def test_activations_far_from_zero(backend, device):
    x = torch.tensor([[-6e4, -200, -20, 0, 20, 200, 6e4, 1]], device=device)
    check(*swiglu_pair(backend), torch.cat((x, torch.ones_like(x)), 1))
    check(*gelu_pair("tanh", backend), x, None)
    check(*gelu_pair("none", backend), x, None)


def every_op(tokens, backend, randn, device):
    """Each op, its reference and its inputs."""
    positions = torch.arange(2 * tokens, device=device)[::2]
    yield *norm_pair(False, backend), (randn(tokens, 24), randn(tokens, 24), randn(24), randn(24))
    yield *norm_pair(True, backend), (randn(tokens, 3, 8), randn(tokens, 3, 8), randn(8), None)
    yield *rotary_pair(2, 8, positions, backend), (randn(tokens, 4, 8),)
    yield *swiglu_pair(backend), (randn(tokens, 24),)
    yield *gelu_pair("tanh", backend), (randn(tokens, 24), randn(24))


@pytest.mark.parametrize(
    "view",
    [lambda x: torch.stack((x, x), -1)[..., 0], lambda x: torch.cat((x, x), -1)[..., : x.shape[-1]]],
    ids=["spread", "sliced"],
)
def test_strided_inputs_and_stride_0_gradients(view, backend, randn, device):
    def broadcast_gradients(function, inputs):
        leaves = [None if x is None else x.detach().requires_grad_() for x in inputs]
        outputs = function(*leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        # The first gradient has stride 0 along the tokens only, and the others everywhere.
        loss = outputs[0].sum(0).sin().sum() + sum(out.sum() for out in outputs[1:])
        return torch.autograd.grad(loss, [x for x in leaves if x is not None])

    for op, reference, inputs in every_op(5, backend, randn, device):
        views = [None if x is None else view(x) for x in inputs]
        check(op, reference, *views)
        exact = broadcast_gradients(reference, [None if x is None else x.double() for x in inputs])
        torch.testing.assert_close(broadcast_gradients(op, views), exact, check_dtype=False, rtol=1e-5, atol=1e-5)


def test_no_tokens(backend, randn, device):
    for op, reference, inputs in every_op(0, backend, randn, device):
        check(op, reference, *inputs)


def test_reference_implementations_read_no_values():
    def meta(*shape):
        return torch.empty(shape, device="meta")

    for op, _, inputs in every_op(5, "torch", meta, torch.device("meta")):
        assert all(result.is_meta for result in values_and_gradients(op, inputs))


def test_activations_save_only_their_inputs(randn):
    x, bias = randn(3, 8).requires_grad_(), randn(8)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), lambda _: None):
        swiglu(x, backend="torch")
        bias_gelu(x, bias, approximate="tanh", backend="torch")
    assert saved == [x.data_ptr(), x.data_ptr(), bias.data_ptr()]


NEW_LENGTHS = """
import sys
from mpt_kernels import activation, decode, norm, rotary
assert "triton" not in sys.modules

from tools.compile_check.compiler import record_launches, specialise
from tools.compile_check.cases import MODELS, decode, small_ops
for model in MODELS:
    seen = []
    for length in 1, 16, 37, 5000:
        with record_launches() as launches:
            small_ops.run(model, tokens=length)
            decode.run(model, rows=length, pages_a_row=length)
        seen.append({repr(specialise(launch, 90)) for launch in launches})
    assert seen[0] and all(kernels == seen[0] for kernels in seen), set.union(*seen) - set.intersection(*seen)
"""


def test_triton_is_imported_late_and_new_lengths_compile_nothing(pytestconfig):
    """In a process of its own, where kernels are not interpreted. Meta tensors also rule out host syncs."""
    result = subprocess.run(
        [sys.executable, "-c", NEW_LENGTHS], cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_bad_input_names_its_cause(randn, device):
    x, qkv, cache = randn(3, 8), randn(3, 4, 8), tuple(randn(2, 1, 16, 1, 8))
    table, index = rotary_table(8, device), torch.arange(3, device=device)
    for cause, call in {
        "weight and bias": lambda: add_norm(x, None, randn(7), None, eps=1e-5, rms=True),
        "residual": lambda: add_norm(x, x.half(), randn(8), None, eps=1e-5, rms=True),
        "kv_heads": lambda: rotary_qkv(qkv, 3, table, index),
        "float32": lambda: rotary_qkv(qkv, 2, table.bfloat16(), index),
        "even width up to 8": lambda: rotary_qkv(qkv, 2, rotary_table(10, device), index),
        "positions": lambda: rotary_qkv(qkv, 2, table, index[:2]),
        "3 slots": lambda: rotary_qkv(qkv, 2, table, index, cache=cache),
        "without a cache": lambda: rotary_qkv(qkv, 2, table, index, slots=index),
        "no gradient": lambda: rotary_qkv(qkv.clone().requires_grad_(), 2, table, index, cache=cache, slots=index),
        "gate_up": lambda: swiglu(x[:, :7]),
        "bias of that width": lambda: bias_gelu(x, randn(7), approximate="tanh"),
        "approximation": lambda: bias_gelu(x, None, approximate="fast"),
    }.items():
        with pytest.raises(ValueError, match=cause):
            call()
