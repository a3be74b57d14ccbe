"""The keys of `mpt generate` and `mpt serve`. What training also has goes by the same key here."""

import os
from dataclasses import dataclass, field, replace
from typing import Any

from mpt.config.data import DataConfig, source_names
from mpt.config.generation import EngineConfig, SamplingConfig, SamplingKeys, sampling_settings
from mpt.config.model import KERNELS, PRECISIONS
from mpt.config.parallel import ParallelConfig
from mpt.errors import require, require_at_least, require_choice, require_default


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
class InputKeys(TemplateKeys):
    input: Any = None
    """Prompts to complete, given like data.train. The completions go to output."""
    columns: dict[str, str] = field(default_factory=dict)
    """Renames columns, from mpt's name to the file's: data.columns.prompt=question."""
    as_chat: bool = False
    """The same as chat."""
    system: str | None = None
    """The same as system."""
    max_prompt_tokens: int | None = None
    """The longest prompt allowed. The room that the model's context leaves is always a limit too."""
    overlong: str = "error"
    """What happens to a row over the length limit: error, drop, cut_left or cut_right."""


@dataclass
class PrecisionKeys:
    precision: str = "auto"
    """fp32, bf16, fp16, or auto: bf16 where the hardware has it."""


@dataclass
class SeedKeys(PrecisionKeys):
    seed: int | None = None
    """Makes the sample repeatable; null draws a new one each time, or is 0 with data.input."""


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
            self.parallel.ep == 1 or self.has_replicas,
            "parallel.ep splits experts over replicas, and this command runs only one. parallel.tp splits them too.",
        )
        require(
            self.parallel.cp == 1,
            "parallel.cp splits the passes of training, and this command only generates. Use parallel.tp instead.",
        )

    @property
    def has_replicas(self) -> bool:
        """Whether the command can use several copies of the model."""
        return False


@dataclass
class ServeConfig(InferenceConfig):
    server: ServerConfig = field(default_factory=ServerConfig)


@dataclass
class GenerateConfig(InferenceConfig):
    data: InputKeys = field(default_factory=InputKeys)
    train: SeedKeys = field(default_factory=SeedKeys)
    rollout: ContinuationKeys = field(default_factory=ContinuationKeys)
    prompt: str | None = None
    """The text to continue or, in a chat, the user's message."""
    chat: bool = False
    """Sends the prompt through the chat template."""
    system: str | None = None
    """A system message before the prompt. It implies chat=true."""
    output: str | None = None
    """A new .jsonl file for the rows of data.input, each with its completion. The same command again resumes it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(None in (self.system, self.data.system), "Set system or data.system, not both.")
        data = self.data
        if data.input is None:
            advice = "or a file of prompts, as in data.input=FILE output=FILE.jsonl"
            require(self.prompt is not None, f'Set the text to continue, as in prompt="Once upon a time", {advice}.')
            require(self.output is None and not data.columns, "output and data.columns need data.input.")
            require_default("data", data, "max_prompt_tokens", "overlong", when="without data.input")
            return
        source_names(data.input, "data.input")
        require(self.prompt is None, "Set prompt or data.input, not both.")
        require(str(self.output).endswith(".jsonl"), "Set output to a new file whose name ends in .jsonl.")
        # Making them checks the values.
        self.prompt_keys()

    @property
    def has_replicas(self) -> bool:
        return self.data.input is not None

    @property
    def system_message(self) -> str | None:
        return self.data.system if self.system is None else self.system

    @property
    def makes_chats(self) -> bool:
        return self.chat or self.data.as_chat or self.system_message is not None

    def prompt_keys(self) -> DataConfig:
        """How the rows of `data.input` become prompts, which is as in training."""
        keys = {name: value for name, value in vars(self.data).items() if name != "input"}
        return replace(DataConfig(**keys), as_chat=self.makes_chats, system=self.system_message)
