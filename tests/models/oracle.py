"""One small job, computed by mpt on any layout and by transformers a sequence at a time."""

import numpy as np
import torch

from mpt import load_config
from mpt.config.run import RunConfig
from mpt.data.sample import Sample
from mpt.models import Actor
from mpt.models.scoring import make_microbatches, scored_rows, scored_values
from mpt.parallel.layout import Layout
from mpt.training.roles import Roles
from mpt.training.trainer import Trainer
from tests.training.recording import assemble

IDS = torch.randint(1, 101, (2, 11), generator=torch.Generator().manual_seed(0))


def make_samples():
    """Groups with prompts longer than the tiny models' windows, and one of a single token."""
    random, samples = np.random.default_rng(0), []
    for group, (prompt, completions) in enumerate([(9, (1, 7, 4)), (1, (5,)), (6, (3, 8)), (2, (2,))]):
        ids = random.integers(0, 101, prompt)
        samples += [Sample(ids, random.integers(0, 101, count), np.ones(count, bool), group) for count in completions]
    return samples


def token_weights(targets):
    return (targets % 5 - 2.5) / 10


def objective(model, microbatch, hidden):
    outputs = scored_values(model, microbatch, hidden)[:, 0] if model.score is not None else 0
    if model.has_vocabulary:
        outputs = outputs + model.token_logprobs(scored_rows(model, microbatch, hidden), microbatch.targets)
    return (outputs * token_weights(microbatch.targets)).sum(), {}


def hf_logprobs(model, samples):
    results = []
    for sample in samples:
        ids, count = torch.tensor([*sample.prompt_ids, *sample.completion_ids]), len(sample.completion_ids)
        logprobs = model(ids[None]).logits[0, -count - 1 : -1].log_softmax(1)
        results.append(logprobs.gather(1, ids[-count:, None])[:, 0])
    return torch.cat(results)


def hf_gradients(model):
    samples = make_samples()
    targets = torch.tensor(np.concatenate([sample.completion_ids for sample in samples]))
    model.zero_grad()
    (hf_logprobs(model, samples) * token_weights(targets)).sum().backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


class Job(Trainer):
    """`changes` have `__` for the dots of their keys."""

    def __init__(self, path, layout=None, role=Actor, value_head=False, **changes):
        settings = {"model.path": str(path), "train.precision": "fp32", "optim.lr": 0.01}
        settings |= {key.replace("__", "."): value for key, value in changes.items()}
        super().__init__(load_config(None, settings, RunConfig), layout or Layout())
        self.role, self.learner = self.loader.trained("model", role, self.loader.origin, None, value_head)
        self.model = self.role.model
        self.roles = Roles([], self.loader)
        self.roles.learners.append(self.learner)

    def microbatches(self, tokens=16, dropout=None):
        samples = make_samples()
        return make_microbatches([samples[i] for i in self.layout.dp.share(len(samples))], tokens, self.layout, dropout)

    def gradients(self, **options):
        optimizer = self.learner.optimizer
        self.learner.backward(self.microbatches(**options), objective)
        optimizer.finish_gradients()
        gradients = assemble(optimizer.shards("gradient"), self.layout.world)
        for bucket in optimizer.buckets:
            bucket.gradients.zero_()
        return gradients

    def hf_named(self, tensors):
        origin = self.loader.origin
        stored = origin.family.stored_tensors(
            {name: each.shape for name, each in tensors.items()}, origin.config, fused=True
        )
        return {each.name: each.join([tensors[member] for member in each.members]) for each in stored}

    def train_step(self):
        self.step += 1
        return self.learner.update(self.microbatches(), objective, self.step)

    def evaluate(self):
        return {}

    def job_state(self):
        return {}

    def restore_job(self, state, is_resume):
        pass
