"""What only the families with experts have: two layouts of their files, fixed biases, and tensors that are carried."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mpt import Actor, Critic, Layout, RewardModel, UsageError
from mpt.checkpoint.export import export_checkpoint
from mpt.models.pretrained import Pretrained
from mpt.parallel.axis import Axis
from tests.models.oracle import IDS, Job
from tests.models.test_tuning import CLOSE, export, load_hf
from tests.tiny import MOE_ARCHITECTURES, classifier_class, make_model, save_model

BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
# One tensor of each kind in the second layer, as the published checkpoints name and shape it.
PUBLISHED = {
    "qwen3_moe": {"mlp.gate.weight": (8, 32), "mlp.experts.7.up_proj.weight": (12, 32)},
    "mixtral": {"block_sparse_moe.gate.weight": (4, 32), "block_sparse_moe.experts.3.w2.weight": (32, 12)},
    "glm4_moe": {"mlp.experts.7.down_proj.weight": (32, 12), "mlp.shared_experts.up_proj.weight": (12, 32)},
    "gpt_oss": {"mlp.experts.gate_up_proj": (4, 32, 24), "mlp.experts.down_proj_bias": (4, 32)},
}


def weights_of(folder):
    return {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}


@pytest.mark.parametrize("family", MOE_ARCHITECTURES)
def test_fused_experts_load_and_export_under_the_published_names(tmp_path, family):
    hf = make_model(family)
    hf.config.save_pretrained(tmp_path / "fused")
    save_file(hf.state_dict(), tmp_path / "fused/model.safetensors")
    actor = Actor.from_pretrained(tmp_path / "fused")
    torch.testing.assert_close(actor(IDS), hf(IDS).logits, **CLOSE)
    actor.save_pretrained(tmp_path / "out")
    exported = weights_of(tmp_path / "out")
    assert {name: exported[f"model.layers.1.{name}"].shape for name in PUBLISHED[family]} == PUBLISHED[family]
    assert Pretrained(tmp_path / "out").config == actor.model.config
    if family == "qwen3_moe":
        assert json.loads((tmp_path / "out/config.json").read_text())["num_experts"] == 8


@pytest.mark.parametrize(
    ("family", "role"),
    [("qwen3_moe", Critic), ("mixtral", RewardModel), ("glm4_moe", Critic), ("gpt_oss", RewardModel)],
)
def test_a_trained_score_head_exports_as_a_classifier(tmp_path, family, role):
    job = Job(save_model(tmp_path / "base", family), role=role)
    job.train_step()
    folder = export(job, tmp_path)
    hf, report = classifier_class(job.loader.origin.hf_config).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    scores = job.role(IDS)
    last_scores = scores[:, -1] if role is Critic else scores
    assert last_scores.abs().min() > 0
    torch.testing.assert_close(hf(IDS).logits[:, 0], last_scores, **CLOSE)


def test_the_choice_bias_stays_fixed_and_fp32_through_checkpoints(tmp_path):
    base = save_model(tmp_path / "base", "glm4_moe")
    bias = weights_of(tmp_path / "base")[BIAS]
    job = Job(base, train__precision="bf16", optim__weight_decay=0.5)
    job.train_step()
    job.save_checkpoint(tmp_path / "checkpoint")
    export_checkpoint(tmp_path / "checkpoint", tmp_path / "hf", dtype="bf16")
    exported = weights_of(tmp_path / "hf")
    assert exported["lm_head.weight"].dtype == torch.bfloat16
    torch.testing.assert_close(exported[BIAS], bias, rtol=0, atol=0)

    # A fork takes the checkpoint's bias, and its reference keeps its own.
    fork = Job(save_model(tmp_path / "other", "glm4_moe", seed=1), train__precision="bf16")
    reference = Actor(fork.loader.reference(fork.role, fork.loader.origin))
    start = reference(IDS)
    fork.load_checkpoint(tmp_path / "checkpoint")
    assert torch.equal(fork.role(IDS), job.role(IDS))
    assert torch.equal(reference(IDS), start)


def add_mtp_layer(folder):
    tensors = weights_of(folder)
    mtp = {name.replace(".2.", ".3.", 1): each.bfloat16() for name, each in tensors.items() if ".layers.2." in name}
    mtp |= {"model.layers.3.eh_proj.weight": torch.randn(32, 64), "model.layers.3.steps": torch.tensor(7)}
    save_file(tensors | mtp, folder / "model.safetensors")
    return mtp


@pytest.mark.parametrize("changes", [{}, {"model__num_layers_unfrozen": 1}], ids=str)
def test_an_export_carries_the_mtp_layer(tmp_path, changes, monkeypatch):
    monkeypatch.setattr("mpt.models.export.FILE_BYTES", 50_000)
    base = save_model(tmp_path / "base", "glm4_moe")
    mtp = add_mtp_layer(tmp_path / "base")
    job = Job(base, **changes)
    job.train_step()
    job.role.save_pretrained(tmp_path / "direct")
    job.save_checkpoint(tmp_path / "checkpoint")

    shutil.move(base, tmp_path / "moved")
    if not changes:
        with pytest.raises(UsageError, match=r"does not train from.*base=PATH"):
            export_checkpoint(tmp_path / "checkpoint", tmp_path / "hf")
        save_model(base, "glm4_moe")
        with pytest.raises(UsageError, match="they have changed"):
            export_checkpoint(tmp_path / "checkpoint", tmp_path / "hf")
    export_checkpoint(tmp_path / "checkpoint", tmp_path / "hf", base=str(tmp_path / "moved"))
    for folder in (tmp_path / "direct", tmp_path / "hf"):
        exported = weights_of(folder)
        torch.testing.assert_close({name: exported[name] for name in mtp}, mtp, rtol=0, atol=0)
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        assert index["metadata"]["total_size"] == sum(each.nbytes for each in exported.values())
        torch.testing.assert_close(load_hf(folder)(IDS).logits, job.role(IDS), **CLOSE)


def test_a_layer_past_the_mtp_layers_is_refused(tmp_path):
    save_model(tmp_path, "glm4_moe", num_nextn_predict_layers=0)
    add_mtp_layer(tmp_path)
    with pytest.raises(UsageError, match=r"model\.layers\.3"):
        Actor.from_pretrained(tmp_path)


def test_a_split_that_the_experts_do_not_allow_is_refused_before_any_weight_is_read(tmp_path):
    transformers.AutoConfig.for_model("mixtral", num_local_experts=6).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=r"parallel.tp=4 cannot split 6 experts. These would work: 1, 2\."):
        Actor.from_pretrained(tmp_path, Layout(tp=Axis(4)))
