"""PPO in ten lines: teach distilgpt2 to talk about dogs. Any `key=value` arguments change the settings."""

import sys

import mpt


def count_dogs(completions, **_):
    return [text.lower().count("dog") for text in completions]


settings = ["model.path=distilbert/distilgpt2", "output=runs/dogs", "rollout.max_new_tokens=16", "optim.lr=5e-5"]
config = mpt.load_config(None, [*settings, "train.steps=20", *sys.argv[1:]])
prompts = ["My pet is a", "In the park I saw a", "The vet looked at the", "We walked the"]
mpt.PPOTrainer(config, prompts=prompts, eval_prompts=["I love my"], reward_fn=count_dogs).train()
