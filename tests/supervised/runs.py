"""Tiny data for each supervised job, and runs that keep their gradients."""

import json
import random

from mpt import load_config
from mpt.config.data import PreprocessConfig
from mpt.config.supervised import DPOConfig, PretrainConfig, RewardModelConfig, SFTConfig
from mpt.data.preprocess import preprocess
from mpt.training.supervised.language import PretrainTrainer, SFTTrainer
from mpt.training.supervised.preferences import DPOTrainer, RewardTrainer
from tests.data.tiny import assistant, user
from tests.tiny import VOCAB, save_model
from tests.training.recording import assemble

JOBS = {
    "sft": (SFTConfig, SFTTrainer),
    "reward": (RewardModelConfig, RewardTrainer),
    "dpo": (DPOConfig, DPOTrainer),
    "pretrain": (PretrainConfig, PretrainTrainer),
}
TEXTS = ["".join(random.Random(seed).choices("abcdefg ", k=1 + seed * 7 % 23)) + "." for seed in range(60)]
COMPLETIONS = [{"prompt": TEXTS[i], "completion": TEXTS[i + 20]} for i in range(7)]
# Among them: answers that start alike, and one that is the start of the other.
PAIRS = [{"prompt": TEXTS[i], "chosen": TEXTS[i + 20], "rejected": TEXTS[i + 30]} for i in range(5)] + [
    {"prompt": "q", "chosen": " yes, sure", "rejected": " yes, no"},
    {"prompt": "why?", "chosen": " so", "rejected": " so and so"},
]
CHAT_PAIRS = [
    {"prompt": [user(row["prompt"])], **{side: [assistant(row[side])] for side in ("chosen", "rejected")}}
    for row in PAIRS
]
RESETS = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss")


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def make_tokens(folder, tokenizer, texts=TEXTS):
    source = write_rows(folder.with_suffix(".jsonl"), [{"text": text} for text in texts])
    settings = {"output": folder, "data.train": source, "tokenizer.path": tokenizer, "workers": 1}
    preprocess(load_config(None, settings, PreprocessConfig))
    return str(folder)


def job_settings(folder, vocab=VOCAB):
    """For each job, a run whose batches cross an epoch and need several micro-batches."""
    model = save_model(folder / "model", "gpt2", vocab=vocab)
    examples, pairs = write_rows(folder / "sft.jsonl", COMPLETIONS), write_rows(folder / "pairs.jsonl", PAIRS)
    common = {"model.path": model, "train.steps": 2, "train.batch_size": 5, "train.microbatch_tokens": 40}
    common |= {"train.precision": "fp32", "optim.lr": 1e-3, "optim.eps": 1e-4}
    paired = common | {"data.train": pairs, "data.eval": pairs}
    corpus = {"data.train": make_tokens(folder / "tokens", model), "data.split": "6,2,2", "data.sequence_length": 24}
    return {
        "sft": common | {"data.train": examples, "data.eval": {"own": examples}, "train.hidden_dropout": 0.2},
        "reward": paired,
        "dpo": paired | {"reference.path": save_model(folder / "reference", "gpt2", 1, vocab=vocab)},
        "pretrain": common | corpus | {"model.random_init": True} | {f"data.{key}": True for key in RESETS},
    }


def make_trainer(job, settings, **options):
    schema, trainer = JOBS[job]
    return trainer(load_config(None, settings, schema), **options)


def watch_gradients(trainer):
    """A list that gets each update's whole gradients."""
    optimizer, found = trainer.learners[0].optimizer, []
    finish = optimizer.finish_gradients

    def finish_and_record():
        norm = finish()
        found.append(assemble(optimizer.shards("gradient"), trainer.layout.world))
        return norm

    optimizer.finish_gradients = finish_and_record
    return found
