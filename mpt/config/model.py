"""The keys that choose a model, and what of it trains."""

from dataclasses import dataclass

from mpt.errors import require, require_at_least

KERNELS = ("auto", "triton", "torch")
PRECISIONS = ("auto", "fp32", "bf16", "fp16")


@dataclass
class ModelConfig:
    path: str | None = None
    """A Hugging Face folder or hub id, a PEFT adapter, a checkpoint, or a run for its newest checkpoint."""
    random_init: bool = False
    """Reads only the config and the tokenizer there, and draws the weights from train.seed."""
    num_layers_unfrozen: int | None = None
    """Trains only this many top blocks and what follows them; null trains everything."""

    def __post_init__(self) -> None:
        require_at_least(1, "model", self, "num_layers_unfrozen")


@dataclass
class LoraConfig:
    rank: int = 0
    """Rank of the adapters; 0 trains the weights themselves."""
    alpha: float | None = None
    """An adapter's product is scaled by alpha / rank; null takes the rank."""
    targets: list[str] | None = None
    """Hugging Face's names of the projections to adapt, such as q_proj; null is all of a block's, experts included."""
    path: str | None = None
    """A PEFT adapter of model.path to start from. It brings its rank, alpha and targets."""

    def __post_init__(self) -> None:
        require_at_least(0, "lora", self, "rank")
        require_at_least(0, "lora", self, "alpha", inclusive=False)
        require(self.targets != [], "lora.targets is empty. Name a projection, or set it to null for all.")
        is_on = self.rank or self.path
        require(is_on or not (self.alpha or self.targets), "lora.alpha and lora.targets need lora.rank above 0.")
