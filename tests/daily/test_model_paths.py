"""A run, a checkpoint or an adapter serves wherever a model does. transformers and PEFT give the expected outputs."""

import json
import shutil

import pytest
import tokenizers
import torch
import transformers
from typer.testing import CliRunner

from mpt import Actor, GRPOConfig, GRPOTrainer, RewardModelConfig, RewardTrainer, UsageError, load_config, open_model
from mpt.checkpoint.convert import convert
from mpt.checkpoint.model_identity import model_digest
from mpt.cli.main import build_app
from mpt.config.export import ExportConfig
from mpt.data.tokenizer import Tokenizer
from mpt.models.pretrained import Pretrained
from mpt.parallel.axis import Axis
from tests.daily.conftest import trained
from tests.tiny import save_model

IDS = torch.tensor([[5, 17, 30, 2, 44, 9]])


@torch.no_grad()
def assert_same_logits(path, exported):
    expected = transformers.AutoModelForCausalLM.from_pretrained(exported, dtype=torch.float32)(IDS).logits
    actual = Actor.from_pretrained(open_model(path), dtype=torch.float32)(IDS)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("inner", ["", "checkpoints/checkpoint_2", "checkpoints/checkpoint_2/actor"])
def test_a_run_and_its_last_checkpoint_are_its_final_model(run, lora_run, inner):
    for folder in (run, lora_run):
        assert_same_logits(folder / inner, folder / "hf")


def test_an_adapter_brings_its_base_and_can_be_merged(lora_run, tmp_path):
    assert_same_logits(lora_run / "hf/adapter", lora_run / "hf")
    for name, source in (("adapter", lora_run / "hf/adapter"), ("run", lora_run)):
        assert_same_logits(lora_run / "hf", convert(ExportConfig(str(source), str(tmp_path / name))))


@pytest.mark.slow
def test_lora_on_a_checkpoint_with_a_reward_run_and_an_adapter_as_reference(keys, run, lora_run, tmp_path):
    reward_keys = {"output": tmp_path / "rm", "model.path": run, "train.steps": 1, "lora.rank": 2, "optim.lr": 0.1}
    reward_keys |= {"train.precision": "fp32", "train.batch_size": 1}
    pairs = [{"prompt": "a", "chosen": "bc", "rejected": "d"}]
    RewardTrainer(load_config(None, reward_keys, RewardModelConfig), pairs=pairs).train()
    keys = keys | {"output": tmp_path / "out", "model.path": run, "lora.rank": 2, "train.steps": 1, "data.eval": None}

    def trainer(reward, reference):
        return GRPOTrainer(load_config(None, keys | {"reward.model": reward, "reference.path": reference}, GRPOConfig))

    expected = trainer(tmp_path / "rm/hf", lora_run / "hf").train_step()
    (actual,) = trainer(tmp_path / "rm", lora_run / "hf/adapter").train()
    for name in ("reward/function/model", "kl/ref", "actor/grad_norm"):
        assert actual[name] == pytest.approx(expected[name], rel=1e-3)
    assert_same_logits(tmp_path / "out", tmp_path / "out/hf")


def test_a_plan_takes_a_run(keys, run, lora_run):
    def plan(*words):
        result = CliRunner().invoke(build_app(), ["plan", "--gpus=1", "--gpu-gib=8", "--job=sft", *words])
        assert result.exit_code == 0, result.exception
        return result.output.splitlines()[1:]

    assert plan(f"model.path={lora_run}") == plan(f"model.path={keys['model.path']}", "lora.rank=2")


def test_a_run_needs_only_its_weights_or_its_final_model(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    for file in copy.glob("checkpoints/*/*.exp_avg*"):
        file.unlink()
    assert open_model(copy).checkpoint == copy / "checkpoints/checkpoint_2"
    weights = copy / "checkpoints/checkpoint_2/actor.weight.00000.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"x")
    with pytest.raises(UsageError, match="does not match its checksum"):
        open_model(copy)
    shutil.rmtree(copy / "checkpoints")
    assert open_model(copy).path == str(copy / "hf")
    shutil.rmtree(copy / "hf")
    with pytest.raises(UsageError, match="no checkpoint and no final model"):
        open_model(copy)


@pytest.mark.parametrize(
    ("base", "message"), [(None, "does not name"), ("/no/such", "lora.path="), ("", "adapter too")]
)
def test_an_adapter_whose_base_is_unusable_is_refused(lora_run, tmp_path, base, message):
    folder = shutil.copytree(lora_run / "hf/adapter", tmp_path / "adapter")
    fields = json.loads((folder / "adapter_config.json").read_text())
    fields["base_model_name_or_path"] = str(folder) if base == "" else base
    (folder / "adapter_config.json").write_text(json.dumps(fields))
    with pytest.raises(UsageError, match=message):
        open_model(folder)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3"])
def test_an_export_invents_no_end_token(family, tmp_path):
    save_model(tmp_path / "model", family)
    (tmp_path / "model/generation_config.json").unlink()
    fields = json.loads((tmp_path / "model/config.json").read_text())
    fields.pop("eos_token_id", None)
    (tmp_path / "model/config.json").write_text(json.dumps(fields))
    origin = Pretrained(tmp_path / "model")
    origin.save_configs(tmp_path / "plain")
    assert Pretrained(tmp_path / "plain").config.eos_ids == origin.config.eos_ids
    origin.save_configs(tmp_path / "chat", end_ids={2})
    assert Pretrained(tmp_path / "chat").config.eos_ids == (*origin.config.eos_ids, 2)
    assert transformers.AutoConfig.from_pretrained(tmp_path / "plain").to_dict().get("eos_token_id") is None


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_run_stands_for_no_checkpoint_that_was_set_aside_and_hides_no_damage(run, tmp_path):
    saved = shutil.copytree(run, tmp_path / "run") / "checkpoints"
    shutil.rmtree(saved / "best_checkpoint")
    (saved / "checkpoint_2").rename(saved / "checkpoint_2.diverged")
    assert open_model(tmp_path / "run").checkpoint == saved / "checkpoint_1"
    edit_json((saved / "checkpoint_2.diverged").rename(saved / "checkpoint_2") / "manifest.json", step=7)
    with pytest.raises(UsageError, match=r"checkpoint_2.*Name an earlier checkpoint"):
        open_model(tmp_path / "run")


def test_a_lora_checkpoint_refuses_a_base_whose_config_has_changed(keys, tmp_path):
    base = shutil.copytree(keys["model.path"], tmp_path / "base")
    run = trained(keys | {"model.path": base, "lora.rank": 2, "train.steps": 1, "data.eval": None}, tmp_path / "run")
    edit_json(base / "config.json", rms_norm_eps=0.5)
    with pytest.raises(UsageError, match=r"config\.json of .* has changed, in .*eps"):
        open_model(run)


def test_a_resume_notices_another_scale_of_the_references_adapter(keys, lora_run, tmp_path):
    adapter = shutil.copytree(lora_run / "hf/adapter", tmp_path / "adapter")
    keys = keys | {"reference.path": adapter, "data.eval": None}
    trained(keys | {"train.steps": 1}, tmp_path / "run")
    edit_json(adapter / "adapter_config.json", lora_alpha=77)
    with pytest.raises(UsageError, match=r"reference\.path has changed"):
        trained(keys, tmp_path / "run")


def test_a_models_identity_covers_how_its_tokenizer_treats_text(keys):
    origin, tokenizer = open_model(keys["model.path"]), Tokenizer.load(keys["model.path"])
    digests = {model_digest(origin, tokenizer, Axis())}
    for stage, part in (("normalizer", tokenizers.normalizers.Lowercase()), ("decoder", tokenizers.decoders.CTC())):
        setattr(tokenizer.hf.backend_tokenizer, stage, part)
        digests.add(model_digest(origin, tokenizer, Axis()))
    without_backend = Tokenizer(transformers.ByT5Tokenizer())
    digests.add(model_digest(origin, without_backend, Axis()))
    assert len(digests) == 4


def test_a_fork_refuses_a_tokenizer_with_other_ids(keys, run, tmp_path):
    model = shutil.copytree(keys["model.path"], tmp_path / "model")
    stored = json.loads((model / "tokenizer.json").read_text())
    vocab = stored["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    edit_json(model / "tokenizer.json", **stored)
    fork = {"model.path": model, "train.init_from": run / "checkpoints/checkpoint_1"}
    with pytest.raises(UsageError, match="the token 'a' has another id"):
        trained(keys | fork, tmp_path / "fork")
