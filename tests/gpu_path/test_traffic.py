"""gloo forgives orders of communication that hang NCCL, so a whole PPO step's order is checked by replaying it."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from mpt import Layout, PPOTrainer
from mpt.config.parallel import OptimConfig
from mpt.data.sample import Sample
from mpt.models.gpt import GPTModel
from mpt.models.scoring import make_microbatches
from mpt.parallel import buckets
from mpt.training.learner import Learner
from tests.gpu_path.models import build
from tests.gpu_path.traffic import Collective, recording, replay
from tests.ranks import rank_device, run_ranks
from tests.tiny import ppo_config, ppo_settings, save_model


def record_ppo(config):
    buckets.BUCKET_ELEMENTS = 2000  # Several reductions, between the backward pass's own collectives.
    with recording() as operations:
        trainer = PPOTrainer(config, layout=Layout.create(config.parallel, rank_device()))
        trainer.train()
        trainer.close()
    return operations


@pytest.mark.parametrize(("tp", "pp", "dp", "virtual_stages"), [(2, 2, 2, 1), (1, 3, 1, 1), (1, 2, 2, 2), (1, 3, 1, 2)])
@pytest.mark.slow
def test_a_ppo_step_cannot_deadlock(tmp_path, tp, pp, dp, virtual_stages):
    changes = {"train.steps": 1, "algorithm.epochs": 1, "rollout.max_new_tokens": 6, "train.microbatch_tokens": 16}
    changes |= {"data.eval": str(tmp_path / "prompts.jsonl"), "eval.max_new_tokens": 2, "eval.top_k": 5}
    if dp > 1:
        # It is gathered between generation and the other roles' gathers.
        changes["reward.model"] = save_model(tmp_path / "reward", labels=1)
    config = ppo_config(
        ppo_settings(tmp_path) | changes, parallel__tp=tp, parallel__pp=pp, parallel__virtual_stages=virtual_stages
    )
    records = run_ranks(tp * pp * dp, record_ppo, config)
    replay(records)
    assert (tmp_path / "output" / "checkpoints" / "best_checkpoint").exists()
    for record in records:
        assert any(isinstance(each, list) and len(each) == 2 for each in record), "no send was batched with a receive"
        kinds = {each.op for each in record if isinstance(each, Collective)}
        assert dp == 1 or len(kinds) >= 6, kinds


def record_generation_layouts(configs):
    records = []
    for config in configs:
        apart = (config.rollout.ranks, config.rollout.own_layout(config.parallel, 0)) if config.rollout.ranks else None
        with recording() as operations:
            trainer = PPOTrainer(config, layout=Layout.create(config.parallel, rank_device(), apart, "rollout"))
            trainer.train()
            trainer.close()
        records.append(operations)
    return records


@pytest.mark.slow
def test_generation_on_another_layout_or_other_ranks_cannot_deadlock(tmp_path):
    settings = ppo_settings(tmp_path, num_hidden_layers=2) | {"train.steps": 1, "rollout.max_new_tokens": 2}
    settings |= {"algorithm.epochs": 1, "algorithm.minibatches": 1, "rollout.prompts_per_step": 2}
    settings |= {"data.eval": settings["data.train"], "eval.max_new_tokens": 1, "train.microbatch_tokens": 256}
    layouts = [
        {"parallel.pp": 2, "rollout.tp": 2, "rollout.pp": 1},
        {"parallel.tp": 2, "rollout.ranks": 2, "rollout.pp": 2},
        {"parallel.pp": 2, "rollout.ranks": 2, "rollout.pp": 1, "rollout.max_staleness": 1},
    ]
    configs = [ppo_config(settings | keys, output=tmp_path / f"run{index}") for index, keys in enumerate(layouts)]
    for records in zip(*run_ranks(4, record_generation_layouts, configs), strict=True):
        replay(records)
        batches = [each for record in records for each in record if isinstance(each, list)]
        assert any(len(batch[0].group.ranks) == 4 for batch in batches), "no weights crossed between the layouts"


def planted_faults():
    """Programs that gloo runs to the end."""
    rank, peer, records = dist.get_rank(), 1 - dist.get_rank(), {}
    groups = [dist.new_group(), dist.new_group()]

    def exchange(group=None):
        transfers = [dist.P2POp(op, torch.ones(2), peer, group) for op in (dist.isend, dist.irecv)]
        return dist.batch_isend_irecv(transfers)

    def transfer(tensor):
        return [(dist.irecv if rank else dist.isend)(tensor, peer)]

    def reduce(group):
        return dist.all_reduce(torch.ones(1), group=group, async_op=True)

    programs = {
        "sound": lambda: [*exchange(), *transfer(torch.ones(2))],
        "both send first": lambda: [dist.isend(torch.ones(2), peer), dist.irecv(torch.ones(2), peer)],
        "batched on one side": lambda: (
            exchange() if rank else [dist.irecv(torch.ones(2), peer), dist.isend(torch.ones(2), peer)]
        ),
        "batch opens a group": lambda: exchange(groups[0]),
        "groups in two orders": lambda: [reduce(groups[rank]), reduce(groups[peer])],
        "shape": lambda: transfer(torch.ones(2, 3) if rank else torch.ones(3, 2)),
        "type": lambda: [dist.broadcast(torch.ones(2).to(torch.int32 if rank else torch.float32), 0, async_op=True)],
    }
    for name, program in programs.items():
        with recording() as records[name]:
            for work in [reduce(None), *program()]:
                work.wait()
    return records


def order_of_backward_and_reductions():
    buckets.BUCKET_ELEMENTS = 2000
    layout = Layout.create(device=rank_device())
    model = GPTModel(build("gpt2", "meta", layers=3).config, layout)
    learner = Learner("actor", model, OptimConfig())
    samples = [Sample(np.arange(4), np.arange(4), np.ones(4, bool), group) for group in range(2)]
    started = []

    def watch_backward(block, inputs):
        inputs[0].register_hook(lambda _: started.append(len(operations)))

    model.layers["1"].register_forward_pre_hook(watch_backward)
    with recording() as operations:
        learner.backward(make_microbatches(samples, 8, layout), lambda model, batch, hidden: (hidden.sum(), {}))
    learner.optimizer.finish_gradients()
    return started, [each.op for each in operations], len(learner.optimizer.buckets)


def two_rank_checks():
    return planted_faults(), order_of_backward_and_reductions()


@pytest.fixture(scope="module")
def two_ranks():
    return run_ranks(2, two_rank_checks)


def test_planted_faults_are_caught(two_ranks):
    records = {name: [faults[name] for faults, _ in two_ranks] for name in two_ranks[0][0]}
    replay(records.pop("sound"))
    for name, record in records.items():
        with pytest.raises(AssertionError, match="^mismatch" if name in ("shape", "type") else "^deadlock"):
            replay(record)


def test_reduction_overlaps_the_last_backward_pass(two_ranks):
    for _, ((in_first_pass, in_last_pass), operations, bucket_count) in two_ranks:
        assert len(operations) == bucket_count and all("reduce_scatter" in op for op in operations)
        # Counted while the first block's backward pass was still to come.
        assert in_first_pass == 0 and bucket_count / 2 <= in_last_pass < bucket_count
