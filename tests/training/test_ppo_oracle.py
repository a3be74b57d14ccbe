"""A step equals a plain padded PPO in fp64 on transformers' models. It shares no code with mpt."""

import pytest
import torch
import transformers

from mpt.models.pretrained import Pretrained
from tests.tiny import ppo_config, ppo_settings, vowel_share
from tests.training.recording import assert_gradients_close, record_run


class PlainPPO:
    def __init__(self, config, rows):
        def load(auto, path):
            return auto.from_pretrained(path, dtype=torch.float64, attn_implementation="eager").eval()

        self.config, self.rows = config, rows
        self.actor = load(transformers.AutoModelForCausalLM, config.model.path)
        self.critic = load(transformers.AutoModelForSequenceClassification, config.critic.path)
        reference = load(transformers.AutoModelForCausalLM, config.reference.path)
        sequences = [torch.tensor(row["prompt_ids"] + row["completion_ids"]) for row in rows]
        self.ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
        self.mask = torch.zeros(len(rows), self.ids.shape[1] - 1, dtype=torch.bool)
        for mask, row, sequence in zip(self.mask, rows, sequences, strict=True):
            mask[len(row["prompt_ids"]) - 1 : len(sequence) - 1] = True
        with torch.no_grad():
            self.old, self.old_values = self.policy(self.actor)[0], self.values()
            self.kl = (self.old - self.policy(reference)[0]) * self.mask
        self.estimate()
        self.optimizers = {"actor": self.optimizer(self.actor), "critic": self.optimizer(self.critic)}

    def optimizer(self, model):
        optim = self.config.optim
        matrices, vectors = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
        groups = [{"params": matrices, "weight_decay": optim.weight_decay}, {"params": vectors, "weight_decay": 0}]
        return torch.optim.AdamW(groups, lr=optim.lr, eps=optim.eps)

    def policy(self, model):
        logprobs = (model(self.ids).logits[:, :-1] / self.config.rollout.temperature).log_softmax(-1)
        return logprobs.gather(2, self.ids[:, 1:, None])[..., 0], -(logprobs.exp() * logprobs).sum(-1)

    def values(self):
        return self.critic.score(self.critic.base_model(self.ids).last_hidden_state)[:, :-1, 0]

    def estimate(self, gamma=0.9, lam=0.8):
        advantages = torch.zeros_like(self.old)
        scores = torch.tensor(vowel_share([row["completion"] for row in self.rows]), dtype=torch.float64).clamp(max=0.9)
        scale = self.config.algorithm.reward_scale
        for row, score in enumerate(scores / (scores.std() if scale == "running" else scale)):
            next_value = running = 0
            for count, step in enumerate(reversed(self.mask[row].nonzero()[:, 0])):
                reward = score * (count == 0) - self.config.algorithm.kl_coef * self.kl[row, step]
                running = reward + gamma * next_value - self.old_values[row, step] + gamma * lam * running
                advantages[row, step], next_value = running, self.old_values[row, step]
        self.returns, kept = advantages + self.old_values, advantages[self.mask]
        self.advantages = (advantages - kept.mean()) / kept.std(correction=0)

    def update(self, role, members):
        mask = self.mask & members[:, None]
        if role == "actor":
            logprobs, entropy = self.policy(self.actor)
            ratio = (logprobs - self.old).exp()
            losses = torch.max(-self.advantages * ratio, -self.advantages * ratio.clamp(0.8, 1.2)) - 0.01 * entropy
        else:
            values = self.values()
            clipped = self.old_values + (values - self.old_values).clamp(-0.2, 0.2)
            losses = 0.7 * 0.5 * torch.max((values - self.returns) ** 2, (clipped - self.returns) ** 2)
        model, loss = getattr(self, role), losses[mask].mean()
        model.zero_grad()
        loss.backward()
        gradients = {name: parameter.grad.clone() for name, parameter in model.named_parameters()}
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        self.optimizers[role].step()
        return loss.item(), norm.item(), gradients


def by_transformers_names(gradients, path):
    origin = Pretrained(path)
    shapes = {name: tuple(gradient.shape) for name, gradient in gradients.items()}
    stored = origin.family.stored_tensors(shapes, origin.config)
    return {each.name: each.join([gradients[member] for member in each.members]) for each in stored}


@pytest.mark.parametrize(("family", "scale"), [("gpt2", 2.0), ("llama", "running")])
def test_a_step_equals_plain_ppo(tmp_path, family, scale):
    shaping = {"algorithm.reward_clip": 0.9, "algorithm.reward_scale": scale, "algorithm.value_coef": 0.7}
    settings = ppo_settings(tmp_path, family) | shaping | {"algorithm.advantage_args": {"gamma": 0.9, "lam": 0.8}}
    config = ppo_config(settings, train__steps=1, optim__lr=3e-3)
    run = record_run(config)
    rows = run["rollouts"][0]
    plain = PlainPPO(config, rows)

    sampled = torch.tensor([logprob for row in rows for logprob in row["logprobs"]], dtype=torch.float64)
    torch.testing.assert_close(sampled, plain.old[plain.mask], rtol=0, atol=2e-5)
    assert run["metrics"][0]["kl/ref"] == pytest.approx(plain.kl.sum(1).mean().item(), rel=1e-5)
    assert run["metrics"][0]["actor/clip_fraction"] > 0.02
    for role, updates in run["updates"].items():
        visits = torch.zeros(len(rows))
        for update in updates:
            members = torch.zeros(len(rows), dtype=torch.bool)
            for group, ids in (sample for microbatch in update["microbatches"] for sample in microbatch):
                twins = [i for i, row in enumerate(rows) if (row["group"], row["completion_ids"]) == (group, ids)]
                members[min(twins, key=lambda i: (members[i], visits[i]))] = True
            visits += members
            loss, norm, gradients = plain.update(role, members)
            assert update["metrics"][f"{role}/loss"] == pytest.approx(loss, rel=1e-4, abs=1e-6)
            assert update["metrics"][f"{role}/grad_norm"] == pytest.approx(norm, rel=1e-4)
            assert_gradients_close(by_transformers_names(update["gradients"], config.model.path), gradients)
        assert visits.tolist() == [2] * len(rows)
