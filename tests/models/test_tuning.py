"""LoRA, frozen lower blocks, the extra heads and dropout: against peft and transformers, and across layouts."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from mpt import Actor, Critic, Layout, ParallelConfig, PPOTrainer, RewardModel, UsageError
from mpt.checkpoint.export import export_checkpoint
from mpt.models import LoraLinear, convert_to_lora_module
from mpt.models.dropout import Dropout
from mpt.models.scoring import forward_scores
from tests.models.oracle import IDS, Job, hf_gradients, hf_logprobs, make_samples
from tests.ranks import rank_device, run_ranks
from tests.tiny import EOS, make_model, ppo_config, ppo_settings, save_model
from tests.training.recording import assert_gradients_close

FAMILIES = ("gpt2", "llama", "opt", "bloom", "qwen3")
CLOSE = {"rtol": 1e-4, "atol": 2e-5}
load_hf = transformers.AutoModelForCausalLM.from_pretrained


def random_adapter(family, **options):
    torch.manual_seed(0)
    options = {"target_modules": "all-linear", "fan_in_fan_out": family == "gpt2"} | options
    return peft.get_peft_model(
        make_model(family), peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **options)
    )


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuning")
    for family in FAMILIES:
        save_model(folder / family, family)
        random_adapter(family).save_pretrained(folder / f"{family}-adapter")
    return folder


def export(job, folder):
    job.save_checkpoint(folder / "checkpoint")
    export_checkpoint(folder / "checkpoint", folder / "hf")
    return folder / "hf"


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *[(family, {}) for family in FAMILIES],
        ("llama", {"target_modules": ["v_proj", "q_proj", "up_proj"], "layers_to_transform": [1], "use_rslora": True}),
    ],
    ids=str,
)
def test_an_imported_adapter_trains_and_exports_as_in_peft(root, tmp_path, family, options):
    hf = random_adapter(family, **options).eval()
    hf.save_pretrained(tmp_path / "start")
    job = Job(root / family, lora__path=tmp_path / "start", train__recompute=True)
    expected = {
        name.removeprefix("base_model.model.").replace(".default", ""): each for name, each in hf_gradients(hf).items()
    }
    assert_gradients_close(job.hf_named(job.gradients()), expected)

    job.train_step()
    start, trained = hf(IDS).logits, job.role(IDS)
    assert (trained - start).abs().max() > 0.01
    reference = Actor(job.loader.reference(job.role, job.loader.origin))
    torch.testing.assert_close(reference(IDS), start, **CLOSE)
    folder = export(job, tmp_path)
    job.role.save_pretrained(tmp_path / "direct")
    adapted = peft.PeftModel.from_pretrained(load_hf(root / family), folder / "adapter")
    for model in (load_hf(folder), load_hf(tmp_path / "direct"), adapted):
        torch.testing.assert_close(model(IDS).logits, trained, **CLOSE)


def test_lora_keeps_one_frozen_base_and_saves_only_what_trains(tmp_path):
    settings = ppo_settings(tmp_path) | {"reference.path": None, "critic.path": None, "lora.rank": 2}
    trainer = PPOTrainer(ppo_config(settings, lora__targets=["q_proj", "down_proj"], train__recompute=True))
    actor, critic = trainer.actor.model, trainer.critic.model
    frozen = {name: each.clone() for name, each in actor.named_parameters() if not each.requires_grad}
    first, second = trainer.train()
    assert abs(first["kl/ref"]) < 1e-6 < abs(second["kl/ref"])
    assert dict(trainer.reference.named_parameters()).keys() == frozen.keys()
    for name, before in frozen.items():
        own, *others = (model.get_parameter(name) for model in (actor, critic, trainer.reference))
        assert torch.equal(own, before) and own.grad is None
        assert {other.data_ptr() for other in others} == {own.data_ptr()}
    assert critic.score.weight.abs().sum() > 0
    saved = {
        key.partition("@")[0] for file in (tmp_path / "output").glob("checkpoints/*/actor.*") for key in load_file(file)
    }
    modules = ("attention.query", "mlp.down")
    assert saved == {f"layers.{n}.{module}.lora_{kind}" for n in range(3) for module in modules for kind in "AB"}


@pytest.mark.parametrize("changes", [{"lora__rank": 2}, {"model__num_layers_unfrozen": 1}], ids=str)
def test_a_checkpoint_resumes_only_on_its_own_base(tmp_path, changes):
    base = save_model(tmp_path / "base")
    job, resumed = Job(base, **changes), Job(base, **changes)
    job.train_step()
    job.save_checkpoint(checkpoint := tmp_path / "checkpoint")
    resumed.load_checkpoint(checkpoint)
    assert resumed.train_step() == job.train_step()
    with pytest.raises(UsageError, match="trained other tensors"):
        Job(base).load_checkpoint(checkpoint)

    shutil.move(base, tmp_path / "moved")
    save_model(base, seed=1)
    with pytest.raises(UsageError, match="not the ones that it was trained on"):
        Job(base, **changes).load_checkpoint(checkpoint)
    with pytest.raises(UsageError, match="not the ones that it was trained on"):
        export_checkpoint(checkpoint, tmp_path / "hf")
    export_checkpoint(checkpoint, tmp_path / "hf", base=str(tmp_path / "moved"))
    resumed = Job(tmp_path / "moved", **changes)
    resumed.load_checkpoint(checkpoint)
    torch.testing.assert_close(load_hf(tmp_path / "hf")(IDS).logits, resumed.role(IDS), **CLOSE)


def test_lora_on_random_weights_exports(root, tmp_path):
    job = Job(root / "llama", lora__rank=2, model__random_init=True, model__num_layers_unfrozen=2, train__seed=3)
    job.train_step()
    torch.testing.assert_close(load_hf(export(job, tmp_path))(IDS).logits, job.role(IDS), **CLOSE)
    assert json.loads((tmp_path / "hf/adapter/adapter_config.json").read_text())["layers_to_transform"] == [1, 2]


def test_a_small_bf16_update_survives_the_merge(tmp_path):
    hf = make_model().bfloat16()
    hf.save_pretrained(save_model(tmp_path / "base"))
    job = Job(tmp_path / "base", lora__rank=2, train__precision="bf16", optim__lr=1e-5)
    job.train_step()
    name = "model.layers.0.mlp.up_proj.weight"
    job.role.save_pretrained(tmp_path / "direct")
    for folder in (export(job, tmp_path), tmp_path / "direct"):
        assert (load_hf(folder).get_parameter(name) != hf.get_parameter(name)).float().mean() > 0.9


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora__rank": 2, "lora__targets": ["q_prj"]}, "Did you mean q_proj"),
        ({"lora__alpha": 2}, "need lora.rank"),
        ({"lora__rank": -1}, "lora.rank"),
        ({"model__num_layers_unfrozen": 4}, "has 3 blocks"),
        ({"lora__path": "gpt2-adapter"}, "not an adapter for"),
        ({"lora__path": "qwen3-adapter"}, "has shape"),
        ({"lora__path": "llama-adapter", "lora__rank": 2}, "lora.rank disagrees"),
    ],
)
def test_bad_keys(root, monkeypatch, changes, message):
    monkeypatch.chdir(root)
    with pytest.raises(UsageError, match=message):
        Job("llama", **changes)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"use_dora": True}, "use_dora"), ({"bias": "all"}, "bias"), ({"rank_pattern": {"q_proj": 2}}, "rank_pattern")],
)
def test_other_kinds_of_adapter_are_refused(root, tmp_path, options, message):
    random_adapter("llama", **options).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=message):
        Job(root / "llama", lora__path=tmp_path)


def test_only_the_top_blocks_train(tmp_path):
    hf = make_model(tie_word_embeddings=False)
    job = Job(save_model(tmp_path / "base", tie_word_embeddings=False), model__num_layers_unfrozen=1)
    in_graph = []
    for block in job.model.layers.values():
        block.register_forward_hook(lambda _, __, output: in_graph.append(output[0].requires_grad))
    top = ("model.layers.2.", "model.norm.", "lm_head.")
    expected = {name: each for name, each in hf_gradients(hf).items() if name.startswith(top)}
    assert_gradients_close(job.hf_named(job.gradients()), expected)
    assert in_graph[:3] == [False, False, True]

    job.train_step()
    reference = job.loader.reference(job.role, job.loader.origin)
    torch.testing.assert_close(Actor(reference)(IDS), hf(IDS).logits, **CLOSE)
    for name, parameter in job.model.named_parameters():
        assert (reference.get_parameter(name).data_ptr() == parameter.data_ptr()) != parameter.requires_grad
    torch.testing.assert_close(load_hf(export(job, tmp_path))(IDS).logits, job.role(IDS), **CLOSE)


@pytest.mark.parametrize("changes", [{}, {"lora__rank": 2}], ids=str)
def test_a_value_head_on_the_actor(root, tmp_path, changes):
    job, samples = Job(root / "llama", value_head=True, **changes), make_samples()
    assert not forward_scores(job.model, job.microbatches())[:, 1].any()
    job.train_step()
    logprobs, values = torch.from_numpy(forward_scores(job.model, job.microbatches())).T
    hf, report = load_hf(export(job, tmp_path), output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(logprobs, hf_logprobs(hf, samples), **CLOSE)
    last_hidden = hf.model(torch.tensor(samples[0].prompt_ids)[None]).last_hidden_state[0, -1]
    torch.testing.assert_close(values[0], last_hidden @ job.model.score.weight[0], **CLOSE)
    assert values[0] != 0
    assert forward_scores(job.loader.reference(job.role, job.loader.origin), job.microbatches()).shape[1] == 1


@pytest.mark.parametrize(("family", "rank"), [("gpt2", 0), ("opt", 0), ("llama", 2)])
def test_a_new_reward_model_scores_padded_texts_that_end_in_eos(root, tmp_path, family, rank):
    job = Job(root / family, role=RewardModel, lora__rank=rank)
    other = Job(root / family, role=RewardModel, train__seed=1)
    assert job.model.score.weight.all() and not torch.equal(job.model.score.weight, other.model.score.weight)
    job.train_step()
    folder = export(job, tmp_path)
    batch = transformers.AutoTokenizer.from_pretrained(folder)(
        ["a dog<eos>", "b<eos>"], padding=True, return_tensors="pt"
    )
    ids, mask = batch.input_ids, batch.attention_mask
    expected = job.role(ids.masked_fill(mask == 0, EOS), mask)
    classifier = transformers.AutoModelForSequenceClassification
    torch.testing.assert_close(
        classifier.from_pretrained(folder)(ids, attention_mask=mask).logits[:, 0], expected, **CLOSE
    )
    torch.testing.assert_close(RewardModel.from_pretrained(folder)(ids, mask), expected, **CLOSE)
    if rank:
        adapted = peft.PeftModel.from_pretrained(
            classifier.from_pretrained(root / family, num_labels=1), folder / "adapter"
        )
        torch.testing.assert_close(adapted(ids[:1]).logits[:, 0], expected[:1], **CLOSE)
        continued = Job(root / family, role=RewardModel, lora__path=folder / "adapter")
        torch.testing.assert_close(continued.role(ids[:1]), expected[:1], **CLOSE)


def test_dropout_masks():
    x, keys = torch.ones(400, 250), torch.arange(400) * 7919
    first, second = (Dropout(0.3, keys)(x, site) for site in (0, 1))
    torch.testing.assert_close(first.unique(), torch.tensor([0, 1 / 0.7]))
    dropped = first == 0
    assert dropped.float().mean() == pytest.approx(0.3, abs=0.005)
    for neighbour in (second == 0, dropped.roll(1, 0), dropped.roll(1, 1)):
        assert (dropped & neighbour).float().mean() == pytest.approx(0.09, abs=0.005)


def test_dropout_sits_where_transformers_has_it(root):
    job = Job(root / "gpt2")
    (microbatch,) = job.microbatches(4096, (0.3, 1))
    batch, hf = microbatch.batch, make_model("gpt2").transformer
    assert len(batch.dropout.keys[: microbatch.rows[-1] + 1].unique()) == microbatch.rows[-1] + 1
    # The first sample's rows come first, and are one plain sequence.
    rows, sites = 9, [hf.drop, *(each for block in hf.h for each in (block.attn.resid_dropout, block.mlp.dropout))]
    for site, module in enumerate(sites):
        mask = batch.dropout(torch.ones(len(batch.ids), 32), site)[:rows]
        module.register_forward_hook(lambda _, __, output, mask=mask: output * mask)
    torch.testing.assert_close(
        job.model.run_stage(batch)[:rows], hf(batch.ids[None, :rows]).last_hidden_state[0], **CLOSE
    )
    assert not torch.equal(job.microbatches(4096, (0.3, 2))[0].batch.dropout.keys, batch.dropout.keys)
    assert np.array_equal(forward_scores(job.model, [microbatch]), forward_scores(job.model, job.microbatches(4096)))


# TP 4 copies both models' KV heads. PP 4 leaves a stage without blocks.
LAYOUTS = [(2, 2), (4, 1), (1, 4), (2, 1)]
VARIANTS = {
    "imported adapter": ("qwen3", {"lora__path": "qwen3-adapter"}),
    "fused adapter": ("gpt2", {"lora__rank": 2, "role": Critic}),
    "new adapter on top": ("llama", {"lora__rank": 2, "lora__targets": ["k_proj"], "model__num_layers_unfrozen": 1}),
    "top blocks": ("qwen3", {"model__num_layers_unfrozen": 1, "value_head": True}),
    "new reward head": ("llama", {"role": RewardModel}),
}


def gradients_after_a_step(root, variant, layout, tokens, recompute):
    family, changes = VARIANTS[variant]
    changes = changes | ({"lora__path": root / changes["lora__path"]} if "lora__path" in changes else {})
    job = Job(root / family, layout, train__recompute=recompute, optim__eps=1e-3, **changes)
    job.train_step()
    return job.gradients(tokens=tokens, dropout=(0.2, 5))


def on_each_layout(root):
    results = {}
    for tp, pp in LAYOUTS:
        layout = Layout.create(ParallelConfig(tp=tp, pp=pp), rank_device())
        results[tp, pp] = {name: gradients_after_a_step(root, name, layout, 12, pp < 4) for name in VARIANTS}
    return results


@pytest.mark.slow
def test_no_layout_changes_the_gradients(root):
    results = run_ranks(4, on_each_layout, root)[0]
    for variant in VARIANTS:
        expected = gradients_after_a_step(root, variant, Layout(), 4096, False)
        for layout in LAYOUTS:
            assert_gradients_close(results[layout][variant], expected)


def test_convert_to_lora_module():
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Sequential(torch.nn.Linear(7, 4, bias=False)))
    x = torch.randn(2, 3, 5)
    before, base = module(x), {name: each.clone() for name, each in module.named_parameters()}
    convert_to_lora_module(module, 2, alpha=6)
    layer = module[0]
    assert isinstance(module[1][0], LoraLinear) and (layer.lora_A.shape, layer.lora_B.shape) == ((2, 5), (7, 2))
    torch.testing.assert_close(module(x), before)
    module(x).square().sum().backward()
    torch.optim.SGD(module.parameters(), lr=0.1).step()
    product = layer.lora_B @ layer.lora_A
    assert product.all() and all(torch.equal(module.get_parameter(name), each) for name, each in base.items())
    torch.testing.assert_close(layer(x), x @ (layer.weight + 3 * product).T + layer.bias)


def test_convert_whole_models(root, tmp_path):
    hf = make_model("gpt2")
    before = hf(IDS).logits
    assert isinstance(convert_to_lora_module(hf, 2).transformer.h[0].attn.c_attn, LoraLinear)
    torch.testing.assert_close(hf(IDS).logits, before, **CLOSE)
    actor = convert_to_lora_module(Actor.from_pretrained(root / "gpt2"), 2)
    actor(IDS).square().mean().backward()
    torch.optim.SGD(actor.parameters(), lr=1).step()
    actor.save_pretrained(tmp_path)
    assert (actor(IDS) - before).abs().max() > 0.01
    torch.testing.assert_close(load_hf(tmp_path)(IDS).logits, actor(IDS), **CLOSE)
