"""The keys of `mpt export`."""

import re
from dataclasses import dataclass, field

from mpt.config.model import PRECISIONS
from mpt.errors import require, require_at_least, require_choice


@dataclass
class MegatronConfig:
    spec: str = "transformer_engine"
    """The layer spec whose names to write: transformer_engine or local."""
    vocab_multiple: int = 128
    """Zero rows pad the vocabulary to a multiple of this."""

    def __post_init__(self) -> None:
        require_choice("megatron.spec", self.spec, ("transformer_engine", "local"))
        require_at_least(1, "megatron", self, "vocab_multiple")


@dataclass
class HubConfig:
    repo: str | None = None
    """Also uploads the export to this repository of the Hugging Face hub, given as owner/name."""
    private: bool = True
    """Makes a new repository private, and refuses one that is public already."""

    def __post_init__(self) -> None:
        is_id = self.repo is None or re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.repo)
        require(is_id, f"hub.repo must have the form owner/name, not {self.repo}.")
        require(self.repo or self.private, "hub.private needs hub.repo.")


@dataclass
class ExportConfig:
    source: str | None = None
    """A run, a checkpoint, a PEFT adapter, a Hugging Face folder or hub id, or a folder of Megatron weights."""
    output: str | None = None
    """The folder to write: a new or empty one, or an earlier export. Files that you added or edited stay."""
    format: str = "hf"
    """hf, or megatron for the names and layout of megatron-core's GPTModel."""
    dtype: str = "auto"
    """fp32, bf16, fp16, or auto: the source's type, but fp32 if that would lose 10% of an mpt checkpoint's update."""
    role: str | None = None
    """Which of an mpt checkpoint's models, such as critic; null is the job's main one."""
    base: str | None = None
    """Where the model that an mpt checkpoint started from is, if it has moved and the export needs its tensors."""
    architecture: str | None = None
    """For Megatron weights: a folder or hub id with the model's Hugging Face config.json; null takes source."""
    tokenizer: str | None = None
    """For Megatron weights: a folder, hub id or sentencepiece file; null takes architecture."""
    megatron: MegatronConfig = field(default_factory=MegatronConfig)
    hub: HubConfig = field(default_factory=HubConfig)

    def __post_init__(self) -> None:
        require(self.source and self.output, "Set source to what is to be exported, and output to a new folder.")
        require_choice("format", self.format, ("hf", "megatron"))
        require_choice("dtype", self.dtype, PRECISIONS)
        require(self.format == "megatron" or self.megatron == MegatronConfig(), "megatron.* needs format=megatron.")
