"""What to sample, and the engine's limits."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from mpt.errors import require

TOKEN_VARIABLE = "MPT_SERVER_TOKEN"
# The trainer sends the token in this header, since a proxy's password in a server's URL takes up `Authorization`.
TOKEN_HEADER = "MPT-Token"
# With the token that is drawn anyway, a draft then spans no more of the cache than a burst of decode steps.
MAX_DRAFT_TOKENS = 15


@dataclass(frozen=True)
class SamplingConfig:
    """Temperature 0 is greedy. A `top_k` of 0 or less and a `top_p` of 1 are off."""

    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    n_samples_per_prompt: int = 1
    stop: Sequence[str] = ()
    """A completion ends with the token that completes one of these strings."""
    stop_ids: Sequence[int] = ()
    ignore_eos: bool = False
    min_p: float = 0.0
    """Drops the tokens whose probability is below this share of the likeliest token's."""
    presence_penalty: float = 0.0
    """Is subtracted from the logit of each token that the output already has."""
    frequency_penalty: float = 0.0
    """Is subtracted from a token's logit once for each time that the output already has it."""
    repetition_penalty: float = 1.0
    """Divides the positive logits, and multiplies the negative ones, of the tokens in the prompt and the output."""

    def __post_init__(self) -> None:
        require(self.max_new_tokens >= 1, f"max_new_tokens must be at least 1, not {self.max_new_tokens}.")
        # Beyond these bounds, scaled logits overflow in fp32.
        require(
            self.temperature == 0 or 1e-6 <= self.temperature <= 1e6,
            f"temperature must be 0 or from 1e-6 to 1e6, not {self.temperature}.",
        )
        require(0 < self.top_p <= 1, f"top_p must be above 0 and at most 1, not {self.top_p}.")
        require(
            self.n_samples_per_prompt >= 1, f"samples_per_prompt must be at least 1, not {self.n_samples_per_prompt}."
        )
        require(not isinstance(self.stop, str) and all(self.stop), "stop must be a list of strings that are not empty.")
        require(0 <= self.min_p <= 1, f"min_p must be from 0 to 1, not {self.min_p}.")
        for name in ("presence_penalty", "frequency_penalty"):
            value = getattr(self, name)
            require(-2 <= value <= 2, f"{name} must be from -2 to 2, not {value}.")
        require(
            1e-3 <= self.repetition_penalty <= 1e3,
            f"repetition_penalty must be from 0.001 to 1000, not {self.repetition_penalty}.",
        )

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


@dataclass
class EngineConfig:
    cache_gib: float | None = None
    """Limit of each rank's KV cache and recurrent states. By default, 80% of the GPU's free memory, or 4 on a CPU."""
    max_batch: int = 512
    """Sequences that one replica decodes at a time."""
    prefill_tokens: int = 8192
    """Prompt tokens in one forward pass; a longer prompt is read in chunks."""
    cuda_graphs: bool = True
    """Replays each decode step as one CUDA graph, with the Triton kernels on a GPU."""
    prefix_cache: bool = True
    """Reuses cached tokens across turns and prompts. Without it, only running samples of one prompt share theirs."""
    speculation: int | str = "auto"
    """Guesses tokens ahead, which changes no sample: auto where it pays, off, or a fixed number of draft tokens."""

    def __post_init__(self) -> None:
        for name in ("cache_gib", "max_batch", "prefill_tokens"):
            value = getattr(self, name)
            require(value is None or value > 0, f"{name} must be above 0, not {value}.")
        # YAML reads a bare off as false.
        if self.speculation in ("False", 0):
            self.speculation = "off"
        require(
            self.speculation in ("auto", "off", *range(1, MAX_DRAFT_TOKENS + 1)) and self.speculation is not True,
            f"speculation must be auto, off or a number of tokens up to {MAX_DRAFT_TOKENS}, not {self.speculation}.",
        )

    @property
    def fixed_draft_tokens(self) -> int:
        return self.speculation if isinstance(self.speculation, int) else 0


@dataclass
class SamplingKeys(EngineConfig):
    """The keys under `rollout` that every command that samples has."""

    temperature: float = SamplingConfig.temperature
    """0 is greedy."""
    top_p: float = SamplingConfig.top_p
    """Samples from the likeliest tokens that hold this much probability. Log-probs are not affected."""
    top_k: int = SamplingConfig.top_k
    """Samples from this many likeliest tokens; 0 or less is off. Log-probs are not affected."""
    stop: list[str] = field(default_factory=list)
    """A completion ends with the token that completes one of these strings."""
    ignore_eos: bool = SamplingConfig.ignore_eos
    """Keeps sampling after EOS."""


def sampling_settings(section: object) -> dict[str, Any]:
    """The keys of a config section that are fields of `SamplingConfig`. Those that are null are left out."""
    values = {each.name: getattr(section, each.name, None) for each in fields(SamplingConfig)}
    return {name: value for name, value in values.items() if value is not None}
