"""How a skinny matmul is cut into programs."""

from typing import NamedTuple

from mpt_kernels.operands import ceil_div, power_of_two

# A measurement at one of these row counts stands for all counts above the one before it.
ROW_BUCKETS = (1, 16, 32, 64, 128, 256)
MAX_ROWS = ROW_BUCKETS[-1]
# Every program multiplies its input by LoRA's first factor itself, which at a higher rank outweighs its own columns.
MAX_RANK = 64
# An H100 has 132 SMs. Many widths give 128 tiles, and the last four SMs are not worth a second launch.
ENOUGH_PROGRAMS = 128
# The consumer cards allow 99 KB, and the compiler needs some of it to change layouts.
PIPELINE_BYTES = 80 << 10
# The tensor cores take no smaller side.
MIN_BLOCK = 16


class Problem(NamedTuple):
    """All that the choice of a tiling depends on."""

    rows: int
    outputs: int
    """The number of the weight's rows, which with a gate is twice the result's width."""
    inputs: int
    has_norm: bool = False
    gated: bool = False
    rank: int = 0

    @property
    def is_skinny(self) -> bool:
        return self.rows <= MAX_ROWS and self.rank <= MAX_RANK

    @property
    def bucket(self) -> "Problem":
        return self._replace(rows=next(rows for rows in ROW_BUCKETS if rows >= self.rows))

    @property
    def low_columns(self) -> int:
        """The width of a program's product with LoRA's first factor. The gate and the up projection each have half."""
        if not self.rank:
            return 0
        # Unless this tile is wider than high, Triton spreads the warps over the rows, of which 16 occupy only one.
        least = 2 * MIN_BLOCK if self.rows <= MIN_BLOCK else MIN_BLOCK
        return max(least, power_of_two(self.rank) * (2 if self.gated else 1))


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    splits: int
    """At most this many programs share each tile's inputs. With more than one, a second launch adds their sums."""
    stages: int
    fuses_norm: bool
    """Every program repeats a fused norm's arithmetic, so with many rows a launch of its own may cost less."""


def default_tiling(problem: Problem, itemsize: int) -> Tiling:
    """A choice by rule, for a problem that has not been measured."""
    block_m = min(max(power_of_two(problem.rows), MIN_BLOCK), 64)
    is_wide = _count_tiles(problem, block_m, 64) >= ENOUGH_PROGRAMS
    block_n = 64 if is_wide or block_m == 64 else 32
    return fit_tiling(problem, itemsize, block_m, block_n, ENOUGH_PROGRAMS, fuses_norm=problem.rows <= 64)


def fit_tiling(problem: Problem, itemsize: int, block_m: int, block_n: int, programs: int, fuses_norm: bool) -> Tiling:
    """Splits the inputs until there are `programs` programs, and takes the longest steps that fit on an SM."""
    fuses_norm = fuses_norm and problem.has_norm
    # Shorter slices would not fill the pipeline.
    most_splits = max(problem.inputs // 128, 1)
    splits = min(ceil_div(programs, _count_tiles(problem, block_m, block_n)), most_splits)
    slice_length = ceil_div(problem.inputs, splits)

    input_rows = 2 * block_m if fuses_norm else block_m
    bytes_per_input = itemsize * (input_rows + block_n + problem.low_columns)
    block_k = 128
    while block_k > 32 and (3 * block_k * bytes_per_input > PIPELINE_BYTES or 3 * block_k > slice_length):
        block_k //= 2
    stages = min(max(PIPELINE_BYTES // (block_k * bytes_per_input), 2), 5)
    return Tiling(block_m, block_n, block_k, splits, stages, fuses_norm)


def _count_tiles(problem: Problem, block_m: int, block_n: int) -> int:
    return ceil_div(problem.rows, block_m) * ceil_div(problem.outputs, block_n)
