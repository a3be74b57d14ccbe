"""The fused LoRA linear, against each projection's own factors in fp64."""

import pytest
import torch

from mpt.config.parallel import OptimConfig
from mpt.parallel.layers import ColumnParallelLinear, Projection
from mpt.parallel.layout import Layout
from mpt.parallel.optimizer import ShardedAdam

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ROWS = {"q": slice(0, 24), "k": slice(24, 32), "v": slice(32, 40)}
RANK, SCALE = 4, 0.75


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("groups", [[("q", "k", "v")], [("q",), ("k",), ("v",)], [("q",), ("v",)], [("k",)]])
def test_results_and_gradients(groups, dtype, tolerance, device):
    torch.manual_seed(0)
    layout = Layout(torch.device(device))
    projections = {name: Projection(rows.stop - rows.start) for name, rows in ROWS.items()}
    layer = ColumnParallelLinear(16, projections, layout, dtype=dtype).requires_grad_(False)
    layer.add_factors(RANK, SCALE, groups)
    for parameter in layer.parameters():
        parameter.data.normal_()
    ShardedAdam(layer, layout, OptimConfig())
    x = torch.randn(9, 16, dtype=dtype, device=device, requires_grad=True)
    grad = torch.randn(9, 40, dtype=dtype, device=device)
    # Gradients add up over micro-batches, of which one may be empty.
    for rows in (slice(0, 5), slice(5, 5), slice(5, 9)):
        layer(x[rows]).backward(grad[rows])
    output = layer(x)
    assert "AdaptedLinear" in output.grad_fn.name()

    exact_x, down, up = (each.detach().double().requires_grad_() for each in (x, layer.lora_A, layer.lora_B))
    expected = exact_x @ layer.weight.double().T + layer.bias.double()
    for group, own_down in zip(groups, down.split(RANK), strict=True):
        for name in group:
            expected[:, ROWS[name]] += SCALE * exact_x @ own_down.T @ up[ROWS[name]].T
    expected.backward(grad.double())
    pairs = (output, expected), (x.grad, exact_x.grad), (layer.lora_A.grad, down.grad), (layer.lora_B.grad, up.grad)
    for actual, exact in pairs:
        assert (actual - exact).norm() <= tolerance * exact.norm()
    with torch.no_grad():
        assert torch.equal(layer(x), output)
