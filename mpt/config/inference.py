"""The keys of `mpt generate` and `mpt serve`. What training also has goes by the same key here."""

import os
from dataclasses import dataclass, field
from typing import Any

from mpt.config.generation import EngineConfig, SamplingConfig, SamplingKeys, sampling_settings
from mpt.config.model import KERNELS, PRECISIONS
from mpt.config.parallel import ParallelConfig
from mpt.errors import require, require_at_least, require_choice


@dataclass
class ModelKeys:
    path: str | None = None
    """A Hugging Face folder or hub id, a PEFT adapter, a checkpoint, or a run for its newest checkpoint."""


@dataclass
class TemplateKeys:
    chat_template: str | None = None
    """A Jinja template, as a file or as text, that replaces the tokenizer's."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Arguments for the chat template."""


@dataclass
class PrecisionKeys:
    precision: str = "auto"
    """fp32, bf16, fp16, or auto: bf16 where the hardware has it."""


@dataclass
class SeedKeys(PrecisionKeys):
    seed: int | None = None
    """Makes the sample repeatable; null draws a new one each time."""


@dataclass
class ContinuationKeys(SamplingKeys):
    max_new_tokens: int | None = None
    """The longest continuation; null is 256, or what the model's context leaves."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # Making one checks the values. The default length is known only once the model is loaded.
        SamplingConfig(**{"max_new_tokens": 1, **sampling_settings(self)})


@dataclass
class ServerConfig:
    host: str = "127.0.0.1"
    """The address to listen on. Whoever can reach it can generate."""
    port: int = 8000
    """0 picks a free one."""
    weights_dir: str | None = None
    """The folder under which /mpt/reload may read. Reloading also needs the variable MPT_SERVER_TOKEN."""
    max_sequences: int = 16384
    """Sequences that may be running or waiting. A request that would exceed this gets a 429."""
    timeout: float = 60
    """Seconds that a client may take to send its request, or may pause in reading the answer."""

    def __post_init__(self) -> None:
        require(0 <= self.port < 2**16, f"server.port must be from 0 to 65535, not {self.port}.")
        require_at_least(1, "server", self, "max_sequences")
        require_at_least(0, "server", self, "timeout", inclusive=False)
        require(self.weights_dir is None or not os.path.isfile(self.weights_dir), "server.weights_dir is a file.")


@dataclass
class InferenceConfig:
    kernels: str = "auto"
    """auto, triton or torch."""
    model: ModelKeys = field(default_factory=ModelKeys)
    data: TemplateKeys = field(default_factory=TemplateKeys)
    train: PrecisionKeys = field(default_factory=PrecisionKeys)
    rollout: EngineConfig = field(default_factory=EngineConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)

    def __post_init__(self) -> None:
        require(self.model.path, "Set model.path to a hub id or a folder.")
        require_choice("kernels", self.kernels, KERNELS)
        require_choice("train.precision", self.train.precision, PRECISIONS)
        require(
            self.parallel.ep == 1,
            "parallel.ep splits experts over replicas, and this command runs only one. parallel.tp splits them too.",
        )
        require(
            self.parallel.cp == 1,
            "parallel.cp splits the passes of training, and this command only generates. Use parallel.tp instead.",
        )


@dataclass
class ServeConfig(InferenceConfig):
    server: ServerConfig = field(default_factory=ServerConfig)


@dataclass
class GenerateConfig(InferenceConfig):
    train: SeedKeys = field(default_factory=SeedKeys)
    rollout: ContinuationKeys = field(default_factory=ContinuationKeys)
    prompt: str | None = None
    """The text to continue or, in a chat, the user's message."""
    chat: bool = False
    """Sends the prompt through the chat template."""
    system: str | None = None
    """A system message before the prompt. It implies chat=true."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.prompt is not None, 'Set the text to continue, as in prompt="Once upon a time".')
