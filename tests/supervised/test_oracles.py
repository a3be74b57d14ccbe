"""Losses and gradients against TRL's trainers, and against transformers for pretraining."""

import itertools

import numpy as np
import pytest
import torch
import transformers

from mpt import Actor, Layout, RewardModel
from mpt.algorithms.preferences import pairwise_loss
from mpt.models.masks import get_ltor_masks_and_position_ids
from mpt.parallel.weights import unique_weights
from mpt.rewards.models import ClassifierReward
from tests.data.tiny import assistant, user
from tests.supervised.runs import (
    CHAT_PAIRS,
    COMPLETIONS,
    PAIRS,
    RESETS,
    TEXTS,
    make_tokens,
    make_trainer,
    watch_gradients,
)
from tests.tiny import EOS, make_model, make_tokenizer, save_model
from tests.training.recording import assemble, assert_gradients_close

TAGGED_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<eos>"
    "{% endgeneration %}{% else %}{{ m.content }}<eos>{% endif %}{% endfor %}{{ 'a:' * add_generation_prompt }}"
)
SETTINGS = {"train.precision": "fp32", "train.microbatch_tokens": 48, "data.shuffle": False, "optim.clip_norm": None}


def assert_same_step(trainer, loss, model, folder):
    """Compares mpt's first step with the `loss` of a transformers model."""
    gradients = watch_gradients(trainer)
    metrics = trainer.train_step()
    assert metrics["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
    loss.backward()
    # Saved as weights, the gradients come back under mpt's names.
    for parameter in model.parameters():
        parameter.data = parameter.grad
    model.save_pretrained(folder / "gradients")
    ours = (RewardModel if hasattr(model, "score") else Actor).from_pretrained(folder / "gradients").model
    assert_gradients_close(gradients[0], assemble(unique_weights(ours, Layout(), ours.tied_weight), Layout().world))
    return metrics


def trl_loss(name, model, rows, folder, tokenizer=None, reference=None, **options):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    options |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    arguments = getattr(trl, f"{name}Config")(str(folder / "trl"), per_device_train_batch_size=len(rows), **options)
    trainer = getattr(trl, f"{name}Trainer")(
        model=model,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer or make_tokenizer(),
        **({"ref_model": reference} if reference else {}),
    )
    return trainer.compute_loss(trainer.model, next(iter(trainer.get_train_dataloader())))


@pytest.mark.parametrize(
    "rows",
    [
        [{"text": text} for text in [*TEXTS[:5], "ends<eos>"]],
        COMPLETIONS,
        [{"prompt": row["prompt"], "completion": row["chosen"]} for row in CHAT_PAIRS],
        [{"messages": [user(TEXTS[i]), assistant("hi"), user("and?"), assistant(TEXTS[i + 9])]} for i in range(4)],
    ],
    ids=["text", "completion", "chat completion", "messages"],
)
def test_sft_equals_trl(tmp_path, rows):
    settings = SETTINGS | {"model.path": save_model(tmp_path / "model"), "train.batch_size": len(rows)}
    model, tokenizer = make_model(), make_tokenizer()
    tokenizer.chat_template = TAGGED_TEMPLATE  # TRL needs the tags. mpt gets the same template without them.
    loss = trl_loss("SFT", model, rows, tmp_path, tokenizer, assistant_only_loss="messages" in rows[0])
    assert_same_step(make_trainer("sft", settings, examples=rows), loss, model, tmp_path)


def without_prompts(rows):
    return [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in rows]


@pytest.mark.parametrize("rows", [PAIRS, CHAT_PAIRS, without_prompts(CHAT_PAIRS)], ids=["text", "chat", "whole chats"])
def test_dpo_equals_trl(tmp_path, rows):
    settings = SETTINGS | {"model.path": save_model(tmp_path / "model"), "train.batch_size": len(rows)}
    settings |= {"reference.path": save_model(tmp_path / "reference", seed=1), "algorithm.beta": 0.3}
    model = make_model()
    loss = trl_loss("DPO", model, rows, tmp_path, reference=make_model(seed=1), beta=0.3)
    assert_same_step(make_trainer("dpo", settings, pairs=rows), loss, model, tmp_path)


@pytest.mark.parametrize(
    "rows",
    # TRL would append the EOS, which mpt's reward models never see after plain text.
    [CHAT_PAIRS, [{"chosen": f"{a}<eos>", "rejected": f"{b}<eos>"} for a, b in itertools.pairwise(TEXTS[:6])]],
    ids=["chat", "no prompt"],
)
def test_reward_equals_trl(tmp_path, rows):
    settings = SETTINGS | {"model.path": save_model(tmp_path / "model", labels=1), "train.batch_size": len(rows)}
    model, tokenizer = make_model(labels=1), make_tokenizer()
    tokenizer.pad_token = "~"  # With EOS as the pad, transformers would score the token before it.
    loss = trl_loss("Reward", model, rows, tmp_path, tokenizer)
    assert_same_step(make_trainer("reward", settings, pairs=rows), loss, model, tmp_path)


@pytest.mark.parametrize("rows", [PAIRS, CHAT_PAIRS], ids=["text", "chat"])
def test_the_exported_reward_model_scores_rollouts_as_it_was_trained(tmp_path, rows):
    settings = SETTINGS | {"model.path": save_model(tmp_path / "model"), "output": tmp_path / "out", "train.steps": 3}
    settings |= {"optim.lr": 1e-2, "data.chat_template": "{% for m in messages %}[{{ m.content }}]{% endfor %}"}
    last = make_trainer("reward", settings, pairs=rows, eval_pairs=rows).train()[-1]
    reward, prompts = ClassifierReward(str(tmp_path / "out" / "hf"), None, "cpu"), [row["prompt"] for row in rows]
    margins = np.subtract(*(reward(prompts, [row[side] for row in rows]) for side in ("chosen", "rejected")))
    assert last["eval/margin"] == pytest.approx(margins.mean(), rel=1e-4)
    assert last["eval/accuracy"] == pytest.approx((margins > 0).mean())
    assert last["eval/loss"] == pytest.approx(np.logaddexp(0, -margins).mean(), rel=1e-4)
    assert last["eval/loss"] < np.log(2)


def test_a_pair_computes_its_common_start_once(tmp_path):
    settings = SETTINGS | {"model.path": save_model(tmp_path / "model"), "train.batch_size": 1}
    trainer = make_trainer("reward", settings, pairs=[{"prompt": "x" * 40, "chosen": "yes", "rejected": "yo"}])
    assert trainer.train_step()["perf/tokens"] == 41 + 2 + 1


def test_the_pairwise_loss_does_not_overflow():
    margins = torch.tensor([-1e4, 0.0, 1e4], dtype=torch.float16, requires_grad=True)
    losses = pairwise_loss(margins)
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([1e4, np.log(2), 0])
    assert margins.grad.tolist() == [-1, -0.5, 0]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    model = save_model(folder / "model", "gpt2")
    return {"model.path": model, "data.train": make_tokens(folder / "tokens", model), "data.sequence_length": 20}


@pytest.mark.parametrize("resets", list(itertools.product([False, True], repeat=3)), ids=str)
def test_pretraining_equals_transformers(corpus, tmp_path, resets):
    settings = SETTINGS | corpus | {f"data.{key}": value for key, value in zip(RESETS, resets, strict=True)}
    trainer = make_trainer("pretrain", settings | {"train.batch_size": 30, "train.hidden_dropout": 0})
    stream = torch.tensor([token for ids in make_tokenizer()(TEXTS)["input_ids"] for token in (*ids, EOS)])
    tokens, labels = stream[:600].view(30, 20), stream[1:601].view(30, 20)
    assert (tokens[:, 0] == EOS).any() and (tokens[:, -1] == EOS).any()
    blocked, loss_mask, positions = get_ltor_masks_and_position_ids(tokens, EOS, *resets)
    model = transformers.AutoModelForCausalLM.from_pretrained(corpus["model.path"])
    logits = model(tokens, attention_mask=(blocked * -1e30).expand(30, -1, -1, -1), position_ids=positions).logits
    losses = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none")
    assert_same_step(trainer, (losses * loss_mask).sum() / loss_mask.sum(), model, tmp_path)
