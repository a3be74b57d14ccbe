"""A server computes with exactly the trainer's weights, however they are adapted, frozen or split."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from mpt import Actor, Layout, Tokenizer, UsageError
from mpt.config.parallel import ParallelConfig
from mpt.generation import Engine
from mpt.generation.server.reloading import Reloader
from mpt.generation.snapshot import MANIFEST_FILE, SnapshotWriter
from mpt.models.config import Adapter
from mpt.models.peft_format import PeftAdapter
from mpt.models.pretrained import Pretrained
from mpt.models.tuning import add_adapter
from mpt.parallel.weights import StoredShards
from mpt.rollout import RolloutConfig, RolloutRequest, SamplingConfig, build_rollout
from tests.generation.oracle import make_engine, token_logprobs
from tests.generation.serving import TOKEN, serving_here
from tests.gpu_path.test_graphs import assert_same_as_eager, graphed_engine
from tests.models.test_tuning import random_adapter
from tests.ranks import run_ranks
from tests.tiny import make_model, ppo_config, ppo_settings, save_model
from tests.training.recording import record_run

PROMPT, SAMPLING = [5, 6, 7], SamplingConfig(14, ignore_eos=True)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """`base` with its PEFT `adapter`, and `other`, which the servers start from."""
    folder = tmp_path_factory.mktemp("models")
    save_model(folder / "base")
    save_model(folder / "other", seed=1)
    random_adapter("llama").save_pretrained(folder / "adapter")
    return folder


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    monkeypatch.setenv("MPT_SERVER_TOKEN", TOKEN)


def adapted_actor(models, layout=None, **options):
    actor = Actor.from_pretrained(models / "base", layout, **options)
    imported = PeftAdapter(str(models / "adapter"), actor.origin)
    add_adapter(actor.model, imported.adapter, imported.weights)
    return actor


@torch.no_grad()
def scale_factors(actor, scale):
    for name, parameter in actor.named_parameters():
        if name.endswith("lora_B"):
            parameter.mul_(scale)


def sample(engine):
    (generation,) = engine.generate([PROMPT], SAMPLING, [0])
    return generation.tokens, generation.logprobs


def assert_samples_from(hf_model, tokens, logprobs):
    assert logprobs == pytest.approx(token_logprobs(hf_model, PROMPT, tokens), abs=2e-5)


def remote_keys(server, folder):
    return {"engine": "remote", "servers": [server.url], "weights_dir": str(folder)}


def remote_sample(remote):
    batch = remote.generate(RolloutRequest.of([np.array(PROMPT)], 0, seeds=[0]), SAMPLING)
    return batch.input_ids[0, len(PROMPT) :].tolist(), batch.logprobs[0, len(PROMPT) :].tolist()


def test_a_small_lora_update_reaches_a_bf16_server_whole(models, tmp_path):
    actor, tokenizer = adapted_actor(models, dtype=torch.bfloat16), Tokenizer.load(models / "base")
    served = Engine(Actor.from_pretrained(models / "other", dtype=torch.bfloat16).model, tokenizer)
    scale_factors(actor, 1e-3)
    with serving_here(served, weights_dir=str(tmp_path)) as server:
        remote, seen = build_rollout(RolloutConfig(**remote_keys(server, tmp_path)), actor, tokenizer), []
        for version in range(2):
            remote.sync_weights(version)
            torch.testing.assert_close(served.model.state_dict(), actor.model.state_dict(), rtol=0, atol=0)
            seen.append(remote_sample(remote))
            assert seen[-1] == sample(Engine(actor.model))
            scale_factors(actor, 2)
        remote.shutdown()
    assert seen[0] != seen[1]
    sent = StoredShards((tmp_path / "mpt_weights_1").glob("*.safetensors")).shapes
    assert {name.rpartition(".")[2] for name in sent} == {"lora_A", "lora_B"}


@pytest.mark.parametrize(
    "changes",
    [
        {"lora.rank": 2, "lora.targets": ["q_proj", "v_proj"], "model.num_layers_unfrozen": 2},
        {"lora.path": "adapter", "critic.on_actor": True, "critic.path": None},
        {"model.num_layers_unfrozen": 1},
    ],
    ids=["lora on top blocks", "lora.path and a value head", "frozen layers"],
)
def test_bf16_training_on_a_server_equals_training_in_place(models, tmp_path, changes):
    # With one sequence at a time, both engines multiply the same shapes, and so round alike.
    settings = ppo_settings(tmp_path) | changes | {"train.precision": "bf16", "rollout.prompts_per_step": 1}
    settings |= {"rollout.samples_per_prompt": 1, "algorithm.minibatches": 1, "rollout.ignore_eos": True}
    if "lora.path" in changes:
        settings["lora.path"] = str(models / "adapter")
    expected = record_run(ppo_config(settings, output=tmp_path / "local"))
    model = Actor.from_pretrained(models / "other", dtype=torch.bfloat16).model
    with serving_here(Engine(model, Tokenizer.load(models / "base")), weights_dir=str(tmp_path / "weights")) as server:
        keys = remote_keys(server, tmp_path / "weights")
        actual = record_run(ppo_config(settings, output=tmp_path / "remote", rollout=keys))
    assert actual["rollouts"] == expected["rollouts"]


def _send_and_receive_on_ranks(models, root):
    results = []
    for keys in ({"tp": 2}, {"pp": 2}):
        layout = Layout.create(ParallelConfig(**keys))
        engine = make_engine(models / "other", layout)
        Reloader(engine).reload(str(root / "whole"), "mpt_weights_0", 0)
        results.append(sample(engine))
        SnapshotWriter(adapted_actor(models, layout).model, root / next(iter(keys))).write(0)
    return results


def test_an_adapter_crosses_layouts_and_gives_pefts_logprobs(models, tmp_path):
    SnapshotWriter(adapted_actor(models).model, tmp_path / "whole").write(0)
    results, _ = run_ranks(2, _send_and_receive_on_ranks, models, tmp_path)
    for layout in ("tp", "pp"):
        engine = make_engine(models / "other")
        Reloader(engine).reload(str(tmp_path / layout), "mpt_weights_0", 0)
        results.append(sample(engine))
    for tokens, logprobs in results:
        assert_samples_from(random_adapter("llama"), tokens, logprobs)


def test_graphs_outlive_new_factors_but_not_another_adapter(models):
    engine, graphs = graphed_engine(Actor.from_pretrained(models / "other").model)
    reloader, actor, root = Reloader(engine), adapted_actor(models), str(models)
    writer, captured, seen = SnapshotWriter(actor.model, models), [], []

    def reload_and_sample(path):
        reloader.reload(root, path, 0)
        seen.append(assert_same_as_eager(engine))
        captured.append(len(graphs))

    reload_and_sample(writer.write(0))
    scale_factors(actor, 3)
    reload_and_sample(writer.write(1))
    assert captured[0] == captured[1] > 0
    assert seen[0] != seen[1]

    narrow = Actor.from_pretrained(models / "base")
    add_adapter(narrow.model, Adapter(1, 1, (("mlp.down",),), (2,)), actor.origin.weights())
    reload_and_sample(SnapshotWriter(narrow.model, models).write(2))
    reload_and_sample("other")
    assert captured[1] < captured[2] < captured[3]
    assert_samples_from(make_model(seed=1), *sample(engine))
    # The frozen weights that "other" replaced are read again.
    reload_and_sample("mpt_weights_0")
    assert seen[-1] == seen[0]


def test_a_broken_snapshot_leaves_the_old_weights_serving(models, tmp_path):
    root, engine = tmp_path / "weights", make_engine(models / "other")
    path = Path(root, SnapshotWriter(adapted_actor(models).model, root).write(0), MANIFEST_FILE)
    manifest = json.loads(path.read_text())
    other_norm = manifest["config"]["final_norm"] | {"eps": 1}
    for changes, cause in [
        ({"frozen": ".."}, "outside"),
        ({"frozen": None}, "has shape None"),
        ({"ranks": 2}, "cannot be read"),
        ({"adapter": manifest["adapter"] | {"rank": 4}}, "lora_A has shape"),
        ({"config": manifest["config"] | {"final_norm": other_norm}}, "final_norm.eps"),
    ]:
        path.write_text(json.dumps(manifest | changes))
        with pytest.raises(UsageError, match=cause):
            Reloader(engine).reload(str(root), "mpt_weights_0", 0)
    assert_samples_from(make_model(seed=1), *sample(engine))


def test_a_server_at_the_same_version_of_other_weights_is_reloaded(models, tmp_path):
    """As a server is that starts, or restarts, after step 0 has sent its weights."""
    with serving_here(make_engine(models / "other"), weights_dir=str(models)) as server:
        keys = remote_keys(server, models) | {"servers": [server.url.replace("//", "//user:password@")]}
        remote = build_rollout(RolloutConfig(**keys), adapted_actor(models))
        remote.sync_weights(0)
        assert server.call("/mpt/reload", {"path": "other", "version": 0}, TOKEN)[0] == 200
        assert_samples_from(random_adapter("llama"), *remote_sample(remote))
        remote.shutdown()


def test_only_old_snapshots_are_deleted(models, tmp_path):
    SnapshotWriter(adapted_actor(models).model, tmp_path).write(9)
    own = [tmp_path / name for name in ("mpt_weights_best/a", "mpt_weights_0/notes", "mpt_weights_7/model.safetensors")]
    for file in own:
        file.parent.mkdir()
        file.write_text("the user's")
    writer = SnapshotWriter(adapted_actor(models).model, tmp_path)
    for version in range(4):
        writer.write(version)
        writer.remove_old()
    assert all(file.read_text() == "the user's" for file in own)
    frozen = json.loads((tmp_path / "mpt_weights_3" / MANIFEST_FILE).read_text())["frozen"]
    folders = {file.parent.name for file in tmp_path.glob("*/mpt_*")}
    assert folders == {"mpt_weights_2", "mpt_weights_3", frozen}
    assert not (tmp_path / "mpt_weights_1").exists()


def test_a_server_that_gave_added_tokens_rows_reloads_its_original_folder(tmp_path):
    tokenizer = Tokenizer.load(save_model(tmp_path / "model"))
    tokenizer.hf.add_tokens(["<new>"])
    engine = Engine(Actor.from_pretrained(Pretrained(tmp_path / "model").fitted_to(tokenizer)).model, tokenizer)
    before = sample(engine)
    Reloader(engine).reload(str(tmp_path), "model", 1)
    assert (engine.version, engine.model.config.vocab_size, sample(engine)) == (1, 102, before)
