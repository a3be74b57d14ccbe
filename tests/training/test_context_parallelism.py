"""Runs with `parallel.cp` equal one process, and make their collectives in an order that NCCL can run."""

import contextlib
import functools
import gc
from dataclasses import replace

import numpy as np
import pytest
import torch

from mpt import Actor, Layout, ParallelConfig, load_config
from mpt.algorithms.losses import gspo_loss, ppo_loss
from mpt.config.inference import ServeConfig
from mpt.config.parallel import OptimConfig
from mpt.errors import UsageError
from mpt.models.pretrained import Pretrained
from mpt.models.scoring import forward_scores, make_microbatches, per_sample
from mpt.parallel import buckets
from mpt.planning.job import Cluster, Grid
from mpt.training.learner import Learner
from mpt.training.minibatches import Minibatch
from mpt.training.objectives import PolicyObjective
from tests.combinations.test_combinations import record
from tests.gpu_path.traffic import Collective, recording, replay
from tests.ranks import device_of_ranks, rank_device, run_ranks
from tests.supervised.runs import job_settings
from tests.tiny import VOCAB, WIDE_VOCAB, make_config, ppo_settings, save_model
from tests.training.recording import assemble, assert_gradients_close, assert_same_run
from tests.training.trees import random_trees

SIX_HEADS = {"hidden_size": 48, "num_attention_heads": 6}
# Between them: ALiBi, sinks, windows, gates, both kinds of QK norm, a delta net, and KV heads that CP does not divide.
FAMILIES = {
    2: {"gpt_oss": {}, "qwen3_5_text": {}, "olmo3": {}},
    3: {"bloom": {}, "qwen3_5_text": SIX_HEADS | {"linear_num_key_heads": 3, "linear_num_value_heads": 6}},
}
SHORT_STEP = {"train.steps": 1, "rollout.prompts_per_step": 3, "rollout.max_new_tokens": 5, "algorithm.epochs": 1}


def update_on_trees(path, layout, kernels="auto"):
    """The log-probs, and the gradients of a loss on tokens and of one on whole samples."""
    model = Actor.from_pretrained(path, layout, kernels=kernels).model
    samples = random_trees(seed=0, vocabulary=len(VOCAB))
    microbatches = make_microbatches(samples, 48, layout)
    logprobs = forward_scores(model, microbatches)[:, 0]
    rng = np.random.default_rng(0)
    for sample, own in per_sample(samples, logprobs):
        sample.advantages, noise = rng.standard_normal((2, len(own)), np.float32)
        sample.old_logprobs = sample.sampler_logprobs = own + 0.05 * noise
    learner = Learner("actor", model, OptimConfig())
    gradients = []
    for loss in (ppo_loss, functools.partial(gspo_loss, clip=0.2, clip_high=0.2, entropy_coef=0.1)):
        learner.backward(microbatches, PolicyObjective(loss, 1.0, Minibatch(samples, len(logprobs), len(samples))))
        learner.optimizer.finish_gradients()
        gradients.append(assemble(learner.optimizer.shards("gradient"), layout.world))
        learner.optimizer.zero_gradients()
    return logprobs, gradients


def assert_same_update(actual, expected):
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=2e-5)
    for gradients, wanted in zip(actual[1], expected[1], strict=True):
        assert_gradients_close(gradients, wanted)


def run_cases(parallel, paths, runs, watched):
    """The collectives of the `runs` are recorded if they are `watched`, which slows every op down."""
    gc.freeze()
    buckets.BUCKET_ELEMENTS = 2000  # Several reductions, between the backward pass's own collectives.
    layout_at = functools.cache(lambda ep: Layout.create(replace(parallel, ep=ep), rank_device()))
    with recording() if watched else contextlib.nullcontext() as operations:
        records = [record(job, keys, layout=layout_at(keys.get("parallel.ep", 1))) for job, keys in runs]
    return records, [update_on_trees(path, layout_at(1)) for path in paths], operations


def check_on_ranks(folder, ranks, parallel, runs, families=None, watched=False):
    """`runs` are jobs with their keys. Returns each rank's recorded collectives."""
    paths = [save_model(folder / family, family, **fields) for family, fields in (families or {}).items()]

    def with_outputs(name):
        return [(job, keys | {"output": folder / f"{name}_{index}"}) for index, (job, keys) in enumerate(runs)]

    results = run_ranks(ranks, run_cases, parallel, paths, with_outputs("split"), watched)
    records, updates, _ = results[0]
    alone = Layout(device_of_ranks(ranks))
    for actual, run in zip(records, with_outputs("alone"), strict=True):
        assert_same_run(actual, record(*run, layout=alone))
    for actual, path in zip(updates, paths, strict=True):
        assert_same_update(actual, update_on_trees(path, alone))
    return [operations for *_, operations in results]


@pytest.mark.slow
def test_cp_2_equals_one_process_in_every_job(tmp_path):
    grpo = ppo_settings(tmp_path, "qwen3_moe", num_hidden_layers=2) | SHORT_STEP
    grpo |= {"algorithm.loss": "gspo", "lora.rank": 2, "train.recompute": True, "parallel.ep": 2}
    del grpo["critic.path"], grpo["reference.path"]
    jobs = {job: keys | {"train.steps": 1} for job, keys in job_settings(tmp_path).items()}
    jobs["sft"] |= {"model.path": grpo["model.path"], "train.load_balancing_coef": 0.5}
    check_on_ranks(tmp_path, 2, ParallelConfig(cp=2), [("grpo", grpo), *jobs.items()], FAMILIES[2])


@pytest.mark.slow
def test_cp_3_equals_one_process(tmp_path):
    ppo = ppo_settings(tmp_path, num_hidden_layers=1, **SIX_HEADS) | SHORT_STEP
    # One replica has no prompt, and so no text of its own for the reward model.
    ppo |= {"reward.model": save_model(tmp_path / "reward", "bloom", 3, labels=1), "rollout.prompts_per_step": 2}
    check_on_ranks(tmp_path, 3, ParallelConfig(cp=3), [("ppo", ppo)], FAMILIES[3])


@pytest.mark.slow
def test_cp_with_tp_and_pp_equals_one_process_and_cannot_deadlock(tmp_path):
    ppo = ppo_settings(tmp_path, vocab=WIDE_VOCAB, num_hidden_layers=2) | SHORT_STEP
    ppo |= {"algorithm.minibatches": 1, "rollout.max_new_tokens": 3, "train.microbatch_tokens": 48}
    operations = check_on_ranks(tmp_path, 8, ParallelConfig(tp=2, pp=2, cp=2), [("ppo", ppo)], watched=True)
    replay(operations)
    for own in operations:
        # An exchange of heads has one entry for each rank, and holds activations.
        exchanges = [each for each in own if isinstance(each, Collective) and each.splits == ([1, 1], [1, 1])]
        assert any(each.signature[0][1] == torch.float32 for each in exchanges)


@pytest.mark.slow
def test_virtual_stages_with_cp_ep_and_a_gather_in_flight_cannot_deadlock(tmp_path):
    # One example leaves a micro-batch empty, and three layers leave a model chunk empty.
    model = save_model(tmp_path / "mixture", "qwen3_moe", num_hidden_layers=3, tie_word_embeddings=True)
    sft = job_settings(tmp_path)["sft"] | {"model.path": model, "train.batch_size": 1, "data.eval": None}
    parallel = ParallelConfig(pp=2, virtual_stages=2, cp=2)
    replay(check_on_ranks(tmp_path, 4, parallel, [("sft", sft | {"parallel.ep": 2})], watched=True))


def test_an_impossible_split_names_those_that_work(tmp_path):
    make_config("qwen3_5_text", num_attention_heads=8).save_pretrained(tmp_path)
    config = Pretrained(tmp_path).config
    with pytest.raises(UsageError, match=r"layers of 2 and 8 heads.* parallel.cp would work: 1, 2\."):
        config.check_split(Grid(dp=8, cp=4).layout())
    with pytest.raises(UsageError, match=r"parallel.tp=2 x parallel.cp=2 .* would work: 1\."):
        config.check_split(Grid(tp=2, dp=2, cp=2).layout())
    with pytest.raises(UsageError, match=r"parallel.cp=3 must divide the 4 .* These do: 1, 2, 4\."):
        Cluster(8, 80).grid(8, tp=2, pp=1, cp=3)
    with pytest.raises(UsageError, match=r"parallel.cp=2 must divide the 1 "):
        Layout.create(ParallelConfig(cp=2))
    with pytest.raises(UsageError, match="only generates"):
        load_config(None, {"model.path": str(tmp_path), "parallel.cp": 2}, ServeConfig)
