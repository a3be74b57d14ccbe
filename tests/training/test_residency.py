"""Idle roles keep only their share of the weights, and no reader sees weights that are still being gathered."""

import contextlib
import math
from unittest import mock

import pytest
import torch
import transformers

from mpt import Callback, Critic, Layout, PPOTrainer, SFTConfig, SFTTrainer, UsageError, load_config
from mpt.generation import cache
from mpt.models.gpt import GPTModel
from mpt.models.layers.block import Block
from mpt.parallel import buckets
from mpt.parallel.residency import Residency
from mpt.training.roles import CriticRole, ReferenceRole, Roles
from tests.gpu_path.models import build
from tests.gpu_path.traffic import recording, replay
from tests.ranks import rank_device, run_ranks
from tests.supervised.runs import job_settings, make_trainer
from tests.tiny import VOCAB, make_tokenizer, ppo_config, ppo_settings, vowel_share
from tests.training.recording import results_only

SHORT = {"rollout.max_new_tokens": 3, "rollout.prompts_per_step": 2, "algorithm.epochs": 1, "reward.function": None}
SHORT |= {"train.microbatch_tokens": 256}
START_GATHER = buckets.FlatWeights.start_gather
PENDING = set()
IDS = torch.tensor([[5, 6, 7]])


class LateGather:
    """The slowest gather that a backend may make: the other ranks' weights are NaN until this rank waits."""

    def __init__(self, flat):
        with mock.patch.object(type(flat.axis), "start_gather", lambda *_: (None, None)):
            START_GATHER(flat)
        self.target = flat.weights
        self.whole = flat.axis.gather(flat.share)
        self.target[: flat.owned.start] = self.target[flat.owned.stop :] = math.nan
        PENDING.add(self)

    def wait(self):
        if self in PENDING:
            PENDING.remove(self)
            self.target.copy_(self.whole)


@contextlib.contextmanager
def late_gathers():
    """Yields, for each block that runs, the number of gathers that are still pending."""
    counts, forward = [], Block.forward

    def counting_forward(block, *arguments):
        counts.append(len(PENDING))
        return forward(block, *arguments)

    with (
        mock.patch.object(buckets.FlatWeights, "start_gather", lambda flat: LateGather(flat)),
        mock.patch.object(Block, "forward", counting_forward),
    ):
        yield counts
    assert not PENDING


@contextlib.contextmanager
def all_resident():
    """Every role stays whole, and every gather is waited for at once."""

    def keep_whole(residency, model, *_, **__):
        # transformers leaves weights at their offsets in the file, and a CPU's rounding depends on the alignment.
        for weight in () if isinstance(model, GPTModel) else model.parameters():
            weight.data = weight.data.clone()

    with (
        mock.patch.object(Residency, "keep_only_shares", keep_whole),
        mock.patch.object(Residency, "overlapping", contextlib.nullcontext),
    ):
        yield


def held_bytes(roles: Roles):
    def size_of(tensors):
        return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})

    weights = {
        role.name: size_of([*role.model.parameters(), *role.residency.idle_tensors(role.model)])
        for role in roles.loaded
    }
    gradients = size_of(bucket.gradients for learner in roles.learners for bucket in learner.optimizer.buckets)
    return weights | {"gradients": gradients}


def run_ppo(config, layout):
    generating, addresses, emptied = [], set(), []

    def watch(completions, **_):
        generating.append(held_bytes(trainer.roles))
        addresses.add(tuple(weight.data_ptr() for weight in trainer.actor.parameters()))
        return vowel_share(completions)

    trainer = PPOTrainer(config, reward_fn=watch, layout=layout)
    with mock.patch.object(torch.cuda, "empty_cache", lambda: emptied.append((len(generating), trainer.step))):
        rows = [trainer.train_step() for _ in range(2)]
    assert emptied == [(1, 0)], "NCCL gets room once, between the first rollout and the first update"
    assert len(addresses) == 1 and generating[0] == generating[1]
    return trainer, results_only(rows), generating[0]


def use_idle_critic(trainer, folder):
    critic, reference = trainer.critic, trainer.reference
    uses = (critic.state_dict, reference.blocks[0].state_dict, lambda: critic.load_state_dict({}), lambda: critic(IDS))
    for use in uses:
        with pytest.raises(UsageError, match=r"role\.active\(\)"):
            use()
    with trainer.roles.find(CriticRole).active(), torch.no_grad():
        values = critic(IDS).cpu()
        assert all(weight.isfinite().all() for weight in critic.state_dict().values())
    trainer.critic.save_pretrained(folder)
    torch.testing.assert_close(Critic.from_pretrained(folder)(IDS), values)


def run_dpo(settings, layout):
    trainer = make_trainer("dpo", settings, layout=layout)
    return results_only(trainer.train()), [weight.cpu() for weight in trainer.actor.parameters()]


class ReadsWeights(Callback):
    def on_step(self, event):
        assert all(weight.isfinite().all() for weight in event.trainer.actor.parameters())


class EvaluatesWeights(SFTTrainer):
    def evaluate(self):
        assert all(weight.isfinite().all() for weight in self.actor.parameters())
        return {}


def on_two_replicas(configs, jobs, folder):
    buckets.BUCKET_ELEMENTS = 4000
    layout, found = Layout.create(device=rank_device()), {}
    for name, config in configs.items():
        with all_resident():
            _, expected, whole = run_ppo(config, layout)
        with late_gathers() as pending:
            trainer, rows, idle = run_ppo(config, layout)
        found[name] = {"rows": rows, "expected": expected, "whole": whole, "idle": idle, "pending": pending}
        if name == "full":
            use_idle_critic(trainer, folder / "critic")
    with late_gathers():
        sft = jobs["sft"] | {"output": folder / "sft", "data.eval": None}
        # Only the second step is evaluated, so after the first it is the callback that must wait.
        EvaluatesWeights(load_config(None, sft, SFTConfig), layout=layout).train(callbacks=ReadsWeights())
    dpo = jobs["dpo"] | {"data.eval": None}
    with all_resident():
        expected = run_dpo(dpo | {"output": folder / "resident"}, layout)
    with late_gathers() as pending, recording() as operations:
        actual = run_dpo(dpo | {"output": folder / "late"}, layout)
    found["dpo"] = {"rows": actual, "expected": expected, "pending": pending, "operations": operations}
    return found


@pytest.fixture(scope="module")
def two_replicas(tmp_path_factory):
    folder = tmp_path_factory.mktemp("residency")
    sizes = {"hidden_size": 32, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(VOCAB), num_labels=1, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained(folder / "bert")
    make_tokenizer().save_pretrained(folder / "bert")
    settings = ppo_settings(folder / "ppo", num_hidden_layers=2) | SHORT
    cases = {
        "full": {"reward.model": str(folder / "bert")},
        "lora": {"lora.rank": 2, "train.precision": "bf16", "reward.model": settings["critic.path"]},
    }
    configs = {name: ppo_config(settings | keys) for name, keys in cases.items()}
    return run_ranks(2, on_two_replicas, configs, job_settings(folder), folder)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["full", "lora"])
def test_generation_has_no_gradients_and_half_of_each_idle_role(two_replicas, case):
    for found in two_replicas:
        idle, whole = found[case]["idle"], found[case]["whole"]
        assert idle["gradients"] == 0 and idle["actor"] == whole["actor"]
        for role in ("reference", "critic", "reward model"):
            assert idle[role] == pytest.approx(whole[role] / 2, rel=0.1), role


@pytest.mark.slow
@pytest.mark.parametrize("case", ["full", "lora", "dpo"])
def test_gathers_overlap_the_forward_pass_and_change_no_bit(two_replicas, case):
    for found in two_replicas:
        torch.testing.assert_close(found[case]["rows"], found[case]["expected"], rtol=0, atol=0)
        assert any(found[case]["pending"])
    replay([found["dpo"]["operations"] for found in two_replicas])


def test_a_critic_never_loads_the_base_that_it_shares(tmp_path):
    settings = ppo_settings(tmp_path) | {"critic.path": None, "reference.path": None, "lora.rank": 2}
    built, construct = [], GPTModel.__init__

    def record(model, *arguments, **options):
        construct(model, *arguments, **options)
        if not next(model.parameters()).is_meta:
            built.append({weight.data_ptr() for weight in model.layers.parameters()})

    with mock.patch.object(GPTModel, "__init__", record):
        trainer = PPOTrainer(ppo_config(settings))
    assert built[0] == built[1]
    # One replica has nothing to gather.
    assert not any(role.residency.flats for role in trainer.roles.loaded)
    assert held_bytes(trainer.roles)["gradients"] == 0
    largest = max(learner.optimizer.gradient_bytes for learner in trainer.learners)
    assert trainer.source.stream.engine.engine.cache.lent_bytes == largest


def test_an_offloaded_role_stays_active_while_a_step_uses_it_too(settings):
    trainer = PPOTrainer(ppo_config(settings | SHORT, train__offload=True), reward_fn=vowel_share)
    weights = list(trainer.reference.parameters())
    with trainer.roles.find(ReferenceRole).active():
        trainer.collect()
        assert all(weight.untyped_storage().nbytes() for weight in weights)
    assert not any(weight.untyped_storage().nbytes() for weight in weights)


def test_a_cache_gets_the_freed_memory_but_keeps_only_what_an_update_leaves(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (300, 2000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 1500)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 700)
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda _: {"inactive_split_bytes.all.current": 100})
    for lent_bytes, stays in ((0, True), (500, False)):
        pages = cache.KVCache(build("llama"), None)
        pages.model.layout = Layout(torch.device("cuda"))
        pages.lent_bytes, pages.entry_bytes, pages.capacity = lent_bytes, 1, 60
        assert (pages.budget_bytes(), pages.fits_beside_training) == (800, stays)
