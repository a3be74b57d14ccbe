"""The models, data and user functions that random runs choose from. Each file is written once."""

import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from mpt.algorithms import ppo_loss
from tests.supervised.runs import CHAT_PAIRS, COMPLETIONS, PAIRS, TEXTS, make_tokens, write_rows
from tests.tiny import MOE_ARCHITECTURES, PROMPTS, WIDE_VOCAB, save_model

CHATS = [
    {"messages": row["prompt"] + row["chosen"] + [{"role": "user", "content": "and?"}] + row["rejected"]}
    for row in CHAT_PAIRS
]
ROWS = {
    "prompts": [{"prompt": prompt} for prompt in PROMPTS],
    "completions": COMPLETIONS,
    "texts": [{"text": text} for text in TEXTS[1:9]],
    "chats": CHATS,
    "pairs": PAIRS,
    "chat_pairs": CHAT_PAIRS,
}


@dataclass(frozen=True)
class Inputs:
    folder: Path

    def model(self, family, seed=0, labels=0, **fields):
        path = self.folder / f"{family}_{seed}_{labels}_{zlib.crc32(str(fields).encode())}"
        return str(path) if path.exists() else save_model(path, family, seed, labels, WIDE_VOCAB, **fields)

    def adapter(self, model):
        """A PEFT adapter of `model` whose product is not zero."""
        import peft

        path = Path(f"{model}_adapter")
        if not path.exists():
            base = transformers.AutoModelForCausalLM.from_pretrained(model)
            options = {"init_lora_weights": False, "fan_in_fan_out": base.config.model_type == "gpt2"}
            if base.config.model_type in MOE_ARCHITECTURES:
                # PEFT has no default targets for most of these.
                options |= {"target_modules": ["v_proj"], "target_parameters": ["mlp.experts.down_proj"]}
            with torch.random.fork_rng():
                torch.manual_seed(0)
                peft.get_peft_model(base, peft.LoraConfig(r=3, lora_alpha=2, **options)).save_pretrained(path)
        return str(path)

    def rows(self, name):
        return write_rows(self.folder / f"{name}.jsonl", ROWS[name])

    def tokens(self, model, part):
        path = Path(f"{model}_tokens_{part}")
        return str(path) if path.exists() else make_tokens(path, model, TEXTS[part:])


def checksum(completion_ids, **_):
    """A reward that every token changes."""
    return [sum(ids) % 17 / 8 for ids in completion_ids]


def parity(completion_ids, **_):
    """A reward that often ties, and that leaves some samples out."""
    return [None if sum(ids) % 7 == 0 else float(sum(ids) % 2) for ids in completion_ids]


def whole_sample_loss(batch):
    return ppo_loss(batch, mean_of_samples=True)


async def tool_episode(episode):
    await episode.generate(max_new_tokens=2)
    episode.append(" 42.")
    await episode.generate()


async def chat_episode(episode):
    await episode.generate(max_new_tokens=2)
    episode.append_messages([{"role": "user", "content": "so"}])
    await episode.generate()
