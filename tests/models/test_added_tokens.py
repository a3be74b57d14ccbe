"""A token that was added to the tokenizer gets a row in every model, and in the export."""

import json
import math

import peft
import pytest
import torch
import transformers
from typer.testing import CliRunner

from mpt import Actor, Layout, ParallelConfig, PPOTrainer, RewardModel, SFTTrainer, load_config
from mpt.cli.main import build_app
from mpt.config.reward import RewardConfig
from mpt.config.supervised import SFTConfig
from mpt.data.tokenizer import Tokenizer
from mpt.models.pretrained import Pretrained
from mpt.rewards.replica_model import ReplicaRewardModel
from mpt.training.roles import FrozenRewardRole
from tests.models.oracle import IDS, Job, hf_gradients
from tests.models.test_tuning import CLOSE, export, load_hf
from tests.ranks import rank_device, run_ranks
from tests.tiny import VOCAB, make_tokenizer, ppo_config, ppo_settings, save_model
from tests.training.recording import assert_gradients_close

# They reach past the 128 rows to which the old vocabulary was padded, and so onto a second TP rank.
ADDED = [f"<{number}>" for number in range(30)]
ROWS = len(VOCAB) + len(ADDED)
NEW_IDS = torch.cat((IDS, torch.tensor([[101, 130], [129, 5]])), dim=1)
VARIANTS = {"full": {}, "lora": {"lora__rank": 2}, "top blocks": {"model__num_layers_unfrozen": 1}}


def add_tokens(folder, tokens=ADDED):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(tokens)
    tokenizer.save_pretrained(folder)
    return folder


@torch.no_grad()
def grown_by_hand(hf):
    hf.resize_token_embeddings(ROWS, mean_resizing=False)
    for table in filter(None, (hf.get_input_embeddings(), hf.get_output_embeddings())):
        table.weight[len(VOCAB) :] = table.weight[: len(VOCAB)].mean(0)
    return hf


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("added")
    for name, is_tied in (("tied", True), ("untied", False)):
        add_tokens(save_model(folder / name, tie_word_embeddings=is_tied))
    return folder


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("head", ["tied", "untied"])
def test_new_rows_start_at_the_mean_train_and_are_exported(root, tmp_path, head, variant):
    job, hf = Job(root / head, **VARIANTS[variant]), grown_by_hand(load_hf(root / head))
    start = hf(NEW_IDS).logits
    torch.testing.assert_close(job.role(NEW_IDS), start, **CLOSE)
    gradients, expected = job.hf_named(job.gradients()), hf_gradients(hf)
    tables = [name for name in expected if name.endswith(("embed_tokens.weight", "lm_head.weight"))]
    assert_gradients_close({name: gradients[name] for name in tables}, {name: expected[name] for name in tables})

    job.train_step()
    trained, folder = job.role(NEW_IDS), export(job, tmp_path)
    torch.testing.assert_close(Actor(job.loader.reference(job.role, job.loader.origin))(NEW_IDS), start, **CLOSE)
    torch.testing.assert_close(load_hf(folder)(NEW_IDS).logits, trained, **CLOSE)
    resumed = Job(root / head, **VARIANTS[variant])
    resumed.load_checkpoint(tmp_path / "checkpoint")
    assert resumed.train_step() == job.train_step()
    if variant == "lora":
        adapted = peft.PeftModel.from_pretrained(hf, folder / "adapter")
        torch.testing.assert_close(adapted(NEW_IDS).logits, trained, **CLOSE)
        continued = Job(root / head, lora__path=folder / "adapter")
        torch.testing.assert_close(continued.role(NEW_IDS), trained, **CLOSE)
        assert continued.model.is_tied == (head == "tied")


def test_lora_learns_to_write_each_new_token(root, tmp_path):
    settings = {"model.path": str(root / "tied"), "output": str(tmp_path), "lora.rank": 2, "optim.lr": 0.03}
    config = load_config(None, settings | {"train.steps": 20, "train.batch_size": 2}, SFTConfig)
    SFTTrainer(config, examples=[{"prompt": "a", "completion": "<3>"}, {"prompt": "b", "completion": "<29>"}]).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    written = load_hf(tmp_path / "hf").generate(**tokenizer(["a", "b"], return_tensors="pt"), max_new_tokens=1)
    assert tokenizer.batch_decode(written) == ["a<3>", "b<29>"]


def test_the_generate_command_reads_a_new_token(root):
    settings = [f"model.path={root / 'untied'}", "prompt=a<29>", "rollout.temperature=0", "rollout.max_new_tokens=1"]
    result = CliRunner().invoke(build_app(), ["generate", "train.precision=fp32", *settings])
    logits = grown_by_hand(load_hf(root / "untied"))(torch.tensor([[VOCAB.index("a"), ROWS - 1]])).logits
    assert result.stdout == VOCAB[logits[0, -1].argmax()] + "\n"


def test_a_pad_token_alone_leaves_the_base_frozen(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(save_model(tmp_path / "base"))
    job = Job(tmp_path / "base", lora__rank=2)
    job.train_step()
    assert all("lora" in name for name in job.gradients())
    torch.testing.assert_close(load_hf(export(job, tmp_path))(IDS).logits, job.role(IDS), **CLOSE)


def test_gemmas_image_placeholder_leaves_the_base_frozen(tmp_path):
    add_tokens(save_model(tmp_path, "gemma3_text"), ["<image_soft_token>"])
    file = tmp_path / "tokenizer_config.json"
    published = {"extra_special_tokens": {"image_token": "<image_soft_token>"}}
    file.write_text(json.dumps(json.loads(file.read_text()) | published))
    job = Job(tmp_path, lora__rank=2)
    assert job.model.added_tokens == 1
    assert all("lora" in name for name in job.gradients())


def gradients_after_a_step(root, layout):
    results = {}
    for head, variant in (("untied", "full"), ("tied", "lora"), ("untied", "top blocks")):
        job = Job(root / head, layout, optim__eps=1e-3, **VARIANTS[variant])
        job.train_step()
        results[variant] = job.gradients(), str(job.loader.fingerprint(job.loader.origin))
    return results


def on_four_ranks(root):
    return gradients_after_a_step(root, Layout.create(ParallelConfig(tp=2, pp=2), rank_device()))


def test_no_layout_changes_the_new_rows_or_the_fingerprint(root):
    sharded = run_ranks(4, on_four_ranks, root)[0]
    for variant, (gradients, fingerprint) in gradients_after_a_step(root, Layout()).items():
        assert_gradients_close(sharded[variant][0], gradients)
        assert sharded[variant][1] == fingerprint


def test_ppo_in_bf16_with_a_reference_a_critic_and_a_reward_model_of_their_own(tmp_path):
    settings = ppo_settings(tmp_path)
    for key in ("model.path", "reference.path", "critic.path"):
        add_tokens(settings[key])
    config = ppo_config(settings, reward__model=settings["critic.path"], train__steps=1, train__precision="bf16")
    trainer = PPOTrainer(config, prompts=["a<29>", "<0>b<28>"])
    (row,) = trainer.train()
    models = (trainer.actor.model, trainer.critic.model, trainer.reference, trainer.roles.find(FrozenRewardRole).model)
    assert {model.config.vocab_size for model in models} == {ROWS} and math.isfinite(row["actor/loss"])
    assert json.loads((tmp_path / "output/hf/config.json").read_text())["vocab_size"] == ROWS


def test_reward_models_read_new_tokens_as_the_mean_row(tmp_path):
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    ours = add_tokens(save_model(tmp_path / "llama", labels=1))
    reward = RewardModel.from_pretrained(Pretrained(ours).fitted_to(Tokenizer.load(ours)))
    torch.testing.assert_close(reward(NEW_IDS[:1]), grown_by_hand(load(ours))(NEW_IDS[:1]).logits[0], **CLOSE)

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=len(VOCAB), num_labels=1, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path / "bert")
    make_tokenizer().save_pretrained(tmp_path / "bert")
    reward = ReplicaRewardModel(RewardConfig(model=str(add_tokens(tmp_path / "bert"))), Layout(), 1)
    torch.testing.assert_close(reward.model.state_dict(), grown_by_hand(load(tmp_path / "bert")).state_dict())
