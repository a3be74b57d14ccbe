"""The planner's exact figures against a real trainer's tensors, and the command."""

import re

import pytest
from typer.testing import CliRunner

from mpt import GRPOConfig, Layout, PPOTrainer, load_config
from mpt.cli.main import build_app
from mpt.config.parallel import ParallelConfig
from mpt.config.supervised import SFTConfig
from mpt.planning.job import Cluster, Job
from mpt.planning.plan import Planner
from tests.planning.shapes import SHAPES, config_folder
from tests.ranks import run_ranks
from tests.tiny import ppo_config, ppo_settings, save_model


def size_of(tensors):
    storages = [tensor.untyped_storage() for tensor in tensors if tensor is not None]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measure(config):
    """What a real trainer holds in each update and while it generates, by kind."""
    critic, rollout = config.critic, config.rollout
    apart = (critic.ranks, ParallelConfig(critic.tp, critic.pp)) if critic.ranks else None
    if rollout.ranks:
        apart = rollout.ranks, rollout.own_layout(config.parallel, 0)
    layout = Layout.create(config.parallel, Layout().device, apart, "rollout" if rollout.ranks else "critic")
    prompts = [letter * 20 for letter in "abcdefgh"]
    trainer = PPOTrainer(config, prompts=prompts, layout=layout)
    roles = trainer.roles.loaded
    buckets = [bucket for each in trainer.learners for bucket in each.optimizer.buckets]

    def held():
        weights = [weight for role in roles for weight in role.residency.idle_tensors(role.model)]
        weights += [flat.weights for role in roles for flat in role.residency.flats if flat.is_whole]
        weights += trainer.sampler.module.parameters() if trainer.sampler.module else ()
        gradients = [bucket.gradients for bucket in buckets]
        state = [tensor for bucket in buckets for tensor in bucket.state.values()]
        optimizer = size_of(weights + gradients + state) - size_of(weights + gradients)
        return {"weights": size_of(weights), "gradients": size_of(gradients), "optimizer": optimizer}

    found = {}
    for phase, role in zip(("update", "critic"), trainer.roles.trained, strict=False):
        with trainer.roles.updating(), role.active():
            role.learner.optimizer.hold_gradients()
            found[phase] = held()
            role.learner.optimizer.zero_gradients()
    with trainer.roles.optimizers_parked(), trainer.sampler.active(trainer.source and trainer.source.free_engine):
        if trainer.source:
            trainer.source.stream.take(0)
            cache = trainer.source.stream.engine.engine.cache
            found["generate"] = held() | {"cache": size_of(each for layer in cache.layers for each in layer)}
    trainer.close()
    return layout.placement, layout.pp.rank, found


def measure_all(configs):
    return list(map(measure, configs))


def assert_exact(config, results):
    planner = Planner(Job(config, tokens=20), Cluster(len(results), 80))
    plans = {ranks.placement: ranks for ranks in planner.plan(planner.given)}
    for placement, stage, found in results:
        for phase, kinds in found.items():
            planned = plans[placement].stages[stage][phase]
            assert {kind: sum(v for name, v in planned.items() if name.endswith(kind)) for kind in kinds} == kinds


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    changes = {"reward.model": save_model(folder / "reward", "gpt2", labels=1), "rollout.prompts_per_step": 4}
    return ppo_settings(folder) | changes | {"rollout.max_new_tokens": 2, "train.precision": "bf16"}


SHARED = {"reference.path": None, "critic.path": None}


@pytest.mark.parametrize(
    "changes",
    [
        {"train.precision": "fp32", "rollout.max_batch": 5},
        {"train.offload": True, "rollout.cache_gib": 2e-5},
        SHARED | {"lora.rank": 2, "train.offload": True},
        SHARED | {"model.num_layers_unfrozen": 1, "critic.on_actor": True},
        {"algorithm.kl_coef": 0, "reference.path": None},
    ],
    ids=str,
)
def test_weights_optimizer_and_cache_are_exact(settings, changes):
    config = ppo_config(settings | changes)
    assert_exact(config, [measure(config)])


@pytest.mark.parametrize(
    ("family", "cache_gib"), [("qwen3_5_text", None), ("qwen3_5_text", 2e-5), ("gemma3_text", None)]
)
def test_the_pools_of_recurrent_and_windowed_layers_are_exact(settings, tmp_path, family, cache_gib):
    config = ppo_config(
        settings | SHARED | {"model.path": save_model(tmp_path, family), "rollout.cache_gib": cache_gib}
    )
    assert_exact(config, [measure(config)])


def test_they_are_exact_on_every_rank(settings, tmp_path):
    experts = SHARED | {"model.path": save_model(tmp_path, "qwen3_moe", moe_intermediate_size=64)}
    layouts = [
        {"parallel.pp": 2, "parallel.virtual_stages": 2},
        SHARED | {"parallel.tp": 2, "parallel.pp": 2, "lora.rank": 2},
        {"critic.ranks": 2, "critic.tp": 2, "train.offload": True},
        {"parallel.pp": 2, "rollout.pp": 1, "rollout.tp": 2, "reward.tp": 1, "reward.pp": 1},
        SHARED | {"parallel.tp": 2, "rollout.tp": 1, "lora.rank": 2},
        {"rollout.ranks": 2, "rollout.tp": 2},
        *(experts | {"parallel.ep": ep} for ep in (1, 2, 4)),
    ]
    configs = [ppo_config(settings | layout) for layout in layouts]
    by_layout = list(zip(*run_ranks(4, measure_all, configs), strict=True))
    for config, results in zip(configs, by_layout, strict=True):
        assert_exact(config, results)
    # The actor has three layers of eight experts, each with three bf16 matrices. Idle roles keep a quarter at any EP.
    expert_bytes = 3 * 8 * 3 * 32 * 64 * 2
    whole, half, quarter = (results[0][2]["generate"]["weights"] for results in by_layout[-3:])
    assert (whole - half, half - quarter) == (expert_bytes / 2, expert_bytes / 4)


def plan(folder, shape, *words):
    result = CliRunner().invoke(build_app(), ["plan", *words, f"model.path={config_folder(folder, SHAPES[shape])}"])
    return result.output if result.exit_code == 0 else str(result.exception)


@pytest.mark.parametrize(
    ("recipe", "shape", "gpus"),
    [("gsm8k_ppo", "0.5b", 1), ("gsm8k_grpo", "0.5b", 1), ("ppo_8b", "8b", 8), ("ppo_70b", "70b", 64)],
)
def test_recipes_fit_the_gpus_that_they_name(tmp_path, recipe, shape, gpus):
    # The cards that are sold as 80 GB have 79 GiB or a little more.
    text = plan(tmp_path, shape, recipe, f"--gpus={gpus}", "--gpu-gib=79")
    assert text.count("Fits:") and "Does not fit" not in text and "cannot run" not in text, text
    assert ("critic weights" in text) == ("ppo" in recipe)


@pytest.mark.parametrize(
    ("recipe", "shape", "gpus"),
    [
        ("grpo_30b_a3b_lora", "30b-a3b", 1),
        ("grpo_30b_a3b", "30b-a3b", 16),
        ("grpo_qwen3_5_lora", "qwen3.5-9b", 1),
        ("grpo_qwen3_5", "qwen3.5-9b", 8),
    ],
)
def test_the_recipes_for_mixtures_and_hybrids_fit_too(tmp_path, recipe, shape, gpus):
    config = load_config(recipe, {"model.path": config_folder(tmp_path, SHAPES[shape])}, GRPOConfig)
    planner = Planner(Job(config), Cluster(gpus, 79))
    plans = planner.plan(planner.given)
    assert planner.fits(plans) and plans[0].cache_share == 1


def test_the_search_splits_experts_and_names_the_splits_that_work(tmp_path):
    fields = SHAPES["30b-a3b"] | {"num_hidden_layers": 2, "num_experts": 12, "moe_intermediate_size": 16384}
    words = "plan", "--job=sft", "--gpus=8", "--gpu-gib=16", f"model.path={config_folder(tmp_path, fields)}"
    text = CliRunner().invoke(build_app(), [*words, "parallel.ep=8"]).output
    assert "cannot split 12 experts" in text and "would work: 1, 2, 4." in text
    assert re.search(r"Recommended: .* parallel.ep=[24] .*\nTP .* \(EP [24]\)", text) and "Fits:" in text, text


def test_cp_makes_room_for_long_samples(tmp_path):
    qwen3_8b = {"model_type": "qwen3", "num_hidden_layers": 36, "intermediate_size": 12288, "vocab_size": 151936}
    keys = {"model.path": config_folder(tmp_path, SHAPES["8b"] | qwen3_8b), "train.recompute": True}
    config = load_config(None, keys | {"parallel.tp": 2, "parallel.cp": 4}, SFTConfig)
    planner = Planner(Job(config, tokens=131072), Cluster(8, 64))
    assert planner.fits(planner.plan(planner.given))
    assert not planner.fits(planner.plan(planner.given._replace(cp=1)))


def test_the_search_takes_cp_where_tp_cannot_grow(tmp_path):
    path = config_folder(tmp_path, SHAPES["8b"] | {"num_hidden_layers": 1, "vocab_size": 1024})
    words = "plan", "--job=sft", "--gpus=4", "--node-gpus=1", "--gpu-gib=14", "--tokens=131072", f"model.path={path}"
    text = CliRunner().invoke(build_app(), [*words, "parallel.cp=3"]).output
    assert "parallel.cp=3 must divide the 4 data-parallel ranks" in text
    assert re.search(r"Recommended: .* parallel.cp=4 .*\nTP .* \(CP 4\)", text) and "Fits:" in text, text


def test_a_classifier_of_another_family_is_whole_on_every_rank(tmp_path):
    reward = config_folder(tmp_path / "reward", {"model_type": "distilbert"})
    model = config_folder(tmp_path, SHAPES["0.5b"] | {"num_hidden_layers": 1})
    config = ppo_config({"model.path": model, "reward.model": reward, "parallel.tp": 2})
    planner = Planner(Job(config), Cluster(2, 80))
    # DistilBERT with a head for two labels has this many weights.
    assert planner.plan(planner.given)[0].stages[0]["reward"]["reward model weights"] == 4 * 66_955_010


def test_a_recommendation_can_be_pasted(tmp_path):
    words = "--job=dpo", "--gpus=4", "--gpu-gib=8"
    text = plan(tmp_path, "0.5b", *words, "parallel.tp=4")
    assert "cannot split 14 query heads" in text
    keys = re.search("Recommended: (.*)", text)[1]
    text = plan(tmp_path, "0.5b", *words, *keys.split())
    assert f"As configured: {keys}\n" in text
    assert "Fits:" in text and "reference weights" in text


def test_it_says_what_would_fit(tmp_path):
    text = plan(tmp_path, "0.5b", "--job=sft", "--gpus=1", "--gpu-gib=8")
    assert "Does not fit" in text and "No layout fits" in text and "lora.rank=16" in text
    assert re.search(r"It fits \d+ of them, with parallel.tp=", text)


@pytest.mark.parametrize(
    ("word", "message"), [("--job=rl", "--job"), ("--tokens=40000", "32768 positions"), ("--gpu-gib=0", "above 0")]
)
def test_mistakes_are_named(tmp_path, word, message):
    assert message in plan(tmp_path, "0.5b", "--gpus=1", "--gpu-gib=8", word)
