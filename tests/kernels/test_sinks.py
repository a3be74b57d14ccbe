"""Attention sinks in training, chunked prefill and decoding, against transformers' eager attention for gpt-oss."""

from types import SimpleNamespace

import pytest
import torch
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

from mpt_kernels import AttentionPlan, decode_attention, packed_attention
from tests.gpu_path.host_syncs import no_syncs
from tests.kernels.backends import BACKENDS
from tests.kernels.test_attention import dense_mask, forest, random_tensors
from tests.kernels.test_decode import make_step

backends = pytest.mark.parametrize("backend", BACKENDS)


def make_sinks(device, dtype=torch.float32):
    """The last one would overflow if its exponential were taken without a shift."""
    return torch.tensor([2.0, -1.0, 4.5, 100.0], device=device, dtype=dtype)


def eager(q, k, v, sinks, visible):
    module = SimpleNamespace(sinks=sinks, num_key_value_groups=q.shape[1] // k.shape[1], training=False)
    mask = torch.where(torch.as_tensor(visible, device=q.device), 0.0, -torch.inf).to(q.dtype)
    by_head = [x.transpose(0, 1)[None] for x in (q, k, v)]
    return eager_attention_forward(module, *by_head, mask, q.shape[2] ** -0.5)[0][0]


def both_passes(function, inputs, grad):
    leaves = [x.detach().to(grad.dtype).requires_grad_() for x in inputs]
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, grad)


@backends
@pytest.mark.parametrize(("dtype", "window"), [(torch.float32, None), (torch.float32, 5), (torch.bfloat16, None)])
def test_training(dtype, window, backend, device):
    if (backend, dtype, device.type) == ("triton", torch.bfloat16, "cpu"):
        pytest.skip("Triton's interpreter multiplies bf16 wrongly")
    # The reference implementation needs more rows to use several blocks, and to compute probabilities again.
    plan = forest([(400 if backend == "torch" else 20, 9, 4), 3], device)
    *inputs, grad = random_tensors(plan, 4, 2, dtype=dtype)
    inputs.append(make_sinks(device, dtype))

    def ours(q, k, v, sinks):
        return packed_attention(q, k, v, plan, window=window, sinks=sinks, backend=backend)

    def theirs(*tensors):
        return eager(*tensors, dense_mask(plan, window)[0])

    results = both_passes(ours, inputs, grad)
    exact, plain = both_passes(theirs, inputs, grad.double()), both_passes(theirs, inputs, grad)
    for result, expected, rounded in zip(results, exact, plain, strict=True):
        if dtype == torch.float32:
            torch.testing.assert_close(result, expected.float(), rtol=1e-5, atol=2e-5)
        else:
            assert (result - expected).norm() <= 2 * (rounded - expected).norm()


@backends
def test_chunked_prefill(backend, device):
    plan = forest([45], device, first_query=38)
    q, k, v, _ = random_tensors(plan, 4, 2)
    out = packed_attention(q, k, v, plan, sinks=make_sinks(device), backend=backend)
    torch.testing.assert_close(out, eager(q, k, v, make_sinks(device), dense_mask(plan)[0]))


@backends
def test_no_rows_give_the_sinks_a_zero_gradient(backend, device):
    plan = AttentionPlan.from_lengths([], device)
    q, k, v, _ = random_tensors(plan, 4, 2)
    sinks = make_sinks(device).requires_grad_()
    packed_attention(q, k, v, plan, sinks=sinks, backend=backend).sum().backward()
    assert sinks.grad.tolist() == [0] * 4


@backends
@pytest.mark.parametrize("window", [None, 20])
def test_decoding(window, backend, device, monkeypatch):
    monkeypatch.setattr("mpt_kernels.decode.plan.BUCKET_OVERHEAD", 0)  # The reference then shares the prompt too.
    q, k_cache, v_cache, tables = make_step([(140, [1, 30]), (0, [1])], (4, 2), 16, device)
    sinks = make_sinks(device, torch.bfloat16)
    out = decode_attention(q, k_cache, v_cache, tables, window=window, sinks=sinks, backend=backend)
    for row in range(len(q)):
        spans = (tables.prompt_pages[row], tables.prompt_lens[row]), (tables.own_pages[row], tables.own_lens[row])
        k, v = (torch.cat([x[pages].flatten(0, 1)[:length] for pages, length in spans]) for x in (k_cache, v_cache))
        visible = torch.arange(len(k)).flip(0) < (window or len(k))
        torch.testing.assert_close(out[row], eager(q[row, None], k, v, sinks.float(), visible)[0])


def test_the_sinks_gradient_never_waits_for_the_device():
    plan = forest([40], torch.device("meta"))
    q, k, v, grad = random_tensors(plan, 4, 2)
    sinks = make_sinks("meta").requires_grad_()
    with no_syncs("meta"):
        packed_attention(q, k, v, plan, sinks=sinks, backend="triton").backward(grad)
    assert sinks.grad.shape == sinks.shape


def test_bad_sinks_are_refused(device):
    plan = forest([4], device)
    with pytest.raises(ValueError, match=r"sinks must be floating-point \[2\]"):
        packed_attention(*random_tensors(plan)[:3], plan, sinks=make_sinks(device))
    with pytest.raises(ValueError, match=r"sinks must be floating-point \[2\]"):
        decode_attention(*make_step([(0, [1])], (2, 1), 16, device), sinks=make_sinks(device))
