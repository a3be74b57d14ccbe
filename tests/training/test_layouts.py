"""The layout, the micro-batch size and the kernels never change the result."""

from pathlib import Path

import pytest
import torch

from mpt import Layout
from mpt.config.settings import to_yaml
from tests.ranks import device_of_ranks, has_gpus, rank_device, run_ranks, torchrun
from tests.tiny import VOCAB, WIDE_VOCAB, ppo_config, ppo_settings, save_model
from tests.training.recording import assert_same_run, record_run


def record_on_ranks(config):
    return record_run(config, layout=Layout.create(config.parallel, rank_device()))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    settings = ppo_settings(folder, vocab=WIDE_VOCAB)
    settings |= {"data.eval": str(folder / "prompts.jsonl"), "eval.samples_per_prompt": 2}
    settings["reward.model"] = save_model(folder / "reward", "gpt2", 3, labels=1, vocab=WIDE_VOCAB)
    return settings, record_run(ppo_config(settings))


def test_the_run_has_all_that_could_go_wrong(llama):
    _, run = llama
    assert len({len(row["completion_ids"]) for row in run["rollouts"][0]}) > 3
    assert {row["finish_reason"] for row in run["rollouts"][0]} == {"stop", "length"}
    for key in ("prompt_ids", "completion_ids"):
        assert {token // 128 for row in run["rollouts"][0] for token in row[key]} == {0, 1, 2, 3}, "a rank is idle"
    assert len(run["updates"]["actor"]) == 8
    groups = [{group for group, _ in microbatch} for microbatch in run["updates"]["actor"][0]["microbatches"]]
    assert sum(map(len, groups)) > len(set().union(*groups)), "no group is split"
    assert run["metrics"][0]["kl/ref"] > 1
    assert run["metrics"][0]["actor/clip_fraction"] > 0


@pytest.mark.parametrize(("tp", "pp", "dp"), [(2, 1, 1), (1, 2, 1), (1, 1, 2), (2, 2, 2)])
@pytest.mark.slow
def test_torchrun_equals_one_process(llama, tmp_path, tp, pp, dp):
    settings, expected = llama
    (tmp_path / "run.yaml").write_text(to_yaml(ppo_config(settings, output=tmp_path / "out")))
    layout = f"parallel.tp={tp}", f"parallel.pp={pp}"
    job = torchrun(tp * pp * dp, "-m", "tests.training.recording", tmp_path / "run.yaml", *layout)
    assert job.returncode == 0, job.stdout
    assert f"on {device_of_ranks(tp * pp * dp).type}," in job.stdout
    assert_same_run(torch.load(tmp_path / "out" / "record.pt"), expected)


@pytest.mark.parametrize(
    "changes", [{"train.microbatch_tokens": 1}, {"train.microbatch_tokens": 4096}, {"train.recompute": True}], ids=str
)
def test_memory_settings_change_nothing(llama, tmp_path, changes):
    settings, expected = llama
    assert_same_run(record_run(ppo_config(settings | changes, output=tmp_path)), expected)


@pytest.mark.parametrize(
    ("family", "fields", "ranks", "changes"),
    [
        pytest.param("gpt2", {}, 4, {"parallel.tp": 2, "parallel.pp": 2, "train.recompute": True}, id="gpt2"),
        pytest.param("llama", {"tie_word_embeddings": False}, 4, {"parallel.tp": 4}, id="fewer KV heads than ranks"),
        pytest.param("llama", {"vocab": VOCAB}, 2, {"parallel.tp": 2}, id="a rank with only padding"),
        pytest.param("gpt2", {"n_layer": 1}, 3, {"parallel.pp": 3}, id="fewer layers than stages"),
        pytest.param("llama", {}, 2, {"parallel.pp": 2, "rollout.prompts_per_step": 24}, id="several 1F1B calls"),
        pytest.param("llama", {}, 3, {"rollout.prompts_per_step": 1}, id="ranks with no samples"),
        pytest.param(
            "llama", {}, 2, {"parallel.pp": 2, "critic.on_actor": True, "critic.path": None}, id="value head on stages"
        ),
    ],
)
@pytest.mark.slow
def test_awkward_layouts(tmp_path, family, fields, ranks, changes):
    settings = ppo_settings(tmp_path, family, **{"vocab": WIDE_VOCAB} | fields) | {"train.steps": 1} | changes
    expected = record_run(ppo_config(settings, parallel__tp=1, parallel__pp=1))
    config = ppo_config(settings, output=tmp_path / "sharded", train__microbatch_tokens=8)
    assert_same_run(run_ranks(ranks, record_on_ranks, config)[0], expected)


@pytest.mark.parametrize(("family", "tp"), [("llama", 1), ("llama", 2), ("gpt2", 1)])
@pytest.mark.slow
def test_triton_kernels_equal_the_reference_implementations(tmp_path, family, tp):
    layers = {"n_layer" if family == "gpt2" else "num_hidden_layers": 1}
    small = {"train.steps": 1, "rollout.prompts_per_step": 2, "rollout.max_new_tokens": 4, "algorithm.epochs": 1}
    settings = ppo_settings(tmp_path, family, WIDE_VOCAB, **layers) | small
    expected = record_run(ppo_config(settings, kernels="torch"))
    config = ppo_config(settings, output=Path(tmp_path, "triton"), kernels="triton", parallel__tp=tp)
    if torch.cuda.is_available() and not has_gpus(tp):
        pytest.skip("these ranks would run on the CPU, and Triton's interpreter is off")
    assert_same_run(record_run(config) if tp == 1 else run_ranks(tp, record_on_ranks, config)[0], expected)
