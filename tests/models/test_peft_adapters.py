"""Adapters that change more than the blocks' projections, as the real peft writes and runs them."""

import json

import peft
import pytest
import torch

from mpt import Actor, Critic, UsageError
from tests.models.oracle import IDS, Job, hf_gradients
from tests.models.test_tuning import CLOSE, export, load_hf, random_adapter
from tests.tiny import make_tokenizer, save_model
from tests.training.recording import assert_gradients_close

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TABLES = ["embed_tokens", "lm_head"]
OPTIONS = {
    "both saved": {"modules_to_save": TABLES},
    "embedding saved": {"modules_to_save": ["embed_tokens"]},
    "head saved": {"modules_to_save": ["lm_head"]},
    "kept tied": {"modules_to_save": TABLES, "ensure_weight_tying": True},
    "norms saved": {"modules_to_save": ["norm", "input_layernorm"], "layers_to_transform": [2]},
    "head adapted": {"target_modules": ["q_proj", "lm_head"]},
    "both adapted": {"target_modules": ["q_proj", *TABLES]},
    "some tokens": {"trainable_token_indices": [3, 90]},
    "plain": {},
}
CASES = [
    *[("llama", True, name, 101) for name in OPTIONS if name != "plain"],
    *[("llama", False, name, 101) for name in ("both saved", "both adapted", "some tokens")],
    *[("llama", True, name, 131) for name in ("both saved", "embedding saved", "head adapted", "some tokens", "plain")],
    ("llama", False, "both saved", 131),
    ("qwen3", True, "both saved", 110),
    ("opt", True, "both saved", 101),
    ("gpt2", True, "head saved", 101),
]


def resized(base, rows):
    hf = load_hf(base)
    hf.resize_token_embeddings(rows, mean_resizing=False)
    return hf


def save_trained_adapter(base, folder, rows, options, **saving):
    torch.manual_seed(0)
    options = json.loads(json.dumps({"target_modules": "all-linear"} | options))
    if "layers_to_transform" in options:
        options["target_modules"] = ["q_proj"]
    model = peft.get_peft_model(resized(base, rows), peft.LoraConfig(r=3, lora_alpha=5, **options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder, **saving)
    return model.eval()


@pytest.mark.parametrize(("family", "is_tied", "name", "rows"), CASES)
def test_it_gives_pefts_logits_and_exports_what_trained(tmp_path, family, is_tied, name, rows):
    # Qwen's embedding has spare rows, so resizing it to the tokenizer makes it smaller.
    stored_rows = 128 if family == "qwen3" else 101
    base = save_model(tmp_path / "base", family, tie_word_embeddings=is_tied, vocab_size=stored_rows)
    start = save_trained_adapter(base, tmp_path / "start", rows, OPTIONS[name])(IDS).logits
    job = Job(base, lora__path=tmp_path / "start")
    torch.testing.assert_close(job.role(IDS), start, **CLOSE)

    job.train_step()
    torch.testing.assert_close(Actor(job.loader.reference(job.role, job.loader.origin))(IDS), start, **CLOSE)
    folder = export(job, tmp_path)
    for model in (load_hf(folder), peft.PeftModel.from_pretrained(resized(base, rows), folder / "adapter")):
        torch.testing.assert_close(model(IDS).logits, job.role(IDS), **CLOSE)
    assert job.loader.trained("critic", Critic, job.loader.origin, None)[0](IDS).shape == IDS.shape


@pytest.mark.parametrize("name", ["both saved", "kept tied", "norms saved"])
def test_saved_modules_go_on_training_as_in_peft(tmp_path, name):
    base = save_model(tmp_path / "base")
    gradients = hf_gradients(save_trained_adapter(base, tmp_path / "start", 101, OPTIONS[name]))
    expected = {
        key.removeprefix("base_model.model.").replace(".default", "").replace(".modules_to_save", ""): gradient
        for key, gradient in gradients.items()
    }
    job = Job(base, lora__path=tmp_path / "start")
    assert_gradients_close(job.hf_named(job.gradients()), expected)


def test_a_tied_head_that_was_adapted_but_not_saved_comes_from_the_embedding(tmp_path):
    base = save_model(tmp_path / "base")
    hf = save_trained_adapter(base, tmp_path / "start", 101, OPTIONS["head adapted"], save_embedding_layers=False)
    torch.testing.assert_close(Job(base, lora__path=tmp_path / "start").role(IDS), hf(IDS).logits, **CLOSE)


def test_the_tokenizer_that_was_saved_with_new_rows_is_used(tmp_path):
    base, tokenizer = save_model(tmp_path / "base"), make_tokenizer()
    tokenizer.add_tokens(["<end>"])
    save_trained_adapter(base, tmp_path / "start", len(tokenizer), OPTIONS["both saved"])
    tokenizer.save_pretrained(tmp_path / "start")
    assert Job(base, lora__path=tmp_path / "start").loader.tokenizer.text_to_ids("<end>") == [101]


@pytest.mark.parametrize(
    ("field", "value"), [("r", 0), ("r", "3"), ("r", 10**12), ("lora_alpha", None), ("lora_alpha", float("nan"))]
)
def test_a_wrong_field_is_named(tmp_path, field, value):
    random_adapter("llama").save_pretrained(tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {field: value}))
    with pytest.raises(UsageError, match=f"has {field}={value}"):
        Job(save_model(tmp_path / "base"), lora__path=tmp_path)
