"""The supported architectures, by the `model_type` of their Hugging Face config."""

from mpt.models.families.bloom import BLOOM
from mpt.models.families.glm4_moe import GLM4_MOE
from mpt.models.families.gpt2 import GPT2
from mpt.models.families.gpt_oss import GPT_OSS
from mpt.models.families.llama import LLAMA
from mpt.models.families.llama_variants import MISTRAL, QWEN2, QWEN3
from mpt.models.families.mixtral import MIXTRAL
from mpt.models.families.opt import OPT
from mpt.models.families.qwen3_moe import QWEN3_MOE

FAMILIES = {
    "bloom": BLOOM,
    "glm4_moe": GLM4_MOE,
    "gpt2": GPT2,
    "gpt_oss": GPT_OSS,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "mixtral": MIXTRAL,
    "opt": OPT,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3_moe": QWEN3_MOE,
}
