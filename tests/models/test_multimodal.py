"""A text model inside a multimodal wrapper trains by itself, and is exported as the class that it came from."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mpt import Actor, GRPOConfig, GRPOTrainer, RewardModel, SFTConfig, SFTTrainer, UsageError, load_config
from mpt.models.pretrained import Pretrained
from tests.models.oracle import IDS, Job
from tests.models.test_tuning import CLOSE, export
from tests.supervised.runs import write_rows
from tests.tiny import VOCAB, WRAPPERS, classifier_class, language_model_class, make_model, make_tokenizer, save_model

QWEN = "model.language_model.layers."
# Some tensors of each family, as the published checkpoints name and shape them.
PUBLISHED = {
    "qwen3_5": {f"{QWEN}0.linear_attn.conv1d.weight": (64, 1, 4), f"{QWEN}1.self_attn.q_proj.weight": (128, 32)},
    "qwen3_5_moe": {
        f"{QWEN}0.mlp.experts.gate_up_proj": (8, 24, 32),
        f"{QWEN}0.mlp.shared_expert_gate.weight": (1, 32),
    },
    "gemma3": {"language_model.model.norm.weight": (32,), "multi_modal_projector.mm_soft_emb_norm.weight": (8,)},
}
PROCESSOR_FILE = "preprocessor_config.json"


def publish(folder, family):
    """Returns the model, and the tensors of its files that mpt does not train."""
    save_model(folder, family)
    hf = make_model(family)
    tensors = load_file(folder / "model.safetensors")
    if family != "gemma3":
        # The published experts are fused, but those of the multi-token prediction layer are not.
        tensors["mtp.layers.0.mlp.experts.0.up_proj.weight"] = torch.randn(12, 32).bfloat16()
        save_file(tensors, folder / "model.safetensors")
    (folder / PROCESSOR_FILE).write_text('{"size": 4}')
    return hf, {name: each for name, each in tensors.items() if "language_model" not in name and "lm_head" not in name}


def load_completely(model_class, folder):
    model, report = model_class.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize("family", WRAPPERS)
def test_the_text_model_trains_and_the_rest_is_exported_unchanged(tmp_path, family):
    hf, untrained = publish(tmp_path / "base", family)
    job = Job(tmp_path / "base")
    assert job.model.config.eos_ids == (0,)
    job.train_step()
    folder = export(job, tmp_path)
    exported = load_file(folder / "model.safetensors")
    assert exported.keys() == load_file(tmp_path / "base/model.safetensors").keys()
    assert {name: exported[name].shape for name in PUBLISHED[family]} == PUBLISHED[family]
    torch.testing.assert_close({name: exported[name] for name in untrained}, untrained, rtol=0, atol=0)
    assert (folder / PROCESSOR_FILE).read_text() == '{"size": 4}'
    loaded = load_completely(language_model_class(hf.config), folder)
    assert loaded.config.architectures == [type(hf).__name__]
    assert loaded.config.text_config.rope_parameters == hf.config.text_config.rope_parameters
    torch.testing.assert_close(loaded(IDS).logits, job.role(IDS), **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("family", WRAPPERS)
def test_an_adapter_loads_in_peft_and_comes_back(tmp_path, family, recwarn):
    hf, _ = publish(tmp_path / "base", family)
    job = Job(tmp_path / "base", lora__rank=2)
    job.train_step()
    folder = export(job, tmp_path)
    adapted = peft.PeftModel.from_pretrained(hf, folder / "adapter")
    assert not [each for each in recwarn if "missing" in str(each.message)]
    torch.testing.assert_close(adapted(IDS).logits, job.role(IDS), **CLOSE)
    torch.testing.assert_close(Actor.from_pretrained(folder)(IDS), job.role(IDS), **CLOSE)
    adapted.save_pretrained(tmp_path / "again")
    torch.testing.assert_close(Job(tmp_path / "base", lora__path=str(tmp_path / "again")).role(IDS), job.role(IDS))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_a_reward_model_with_added_tokens_exports_as_the_wrappers_classifier(tmp_path, family):
    hf, _ = publish(tmp_path / "base", family)
    make_tokenizer([*VOCAB, "<tool>"]).save_pretrained(tmp_path / "base")
    job = Job(tmp_path / "base", role=RewardModel)
    job.train_step()
    folder = export(job, tmp_path)
    loaded = load_completely(classifier_class(hf.config), folder)
    assert (loaded.config.text_config.vocab_size, loaded.config.text_config.pad_token_id) == (103, 102)
    torch.testing.assert_close(loaded(IDS).logits[:, 0], job.role(IDS), **CLOSE)
    torch.testing.assert_close(RewardModel.from_pretrained(folder)(IDS), job.role(IDS), **CLOSE)


def test_what_transformers_saves_loads_with_and_without_the_wrapper(tmp_path):
    make_model("qwen3_5_moe").save_pretrained(tmp_path / "base")
    text = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    text.save_pretrained(tmp_path / "text")
    assert not Pretrained(tmp_path / "text").is_multimodal
    for folder in ("base", "text"):
        torch.testing.assert_close(Actor.from_pretrained(tmp_path / folder)(IDS), text(IDS).logits, **CLOSE)


def test_the_delta_nets_fp32_tensors_lose_nothing_in_a_bf16_run(tmp_path):
    file = Path(save_model(tmp_path / "base", "qwen3_5"), "model.safetensors")
    endings = ("A_log", "linear_attn.norm.weight")
    tensors = {name: each if name.endswith(endings) else each.bfloat16() for name, each in load_file(file).items()}
    save_file(tensors, file)
    job = Job(file.parent, train__precision="bf16")
    job.role.save_pretrained(tmp_path / "direct")
    torch.testing.assert_close(load_file(tmp_path / "direct/model.safetensors"), tensors, rtol=0, atol=0)
    assert json.loads((tmp_path / "direct/config.json").read_text())["text_config"]["dtype"] == "bfloat16"

    # Adam's first step moves every weight by the learning rate, which bf16 could not resolve at this size.
    job = Job(file.parent, train__precision="bf16", optim__lr=1e-4)
    job.train_step()
    moved = job.model.blocks[0].attention.A_log - tensors[f"{QWEN}0.linear_attn.A_log"]
    torch.testing.assert_close(moved.abs(), torch.full((4,), 1e-4), rtol=0.02, atol=0)


@pytest.mark.parametrize(("job", "column"), [("sft", "image"), ("grpo", "images"), ("sft", "Videos")])
def test_a_row_with_an_image_is_refused_by_name(tmp_path, job, column):
    rows = [{"prompt": "a", "completion": "b", column: value} for value in (None, [], ["cat.png"])]
    settings = {"output": str(tmp_path / "run"), "data.train": write_rows(tmp_path / "rows.jsonl", rows)}
    trainer, schema = (SFTTrainer, SFTConfig) if job == "sft" else (GRPOTrainer, GRPOConfig)
    if job == "grpo":
        settings |= {"reward.function": "tests.tiny:vowel_share", "rollout.max_new_tokens": 4}
    settings["model.path"] = save_model(tmp_path / "base", "gemma3")
    with pytest.raises(UsageError, match=f"line 3: the column '{column}' holds an image or a video") as refusal:
        trainer(load_config(None, settings, schema))
    key, value = str(refusal.value).split()[-1].removesuffix(".").split("=")
    trainer(load_config(None, settings | {key: value}, schema))
