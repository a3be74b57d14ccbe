"""The supported architectures, by the `model_type` of their Hugging Face config."""

from mpt.models.families.bloom import BLOOM
from mpt.models.families.gemma3 import GEMMA3, GEMMA3_TEXT
from mpt.models.families.glm4_moe import GLM4_MOE
from mpt.models.families.gpt2 import GPT2
from mpt.models.families.gpt_oss import GPT_OSS
from mpt.models.families.llama import LLAMA
from mpt.models.families.llama_variants import MISTRAL, QWEN2, QWEN3
from mpt.models.families.mixtral import MIXTRAL
from mpt.models.families.olmo3 import OLMO3
from mpt.models.families.opt import OPT
from mpt.models.families.phi3 import PHI3
from mpt.models.families.qwen3_5 import QWEN3_5, QWEN3_5_MOE, QWEN3_5_MOE_TEXT, QWEN3_5_TEXT
from mpt.models.families.qwen3_moe import QWEN3_MOE
from mpt.models.families.smollm3 import SMOLLM3

FAMILIES = {
    "bloom": BLOOM,
    "gemma3": GEMMA3,
    "gemma3_text": GEMMA3_TEXT,
    "glm4_moe": GLM4_MOE,
    "gpt2": GPT2,
    "gpt_oss": GPT_OSS,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "mixtral": MIXTRAL,
    "olmo3": OLMO3,
    "opt": OPT,
    "phi3": PHI3,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": QWEN3_5_MOE,
    "qwen3_5_moe_text": QWEN3_5_MOE_TEXT,
    "qwen3_5_text": QWEN3_5_TEXT,
    "qwen3_moe": QWEN3_MOE,
    "smollm3": SMOLLM3,
}
