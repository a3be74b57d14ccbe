"""Loads the real Python code of apex and transformer-engine on a CPU, with torch in place of their compiled extensions.

Each loader changes its process for good, and megatron-core would find the libraries. So call them under `run_ranks`.
The replacements take the arguments of the C++ bindings, and refuse what those refuse on a Hopper GPU.
"""

import enum
import importlib
import importlib.util
import os
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo
from torch.overrides import TorchFunctionMode

from mpt.interop import fp8
from mpt.parallel import apex_adam

ENGINE_PACKAGES = ("transformer-engine==2.20.2",)
UNUSED_IMPORTS = ("onnx", "onnxscript", "einops")
"""transformer-engine imports these for ONNX export and for its attention."""
DType = enum.IntEnum(
    "DType",
    {"kByte": 0, "kInt32": 2, "kFloat32": 4, "kFloat16": 5, "kBFloat16": 6}
    | {"kFloat8E4M3": 7, "kFloat8E5M2": 8, "kFloat4E2M1": 10},
)
AttentionBackend = enum.IntEnum("AttentionBackend", ["NVTE_No_Backend", "NVTE_F16_arbitrary_seqlen", "NVTE_FP8"])
TORCH_DTYPES = {4: torch.float32, 5: torch.float16, 6: torch.bfloat16, 7: torch.float8_e4m3fn, 8: torch.float8_e5m2}


class CudaIsTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)


def load_apex(source):
    """`source` is a checkout of NVIDIA/apex."""
    sys.modules["amp_C"] = mock.Mock(multi_tensor_adam=_multi_tensor_adam)
    sys.path.insert(0, str(source))
    CudaIsTheCpu().__enter__()
    apex_adam._is_gpu = lambda _: True


def _multi_tensor_adam(chunk, skip, tensors, lr, beta1, beta2, eps, step, is_adamw, corrects_bias, weight_decay):
    assert isinstance(step, int)
    for gradient, weight, first, second in zip(*tensors, strict=True):
        assert all(each.is_contiguous() and each.shape == weight.shape for each in (gradient, weight, first, second))
        gradient = gradient if is_adamw else gradient + weight_decay * weight
        first.lerp_(gradient, 1 - beta1)
        second.lerp_(gradient**2, 1 - beta2)
        corrections = (1 - beta1**step, 1 - beta2**step) if corrects_bias else (1, 1)
        update = first / corrections[0] / ((second / corrections[1]).sqrt() + eps)
        weight -= lr * (update + is_adamw * weight_decay * weight)


def load_engine(folder):
    """`folder` holds `ENGINE_PACKAGES`. Returns the replaced extension."""
    kernels = Fp8Kernels()
    names = ("quantize", "bgrad_quantize", "generic_gemm")
    extension = mock.MagicMock(DType=DType, **{name: getattr(kernels, name) for name in names})
    extension.NVTE_Fused_Attn_Backend = AttentionBackend
    sys.modules["transformer_engine_torch"] = extension
    sys.path.insert(0, str(folder))
    os.environ["NVTE_PROJECT_BUILDING"] = "1"  # It then opens no CUDA library.
    # The package's own start would look for the extension, so that waits until the loader is replaced.
    spec = importlib.util.find_spec("transformer_engine")
    package = sys.modules["transformer_engine"] = importlib.util.module_from_spec(spec)
    importlib.import_module("transformer_engine.common").load_framework_extension = lambda _: None
    torch.cuda.current_device = lambda: 0
    torch.Tensor.cuda = lambda tensor: tensor
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(major=9, minor=0)
    sys.modules.update({name: mock.MagicMock() for name in UNUSED_IMPORTS})
    spec.loader.exec_module(package)
    for name in UNUSED_IMPORTS:
        del sys.modules[name]
    te = importlib.import_module("transformer_engine.pytorch")
    for name in ("__init__", "prepare_forward"):
        setattr(te.Linear, name, _as_if_on_cuda(getattr(te.Linear, name)))
    fp8._is_gpu = lambda _: True
    return kernels


def _as_if_on_cuda(method):
    def wrapped(*args, **kwargs):
        is_available = mock.patch.object(torch.cuda, "is_available", lambda: True)
        with is_available, mock.patch.object(torch.Tensor, "is_cuda", True), CudaIsTheCpu():
            return method(*args, **kwargs)

    return wrapped


class Fp8Kernels:
    def __init__(self):
        self.rounds = True
        """Without rounding, FP8 passes must equal plain ones closely."""
        self.matmuls = 0

    def quantize(self, tensor, quantizer, output=None, noop=None):
        from transformer_engine.pytorch.tensor.storage.float8_tensor_storage import Float8TensorStorage

        assert type(quantizer).__name__ == "Float8CurrentScalingQuantizer"
        assert quantizer.internal and output is None and not quantizer.with_amax_reduction
        data, scale = tensor.detach().to(torch.float32, copy=True), torch.ones(1)
        if self.rounds:
            dtype, largest = TORCH_DTYPES[int(quantizer.dtype)], data.abs().max()
            scale = scale * torch.finfo(dtype).max / largest if largest else scale
            data = (data * scale).to(dtype)
        return Float8TensorStorage(
            data=data if quantizer.rowwise_usage else None,
            data_transpose=data.T.clone() if quantizer.columnwise_usage else None,
            fp8_scale_inv=1 / scale,
            fp8_dtype=quantizer.dtype,
            fake_dtype=tensor.dtype,
            quantizer=quantizer,
        )

    def bgrad_quantize(self, gradient, quantizer):
        return gradient.sum(0), self.quantize(gradient, quantizer)

    def generic_gemm(self, a, transposes_a, b, transposes_b, out, quantizer, dtype, bias, *others, **options):
        """In cuBLAS's column-major terms. Hopper reads both operands along the summed dimension."""
        _, gelu, _, is_backward, _, _, accumulates, _ = others
        assert not (gelu or quantizer or options["comm_overlap"] or (is_backward and bias is not None))
        left = (b._transpose if transposes_b else b._data).float() * b._scale_inv
        right = (a._data if transposes_a else a._transpose).float() * a._scale_inv
        assert left.shape[1] % 16 == 0 and left.numel() > 0
        self.matmuls += 1
        product = left @ right.T if bias is None else left @ right.T + bias
        if out is None:
            return product.to(TORCH_DTYPES[int(dtype)]), None, None, None
        assert (out.shape, out.dtype) == (product.shape, TORCH_DTYPES[int(dtype)])
        return out.add_(product) if accumulates else out.copy_(product), None, None, None
