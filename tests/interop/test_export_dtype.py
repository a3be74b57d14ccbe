"""An export's type, and its report of how much of the update that keeps."""

import math
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from mpt.checkpoint import export_dtype
from mpt.checkpoint.saved_model import SavedModel
from tests import tiny
from tests.interop.test_megatron import export, read_tensors
from tests.supervised.runs import COMPLETIONS, make_trainer, write_rows


def train(folder, family="llama", vocab=tiny.VOCAB, **keys):
    """Three SFT steps in bf16 from a bf16 model. Returns the checkpoint."""
    tiny.make_model(family).bfloat16().save_pretrained(folder / "start")
    tiny.make_tokenizer(vocab).save_pretrained(folder / "start")
    settings = {
        "output": str(folder / "run"),
        "model.path": str(folder / "start"),
        "data.train": write_rows(folder / "rows.jsonl", COMPLETIONS),
        "train.steps": 3,
        "train.batch_size": 2,
        "train.precision": "bf16",
    }
    make_trainer("sft", settings | {key.replace("__", "."): value for key, value in keys.items()}).train()
    return folder / "run" / "checkpoints" / "checkpoint_3"


def flat(folder):
    return torch.cat([tensor.flatten() for _, tensor in sorted(read_tensors(folder).items())])


def percent_kept(start, exact, rounded):
    start, exact, rounded = (flat(folder).double() for folder in (start, exact, rounded))
    return math.floor(100 * max(0, 1 - (rounded - exact).norm() / (exact - start).norm()))


def reported(capsys):
    return int(re.findall(r"(\d+)%", capsys.readouterr().out)[-1])


@pytest.fixture(scope="module")
def small_update(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small_update")
    return folder, train(folder)


def test_a_small_update_is_not_rounded_away_by_default(small_update, tmp_path):
    folder, checkpoint = small_update
    start = flat(folder / "start")
    assert (flat(export(checkpoint, tmp_path / "rounded", dtype="bf16")) == start).float().mean() > 0.9
    for output in (folder / "run" / "hf", export(checkpoint, tmp_path / "default")):
        assert transformers.AutoModelForCausalLM.from_pretrained(output).dtype == torch.float32
        assert (flat(output) == start).float().mean() < 0.01


@pytest.mark.parametrize(
    ("family", "keys", "default"),
    [
        ("llama", {"optim__lr": 1e-4}, torch.float32),
        ("gpt2", {"optim__lr": 3e-2}, torch.bfloat16),
        ("gpt2", {"optim__lr": 3e-2, "model__num_layers_unfrozen": 1}, torch.bfloat16),
        ("llama", {"optim__lr": 3e-3, "lora__rank": 2}, torch.float32),
    ],
)
def test_the_report_agrees_with_the_files(family, keys, default, tmp_path, capsys):
    checkpoint = train(tmp_path, family, **keys)
    assert flat(tmp_path / "run" / "hf").dtype == default
    exact = export(checkpoint, tmp_path / "exact", dtype="fp32")
    assert "fp32, which keeps all" in capsys.readouterr().out
    for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        rounded = export(checkpoint, tmp_path / name, dtype=name)
        assert torch.equal(flat(rounded), flat(exact).to(dtype))
        assert transformers.AutoConfig.from_pretrained(rounded).dtype == dtype
        assert reported(capsys) == percent_kept(tmp_path / "start", exact, rounded)


@pytest.mark.parametrize("is_random", [False, True])
def test_a_run_takes_the_key_on_resume_and_reports(is_random, tmp_path, capsys):
    train(tmp_path, model__random_init=is_random)
    percent = re.search(r"fp32, which keeps all of the update. bf16 would keep (\d+)%", capsys.readouterr().out)[1]
    assert int(percent) < 50
    train(tmp_path, model__random_init=is_random, checkpoint__export_dtype="bf16")
    assert f"Warning: The export is in bf16, which keeps {percent}% of" in capsys.readouterr().out
    assert flat(tmp_path / "run" / "hf").dtype == torch.bfloat16


def test_a_start_from_the_hub_is_read_from_its_cache(small_update, tmp_path, monkeypatch):
    folder, checkpoint = small_update
    repository = tmp_path / "models--someone--model"
    shutil.copytree(folder / "start", repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    expected = export_dtype.choose_dtype(SavedModel(checkpoint), "auto")
    monkeypatch.setattr(SavedModel, "start_path", "someone/model")
    assert export_dtype.choose_dtype(SavedModel(checkpoint), "auto") == expected


def test_added_tokens_are_exported_and_their_start_is_no_update(tmp_path, capsys):
    checkpoint = train(tmp_path, vocab=[*tiny.VOCAB, "<tool>"], optim__lr=1e-6)
    assert reported(capsys) < 10
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "hf").lm_head.out_features == 102
    for name, source in (("trained", checkpoint), ("untrained", tmp_path / "start")):
        megatron = export(source, tmp_path / name, format="megatron")
        table = read_tensors(export(megatron, tmp_path / "back"))["model.embed_tokens.weight"].float()
        assert len(table) == 102
        torch.testing.assert_close(table[101], table[:101].mean(0), rtol=0.01, atol=1e-4)


def test_a_sample_of_rows_gives_nearly_the_same_share(tmp_path, monkeypatch):
    saved = SavedModel(train(tmp_path, "gpt2", optim__lr=1e-3))
    whole = export_dtype.kept_share(saved, torch.bfloat16)
    monkeypatch.setattr(export_dtype, "SAMPLED_WEIGHTS", 10_000)
    sampled = export_dtype.kept_share(saved, torch.bfloat16)
    assert sampled != whole
    assert sampled == pytest.approx(whole, abs=0.02)


@pytest.mark.parametrize("replacement", [None, "gpt2"])
def test_without_the_start_the_default_is_fp32(replacement, tmp_path, capsys):
    checkpoint = train(tmp_path, optim__lr=3e-2)
    shutil.rmtree(tmp_path / "start")
    if replacement:
        tiny.save_model(tmp_path / "start", replacement)
    capsys.readouterr()
    assert flat(export(checkpoint, tmp_path / "default")).dtype == torch.float32
    assert flat(export(checkpoint, tmp_path / "chosen", dtype="bf16")).dtype == torch.bfloat16
    assert capsys.readouterr().out.count(f"keeps is unknown: {tmp_path / 'start'}") == 2


def test_megatron_weights_take_the_type_too(small_update, tmp_path, capsys):
    folder, checkpoint = small_update
    assert flat(export(checkpoint, tmp_path / "default", format="megatron")).dtype == torch.float32
    assert reported(capsys) < 10
    assert flat(export(tmp_path / "default", tmp_path / "back", dtype="fp16")).dtype == torch.float16
    assert flat(export(folder / "start", tmp_path / "start", format="megatron")).dtype == torch.bfloat16


@pytest.mark.parametrize("role", ["actor", "critic"])
def test_a_format_1_checkpoint_is_measured(role, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(Path(__file__).parents[1] / "resilience" / "format_1")
    checkpoint = "output/checkpoints/checkpoint_2"
    exact = export(checkpoint, tmp_path / "exact", role=role)
    rounded = export(checkpoint, tmp_path / "rounded", role=role, dtype="bf16")
    assert torch.equal(flat(rounded), flat(exact).bfloat16())
    percent = reported(capsys)
    assert percent == percent_kept(Path("model"), exact, rounded) if role == "actor" else 0 < percent < 100
