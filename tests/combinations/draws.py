"""Draws a valid combination of documented keys, and ways to spread it over ranks."""

import math
import random
from dataclasses import dataclass

from tests.tiny import ARCHITECTURES, MOE_ARCHITECTURES, PROMPTS, WIDE_VOCAB

# RL has the most keys, so it gets half of the draws.
JOB_ORDER = ("ppo", "grpo", "sft", "ppo", "reward", "grpo", "dpo", "pretrain")
FUNCTIONS = "tests.combinations.inputs"
# The test part is evaluated wherever a run ends, so such a run cannot stop after step 1.
WITH_TEST_PART = "6,2,2"
# Any number of ranks that a block of draws has can split these.
EXPERTS = 24
MIXTURES = {
    "qwen3_moe": {"num_experts": EXPERTS},
    "mixtral": {"num_local_experts": EXPERTS},
    "gpt_oss": {"num_local_experts": EXPERTS},
    "glm4_moe": {"n_routed_experts": EXPERTS, "first_k_dense_replace": 0},
}
FIELDS = ARCHITECTURES | MOE_ARCHITECTURES
LORA_TARGETS = {"gpt2": ["c_attn"], "bloom": ["query_key_value", "dense_4h_to_h"], "opt": ["v_proj", "fc1"]}
# With adapters on the experts alone, no gradient returns to the first layer's rows.
LORA_TARGETS |= {family: ["experts.down_proj"] for family in MIXTURES}


@dataclass(frozen=True)
class Draw:
    seed: int
    job: str
    keys: dict
    """The keys that decide the result."""
    spreads: list[dict]
    """Keys that may not change it. If there are two sets, the run stops after step 1 and resumes with the second."""
    repeats_one_process: bool
    """False where the docs allow the samples to differ between layouts. Such a draw only has to run."""


def draw(seed, ranks, inputs):
    return Drawer(seed, ranks, inputs).draw()


class Drawer:
    def __init__(self, seed, ranks, inputs):
        self.seed, self.ranks, self.inputs = seed, ranks, inputs
        self.random = random.Random(f"{seed} on {ranks}")
        self.job = JOB_ORDER[seed % len(JOB_ORDER)]
        self.keys = {"train.steps": 2, "train.precision": "fp32", "optim.lr": 1e-3, "optim.eps": 1e-4}
        self.families = []
        """Of all the run's models, which TP must be able to split."""

    def draw(self):
        self.draw_model()
        self.draw_optimizer()
        if self.job in ("ppo", "grpo"):
            self.draw_rollouts()
            self.draw_rewards()
            self.draw_algorithm()
        elif self.job == "pretrain":
            self.draw_corpus()
        else:
            self.draw_examples()
        # A run that stops after step 1 evaluates there, so all runs do.
        self.keys["eval.every"] = 1
        parts = 1 if self.keys.get("data.split") == WITH_TEST_PART else self.pick(1, 1, 2)
        spreads = [self.draw_spread() for _ in range(parts)]
        self.draw_routing()
        self.draw_data_and_loss(is_resumed=parts == 2)
        for spread in spreads:
            self.draw_context(spread)
        if self.job in ("ppo", "grpo"):
            self.draw_epochs_and_rounds(spreads)
            self.draw_tail(spreads)
        return Draw(self.seed, self.job, self.keys, spreads, all(map(self.repeats_one_process, spreads)))

    def repeats_one_process(self, spread):
        if self.keys["train.precision"] != "fp32":
            return False
        if "algorithm.routing_replay" in self.keys:
            return False  # Without replay, a near tie between experts can fall either way in an update.
        if "rollout.max_staleness" not in self.keys:
            return True
        if "rollout.function" in self.keys:
            return False  # Episodes finish in no fixed order.
        if self.keys["rollout.speculation"] != "off":
            return False  # Drafts depend on the layout, and let some groups finish before others of the same length.
        if "rollout.ranks" in spread:
            return False  # Generation goes on during the updates.
        # Without EOS, all the groups that the two steps train on finish together, on the first weights.
        is_simultaneous = "rollout.ignore_eos" in self.keys and "algorithm.dynamic_sampling" not in self.keys
        if is_simultaneous and not self.keys["rollout.balance"]:
            return True
        # Which groups finish first depends on the replicas, and stages decode several tokens at a time.
        return spread.get("rollout.tp", spread["parallel.tp"]) + spread.get("critic.ranks", 0) == self.ranks

    def pick(self, *values):
        return self.random.choice(values)

    def chance(self, probability):
        return self.random.random() < probability

    def maybe(self, probability, key, *values):
        """Sets the key to one of the values, or leaves its default. Returns whether it was set."""
        if self.chance(probability):
            self.keys[key] = self.pick(*values)
        return key in self.keys

    def companion(self, seed, labels=0):
        """Another model with the actor's vocabulary. transformers gives Qwen2 a tokenizer of its own."""
        others = [family for family in ARCHITECTURES if family != "qwen2"]
        family = "qwen2" if self.families[0] == "qwen2" else self.pick(self.families[0], self.pick(*others))
        self.families.append(family)
        return self.inputs.model(family, seed, labels, **MIXTURES.get(family, {}))

    def draw_model(self):
        family, layers = self.pick(*ARCHITECTURES), self.pick(1, 3, 3, 5)
        # Mixtures take longer, so the suite's few draws include only two.
        if self.seed % 5 == 1:
            family = self.pick(*MIXTURES)
        self.families.append(family)
        depth = "n_layer" if "n_layer" in FIELDS[family] else "num_hidden_layers"
        fields = {depth: layers, "tie_word_embeddings": self.chance(0.5)}
        fields |= MIXTURES.get(family, {})
        if family == "qwen3_moe":
            fields["mlp_only_layers"] = self.pick([], [1])
        if family == "opt" and self.chance(0.5):
            fields |= {"do_layer_norm_before": False, "word_embed_proj_dim": 16}
        self.keys["model.path"] = self.inputs.model(family, **fields)
        self.maybe(0.5, "train.seed", 1, 7)
        self.maybe(0.2, "data.shuffle", False)
        if self.job != "pretrain":
            self.maybe(0.1, "model.random_init", True)
        elif family != "qwen2":  # A new Qwen2 is refused with any tokenizer but its own.
            self.maybe(0.5, "model.random_init", True)
        # Such a run is not compared with one process, so the suite's few draws include none.
        if self.seed % 11 == 10:
            self.keys["train.precision"] = self.pick("bf16", "fp16")
        if self.maybe(0.3, "lora.rank", 1, 4):
            self.maybe(0.5, "lora.alpha", 8.0)
            self.maybe(0.3, "lora.targets", LORA_TARGETS.get(family, ["k_proj", "up_proj"]))
        elif self.chance(0.15) and "model.random_init" not in self.keys:
            self.keys["lora.path"] = self.inputs.adapter(self.keys["model.path"])
        if "lora.path" not in self.keys:
            self.maybe(0.3, "model.num_layers_unfrozen", 1, min(layers, 2), min(layers, 3))

    def draw_routing(self):
        is_dense = self.families[0] in ARCHITECTURES
        if is_dense:
            return
        if self.job in ("ppo", "grpo"):
            self.maybe(0.25, "algorithm.routing_replay", False)
        elif self.job in ("sft", "pretrain"):
            self.maybe(0.7, "train.load_balancing_coef", 0.0, 0.5, 0.5, None)

    def draw_data_and_loss(self, is_resumed):
        """These have random numbers of their own, so that a seed's other keys stay as they are."""
        shared, self.random = self.random, random.Random(f"data of {self.seed}")
        keys = self.keys
        # A run that is made longer on its resume has had other rates than one that was that long from the start.
        if not is_resumed:
            if "optim.warmup_steps" not in keys:
                self.maybe(0.2, "optim.warmup_ratio", 0.6)
            if "optim.decay_steps" in keys:
                self.maybe(0.5, "optim.decay_steps", None)
        if self.job != "pretrain":
            if self.chance(0.4):
                keys["data.train"] = {"first": keys["data.train"], "second": keys["data.train"]}
                self.maybe(0.6, "data.weights", {"first": 1, "second": 2.5})
            if "data.max_tokens" not in keys and "data.max_prompt_tokens" not in keys:
                self.maybe(0.2, "data.as_chat", True)
                self.maybe(0.2, "data.system", "ok")
        if self.job in ("ppo", "grpo"):
            self.draw_rl_data_and_loss()
        self.random = shared

    def draw_rl_data_and_loss(self):
        keys = self.keys
        if isinstance(keys["data.train"], dict):
            self.maybe(0.6, "reward.by_source", {"second": {f"{FUNCTIONS}:checksum": 3}})
            if "reward.model" in keys:
                self.maybe(0.5, "reward.model_sources", ["first"])
        if self.maybe(0.3, "data.skip_solved_after", 1):
            self.maybe(0.5, "data.solved_reward", 0.5)
        if self.chance(0.35):
            keys["algorithm.loss"] = self.pick("cispo", "sapo", "dr_grpo")
            arguments = {"cispo": {"max_ratio": 1.05}, "sapo": {"temperature_neg": 3.0}, "dr_grpo": {"length": 4}}
            keys["algorithm.loss_args"] = self.pick({}, {"entropy_coef": 0.01}, arguments[keys["algorithm.loss"]])
        if keys["algorithm.advantage"] != "gae" and self.chance(0.25):
            keys |= {"algorithm.advantage": "gdpo", "algorithm.kl_in": "loss"}
            for key in ("advantage_args", "reward_clip", "reward_scale"):
                keys.pop(f"algorithm.{key}", None)

    def draw_epochs_and_rounds(self, spreads):
        keys = self.keys
        for spread in spreads:
            spread["eval.prompts_per_round"] = self.pick(None, 1, 3)
        # With these, the number of steps in an epoch is not known beforehand.
        varies = keys.keys() & {"data.weights", "data.overlong", "data.skip_solved_after", "algorithm.dynamic_sampling"}
        if len(spreads) == 1 and not varies and self.chance(0.5):
            copies = len(keys["data.train"]) if isinstance(keys["data.train"], dict) else 1
            # A batch and a half takes two steps.
            keys["train.epochs"] = 1.5 * keys["rollout.prompts_per_step"] / (copies * len(PROMPTS))
            del keys["train.steps"]

    def draw_optimizer(self):
        self.maybe(0.3, "optim.weight_decay", 0.1)
        self.maybe(0.3, "optim.clip_norm", None, 0.05)
        self.maybe(0.2, "optim.warmup_steps", 2)
        if self.maybe(0.3, "optim.schedule", "linear", "cosine"):
            self.keys["optim.decay_steps"] = 3
            self.maybe(0.5, "optim.min_lr_ratio", 0.1)

    def draw_examples(self):
        kinds = ("completions", "texts", "chats") if self.job == "sft" else ("pairs", "chat_pairs")
        rows = self.inputs.rows(self.pick(*kinds))
        self.keys |= {"data.train": rows, "train.batch_size": self.pick(1, 3, 5, 9)}
        if self.maybe(0.5, "data.eval", rows, {"first": rows, "second": rows}):
            self.maybe(0.5, "eval.batches", 1)
        if self.maybe(0.2, "data.max_tokens", 40):
            self.keys["data.overlong"] = "drop"
        if self.job == "sft":
            self.maybe(0.4, "train.hidden_dropout", 0.2, None)
        if self.job == "dpo":
            self.maybe(0.5, "algorithm.beta", 0.5)
            if self.chance(0.5):
                self.keys["reference.path"] = self.companion(seed=1)

    def draw_corpus(self):
        first, second = (self.inputs.tokens(self.keys["model.path"], part) for part in (0, 9))
        self.keys["data.train"] = self.pick(first, [first, second], [0.3, first, 0.7, second])
        self.keys |= {"data.sequence_length": self.pick(7, 24), "train.batch_size": self.pick(1, 3, 5)}
        if self.maybe(0.5, "data.split", "6,2", WITH_TEST_PART):
            self.keys["eval.batches"] = 2
        self.maybe(0.5, "train.hidden_dropout", 0.0, 0.2)
        self.maybe(0.5, "data.eod_mask_loss", True)
        if self.maybe(0.5, "data.reset_attention_mask", True):
            self.maybe(0.5, "data.reset_position_ids", True)

    def draw_rollouts(self):
        keys = self.keys
        keys["data.train"] = self.inputs.rows("prompts")
        keys["rollout.prompts_per_step"] = self.pick(1, 3, 4)
        keys["rollout.samples_per_prompt"] = self.pick(2, 3)
        keys["rollout.max_new_tokens"] = self.pick(1, 5, 8)
        self.maybe(0.7, "rollout.stop_ids", list(range(1, len(WIDE_VOCAB), 8)))
        self.maybe(0.2, "rollout.stop", ["a", "e", "7"])
        self.maybe(0.4, "rollout.temperature", 0.7, 1.4)
        self.maybe(0.2, "rollout.top_k", 20)
        self.maybe(0.2, "rollout.top_p", 0.8)
        self.maybe(0.3, "data.as_chat", True)
        if self.maybe(0.2, "data.max_prompt_tokens", 16):
            keys["data.overlong"] = self.pick("drop", "cut_left", "cut_right")
        if self.maybe(0.3, "data.eval", keys["data.train"], {"first": keys["data.train"]}):
            self.maybe(0.5, "eval.samples_per_prompt", 2)
            self.maybe(0.3, "eval.temperature", 0.0)
        if self.maybe(0.25, "rollout.function", f"{FUNCTIONS}:tool_episode", f"{FUNCTIONS}:chat_episode"):
            keys["rollout.max_new_tokens"] = self.pick(5, 14)
            keys["data.as_chat"] = True
        if self.maybe(0.25, "rollout.max_staleness", 1, 2):
            self.maybe(0.5, "rollout.new_tokens_per_chunk", 2)
            if self.maybe(0.6, "rollout.ignore_eos", True):
                keys |= {"rollout.stop": [], "rollout.stop_ids": []}

    def draw_rewards(self):
        checksum, parity = f"{FUNCTIONS}:checksum", f"{FUNCTIONS}:parity"
        self.keys["reward.function"] = self.pick(checksum, checksum, parity, {checksum: 0.5, parity: 2})
        if self.chance(0.3):
            labels = self.pick(1, 1, 3)
            self.keys["reward.model"] = self.companion(seed=3, labels=labels)
            self.maybe(0.5, "reward.model_weight", 0.5)
            if labels > 1:
                self.keys["reward.model_label"] = "LABEL_1"
        self.maybe(0.2, "algorithm.reward_clip", 1.5)
        self.maybe(0.3, "algorithm.reward_scale", 2.0, "running")
        self.maybe(0.2, "algorithm.dynamic_sampling", 2)
        self.maybe(0.2, "algorithm.mask_cut_samples", True)
        self.maybe(0.2, "algorithm.length_buffer", min(3, self.keys["rollout.max_new_tokens"]))

    def draw_algorithm(self):
        keys = self.keys
        keys |= {"algorithm.epochs": self.pick(1, 2), "algorithm.minibatches": self.pick(1, 2)}
        keys["algorithm.loss"] = self.pick("ppo", "ppo", "gspo", f"{FUNCTIONS}:whole_sample_loss")
        if keys["algorithm.loss"] == "ppo":
            self.maybe(0.5, "algorithm.loss_args", {"clip_high": 0.28}, {"mean_of_samples": True}, {"clip": 1e-5})
        elif keys["algorithm.loss"] == "gspo":
            self.maybe(0.5, "algorithm.loss_args", {"entropy_coef": 0.01}, {"max_importance": 1.5})
        arguments = {
            "grpo": {"scale": False},
            "rloo": {},
            "reinforce_pp": {"gamma": 0.9, "group_baseline": True},
            "gae": {"gamma": 0.9, "lam": 0.8},
        }
        uses_gae = self.job == "ppo" and self.chance(0.8)
        keys["algorithm.advantage"] = "gae" if uses_gae else self.pick("grpo", "rloo", "reinforce_pp")
        self.maybe(0.4, "algorithm.advantage_args", arguments[keys["algorithm.advantage"]])
        self.maybe(0.3, "algorithm.whiten_advantages", True, False)
        keys["algorithm.kl_coef"] = self.pick(0.0, 0.05, 0.05)
        if keys["algorithm.kl_coef"]:
            keys["algorithm.kl_in"] = self.pick("reward", "loss")
            if self.maybe(0.3, "algorithm.kl_target", 6.0):
                keys["algorithm.kl_horizon"] = 20
            if self.chance(0.5):
                keys["reference.path"] = self.companion(seed=1)
        if self.job == "ppo":
            self.draw_critic()

    def draw_critic(self):
        self.maybe(0.3, "algorithm.value_clip", None, 0.01)
        self.maybe(0.3, "algorithm.value_coef", 0.5)
        if not self.maybe(0.3, "critic.on_actor", True):
            self.maybe(0.3, "critic.lr", 2e-3)
            if self.chance(0.5):
                self.keys["critic.path"] = self.companion(seed=2, labels=self.pick(0, 1))
                self.keys.pop("lora.targets", None)  # Another family has other names.

    def draw_spread(self):
        spread, ranks = {}, self.ranks
        if self.job == "ppo" and "critic.on_actor" not in self.keys and self.chance(0.4):
            spread["critic.ranks"] = self.random.randrange(1, ranks)
            spread["critic.tp"], spread["critic.pp"] = self.draw_grid(spread["critic.ranks"])
            ranks -= spread["critic.ranks"]
        elif self.job in ("ppo", "grpo") and self.chance(0.3):
            spread["rollout.ranks"] = self.random.randrange(1, ranks)
            ranks -= spread["rollout.ranks"]
        if "rollout.ranks" in spread or (self.job in ("ppo", "grpo") and self.chance(0.6)):
            spread |= self.draw_generation_layout(spread.get("rollout.ranks", ranks))
        tp, pp = self.draw_grid(ranks)
        spread |= {"parallel.tp": tp, "parallel.pp": pp, "parallel.virtual_stages": self.pick(1, 2) if pp > 1 else 1}
        spread["parallel.ep"] = self.draw_ep(tp, ranks // (tp * pp))
        spread |= {"train.microbatch_tokens": self.pick(1, 24, 64, 4096), "train.recompute": self.chance(0.4)}
        spread["checkpoint.background"] = self.chance(0.5)
        if self.job in ("ppo", "grpo"):
            spread["train.offload"] = self.chance(0.4)
        # With partial rollouts, these limits decide which weights sample a token.
        if self.job in ("ppo", "grpo") and "rollout.max_staleness" not in self.keys:
            spread["rollout.max_batch"] = self.pick(512, 3)
            spread["rollout.prefill_tokens"] = self.pick(8192, 8)
            spread["rollout.prefix_cache"] = self.chance(0.7)
        return spread

    def draw_tail(self, spreads):
        """With partial rollouts, these decide which groups finish first."""
        for keys in [self.keys] if "rollout.max_staleness" in self.keys else spreads:
            keys["rollout.balance"] = self.chance(0.7)
            keys["rollout.speculation"] = self.pick("auto", "off", "off", 3)

    def draw_generation_layout(self, ranks):
        tp, pp = self.draw_grid(ranks)
        return {"rollout.tp": tp, "rollout.pp": pp, "rollout.ep": self.draw_ep(tp, ranks // (tp * pp))}

    def draw_ep(self, tp, dp):
        sizes = [size for size in range(2, dp + 1) if dp % size == 0 and EXPERTS % (tp * size) == 0]
        return self.pick(*sizes) if self.families[0] in MIXTURES and sizes and self.chance(0.8) else 1

    @property
    def heads(self):
        return [FIELDS[family].get("n_head", 4) for family in self.families]

    def draw_context(self, spread):
        """CP, on the main ranks and on those of a critic that is apart."""
        apart = spread.get("critic.ranks", 0)
        main = self.ranks - apart - spread.get("rollout.ranks", 0)
        for section, ranks in (("parallel", main), ("critic", apart)):
            if ranks:
                tp = spread[f"{section}.tp"]
                dp = ranks // (tp * spread[f"{section}.pp"])
                sizes = [cp for cp in range(1, dp + 1) if dp % cp == 0]
                spread[f"{section}.cp"] = self.pick(*[cp for cp in sizes if math.gcd(*self.heads) % (tp * cp) == 0])

    def draw_grid(self, ranks):
        """TP and PP. DP takes the ranks that remain."""
        sizes = [size for size in range(1, ranks + 1) if ranks % size == 0]
        grids = [(tp, pp) for tp in sizes for pp in sizes if ranks % (tp * pp) == 0]
        if self.families[0] in MIXTURES and self.chance(0.7):
            # EP needs DP ranks.
            grids = [(tp, pp) for tp, pp in grids if tp * pp < ranks] or grids
        return self.pick(*[(tp, pp) for tp, pp in grids if all(count % tp == 0 for count in self.heads)])
