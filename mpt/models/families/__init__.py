"""The supported architectures, by the `model_type` of their Hugging Face config."""

from mpt.models.families.gpt2 import GPT2
from mpt.models.families.llama import LLAMA

FAMILIES = {"gpt2": GPT2, "llama": LLAMA}
