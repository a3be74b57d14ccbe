"""The skinny matmul against fp64."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from mpt_kernels import InputNorm, LowRank, skinny_linear
from mpt_kernels.checks import TOLERANCES
from mpt_kernels.skinny import NO_GROUP, Tiling
from tests.kernels.backends import BACKENDS
from tools.compile_check.launches import record_launches

# The rows of the weight in each projection, each one's LoRA group, and whether a gate follows.
PROJECTIONS = [
    ((37,), None, False),
    ((21, 21), None, True),
    ((33,), (0,), False),
    ((17, 16, 5), (0, 1, 2), False),
    ((19, 3, 3), (0, 0, 0), False),
    ((15, 7, 33, 1), (1, NO_GROUP, 0, 1), False),
    ((19, 19), (0, 1), True),
    ((9, 9), (0, 0), True),
    ((24, 24), (NO_GROUP, 0), True),
]


def draw(seed, widths, groups, gated, device, dtype):
    """Sizes lie on either side of a tile's, and `x` is a view."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    rows, inputs, outputs = rng.choice([1, 3, 16, 17]), rng.choice([15, 64, 65, 95]), sum(widths)

    def normal(*shape, scale=1.0):
        return (scale * torch.randn(shape, generator=generator)).to(device, dtype)

    operands = {"x": normal(rows, inputs + 3)[:, 3:], "weight": normal(outputs, inputs, scale=0.2), "gated": gated}
    operands["bias"] = rng.choice([None, normal(outputs)])
    if seed % 3:
        residual = normal(rows, inputs, scale=5) if seed % 3 == 1 else None
        operands["norm"] = InputNorm(residual, normal(inputs), 0.1, zero_centered=rng.random() < 0.5)
    if groups:
        rank = rng.choice([1, 5, 16, 17])
        factors = normal((max(groups) + 1) * rank, inputs, scale=0.2), normal(outputs, rank, scale=0.3)
        operands["lora"] = LowRank(*factors, 1.5, widths, groups)
    return operands


def in_fp64(x, weight, bias, gated, norm=None, lora=None):
    """LoRA is merged into the weight, row by row."""
    total = x + norm.residual if norm and norm.residual is not None else x
    x, weight = total.double(), weight.double()
    if norm:
        x = F.rms_norm(x, x.shape[1:], norm.weight.double() + norm.zero_centered, norm.eps)
    if lora:
        groups = [group for width, group in zip(lora.widths, lora.groups, strict=True) for _ in range(width)]
        downs = lora.lora_A.double().split(lora.rank)
        for row, group in enumerate(groups):
            if group != NO_GROUP:
                weight[row] += lora.scale * lora.lora_B[row].double() @ downs[group]
    output = F.linear(x, weight, None if bias is None else bias.double())
    if gated:
        gate, up = output.chunk(2, 1)
        output = F.silu(gate) * up
    return output, total


def assert_matches_fp64(operands, **options):
    (output, total), (expected, expected_total) = skinny_linear(**operands, **options), in_fp64(**operands)
    assert output.dtype == total.dtype and output.shape == expected.shape
    assert (output - expected).norm() <= TOLERANCES[output.dtype] * expected.norm()
    assert torch.equal(total, expected_total)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("index", range(len(PROJECTIONS)))
def test_odd_shapes_match_fp64(index, backend, device):
    # The interpreter multiplies bf16 wrongly.
    short = torch.bfloat16 if backend == "torch" or device.type == "cuda" else torch.float16
    for seed, (dtype, splits) in enumerate([(torch.float32, 1), (torch.float32, 2), (short, 1 + index % 2)], index):
        tiling = Tiling(16, 32 if index % 2 else 16, 32, splits, 3, fuses_norm=True)
        assert_matches_fp64(draw(seed, *PROJECTIONS[index], device, dtype), tiling=tiling, backend=backend)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 24, 64, 200])
@pytest.mark.parametrize(("widths", "inputs"), [((896, 128, 128), 896), ((4864, 4864), 896), ((896,), 4864)])
def test_real_shapes_match_fp64_and_repeat(widths, inputs, rows):
    def normal(*shape):
        return (torch.randn(shape, device="cuda") * shape[-1] ** -0.5).bfloat16()

    outputs, groups = sum(widths), tuple(range(len(widths)))
    operands = {"x": normal(rows, inputs), "weight": normal(outputs, inputs), "bias": None, "gated": len(widths) == 2}
    operands["norm"] = InputNorm(normal(rows, inputs), normal(inputs), 1e-6, zero_centered=True)
    operands["lora"] = LowRank(normal(16 * len(widths), inputs), normal(outputs, 16), 1.0, widths, groups)
    assert_matches_fp64(operands)
    first = skinny_linear(**operands)[0]
    assert all(torch.equal(skinny_linear(**operands)[0], first) for _ in range(20))


def test_a_large_residual_does_not_overflow_fp16(device):
    x, gain = torch.full((1, 16), 3e4, device=device).half(), torch.full((16,), 8.0, device=device).half()
    weight = torch.eye(16, device=device).half()
    output, _ = skinny_linear(x, weight, norm=InputNorm(x, gain, 1e-6), backend="triton")
    assert torch.equal(output[0], gain)


def test_narrow_outputs_fill_an_h100():
    shapes = [(1152, 896), (896, 896), (896, 4864), (2048, 2048), (2048, 6144), (4096, 14336)]
    for rows, shape in itertools.product([1, 16, 32, 64, 128, 256], shapes):
        x, weight = (torch.empty(size, device="meta", dtype=torch.bfloat16) for size in ((rows, shape[1]), shape))
        with record_launches() as launches:
            skinny_linear(x, weight, backend="triton")
        # The narrowest weight has only 14 tiles of 7 slices at 64 rows.
        assert torch.Size(launches[0].grid).numel() >= (98 if shape[1] == 896 else 128), (rows, shape)
        assert all(launch.kwargs["launch_pdl"] for launch in launches)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(257, 4)}, "up to 256 rows"),
        ({"x": torch.ones(2, 5)}, "The weight must be"),
        ({"x": torch.ones(2, 4, requires_grad=True)}, "no gradient"),
        ({"bias": torch.ones(6).half()}, "The bias must be"),
        ({"norm": InputNorm(torch.ones(1, 4), torch.ones(4), 0.1)}, "The residual must be"),
        ({"weight": torch.ones(5, 4), "gated": True}, "even number"),
        ({"lora": LowRank(torch.ones(2, 4), torch.ones(6, 2), 1.0, (3, 2), (0, 0))}, "add up to 6"),
        ({"lora": LowRank(torch.ones(2, 4), torch.ones(6, 2), 1.0, (3, 3), (0, 1))}, "lora_A has 2 rows"),
        ({"lora": LowRank(torch.ones(2, 4), torch.ones(6, 2), 1.0, (6,), (0,)), "gated": True}, "two halves"),
    ],
)
def test_bad_operands_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        skinny_linear(**{"x": torch.ones(2, 4), "weight": torch.ones(6, 4)} | change)
