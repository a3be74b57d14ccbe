"""Measures how far the sampler and the trainer of a mixture of experts disagree, with and without routing replay.

python -m tools.benchmarks.routing_replay OUTPUT [--model PATH] [--precision bf16]

Without a model, it first pretrains a small Qwen3-MoE on the text of Python's language reference.
"""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean

import mpt
from mpt.config.data import PreprocessConfig
from mpt.data.preprocess import preprocess
from tools.benchmarks.model_shapes import even_share

ARCHITECTURE = {
    "model_type": "qwen3_moe",
    "vocab_size": 1024,
    "num_hidden_layers": 8,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 48,
    "norm_topk_prob": True,
}
PARAGRAPHS = [" ".join(part.split()) for text in topics.values() for part in text.split("\n\n") if len(part) > 100]
STEPS = 4


def pretrain(output: Path) -> Path:
    if not (output / "tokens").exists():
        output.mkdir(parents=True, exist_ok=True)
        (output / "text.txt").write_text("\n".join(PARAGRAPHS))
        (output / "architecture.json").write_text(json.dumps(ARCHITECTURE))
        settings = {"output": output / "tokens", "data.train": output / "text.txt", "workers": 1}
        settings["tokenizer.vocab_size"] = ARCHITECTURE["vocab_size"]
        preprocess(mpt.load_config(None, settings, PreprocessConfig))
    settings = {
        "output": output / "pretrained",
        "model": {"path": output / "architecture.json", "random_init": True},
        "data.train": output / "tokens",
        "optim": {"lr": 3e-3, "warmup_steps": 20, "schedule": "cosine", "decay_steps": 300, "min_lr_ratio": 0.1},
        "train": {"steps": 300, "batch_size": 8, "precision": "fp32", "load_balancing_coef": 0.01},
    }
    mpt.PretrainTrainer(mpt.load_config(None, settings, mpt.PretrainConfig)).train()
    return output / "pretrained" / "hf"


def measure(model: Path | str, precision: str, replays: bool) -> dict[str, float]:
    """The weights stay as they are, so both settings see the same samples."""
    settings = {
        "model.path": model,
        "data": {"max_prompt_tokens": 32, "overlong": "cut_right"},
        "rollout": {"prompts_per_step": 8, "samples_per_prompt": 4, "max_new_tokens": 96, "ignore_eos": True},
        "algorithm": {"routing_replay": replays, "kl_coef": 0.0},
        "optim.lr": 0.0,
        "train.precision": precision,
    }
    trainer = mpt.GRPOTrainer(mpt.load_config(None, settings, mpt.GRPOConfig), prompts=PARAGRAPHS, reward_fn=even_share)
    rows = [trainer.train_step() for _ in range(STEPS)]
    trainer.close()
    return {name: mean(row[name] or 0.0 for row in rows) for name in ("kl/sampler", "moe/route_mismatch")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="the folder for the pretrained model")
    parser.add_argument("--model", help="a mixture of experts to measure instead")
    parser.add_argument("--precision", default="bf16")
    options = parser.parse_args()
    model = options.model or pretrain(options.output)
    for replays in (False, True):
        figures = measure(model, options.precision, replays)
        print(f"routing_replay={replays}:", ", ".join(f"{name} {value:.3g}" for name, value in figures.items()))


if __name__ == "__main__":
    main()
