"""A rollout engine of your own: transformers generates, from a copy of the weights that each step refreshes."""

import sys
import tempfile

import torch
import transformers

import mpt
from mpt.rollout import RolloutBatch, RolloutEngine


class TransformersEngine(RolloutEngine):
    name = "transformers"

    def __init__(self, config, actor, tokenizer):
        self.actor, self.tokenizer = actor, tokenizer

    def sync_weights(self, step):
        with tempfile.TemporaryDirectory() as folder:
            self.actor.save_pretrained(folder)
            self.copy = transformers.AutoModelForCausalLM.from_pretrained(folder)

    def generate(self, request, sampling):
        copies, width = sampling.n_samples_per_prompt, request.prompt_ids.shape[1]
        ids = self.copy.generate(
            request.prompt_ids,
            attention_mask=request.prompt_attention_mask,
            do_sample=True,
            top_k=0,
            temperature=sampling.temperature,
            max_new_tokens=sampling.max_new_tokens,
            num_return_sequences=copies,
            pad_token_id=self.tokenizer.pad_id,
        )
        is_eos = (ids[:, width:] == self.tokenizer.eos_id).long()
        up_to_first_eos = is_eos.cumsum(1) - is_eos == 0
        mask = torch.cat([request.prompt_attention_mask.repeat_interleave(copies, 0), up_to_first_eos], dim=1)
        return RolloutBatch(ids, mask, torch.full((len(ids),), width))


def exclamations(completions, **_):
    return [text.count("!") for text in completions]


if __name__ == "__main__":
    transformers.utils.logging.disable_progress_bar()
    settings = ["model.path=distilbert/distilgpt2", "output=runs/engine", "rollout.max_new_tokens=16", "train.steps=3"]
    config = mpt.load_config(None, [*settings, f"rollout.engine={__file__}:TransformersEngine", *sys.argv[1:]])
    mpt.PPOTrainer(config, prompts=["Wow", "What a day"], reward_fn=exclamations).train()
