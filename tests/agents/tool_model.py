"""A tiny model that transformers teaches to think, call the tool `add` and answer, in Qwen3's published template."""

import random

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils import get_json_schema

from tests.data.templates import TAGS, source_of

QUESTIONS = ["Count.", "Go on, count.", "What now?"]


def add(a: int) -> int:
    """Adds one.

    Args:
        a: A number.
    """
    return a + 1


def random_chat(rng):
    chat = [{"role": "user", "content": rng.choice(QUESTIONS)}]
    for _ in range(rng.choice([1, 1, 2])):
        call = {"function": {"name": "add", "arguments": {"a": rng.randrange(1, 4)}}}
        chat.append({"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [call]})
        chat.append({"role": "tool", "content": str(rng.randrange(2, 5))})
    return [*chat, {"role": "assistant", "content": f"It is {rng.randrange(2, 5)}.", "reasoning_content": "so"}]


def make_tokenizer(rng):
    """Its merges are learnt from the chats, which keeps those short."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    options = {"eos_token": "<|im_end|>", "chat_template": source_of("qwen3")}
    untrained = PreTrainedTokenizerFast(tokenizer_object=backend, **options)
    texts = [untrained.apply_chat_template(random_chat(rng), [add], tokenize=False) for _ in range(8)]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(texts, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **options)
    tokenizer.add_tokens([AddedToken("<|im_start|>", special=True)], special_tokens=True)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    return tokenizer


def save_tool_model(folder):
    rng = random.Random(0)
    tokenizer = make_tokenizer(rng)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    limits = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": 1024}
    # A short window makes it answer alike whatever an agent has put in the system prompt.
    config = AutoConfig.for_model("mistral", num_hidden_layers=2, sliding_window=12, **sizes, **limits)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
    text = "".join(tokenizer.apply_chat_template(random_chat(rng), tokenize=False) for _ in range(60))
    ids = torch.tensor(tokenizer.encode(text))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, betas=(0.9, 0.95))
    for _ in range(120):
        batch = torch.stack([ids[start : start + 64] for start in rng.sample(range(len(ids) - 64), 6)])
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


ADD_SCHEMA = get_json_schema(add)
