"""Runs PPO and keeps what each update saw. Under torchrun: `recording.py FILE.yaml [key=value ...]`."""

import sys
from pathlib import Path

import torch

from mpt import DistillConfig, DistillTrainer, GRPOConfig, GRPOTrainer, PPOConfig, PPOTrainer, load_config
from tests.tiny import read_rows

TRAINERS = {PPOConfig: PPOTrainer, GRPOConfig: GRPOTrainer, DistillConfig: DistillTrainer}


def assemble(shards, world):
    """Whole tensors from every rank's shards. An element that no rank has stays NaN."""
    own = [(shard.name, shard.shape, shard.index, shard.data.to("cpu", copy=True)) for shard in shards]
    whole = {}
    for share in world.gather_objects(own):
        for name, shape, index, data in share:
            target = whole.setdefault(name, torch.full(shape, torch.nan, dtype=data.dtype))[index]
            assert target.isnan().all(), f"two ranks own an element of {name}"
            target.copy_(data)
    return whole


def record_run(config, **trainer_options):
    trainer = TRAINERS[type(config)](config, **trainer_options)
    world, updates = trainer.layout.world, {learner.name: [] for learner in trainer.learners}

    def watch(learner):
        finish, update = learner.optimizer.finish_gradients, learner.update

        def finish_and_record():
            norm = finish()
            updates[learner.name].append({"gradients": assemble(learner.optimizer.shards("gradient"), world)})
            return norm

        def update_and_record(microbatches, *arguments):
            metrics = update(microbatches, *arguments)
            own = [[(each.group, each.completion_ids.tolist()) for each in batch.samples] for batch in microbatches]
            shares = trainer.layout.dp.gather_objects(own)
            (results,) = results_only([metrics])
            updates[learner.name][-1] |= {"metrics": results, "microbatches": [b for share in shares for b in share]}
            return metrics

        learner.optimizer.finish_gradients, learner.update = finish_and_record, update_and_record

    for learner in trainer.learners:
        watch(learner)
    rows = trainer.train()
    trainer.close()
    for share in trainer.layout.job.gather_objects(updates if world.is_first else {}):
        updates = updates | share
    rollouts = [read_rows(Path(config.output, "rollouts", f"step_{row['step']}.jsonl")) for row in rows]
    return {"updates": updates, "metrics": rows, "rollouts": rollouts}


def assert_gradients_close(actual, expected, may_be_zero=False):
    assert actual.keys() == expected.keys()
    global_norm = torch.stack([gradient.double().norm() for gradient in expected.values()]).norm()
    assert global_norm > 0 or may_be_zero
    for name, gradient in expected.items():
        error = (actual[name].double() - gradient.double()).norm()
        assert error <= 1e-4 * gradient.double().norm() + 1e-7 * global_norm, name


def assert_same_run(actual, expected, may_be_zero=False):
    """`may_be_zero` allows updates with no gradient, such as those of groups with equal rewards."""
    for actual_rows, expected_rows in zip(actual["rollouts"], expected["rollouts"], strict=True):
        for row, wanted in zip(actual_rows, expected_rows, strict=True):
            for key in ("prompt", "completion", "prompt_ids", "completion_ids", "finish_reason", "group"):
                assert row[key] == wanted[key]
            for key in ("logprobs", "reward"):
                torch.testing.assert_close(row[key], wanted[key], rtol=0, atol=2e-5)
    for role, updates in expected["updates"].items():
        for update, wanted in zip(actual["updates"][role], updates, strict=True):
            assert_gradients_close(update["gradients"], wanted["gradients"], may_be_zero)
            torch.testing.assert_close(update["metrics"], wanted["metrics"], rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(*(results_only(run["metrics"]) for run in (actual, expected)), rtol=1e-4, atol=1e-6)


def results_only(rows):
    """What prefill reads, and what is drafted, depends on which prompts share a replica."""
    costs = ("time/", "perf/", "rollout/prefill_tokens", "rollout/tokens_per_pass")
    return [{key: value for key, value in row.items() if not key.startswith(costs)} for row in rows]


if __name__ == "__main__":
    config = load_config(sys.argv[1], sys.argv[2:])
    record = record_run(config)
    if torch.distributed.get_rank() == 0:
        torch.save(record, Path(config.output, "record.pt"))
    torch.distributed.destroy_process_group()
