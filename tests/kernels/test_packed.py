import pytest
import torch

from mpt_kernels.packed import can_pack, inference_linear, pack, reading


@pytest.mark.parametrize("rows", [(3,), (800,), (2, 400)], ids=str)
def test_packed_and_plain_weights_give_the_product_rounded_once(rows):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(shape).bfloat16() for shape in ((*rows, 72), (50, 72), (50,)))
    if not can_pack(weight):
        pytest.skip("this CPU has no bf16 matmul")
    for is_packed in (False, True, False):
        weight.neg_()
        exact = x.double() @ weight.double().T + bias.double()
        with reading({weight: pack(weight)} if is_packed else {}):
            product = inference_linear(x, weight, bias.repeat_interleave(2)[::2])
        torch.testing.assert_close(product.double(), exact, rtol=2**-8, atol=1e-5)
