"""What the planner recommends."""

import contextlib
import itertools
import re

import pytest
from typer.testing import CliRunner

from mpt import GRPOConfig, PPOConfig, SFTConfig, UsageError, load_config
from mpt.cli.main import build_app
from mpt.config.distill import DistillConfig
from mpt.planning.job import Cluster, Job, Spread
from mpt.planning.plan import Planner
from mpt.planning.search import recommend
from tests.planning.shapes import SHAPES, config_folder

SHORT_8B = SHAPES["8b"] | {"num_hidden_layers": 4, "vocab_size": 32000}
SHORT_MOE = SHAPES["30b-a3b"] | {"num_hidden_layers": 2, "num_experts": 16, "vocab_size": 4096}


def planner_of(folder, fields, schema, keys, cluster, tokens=None, lengths=None):
    config = load_config(None, {"model.path": config_folder(folder, fields), **keys}, schema)
    return Planner(Job(config, tokens, lengths), cluster)


@pytest.mark.parametrize(
    ("lengths", "kl_coef"), [(None, 0), pytest.param(Spread(4096), 0.01, marks=pytest.mark.slow)], ids=str
)
def test_qwen3_32b_on_32_gpus_has_room_for_180_answers_of_32k(tmp_path, lengths, kl_coef):
    keys = {"rollout.max_new_tokens": 32768, "rollout.prompts_per_step": 64, "algorithm.kl_coef": kl_coef}
    planner = planner_of(tmp_path, SHAPES["qwen3-32b"], GRPOConfig, keys, Cluster(32, 79), lengths=lengths)
    choice, (ranks,) = recommend(planner)
    assert not choice.offload and planner.fits([ranks]) and ranks.sequences >= 180
    # These are the bytes of the engine's own tensors. A token has 64 layers of 8 keys and 8 values of 128 in bf16.
    cached = 32 * min(phases["generate"]["KV cache"] for phases in ranks.stages)
    assert cached >= 180 * (512 + 32768) * 64 * 2 * 8 * 128 * 2


@pytest.mark.parametrize(
    ("schema", "keys", "tokens"),
    [
        (SFTConfig, {}, 131072),
        pytest.param(GRPOConfig, {"rollout.max_new_tokens": 130560}, 512, marks=pytest.mark.slow),
    ],
)
def test_qwen3_8b_with_samples_of_128k_fits_eight_gpus(tmp_path, schema, keys, tokens):
    planner = planner_of(tmp_path, SHAPES["qwen3-8b"], schema, keys, Cluster(8, 79), tokens)
    choice, plans = recommend(planner)
    assert planner.fits(plans) and not choice.offload and plans[0].update.rows >= 131071


@pytest.mark.slow
@pytest.mark.parametrize(("gpu_gib", "lengths"), [(80, Spread(2000)), (10, None)])
def test_no_other_choice_is_estimated_much_faster(tmp_path, gpu_gib, lengths):
    keys = {"rollout.max_new_tokens": 12000, "rollout.prompts_per_step": 4}
    planner = planner_of(tmp_path, SHORT_8B, GRPOConfig, keys, Cluster(4, gpu_gib), lengths=lengths)
    seconds = []
    sizes = 1, 2, 4
    for tp, pp, cp, tokens, recompute, rollout in itertools.product(
        sizes, sizes, sizes, (2048, 16384), (False, True), ((None, None), (1, 1), (2, 1), (4, 1), (2, 2))
    ):
        choice = planner.given._replace(tp=tp, pp=pp, cp=cp, microbatch_tokens=tokens, recompute=recompute)
        choice = choice._replace(rollout_tp=rollout[0], rollout_pp=rollout[1])
        with contextlib.suppress(UsageError):
            if planner.fits(planner.plan(choice, exact=False)):
                seconds.append(planner.time(choice).total)
    assert len(seconds) > 10 and max(seconds) > 1.3 * min(seconds)
    assert planner.time(recommend(planner)[0]).total <= 1.05 * min(seconds)


@pytest.mark.parametrize(
    ("fields", "keys"),
    [
        (SHORT_8B, {"parallel.tp": 2, "parallel.pp": 2, "reference.tp": 4, "rollout.tp": 8, "rollout.pp": 1}),
        (SHORT_8B, {"parallel.pp": 2, "lora.rank": 8, "train.offload": True, "rollout.tp": 2}),
        (SHORT_MOE | {"tie_word_embeddings": True}, {"parallel.tp": 2, "parallel.ep": 2, "parallel.pp": 2}),
    ],
)
def test_the_searchs_scaled_memory_is_close_to_the_built_models(tmp_path, fields, keys):
    planner = planner_of(tmp_path, fields, PPOConfig, keys, Cluster(16, 80))
    (scaled,), (built,) = (planner.plan(planner.given, exact) for exact in (False, True))
    for stage in (0, -1):
        for phase, sizes in built.stages[stage].items():
            assert sum(scaled.stages[stage][phase].values()) == pytest.approx(sum(sizes.values()), rel=0.03), phase


def test_a_teachers_head_stays_beside_the_students(tmp_path):
    teacher = config_folder(tmp_path / "teacher", SHORT_8B | {"hidden_size": 8192})
    keys = {"teacher.path": teacher, "teacher.tp": 4, "parallel.tp": 2, "parallel.pp": 2, "train.offload": True}
    planner = planner_of(tmp_path, SHORT_8B, DistillConfig, keys, Cluster(4, 80))
    for exact in (False, True):
        first, *_, last = planner.plan(planner.given, exact)[0].stages
        assert "teacher head" not in first["update"] and not last["update"]["teacher weights"]
        assert {phase["teacher head"] for phase in last.values()} == {32000 // 2 * 8192 * 2}
    assert planner.time(planner.given).score > 0


def test_it_splits_the_experts_of_a_critic_beside_a_dense_actor(tmp_path):
    critic = config_folder(tmp_path / "critic", SHORT_MOE | {"moe_intermediate_size": 16384})
    actor = SHAPES["0.5b"] | {"num_hidden_layers": 1, "vocab_size": 4096, "num_attention_heads": 7}
    actor |= {"num_key_value_heads": 7}
    planner = planner_of(tmp_path, actor, PPOConfig, {"critic.path": critic}, Cluster(8, 16))
    assert recommend(planner)[0].ep > 1


def test_the_margin_grows_with_the_activations(tmp_path):
    planner = planner_of(tmp_path, SHORT_8B, SFTConfig, {}, Cluster(1, 80), tokens=32768)
    (ranks,) = planner.plan(planner.given)
    # The estimate may be as low as four fifths of the truth.
    worst = ranks.peak + ranks.stages[0]["update"]["activations"] * (1 / 0.8 - 1)
    for share, fits in ((0.99, False), (1.01, True)):
        assert Planner(planner.job, Cluster(1, share * worst / 0.9 / 2**30), like=planner).fits([ranks]) == fits


def run(folder, *words):
    result = CliRunner().invoke(build_app(), ["plan", *words, f"model.path={config_folder(folder, SHORT_8B)}"])
    return result.output if result.exit_code == 0 else str(result.exception)


def test_times_are_called_estimates_and_come_with_their_assumptions(tmp_path):
    words = "--job=grpo", "--gpus=16", "--gpu-gib=80", "rollout.max_new_tokens=4096", "--median-tokens=500"
    text = run(tmp_path, *words, "--network-gbs=12.5", "rollout.ranks=8", "rollout.max_staleness=1")
    timed = [line for line in text.splitlines() if re.search(r"\d s\b", line)]
    assert timed and all(line.startswith("Estimated step:") for line in timed), text
    assert "never been checked" in text and "--network-gbs 12.5" in text and "median of 500" in text
    assert "The ranks that generate: TP" in text and "Generation runs beside training" in text

    keys = re.search("Recommended: (.*)", text)[1]
    again = run(tmp_path, *words, "--network-gbs=12.5", "rollout.max_staleness=1", *keys.split())
    assert "rollout.ranks=8" in keys and "That is the configured layout." in again, again


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--spread=1", "needs --median-tokens"),
        ("--median-tokens=65", "raise rollout.max_new_tokens"),
        ("--median-tokens=8 --spread=nan", "--spread must be"),
        ("reference.pp=2", "This cannot run. With reference.pp=2"),
        ("--tflops=0", "--tflops must be above 0"),
        ("--job=pretrain --median-tokens=8", "Remove --median-tokens"),
    ],
)
def test_mistakes_are_named(tmp_path, words, message):
    assert message in run(tmp_path, "--gpus=1", "--gpu-gib=80", *words.split())
