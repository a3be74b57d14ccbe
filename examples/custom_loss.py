"""A loss of your own, in a loop of your own: REINFORCE with a clipped, constant importance weight (CISPO)."""

import sys

import mpt
from mpt.algorithms import LossInput, token_level


@token_level
def cispo(batch: LossInput, limit: float = 2.0):
    weights = (batch.logprobs.detach() - batch.old_logprobs).exp().clamp(max=limit) * batch.mask
    loss = -(weights * batch.advantages * batch.logprobs).sum() / batch.token_count
    return loss, {"mean_weight": weights.sum() / batch.token_count}


def brevity(completions, **_):
    return [-len(text) / 100 for text in completions]


if __name__ == "__main__":
    settings = ["model.path=distilbert/distilgpt2", "rollout.max_new_tokens=16", "optim.lr=5e-5", "train.steps=5"]
    settings += [f"algorithm.loss={__file__}:cispo", "algorithm.loss_args.limit=1.5", *sys.argv[1:]]
    config = mpt.load_config(None, settings, mpt.GRPOConfig)
    trainer = mpt.GRPOTrainer(config, prompts=["Once upon a time", "The answer is"], reward_fn=brevity)
    while trainer.step < config.train.steps:
        experience = trainer.collect()
        metrics = trainer.learn(experience)
        print(f"reward {metrics['reward/mean']:.3f}, mean weight {metrics['actor/mean_weight']:.3f}")
    trainer.save_checkpoint(f"{config.output}/by_hand")
    trainer.close()
