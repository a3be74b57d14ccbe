"""Shortest paths in a random graph: a small model first imitates random walks, and PPO then teaches it to reach node a.

Run it as `python examples/random_walks.py OUTPUT [--architecture NAME] [key=value ...]`, where the keys are PPO's.
The task comes from the Decision Transformer paper, by way of trlx.
"""

import argparse
import os
import string
from pathlib import Path

import numpy as np
import tokenizers
import transformers
import yaml

import mpt

NODES, MAX_LENGTH = string.ascii_lowercase[:21], 10
SIZES = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 16}
# For each of transformers' model types, the fields that its config needs besides those sizes.
ARCHITECTURES = {
    "gpt2": {},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "intermediate_size": 128,
        **dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), 16),
        **dict.fromkeys(("num_key_value_heads", "linear_num_key_heads", "linear_num_value_heads"), 4),
    },
}


def make_graph(rng):
    """Each node's successors, and the nodes on its shortest path to the goal, in a graph where every node has one."""
    while True:
        edges = {a: [b for b in NODES if b != a and rng.random() < 0.1] for a in NODES[1:]}
        shortest = {"a": 1}
        for length in range(2, MAX_LENGTH):
            shortest = {a: length for a in edges if shortest.keys() & edges[a]} | shortest
        if len(shortest) == len(NODES):
            return edges, shortest


def random_walk(edges, rng):
    walk = rng.choice(list(edges))
    while walk[-1] != "a" and len(walk) < MAX_LENGTH:
        walk += rng.choice(edges[walk[-1]])
    return str(walk)


def save_architecture(folder, architecture):
    vocabulary = {token: index for index, token in enumerate(["<eos>", *NODES])}
    letters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    letters.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<eos>").save_pretrained(folder)
    fields = SIZES | ARCHITECTURES[architecture] | {"vocab_size": len(vocabulary), "bos_token_id": 0, "eos_token_id": 0}
    transformers.AutoConfig.for_model(architecture, **fields).save_pretrained(folder)


def main(output, architecture="gpt2", overrides=()):
    rng = np.random.default_rng(0)
    edges, shortest = make_graph(rng)

    def score(prompt, completion):
        path, goal, _ = (prompt + completion).partition("a")
        is_valid = goal and all(b in edges[a] for a, b in zip(path, path[1:] + goal, strict=True))
        return (MAX_LENGTH - len(path + goal)) / (MAX_LENGTH - shortest[prompt]) if is_valid else 0.0

    def optimality(prompts, completions, **_):
        return list(map(score, prompts, completions))

    # Under torchrun, the other ranks wait for the first when they build their trainers.
    if os.environ.get("RANK", "0") == "0":
        save_architecture(output / "architecture", architecture)
    imitation = {
        "output": output / "walks",
        "model": {"path": output / "architecture", "random_init": True},
        "train": {"steps": 300, "batch_size": 64, "precision": "fp32"},
        "optim.lr": 3e-3,
    }
    walks = [{"text": random_walk(edges, rng)} for _ in range(1000)]
    mpt.SFTTrainer(mpt.load_config(None, imitation, mpt.SFTConfig), examples=walks).train()

    ppo = {
        "output": output / "ppo",
        "model.path": output / "walks" / "hf",
        "rollout": {"prompts_per_step": 20, "samples_per_prompt": 8, "max_new_tokens": MAX_LENGTH - 1},
        "algorithm.kl_coef": 0.001,
        "optim.lr": 5e-4,
        "train": {"steps": 40, "precision": "fp32"},
        "eval": {"every": 10, "samples_per_prompt": 16},
    }
    for override in overrides:
        key, _, value = override.partition("=")
        ppo[key] = yaml.safe_load(value)
    starts = list(edges)
    mpt.PPOTrainer(mpt.load_config(None, ppo), prompts=starts, eval_prompts=starts, reward_fn=optimality).train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--architecture", choices=ARCHITECTURES, default="gpt2")
    main(**vars(parser.parse_intermixed_args()))
