"""What apex and transformer-engine must do, on a GPU and with their extensions replaced alike."""

from dataclasses import replace

import torch

from mpt.config.parallel import OptimConfig
from mpt.interop.fp8 import check_fp8, use_fp8
from mpt.models.config import PROJECTIONS, Adapter, GPTConfig
from mpt.models.gpt import GPTModel
from mpt.models.tuning import add_adapter
from mpt.parallel.apex_adam import check_apex
from mpt.parallel.optimizer import ShardedAdam
from tests import tiny
from tests.parallel.test_optimizer import CONFIG, assert_matches_torch, train
from tests.supervised.runs import COMPLETIONS, make_trainer, write_rows

MODEL = GPTConfig(200, 2, 64, 96, 4, 32, num_kv_heads=2, gated_mlp=True, activation="silu")
VARIANTS = ({}, {"recompute": True}, {"lora": True})


def assert_apex_matches_torch(layout):
    check_apex(layout.device)
    norms, weights, adam = train(layout, replace(CONFIG, implementation="apex"))
    assert_matches_torch(norms, weights)
    for ours, expected in zip(adam.buckets, train(layout)[2].buckets, strict=True):
        torch.testing.assert_close(ours.state, expected.state)


class Drawn:
    """Random biases, norms and adapters too, the same on any layout."""

    def fill(self, shard):
        generator = torch.Generator().manual_seed(sum(shard.name.encode()))
        whole = torch.randn(shard.shape, generator=generator) * 0.1 + shard.name.endswith("norm.weight")
        # transformer-engine rounds an fp32 bias to bf16.
        shard.data.copy_(whole.bfloat16()[shard.index])


def gradients(layout, fp8, lora=False, **options):
    """Of two passes over 22 tokens, which FP8 must pad. Also returns the model."""
    model = GPTModel(MODEL, layout, weights=Drawn(), **options)
    if lora:
        add_adapter(model, Adapter(4, 8, tuple((name,) for name in PROJECTIONS), (0, 1)), Drawn())
    if fp8:
        check_fp8(MODEL, layout)
        use_fp8(model)
    adam = ShardedAdam(model, layout, OptimConfig(), model.tied_weight)
    adam.expect_backward(2)
    generator = torch.Generator().manual_seed(layout.dp.rank)
    for ids in torch.randint(200, (2, 2, 11), generator=generator).to(layout.device):
        model(ids, labels=ids.roll(1)).mean().backward()
    adam.finish_gradients()
    return {(shard.name, shard.offset): shard.data.cpu() for shard in adam.shards("gradient")}, model


def assert_fp8_is_near_bf16(layout):
    for options in VARIANTS:
        found, expected = (gradients(layout, fp8, dtype=torch.bfloat16, **options)[0] for fp8 in (True, False))
        # Gradients travel as E5M2, whose rounding is up to an eighth; a missing or doubled term is far outside this.
        matrices = [key for key in expected if "bias" not in key[0]]
        assert 0 < max((found[key] - expected[key]).norm() / expected[key].norm() for key in matrices) < 0.3


def sft_settings(folder):
    """Three steps on one batch, with sizes that FP8 accepts."""
    return {
        "model.path": tiny.save_model(folder / "model", intermediate_size=64, attention_bias=False, mlp_bias=False),
        "data.train": write_rows(folder / "rows.jsonl", COMPLETIONS),
        "train.batch_size": len(COMPLETIONS),
        "train.microbatch_tokens": 48,
        "train.precision": "bf16",
        "optim.lr": 3e-3,
    }


def sft_losses(settings, layout):
    trainer = make_trainer("sft", settings, layout=layout)
    return [next(value for name, value in trainer.train_step().items() if name.endswith("/loss")) for _ in range(3)]


def assert_learns_alike(settings, option, layout, tolerance):
    """The option must leave the loss within `tolerance` of the plain run's gain."""
    plain, found = sft_losses(settings, layout), sft_losses(settings | option, layout)
    gain = plain[0] - plain[-1]
    assert gain > 0.3
    assert max(abs(one - other) for one, other in zip(plain, found, strict=True)) < tolerance * gain
