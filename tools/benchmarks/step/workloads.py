"""The work that mpt and the peer both do."""

import random
from dataclasses import dataclass, replace
from typing import Any

from tools.benchmarks.model_shapes import SHAPES
from tools.benchmarks.step.verified import forced_length

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTIL = "distilbert/distilgpt2"
SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# Each of these is one token, with or without a space before it.
WORDS = ["the", "of", "and", "to", "in", "is", "that", "it", "for", "on", "with", "as", "was", "at", "by", "from", "be"]
GOOD_SENTIMENT = 0.85
QUESTIONS = ("What is {}?", "Write one sentence about {}.", "Explain {} to a child.", "List three facts about {}.")
TOPICS = ("rain", "a violin", "Rome", "an atom", "chess", "bread", "the moon", "a compiler", "tea")


@dataclass(frozen=True)
class Workload:
    job: str
    model: str
    """A hub id, or one of `tools.benchmarks.model_shapes` for random weights."""
    prompts: int
    samples: int
    prompt_tokens: tuple[int, int]
    new_tokens: int
    """For the supervised jobs, the longest completion; lengths are spread evenly below it."""
    target: float
    epochs: int = 1
    minibatches: int = 1
    lora_rank: int = 0
    honours_eos: bool = False
    peer_microbatch: int = 4
    """Sequences, or pairs, in one of the peer's passes: on a CPU, the fastest of those tried."""
    lr: float = 1e-6
    kl_coef: float = 0.04
    is_sentiment: bool = False
    """The sentiment recipe's prompts and reward, until the reward is good."""
    precision: str = "bf16"
    peer_experts: str | None = None
    """For a mixture of experts, transformers' implementation of them: on a CPU, the fastest of those tried."""
    shares_weights: bool = False
    """Both sides read the same random weights from a file. They always do with experts."""
    is_verified: bool = False
    """The reward waits, and every other prompt's samples all get the same one. Sides are compared per sampled token."""
    median_tokens: int = 0
    """Forces log-normal lengths, up to `new_tokens`. mini-sglang then generates for the peer, and TRL only updates."""
    staleness: int = 0
    peer_continuous_batching: bool = False
    peer_page_size: int = 1
    """Of mini-sglang's cache."""
    teacher: str | None = None
    """For distillation by reverse KL, a hub id."""

    @property
    def draws_own_weights(self) -> bool:
        """The weights can decide the work: a router's choices, or how fast a recurrent state decays to denormals."""
        return self.model in SHAPES and not (self.peer_experts or self.shares_weights)

    @property
    def sides(self) -> list[str]:
        return ["mpt", "minisgl", "trl"] if self.median_tokens else ["mpt", "trl"]

    def peer_choices(self, side: str) -> dict[str, list[Any]]:
        """The settings that `--search` tries for this side."""
        if side == "mpt":
            return {}
        if side == "minisgl":
            return {"peer_page_size": [1, 256]}
        sizes = sorted({max(1, self.peer_microbatch // 2), self.peer_microbatch, 2 * self.peer_microbatch})
        generates = self.job == "grpo" and not self.median_tokens
        return {"peer_microbatch": sizes} | ({"peer_continuous_batching": [False, True]} if generates else {})

    def forced_length(self, prompt_ids: Any, index: int) -> int:
        return forced_length(prompt_ids, index, self.median_tokens, self.new_tokens)

    def has_reached_goal(self, rewards: list[Any]) -> bool:
        return self.is_sentiment and rewards[-1] >= GOOD_SENTIMENT

    def rows(self, steps: int, words: list[str]) -> list[dict[str, Any]]:
        rng = random.Random(0)

        def text(low: int, high: int) -> str:
            return " ".join(rng.choices(words, k=rng.randint(low, high)))

        def row() -> dict[str, Any]:
            if self.honours_eos:
                return {"prompt": [{"role": "user", "content": rng.choice(QUESTIONS).format(rng.choice(TOPICS))}]}
            answers = {"sft": ["completion"], "reward": ["chosen", "rejected"], "dpo": ["chosen", "rejected"]}
            prompt = {"prompt": text(*self.prompt_tokens)}
            return prompt | {name: " " + text(4, self.new_tokens) for name in answers.get(self.job, ())}

        rows = [row() for _ in range((steps + self.staleness) * self.prompts)]
        if self.is_verified:
            return [each | {"is_solved": index % 2 == 1} for index, each in enumerate(rows)]
        return rows


PPO = Workload("ppo", DISTIL, 32, 1, (16, 64), 32, 2, epochs=2, minibatches=2, peer_microbatch=8)
LONG_PROMPT = Workload("grpo", SMOL, 2, 8, (192, 256), 32, 6)
LONG_ANSWER = Workload("grpo", SMOL, 2, 8, (24, 32), 128, 2.5)
VERIFIED = Workload("grpo", SMOL, 4, 8, (0, 0), 256, 4, honours_eos=True, kl_coef=0, is_verified=True)
VERIFIED_ON_GPU = Workload(
    "grpo",
    "Qwen3-1.7B",
    32,
    8,
    (64, 256),
    8192,
    1.5,
    peer_microbatch=2,
    kl_coef=0,
    is_verified=True,
    median_tokens=1024,
)
CPU = {
    "verified": VERIFIED,
    "ppo": PPO,
    "grpo-long-prompt": LONG_PROMPT,
    "grpo-long-answer": LONG_ANSWER,
    "grpo-other-shape": Workload("grpo", SMOL, 6, 4, (20, 120), 48, 2),
    "grpo-eos": Workload("grpo", SMOL, 4, 4, (0, 0), 128, 2, honours_eos=True),
    "grpo-lora": Workload("grpo", SMOL, 4, 4, (48, 96), 64, 2, lora_rank=16),
    "grpo-moe": Workload(
        "grpo", "moe-70m", 4, 8, (48, 96), 64, 2, precision="fp32", peer_experts="grouped_mm", peer_microbatch=8
    ),
    "grpo-hybrid": Workload(
        "grpo", "hybrid-50m", 4, 8, (48, 96), 64, 2, precision="fp32", shares_weights=True, peer_microbatch=4
    ),
    **{
        job: Workload(job, SMOL, 8 if job != "sft" else 16, 1, (16, 96), 160, 1.5, peer_microbatch=1)
        for job in ("sft", "reward", "dpo")
    },
}
CPU["distill"] = Workload("distill", DISTIL, 4, 4, (16, 64), 32, 2, teacher="openai-community/gpt2", peer_microbatch=8)
# With one sample for each prompt, there is no prefix to share.
CPU["distill-ungrouped"] = replace(CPU["distill"], prompts=16, samples=1)
CPU |= {f"{job}-lora": replace(CPU[job], lora_rank=16) for job in ("ppo", "sft", "reward", "dpo")}
GPU = {
    "verified-1.7b": VERIFIED_ON_GPU,
    "verified-1.7b-partial": replace(VERIFIED_ON_GPU, staleness=1, target=2),
    "ppo-0.5b": Workload("ppo", "Qwen2.5-0.5B", 64, 1, (64, 256), 128, 5, epochs=2, minibatches=2, peer_microbatch=32),
    "grpo-0.5b": Workload("grpo", "Qwen2.5-0.5B", 16, 8, (64, 256), 256, 5, peer_microbatch=32),
    "grpo-1.7b": Workload("grpo", "Qwen3-1.7B", 16, 8, (64, 256), 256, 5, peer_microbatch=16),
    "grpo-moe-2b": Workload("grpo", "moe-2b", 16, 8, (64, 256), 256, 5, peer_microbatch=16, peer_experts="grouped_mm"),
    "grpo-hybrid-0.8b": Workload(
        "grpo", "hybrid-0.8b", 16, 8, (64, 256), 256, 5, peer_microbatch=16, shares_weights=True
    ),
    "grpo-8b-lora": Workload("grpo", "Llama-3.1-8B", 8, 8, (64, 256), 128, 2, lora_rank=16, peer_microbatch=8),
    **{
        f"{job}-1.7b": Workload(
            job, "Qwen3-1.7B", 64 if job == "sft" else 32, 1, (64, 256), 512, 1.5, peer_microbatch=8
        )
        for job in ("sft", "reward", "dpo")
    },
}
WORKLOADS = {
    **CPU,
    **GPU,
    "sentiment": replace(PPO, new_tokens=16, lr=5e-5, kl_coef=0.02, is_sentiment=True),
    "toy": Workload("grpo", "toy", 2, 2, (4, 8), 4, 0),
    "verified-toy": Workload("grpo", "toy", 2, 4, (4, 8), 32, 0, kl_coef=0, is_verified=True, median_tokens=8),
}
