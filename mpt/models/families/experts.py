"""What the families with experts share: their specs, and the ways in which checkpoints store the experts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mpt.errors import require
from mpt.models.families.stored import Shapes, Stored, StoredExpertFactors, StoredExperts

FUSED_PROJECTIONS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}
"""The parameters in which transformers holds all of a layer's experts, and the projections in each."""
MODULE = "mlp.experts"


@dataclass(frozen=True)
class ExpertNames:
    separate: tuple[str, str, str] | None = ("gate_proj", "up_proj", "down_proj")
    """The names of an expert's gate, up and down projections, if published checkpoints store each by itself."""
    interleaved: bool = False
    """Whether the fused matrices are `[experts, in, out]`, with alternating gate and up features."""
    published_module: str = "mlp"
    """What published checkpoints call the module that holds the router and the experts."""
    exports_fused: bool = False
    """Whether an export has the fused matrices, though some checkpoints store each expert by itself."""

    def published(self, name: str) -> str:
        return name.replace(".mlp.", f".{self.published_module}.")

    def stored_tensors(self, block: str, depth: int, experts: int, shapes: Shapes, fused: bool) -> Iterator[Stored]:
        """The tensors of one layer's experts. `block` is the start of the layer's names."""
        yield from self._factors(block + MODULE, depth, experts, shapes)
        for kind in ("weight", "bias"):
            if expert_tensors(depth, 1, ("down",), kind)[0] not in shapes:
                continue
            if fused or not self.separate:
                yield from self._fused(block + MODULE, depth, experts, kind)
                continue
            for theirs, ours in zip(self.separate, ("gate", "up", "down"), strict=True):
                for expert, member in enumerate(expert_tensors(depth, experts, (ours,), kind)):
                    yield Stored(f"{block}{MODULE}.{expert}.{theirs}.{kind}", (member,))

    def _factors(self, module: str, depth: int, experts: int, shapes: Shapes) -> Iterator[Stored]:
        """PEFT wraps the module once for each adapted parameter, so the first one's factors lie deepest."""
        for projections in reversed(FUSED_PROJECTIONS.values()):
            down_factors = expert_tensors(depth, experts, projections[:1], "lora_A")
            if down_factors[0] in shapes:
                up_factors = expert_tensors(depth, experts, projections, "lora_B")
                run = 1 if self.interleaved else None
                yield Stored(f"{module}.lora_A.weight", down_factors)
                yield StoredExpertFactors(f"{module}.lora_B.weight", up_factors, run=run, experts=experts)
                module += ".base_layer"

    def _fused(self, module: str, depth: int, experts: int, kind: str) -> Iterator[Stored]:
        is_matrix = kind == "weight"
        for theirs, projections in FUSED_PROJECTIONS.items():
            yield StoredExperts(
                f"{module}.{theirs}" if is_matrix else f"{module}.{theirs}_bias",
                expert_tensors(depth, experts, projections, kind),
                transposed=self.interleaved and is_matrix,
                run=1 if self.interleaved else None,
                experts=experts,
            )


def expert_tensors(depth: int, experts: int, projections: tuple[str, ...], kind: str) -> tuple[str, ...]:
    """mpt's names for one kind of tensor of these projections, expert by expert."""
    prefix = f"layers.{depth}.mlp.experts"
    return tuple(f"{prefix}.{expert}.{projection}.{kind}" for expert in range(experts) for projection in projections)


def require_swiglu(hf: Any) -> None:
    is_silu = hf.hidden_act in ("silu", "swish")
    require(is_silu, f"mpt does not support hidden_act={hf.hidden_act} in experts; it has silu.")
