import pytest
import torch

from mpt_kernels.packed import can_pack, inference_linear, pack, unpack


@pytest.mark.parametrize("rows", [(3,), (800,), (2, 400)], ids=str)
def test_packed_and_plain_weights_give_the_product_rounded_once(rows):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(shape).bfloat16() for shape in ((*rows, 72), (50, 72), (50,)))
    if not can_pack(weight):
        pytest.skip("this CPU has no bf16 matmul")
    for prepare in (unpack, pack, unpack):
        weight.neg_()
        prepare([weight])
        exact = x.double() @ weight.double().T + bias.double()
        torch.testing.assert_close(inference_linear(x, weight, bias).double(), exact, rtol=2**-8, atol=1e-5)
