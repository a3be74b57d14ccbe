"""Shortest paths in a random graph: a small model first imitates random walks, and PPO then teaches it to reach node a.

Run it as `python examples/random_walks.py OUTPUT`. The task comes from the Decision Transformer paper, by way of trlx.
"""

import string
import sys
from pathlib import Path

import numpy as np
import tokenizers
import transformers

import mpt

NODES, MAX_LENGTH = string.ascii_lowercase[:21], 10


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


def save_architecture(folder):
    vocabulary = {token: index for index, token in enumerate(["<eos>", *NODES])}
    letters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    letters.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<eos>").save_pretrained(folder)
    size = {"n_layer": 2, "n_embd": 64, "n_head": 4, "n_positions": 16, "vocab_size": len(vocabulary)}
    transformers.GPT2Config(**size, bos_token_id=0, eos_token_id=0).save_pretrained(folder)


def main(output):
    rng = np.random.default_rng(0)
    edges, shortest = make_graph(rng)

    def score(prompt, completion):
        path, goal, _ = (prompt + completion).partition("a")
        is_valid = goal and all(b in edges[a] for a, b in zip(path, path[1:] + goal, strict=True))
        return (MAX_LENGTH - len(path + goal)) / (MAX_LENGTH - shortest[prompt]) if is_valid else 0.0

    def optimality(prompts, completions, **_):
        return list(map(score, prompts, completions))

    save_architecture(output / "architecture")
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
    starts = list(edges)
    mpt.PPOTrainer(mpt.load_config(None, ppo), prompts=starts, eval_prompts=starts, reward_fn=optimality).train()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
