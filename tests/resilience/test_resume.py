"""A resumed run is the run that was never stopped, on any layout."""

import json
import shutil

import pytest
import torch
import transformers

from mpt import Layout, PPOTrainer
from mpt.errors import UsageError
from tests.ranks import rank_device, run_ranks
from tests.resilience.runs import assert_same_output, stored_tensors, train
from tests.tiny import ppo_config, read_rows, save_model
from tests.training.recording import assemble, results_only


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_six_steps_equal_three_times_two(settings, out, tmp_path, precision):
    # With no reference.path, a resume could mistake the trained actor for the reference.
    settings |= {"train.precision": precision, "reference.path": None}
    train(settings, train__steps=6, output=tmp_path / "whole")
    assert [train(settings, train__steps=steps) for steps in (2, 4, 6, 6)] == [[1, 2], [3, 4], [5, 6], []]
    assert_same_output(out, tmp_path / "whole", 6)
    rows = read_rows(out / "metrics.jsonl")
    assert abs(rows[0]["kl/ref"]) < abs(rows[4]["kl/ref"]) / 3
    assert len({row["kl/coef"] for row in rows}) == 6
    assert len({(folder / "hf" / "model.safetensors").read_bytes() for folder in (out, tmp_path / "whole")}) == 1


def test_a_changed_reference_or_changed_data_is_refused(settings, tmp_path):
    reference = shutil.copytree(settings["reference.path"], tmp_path / "reference")
    settings["reference.path"] = str(reference)
    train(settings, train__steps=1)
    (tmp_path / "other.jsonl").write_text(json.dumps({"prompt": "other"}))
    with pytest.raises(UsageError, match=r"data\.train has changed.*train\.init_from"):
        train(settings, data__train=tmp_path / "other.jsonl")
    save_model(reference, seed=9, num_hidden_layers=2)
    with pytest.raises(UsageError, match="reference model's weights are not those"):
        train(settings)


def test_init_from_keeps_optimizer_data_position_and_controllers(settings, out, tmp_path):
    train(settings, train__steps=4, checkpoint__every=2)
    settings["train.init_from"] = str(out / "checkpoints" / "checkpoint_2")
    assert train(settings, train__steps=3, output=tmp_path / "fork") == [3]
    assert train(settings, train__steps=4, output=tmp_path / "fork") == [4]
    forked, original = (results_only(read_rows(folder / "metrics.jsonl")) for folder in (tmp_path / "fork", out))
    assert forked == original[2:]
    train(settings, train__steps=3, optim__lr=0, output=tmp_path / "still")
    before, after = map(stored_tensors, (settings["train.init_from"], tmp_path / "still/checkpoints/checkpoint_3"))
    assert all(torch.equal(before[name], after[name]) for name in before if name.startswith("actor.weight"))
    with pytest.raises(UsageError, match=r"raise train\.steps"):
        train(settings, train__steps=2, output=tmp_path / "late")
    with pytest.raises(UsageError, match="not a readable checkpoint"):
        train(settings, train__init_from=tmp_path / "nothing", output=tmp_path / "lost")


def test_the_export_is_the_trained_model(settings, out):
    trainer = PPOTrainer(ppo_config(settings, optim__lr=0.02))
    trainer.train()
    # Its next samples carry the log-probs of the weights in memory.
    sample = max(trainer.collect().samples, key=lambda each: len(each.completion_ids))
    ids, start = torch.tensor([*sample.prompt_ids, *sample.completion_ids]), len(sample.prompt_ids)

    def distance(folder):
        logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids[None]).logits[0, start - 1 : -1]
        logprobs = (logits / 0.8).log_softmax(-1).gather(1, ids[start:, None])[:, 0]
        return (logprobs - torch.as_tensor(sample.sampler_logprobs)).abs().max()

    assert distance(out / "hf") < 1e-4
    assert distance(settings["model.path"]) > 0.1


def train_on_ranks(config, copy):
    """Returns the optimizers' tensors as they were loaded, and as they are at the end."""
    trainer = PPOTrainer(config, layout=Layout.create(config.parallel, rank_device()))

    def held():
        groups = {group: shards for learner in trainer.learners for group, shards in learner.tensors().items()}
        wholes = {group: assemble(shards, trainer.layout.world) for group, shards in groups.items()}
        return {f"{group}.{name}": tensor for group, whole in wholes.items() for name, tensor in whole.items()}

    if copy:
        trainer.load_checkpoint(copy)
    loaded = held()
    trainer.train()
    return loaded, held()


def test_a_run_moves_from_tp_and_dp_to_pp_and_to_one_process(settings, out, tmp_path):
    train(settings, train__steps=3, output=tmp_path / "whole")
    _, saved = run_ranks(4, train_on_ranks, ppo_config(settings, train__steps=1, parallel__tp=2), None)[0]
    alone = shutil.copytree(out, tmp_path / "alone")
    config = ppo_config(settings, train__steps=3, parallel__pp=2)
    loaded, _ = run_ranks(2, train_on_ranks, config, out / "checkpoints" / "checkpoint_1")[0]
    assert all(tensor.any() for name, tensor in saved.items() if "score" not in name)
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
    assert train(settings, train__steps=3, output=alone) == [2, 3]
    for folder in (out, alone):
        assert_same_output(folder, tmp_path / "whole", 3, exact=False)
