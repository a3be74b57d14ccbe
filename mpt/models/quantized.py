"""Reads MXFP4 and block-FP8 checkpoints as plain fp32 tensors. A slice reads only the blocks that it touches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from mpt.errors import UsageError, require
from mpt.models.files import TensorFiles, Tensors
from mpt_kernels.operands import ceil_div

MXFP4_BLOCK = 32
E8M0_BIAS = 127
# An FP4 number is a sign bit and the index of one of these magnitudes.
FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


@dataclass(frozen=True)
class QuantizedTensor:
    """It can be sliced like a tensor, in steps of 1."""

    name: str
    shape: tuple[int, ...]
    values: str
    scales: str
    """This and `values` are names in the files."""
    dequantize: Callable[[Any, Any, list[range]], Tensor]
    """From the lazy values, the lazy scales and a range in each dimension, to that part of the tensor."""


class Quantization(Protocol):
    def tensors(self, files: TensorFiles) -> Iterator[QuantizedTensor]:
        """Finds the quantized tensors by their names, and checks their shapes and types."""


def read_quantization(path: str, fields: dict[str, Any]) -> Quantization | None:
    """`fields` are those of config.json."""
    settings = fields.get("quantization_config")
    if not settings:
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method == "mxfp4":
        return MXFP4()
    advice = "mpt reads mxfp4, and fp8 with a weight_block_size and dynamic activations. Use unquantized weights."
    if method != "fp8":
        raise UsageError(f"{path} has a quantization_config with quant_method={method}. {advice}")
    block = settings.get("weight_block_size", [128, 128])
    is_block = isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block)
    require(is_block, f"{path} has a quantization_config with weight_block_size={block}. {advice}")
    scheme = settings.get("activation_scheme", "dynamic")
    require(scheme == "dynamic", f"{path} has a quantization_config with activation_scheme={scheme}. {advice}")
    return BlockFP8(*block)


class MXFP4:
    """gpt-oss's experts. `NAME_blocks` is `[experts, out, in / 32, 16]`, two values to a byte, and `NAME_scales` has
    an exponent for each block. The tensor `NAME` is `[experts, in, out]`.
    """

    def tensors(self, files: TensorFiles) -> Iterator[QuantizedTensor]:
        for blocks, shape in files.shapes.items():
            if not blocks.endswith("_blocks"):
                continue
            name = blocks.removesuffix("_blocks")
            scales = f"{name}_scales"
            is_packed = shape[3:] == (MXFP4_BLOCK // 2,)
            require(is_packed, f"{files.path}: {blocks} has shape {list(shape)}, not [experts, out, in / 32, 16].")
            files.require_shape(scales, shape[:3])
            for each in (blocks, scales):
                require(files.dtype(each) == torch.uint8, f"{files.path}: {each} is not stored as bytes.")
            experts, outputs, block_count, _ = shape
            yield QuantizedTensor(name, (experts, block_count * MXFP4_BLOCK, outputs), blocks, scales, self._read)

    @staticmethod
    def _read(blocks: Any, scales: Any, index: list[range]) -> Tensor:
        experts, inputs, outputs = index
        covering = _as_slice(experts), _as_slice(outputs), _covering_blocks(inputs, MXFP4_BLOCK)
        numbers = torch.tensor([*FP4_MAGNITUDES, *(-magnitude for magnitude in FP4_MAGNITUDES)])
        byte = torch.arange(256)
        # The low half of a byte comes first.
        pairs = torch.stack((numbers[byte % 16], numbers[byte // 16]), 1)
        values = F.embedding(blocks[covering].int(), pairs).flatten(3)
        values *= torch.exp2(scales[covering].float() - E8M0_BIAS)[..., None]
        skipped = inputs.start % MXFP4_BLOCK
        return values.flatten(2)[..., skipped : skipped + len(inputs)].mT


@dataclass(frozen=True)
class BlockFP8:
    """`NAME` is a matrix or a stack of them. `NAME_scale_inv` has a factor for each block, and the last may be cut."""

    block_rows: int
    block_columns: int

    def tensors(self, files: TensorFiles) -> Iterator[QuantizedTensor]:
        for scales in files.shapes:
            if not scales.endswith("_scale_inv"):
                continue
            name = scales.removesuffix("_scale_inv")
            is_matrix = len(files.shapes.get(name, ())) >= 2 and files.dtype(name) in FP8_TYPES
            require(is_matrix, f"{files.path} has {scales}, but no FP8 matrix {name}.")
            *stack, rows, columns = files.shapes[name]
            grid = ceil_div(rows, self.block_rows), ceil_div(columns, self.block_columns)
            files.require_shape(scales, (*stack, *grid))
            require(
                scales not in files.non_floats, f"{files.path}: {scales} is not stored as floats of 16 bits or more."
            )
            yield QuantizedTensor(name, files.shapes[name], name, scales, self._read)

    def _read(self, values: Any, scales: Any, index: list[range]) -> Tensor:
        *stack, rows, columns = index
        row_blocks = _covering_blocks(rows, self.block_rows)
        column_blocks = _covering_blocks(columns, self.block_columns)
        factors = scales[*map(_as_slice, stack), row_blocks, column_blocks].float()
        factors = factors.index_select(-1, _block_of_each(columns, self.block_columns))
        factors = factors.index_select(-2, _block_of_each(rows, self.block_rows))
        return factors.mul_(values[tuple(map(_as_slice, index))].float())


class DequantizedFiles(Tensors):
    """The tensors that the same checkpoint would have if it were not quantized."""

    def __init__(self, files: TensorFiles, quantization: Quantization) -> None:
        super().__init__(files.path)
        self._files = files
        self._quantized = {tensor.name: tensor for tensor in quantization.tensors(files)}
        consumed = {name for tensor in self._quantized.values() for name in (tensor.values, tensor.scales)}
        self.shapes = {name: shape for name, shape in files.shapes.items() if name not in consumed}
        self.shapes |= {name: tensor.shape for name, tensor in self._quantized.items()}
        self.non_floats = files.non_floats - consumed

    def is_quantized(self, name: str) -> bool:
        return name in self._quantized

    def open(self, name: str) -> Any:
        tensor = self._quantized.get(name)
        if tensor is None:
            return self._files.open(name)
        return _LazyDequantized(tensor, self._files.open(tensor.values), self._files.open(tensor.scales))


@dataclass(frozen=True)
class _LazyDequantized:
    tensor: QuantizedTensor
    values: Any
    scales: Any

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Tensor:
        ranges = [range(size) for size in self.tensor.shape]
        for dimension, part in enumerate(index if isinstance(index, tuple) else (index,)):
            ranges[dimension] = ranges[dimension][part]
        return self.tensor.dequantize(self.values, self.scales, ranges)


def _as_slice(span: range) -> slice:
    return slice(span.start, span.stop)


def _covering_blocks(span: range, block: int) -> slice:
    return slice(span.start // block, ceil_div(span.stop, block))


def _block_of_each(span: range, block: int) -> Tensor:
    """For each position of the span, its block among the covering ones."""
    return torch.arange(span.start, span.stop) // block - span.start // block
