"""A workload on TRL at its fastest: one precision, no activation checkpointing, dropout, logging or saving."""

import copy
import functools
import random
import tempfile
import time
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

from mpt.models.dtypes import DTYPES
from tools.benchmarks.model_shapes import even_share
from tools.benchmarks.step.verified import verify
from tools.benchmarks.step.workloads import SENTIMENT_MODEL, Workload


class Clock(transformers.TrainerCallback):
    def __init__(self, work: Workload, steps: int) -> None:
        self.work = work
        self.steps = steps
        self.marks = list[float]()
        self.rewards = list[float]()
        self.tokens = list[int]()

    async def verify(self, completion_ids: list[list[int]], **columns: Any) -> list[float]:
        self.tokens.append(sum(map(len, completion_ids)))
        return await verify(completion_ids, **columns)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.marks.append(time.time())

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.marks.append(time.time())
        if len(self.marks) > self.steps or self.work.has_reached_goal(self.rewards):
            raise StopIteration  # This ends training before TRL saves the model.


def run(
    work: Workload, path: str, rows: list[dict[str, Any]], steps: int, seed: int, settings: list[str]
) -> dict[str, Any]:
    """`settings` can hold `autocast`, for fp32 weights under bf16 autocast: mpt's numerics."""
    transformers.set_seed(seed)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a plan for each new length, so for each decode step.
    autocast = "autocast" in settings
    clock = Clock(work, steps)

    def load(auto: Any, **fields: Any) -> Any:
        dtype = torch.float32 if autocast else DTYPES[work.precision]
        config = transformers.AutoConfig.from_pretrained(path, **fields)
        config.pad_token_id = tokenizer.pad_token_id
        if work.draws_own_weights:
            with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
                return auto.from_config(config, dtype=dtype)
        return auto.from_pretrained(path, config=config, dtype=dtype, experts_implementation=work.peer_experts)

    def load_classifier() -> Any:
        return load(transformers.AutoModelForSequenceClassification, num_labels=1)

    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = load_classifier() if work.job == "reward" else load(transformers.AutoModelForCausalLM)
    with tempfile.TemporaryDirectory() as folder:
        common = {"output_dir": folder, "report_to": "none", "save_strategy": "no", "disable_tqdm": True, "seed": seed}
        common |= {"bf16": autocast, "use_cpu": not torch.cuda.is_available(), "gradient_checkpointing": False}
        common |= {"learning_rate": work.lr, "lr_scheduler_type": "constant", "logging_steps": 10**6}
        batch = work.prompts * work.samples
        microbatch = min(work.peer_microbatch, batch // work.minibatches)
        common |= {"per_device_train_batch_size": microbatch, "gradient_accumulation_steps": batch // microbatch}
        shared = {"processing_class": tokenizer, "callbacks": [clock], "peft_config": _lora(work)}
        if work.job == "ppo":
            trainer = _ppo(work, model, load_classifier(), rows, clock.rewards, common, shared)
        else:
            trainer = _trainer(work, model, rows, common | {"max_steps": steps}, shared)
        try:
            trainer.train()
        except StopIteration:
            return {"marks": clock.marks, "rewards": clock.rewards, "tokens": clock.tokens, "version": trl.__version__}
    raise RuntimeError("TRL ended before its last step.")


def _lora(work: Workload) -> Any:
    if not work.lora_rank:
        return None
    task = "SEQ_CLS" if work.job == "reward" else "CAUSAL_LM"
    return peft.LoraConfig(task_type=task, r=work.lora_rank, target_modules="all-linear")


def _trainer(work: Workload, model: Any, rows: list[Any], common: dict[str, Any], shared: dict[str, Any]) -> Any:
    data = datasets.Dataset.from_list(rows)
    if work.job == "grpo":
        arguments = trl.GRPOConfig(
            num_generations=work.samples,
            max_completion_length=work.new_tokens,
            use_transformers_continuous_batching=work.peer_continuous_batching,
            use_liger_kernel=bool(work.median_tokens) and torch.cuda.is_available(),
            generation_kwargs=None if work.honours_eos else {"min_new_tokens": work.new_tokens},
            beta=work.kl_coef,
            # mpt has no load-balancing loss in RL, so TRL is spared its own.
            router_aux_loss_coef=0.0 if work.peer_experts else None,
            shuffle_dataset=False,
            model_init_kwargs={"dtype": model.dtype},
            **common,
        )
        _reference_from(model, trl.trainer.grpo_trainer)
        (clock,) = shared["callbacks"]
        reward = clock.verify if work.is_verified else even_share
        answers = functools.partial(_given_answers, work) if work.median_tokens else None
        return trl.GRPOTrainer(model, reward, arguments, data, rollout_func=answers, **shared)
    if work.teacher:
        arguments = trl.DistillationConfig(
            max_completion_length=work.new_tokens,
            generation_kwargs=None if work.honours_eos else {"min_new_tokens": work.new_tokens},
            shuffle_dataset=False,
            disable_dropout=True,
            **common,
        )
        teacher = transformers.AutoModelForCausalLM.from_pretrained(work.teacher, dtype=model.dtype)
        # TRL samples each row once, so a group's prompt is repeated.
        repeated = datasets.Dataset.from_list([row for row in rows for _ in range(work.samples)])
        return trl.DistillationTrainer(model, teacher, arguments, repeated, **shared)
    name = {"sft": "SFT", "reward": "Reward", "dpo": "DPO"}[work.job]
    arguments = getattr(trl, f"{name}Config")(train_sampling_strategy="sequential", **common)
    reference = {"ref_model": copy.deepcopy(model)} if work.job == "dpo" and not work.lora_rank else {}
    return getattr(trl, f"{name}Trainer")(model, args=arguments, train_dataset=data, **reference, **shared)


def _given_answers(work: Workload, prompts: list[str], trainer: Any) -> dict[str, Any]:
    """Random tokens in the forced lengths, which stand for another engine's. A group's prompts are adjacent."""
    prompt_ids = trainer.processing_class(prompts)["input_ids"]
    lengths = [work.forced_length(ids, place % work.samples) for place, ids in enumerate(prompt_ids)]
    words = range(1, trainer.model.config.vocab_size)
    answers = [random.choices(words, k=length) for length in lengths]
    return {"prompt_ids": prompt_ids, "completion_ids": answers, "logprobs": None}


def _reference_from(model: Any, module: Any) -> None:
    """TRL would read the reference from the model's folder, which has no weights when they are random."""
    module.create_model_from_path = lambda *_, **__: copy.deepcopy(model)


def _ppo(
    work: Workload,
    model: Any,
    critic: Any,
    rows: list[Any],
    rewards: list[float],
    common: dict[str, Any],
    shared: dict[str, Any],
) -> Any:
    from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

    tokenizer = shared["processing_class"]
    stand_in = torch.nn.Identity()
    score_with_model = ppo_trainer.get_reward
    tokenizer.padding_side = "left"
    torch.nn.init.zeros_(critic.score.weight)
    if work.lora_rank:  # TRL would adapt only the policy, and train the whole critic.
        critic.base_model.requires_grad_(False)
        peft.inject_adapter_in_model(_lora(work), critic.base_model)
    judge = transformers.pipeline("text-classification", SENTIMENT_MODEL, batch_size=32) if work.is_sentiment else None

    def score(scorer: Any, ids: torch.Tensor, pad_id: int, start: int) -> Any:
        """TRL's PPO takes only a model with the policy's tokenizer, so the reward function goes in here."""
        if scorer is not stand_in:
            return score_with_model(scorer, ids, pad_id, start)
        if judge:
            verdicts = judge(tokenizer.batch_decode(ids, skip_special_tokens=True))
            scores = [each["score"] if each["label"] == "POSITIVE" else 1 - each["score"] for each in verdicts]
        else:
            scores = even_share(ids[:, start:].tolist())
        rewards.append(sum(scores) / len(scores))
        return None, torch.tensor(scores, device=ids.device), None

    ppo_trainer.get_reward = score
    # Its optimizer steps once in `gradient_accumulation_steps` passes, whatever `num_mini_batches` says.
    passes = common["gradient_accumulation_steps"] // work.minibatches
    arguments = PPOConfig(
        total_episodes=10**6,
        num_ppo_epochs=work.epochs,
        num_mini_batches=work.minibatches,
        response_length=work.new_tokens,
        local_rollout_forward_batch_size=work.prompts,
        stop_token="eos" if work.is_sentiment else None,
        temperature=1.0,
        kl_coef=work.kl_coef,
        vf_coef=1.0,
        num_sample_generations=0,
        **common,
    )
    data = datasets.Dataset.from_dict({"input_ids": tokenizer([row["prompt"] for row in rows])["input_ids"]})
    trainer = PPOTrainer(
        arguments,
        model=model,
        ref_model=None,
        reward_model=stand_in,
        train_dataset=data,
        eval_dataset=data,
        value_model=critic,
        **shared,
    )
    trainer.accelerator.gradient_accumulation_steps = passes
    return trainer
