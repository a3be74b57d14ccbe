"""Times a first and a second start on many short examples: python -m tools.benchmarks.start [--job sft|grpo]"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.tiny import save_model

WORDS = ["the", "a", "cat", "dog", "sees", "finds", "red", "small", "ball", "house", "near", "under"]
# It prints when its imports are done, and when its first update is.
JOB = """
import json, sys, time
from mpt import GRPOTrainer, SFTTrainer, load_config
from mpt.config.rl import GRPOConfig
from mpt.config.supervised import SFTConfig
from transformers import AutoTokenizer, LlamaConfig
imported = time.time()
if sys.argv[2] == "sft":
    loss = SFTTrainer(load_config(None, json.loads(sys.argv[1]), SFTConfig)).train_step()["train/loss"]
else:
    config = load_config(None, json.loads(sys.argv[1]) | {"rollout.max_new_tokens": 8}, GRPOConfig)
    trainer = GRPOTrainer(config, reward_fn=lambda completions, **_: list(map(len, completions)))
    loss = trainer.train_step()["actor/loss"]
print(json.dumps([imported, time.time(), loss]))
"""


def write_examples(path: Path, count: int) -> None:
    draw = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            prompt, completion = (" ".join(draw.choices(WORDS, k=5)) for _ in range(2))
            file.write(json.dumps({"prompt": prompt, "completion": f" {completion}"}) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=1_000_000)
    parser.add_argument("--job", choices=["sft", "grpo"], default="sft")
    arguments = parser.parse_args()
    examples = arguments.examples
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_examples(folder / "examples.jsonl", examples)
        settings = {
            "model.path": save_model(folder / "model", max_position_embeddings=128),
            "data.train": str(folder / "examples.jsonl"),
            "output": str(folder / "output"),
        }
        command = [sys.executable, "-c", JOB, json.dumps(settings), arguments.job]
        environment = os.environ | {"MPT_CACHE_DIR": str(folder / "cache")}
        for start in ("first", "second"):
            launched = time.time()
            printed = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
            imported, trained, loss = json.loads(printed.splitlines()[-1])
            print(
                f"{start} start: {trained - launched:.1f} s to the end of step 1, "
                f"{imported - launched:.1f} s of it in imports; loss {loss:.6f}"
            )
        size = sum(path.stat().st_size for path in folder.glob("cache/tokens/*.tokens"))
        print(f"{examples:,} examples, {size / 2**20:.0f} MiB in the cache")


if __name__ == "__main__":
    main()
