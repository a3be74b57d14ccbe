"""The skinny matmul with all that it fuses, whole and in slices. One model is enough to keep it compiling."""

from mpt_kernels.skinny import InputNorm, LowRank, skinny_linear
from tools.compile_check import cases
from tools.compile_check.cases import ModelShape

MODELS = cases.MODELS[:1]
RANK = 16


def run(model: ModelShape) -> None:
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    for rows, widths in (8, (queries, keys, keys)), (64, (model.intermediate, model.intermediate)):
        x, outputs = model.empty(rows, model.hidden), sum(widths)
        factors = model.empty(len(widths) * RANK, model.hidden), model.empty(outputs, RANK)
        skinny_linear(
            x,
            model.empty(outputs, model.hidden),
            model.empty(outputs),
            norm=InputNorm(x, model.empty(model.hidden), 1e-6),
            lora=LowRank(*factors, 2.0, widths, tuple(range(len(widths)))),
            gated=len(widths) == 2,
            backend="triton",
        )
