"""The prefix cache saves the work that it should, and changes no sample."""

import os
import random
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

import mpt.generation.prefill
import mpt.generation.scheduler
from mpt import Actor, Layout, ParallelConfig, Tokenizer
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.prompts import Prompt
from mpt.generation import Engine, SamplingConfig
from mpt.generation.cache import PAGE_SIZE
from mpt.generation.prefix_tree import TOKEN_BYTES
from mpt.models.config import Adapter
from mpt.models.pretrained import Pretrained
from mpt.models.tuning import add_adapter
from mpt.parallel.weights import RandomWeights, fill_weights
from mpt.rollout import RolloutConfig, build_rollout
from mpt.rollout.stream import RolloutStream
from tests.generation.oracle import drain, make_engine, next_logprobs, token_logprobs
from tests.gpu_path.models import build
from tests.ranks import rank_device, run_ranks
from tests.tiny import VOCAB, make_model, ppo_config, ppo_settings, save_model
from tests.training.recording import record_run, results_only

EIGHT = SamplingConfig(8, ignore_eos=True)
FAMILIES = {"llama": {}, "gpt2": {}, "bloom": {}, "mistral": {"sliding_window": 11}}
SEEDS = range(*map(int, os.environ.get("TRAFFIC_SEEDS", "0:4").split(":")))


def text(length, seed):
    return random.Random(f"text {seed}").choices(range(1, len(VOCAB)), k=length)


def finish(engine, prompt, sampling=EIGHT, **options):
    (each,) = engine.add(prompt, sampling, 0, **options)
    drain(engine)
    return each


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("long"), max_position_embeddings=20000)


def check_accounts(engine):
    """Every page has one owner, and the tree's counts are those of a full walk."""
    tree, cache, running = engine.scheduler.tree, engine.cache, engine.scheduler.running
    nodes = list(tree._roots.values())
    for node in nodes:
        nodes += node.children
        keys = [child.key for child in node.children]
        assert keys == sorted(set(keys))
        assert node.users == sum(row.node is node for row in running) + sum(each.users > 0 for each in node.children)
        assert node.depth == len(node.path_pages())
    owned = [node for node in nodes if not node.is_lent]
    held = [page for holder in (*owned, *running) for page in holder.pages]
    assert sorted(held + cache.free) == list(range(1, cache.capacity + 1))
    assert cache.capacity <= cache.limit
    assert set(tree._unused) == {node for node in owned if not node.users}
    assert tree.unused_pages == sum(len(node.pages) for node in tree._unused)
    assert tree.tokens == sum(len(node.text) for node in nodes) // TOKEN_BYTES
    assert all(row.tree_pages == row.node.path_pages() for row in running)
    assert cache.size_bytes <= cache.budget_bytes()
    if window := cache.window:
        holds = Counter(page for row in running for page in (row.tree_pages + row.pages)[row.window_start :])
        assert window.holders == holds and not holds.keys() & window.idle
        assert {*window.idle} <= set(held)
        places = window.places(np.array([*holds, *window.idle], np.int64)).tolist()
        assert sorted(places + window.free) == list(range(1, window.capacity + 1))
    if states := cache.states:
        assert {each for found in states._snapshots.values() for each in found.values()} == set(states.idle)
        assert {anchor for anchor in states._snapshots if isinstance(anchor, int)} <= set(held)
        slots = [holder.slot for holder in (*running, *states.idle)]
        assert sorted(slots + states.free) == list(range(1, states.capacity + 1))


def random_traffic(paths, seed, layout=None, actions=120):
    """Returns the samples. Weights of version v are those of `paths[v % 2]`."""
    rng = random.Random(seed)
    options = {"pages": rng.choice([8, 12, 20, 200]), "burst": rng.choice([1, 2, 5, 16])}
    options |= {"max_batch": rng.choice([2, 6, 30]), "prefill_tokens": rng.choice([7, 40, 8192])}
    engine = make_engine(paths[0], layout, prefix_cache=seed % 8 != 7, **options)
    return drive_traffic(engine, rng, lambda version: Pretrained(paths[version % 2]).weights(), actions)


def drive_traffic(engine, rng, weights_of, actions, stop_ids=range(5, 10)):
    made = []

    def add():
        prompt, salt = [], rng.choice([None, None, "a"])
        if made and rng.random() < 0.85:
            earlier, salt = rng.choice(made[-6:])
            prompt = earlier.all_ids.tolist()
            prompt = prompt[: rng.choice([len(prompt), rng.randint(1, len(prompt)), 16, 17, 33])]
        # Few distinct tokens make texts agree for a while, and then part in the middle of a page.
        prompt = (prompt + rng.choices([3, 4], k=rng.choice([0, 1, 5, 20, 40])) or [3])[:75]
        sampling = SamplingConfig(
            rng.randint(1, 20), rng.choice([0, 1, 1]), n_samples_per_prompt=rng.randint(1, 3), stop_ids=stop_ids
        )
        made.extend((each, salt) for each in engine.add(prompt, sampling, len(made), cache_salt=salt))

    with pytest.MonkeyPatch.context() as patch, engine.tracked_weights(grow_to_keep=rng.random() < 0.7):
        patch.setattr(mpt.generation.prefill, "MOST_PAGED_TOKENS_ON_CPU", rng.choice([0, 12, 512]))
        for _ in range(actions):
            action = rng.random()
            if action < 0.15:
                for _ in range(rng.choice([1, 1, 4])):
                    add()
            elif action < 0.22:
                engine.cancel([each for each, _ in made[-5:] if rng.random() < 0.3])
            elif action < 0.24:
                fill_weights(engine.model, engine.model.layout, weights_of(engine.version + 1))
                engine.weights_changed(engine.version + 1)
            elif action < 0.25:
                engine.free_memory()
            else:
                engine.step()
            check_accounts(engine)
        drain(engine)
    assert (engine.cache.used_pages, engine.cached_tokens) == (0, 0)
    assert engine.prefill_tokens == sum(each.prefill_tokens for each, _ in made)
    return [each for each, _ in made]


def save_versions(folder, family):
    return [save_model(folder / str(seed), family, seed=seed, **FAMILIES[family]) for seed in (0, 1)]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_traffic_leaks_no_page_and_changes_no_sample(tmp_path, seed):
    family = list(FAMILIES)[seed % len(FAMILIES)]
    paths = save_versions(tmp_path, family)
    made = [each for each in random_traffic(paths, seed) if each.tokens]
    hf_models = [make_model(family, seed=version, **FAMILIES[family]) for version in (0, 1)]
    for each in made:
        by_version = {version % 2: None for version in each.versions}
        for version in by_version:
            by_version[version] = next_logprobs(hf_models[version], each.all_ids)[len(each.prompt_ids) - 1 :]
        rows = torch.stack([by_version[version % 2][place] for place, version in enumerate(each.versions)])
        assert each.logprobs == pytest.approx(rows[range(len(rows)), each.tokens].tolist(), abs=5e-5)
        assert each.sampling.temperature or each.tokens == rows.argmax(1).tolist()
    for version, path in enumerate(paths):
        uncached, pairs = make_engine(path, prefix_cache=False), []
        for each in made:
            if all(seen % 2 == version for seen in each.versions):
                sampling = replace(each.sampling, n_samples_per_prompt=1, max_new_tokens=len(each.tokens))
                (again,) = uncached.add(each.prompt_ids, sampling, 0)
                again.seed = each.seed
                pairs.append((each, again))
        drain(uncached)
        assert all(each.tokens == again.tokens for each, again in pairs)
    assert any(each.cached_tokens for each in made)


def traffic_on_ranks(paths, is_parallel):
    layout = Layout.create(ParallelConfig(2, 2), rank_device()) if is_parallel else None
    made = [each for seed in (1, 2) for each in random_traffic(paths, seed, layout, actions=40)]
    return [(each.tokens, each.cached_tokens, each.prefill_tokens) for each in made], [each.logprobs for each in made]


@pytest.mark.slow
def test_tp_and_pp_schedule_and_sample_as_one_process_does(tmp_path):
    paths = save_versions(tmp_path, "llama")
    expected, expected_logprobs = traffic_on_ranks(paths, False)
    assert any(cached > PAGE_SIZE for _, cached, _ in expected)
    for samples, logprobs in run_ranks(4, traffic_on_ranks, paths, True):
        assert samples == expected
        torch.testing.assert_close(logprobs, expected_logprobs, rtol=0, atol=5e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_fifty_turns_prefill_only_what_was_appended_and_in_one_pass_per_turn(long, dtype):
    engine, passes = make_engine(long, dtype=dtype, burst=4), []
    run_batches = engine.model.run_batches
    engine.model.run_batches = lambda batches, head: passes.append(len(batches)) or run_batches(batches, head)
    contexts = [text(37, 0)] * 3
    with engine.tracked_weights():
        for turn in range(50):
            rows = [engine.add(context, EIGHT, turn, index)[0] for index, context in enumerate(contexts)]
            drain(engine)
            contexts = [[*row.all_ids, *text(8, turn)] for row in rows]
        # An episode's history stays one node, with one more for its last page.
        assert engine.scheduler.tree.unused_nodes == 2 + 3 * 2
    assert engine.prefill_tokens == 36 + 3 * 49 * 8
    assert passes == [1] * 50
    expected = token_logprobs(make_model(max_position_embeddings=20000), rows[0].prompt_ids, rows[0].tokens)
    assert rows[0].logprobs == pytest.approx(expected, abs=5e-5 if dtype == torch.float32 else 0.15)


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
@pytest.mark.parametrize("kernels", ["torch", pytest.param("triton", marks=pytest.mark.slow)])
def test_later_turns_with_lora_a_window_and_alibi_equal_the_full_pass(kernels):
    model = build("alibi", "cuda" if torch.cuda.is_available() else "cpu", kernels=kernels)
    add_adapter(model, Adapter(4, 8.0, (("attention.key",), ("attention.value",)), (0, 1)), RandomWeights())
    generator = torch.Generator().manual_seed(0)
    factors = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert factors
    for factor in factors:
        factor.data.copy_(0.2 * torch.randn(factor.shape, generator=generator))
    engine, one = Engine(model), SamplingConfig(1)
    with engine.tracked_weights():
        first = engine.generate([text(14, 0), text(31, 1)], one, [0, 1])
        rows = engine.generate([[*each.all_ids, *text(5, 2)] for each in first], one, [0, 1])
    assert [each.prefill_tokens for each in rows] == [5, 5]
    for each in rows:
        ids = torch.tensor(each.all_ids[None], device=model.layout.device)
        with torch.no_grad():
            assert each.logprobs == pytest.approx([-model(ids[:, :-1], labels=ids[:, 1:])[0, -1].item()], abs=2e-5)


def test_a_match_ends_at_any_token_and_never_crosses_salts(tiny):
    engine, system = make_engine(tiny), text(40, 0)
    with engine.tracked_weights():
        first = finish(engine, [*system, 1, 1, 1])
        assert (first.cached_tokens, first.prefill_tokens, engine.cached_tokens) == (0, 42, 50)
        question = finish(engine, [*system, 2, 2, 2])
        assert (question.cached_tokens, question.prefill_tokens) == (40, 2)
        assert finish(engine, [*first.all_ids[:47], 0, 0]).cached_tokens == 47
        assert finish(engine, system[:20]).prefill_tokens == 0
        assert [finish(engine, system, cache_salt=salt).cached_tokens for salt in ("a", "", "None", "a")] == [
            0,
            0,
            0,
            39,
        ]


@pytest.mark.parametrize(("prefix_cache", "expected"), [(True, [42, 0, 10, 0]), (False, [42, 0, 42, 0])])
def test_prompts_of_one_step_share_whole_pages_and_samples_share_all(tiny, prefix_cache, expected):
    engine, pair = make_engine(tiny, prefix_cache=prefix_cache), replace(EIGHT, n_samples_per_prompt=2)
    prompts = [[*text(40, 0), token, 1, 1] for token in (1, 2)]
    with engine.tracked_weights():
        assert [each.prefill_tokens for each in engine.generate(prompts, pair, [0, 1])] == expected
        assert finish(engine, prompts[0]).cached_tokens == (42 if prefix_cache else 0)


def test_a_sample_that_waited_for_its_place_needs_no_prefill(tiny):
    engine = make_engine(tiny, max_batch=2)
    engine.add([1], SamplingConfig(1), 0)
    group = engine.add(text(28, 0), replace(EIGHT, n_samples_per_prompt=4), 0)
    drain(engine)
    assert [each.prefill_tokens for each in group] == [27, 0, 0, 0]


def test_the_least_recently_used_go_first_and_from_their_ends(tiny):
    engine, one = make_engine(tiny, pages=10), SamplingConfig(1)
    prompts = [[seed + 1, *text(47, seed)] for seed in range(4)]
    with engine.tracked_weights():
        cached = [finish(engine, prompts[index], one).cached_tokens for index in (0, 1, 2, 0, 3, 1, 0)]
    assert cached == [0, 0, 0, 47, 0, 16, 47]
    assert engine.scheduler.preemptions == 0


def test_a_preempted_sequence_reads_again_only_what_was_evicted(tiny):
    engine = make_engine(tiny, pages=9)
    rows = engine.generate([[1, *text(40, 0)], [2, *text(40, 1)]], SamplingConfig(36, ignore_eos=True), [0, 1])
    assert engine.scheduler.preemptions == 1
    assert [(each.cached_tokens, each.prefill_tokens) for each in rows] == [(0, 40), (0, 40)]


def test_a_groups_samples_share_a_tile_on_later_turns(tiny):
    engine = make_engine(tiny)
    with engine.tracked_weights():
        prompts = [[1, *text(35, 0)], [2, *text(35, 1)]]
        rows = engine.generate(prompts, SamplingConfig(20, n_samples_per_prompt=2, ignore_eos=True), [0, 1])
        for index in (0, 2, 1, 3):
            engine.add([*rows[index].all_ids, 5], EIGHT, 0)
        batch = engine.step()
    assert [row.tile_pages for row in batch] == [2] * 4
    assert batch[0].tile == batch[1].tile != batch[2].tile == batch[3].tile


def test_an_idle_engine_needs_no_notice_of_new_weights(tiny, tmp_path):
    engine, prompt = make_engine(tiny), text(40, 0)
    versions = [save_model(tmp_path, seed=1), tiny]
    with engine.tracked_weights():
        finish(engine, prompt)
    for seed, path in zip((1, 0), versions, strict=True):
        fill_weights(engine.model, engine.model.layout, Pretrained(path).weights())
        each = finish(engine, prompt)
        assert each.logprobs == pytest.approx(token_logprobs(make_model(seed=seed), prompt, each.tokens), abs=2e-5)


def test_a_failed_prefill_leaves_nothing_to_match(tiny, monkeypatch):
    engine, prompt = make_engine(tiny), text(40, 0)
    with engine.tracked_weights():
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(engine.model, "run_batches", lambda *_: 1 / 0)
            engine.generate([prompt], EIGHT, [0])
        each = finish(engine, prompt)
    assert each.logprobs == pytest.approx(token_logprobs(make_model(), prompt, each.tokens), abs=2e-5)


def test_the_cache_grows_to_keep_sequences_only_if_asked_and_its_past_size_decides_nothing(tiny):
    prompts = [[1 + seed, *text(30, seed)] for seed in range(12)]

    def two_rounds(engine, grow_to_keep):
        with engine.tracked_weights(grow_to_keep):
            engine.generate(prompts, SamplingConfig(2), range(12))
            return [each.cached_tokens for each in engine.generate(prompts[::-1], SamplingConfig(2), range(12))]

    engine = make_engine(tiny, max_batch=2)
    fresh = two_rounds(engine, False)
    assert engine.cache.capacity == 2 * 4 and fresh[0] == 30 and fresh[-1] == 0
    assert two_rounds(engine, True) == [30] * 12
    assert two_rounds(engine, False) == fresh


@pytest.mark.parametrize(("name", "limit"), [("MAX_UNUSED_NODES", 9), ("MAX_UNUSED_PAGES", 6)])
def test_the_tree_is_bounded_on_the_host(tiny, monkeypatch, name, limit):
    monkeypatch.setattr(mpt.generation.scheduler, name, limit)
    engine = make_engine(tiny)
    with engine.tracked_weights():
        for salt in range(12):
            finish(engine, text(20, 0), SamplingConfig(1), cache_salt=str(salt))
        check_accounts(engine)
        assert engine.cached_tokens == 3 * 20
        assert len(engine.scheduler.tree._roots) <= 4


def lines_per_turn(path, episodes, context):
    """Counts the lines of Python that the second turns run, with the model left out."""
    engine, lines = make_engine(path, max_batch=8, speculation="off"), []
    engine.model.run_batches = lambda *_: None
    engine.decoder.decode = lambda rows, steps, *_: np.full((steps, 3, len(rows)), 7.0)
    prompts = np.random.default_rng(0).integers(len(VOCAB), size=(episodes, context))

    def trace(frame, event, _):
        lines.append(event)
        return trace if frame.f_globals["__name__"].startswith("mpt.generation") else None

    with engine.tracked_weights():
        turns = [[*row.all_ids, 1, 2] for row in engine.generate(prompts, SamplingConfig(2), range(episodes))]
        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            rows = engine.generate(turns, SamplingConfig(2), range(episodes))
        finally:
            sys.settrace(previous)
    assert {row.prefill_tokens for row in rows} == {2}
    return lines.count("line") / episodes


def test_python_per_turn_grows_with_neither_the_context_nor_the_episodes(long):
    few = lines_per_turn(long, 16, 40)
    assert lines_per_turn(long, 16, 8008) < 1.1 * few
    assert lines_per_turn(long, 400, 40) < 1.1 * few


async def three_turns(episode):
    for _ in range(2):
        await episode.generate(max_new_tokens=5)
        episode.append("abc")
    await episode.generate(max_new_tokens=5)


@pytest.mark.parametrize("function", [None, f"{__name__}:three_turns"], ids=["one turn", "three turns"])
def test_a_rollout_keeps_paused_episodes_and_leaves_an_empty_cache(tiny, function):
    config = RolloutConfig(
        prompts_per_step=8, samples_per_prompt=1, max_new_tokens=24, max_batch=2, ignore_eos=True, function=function
    )
    tokenizer = Tokenizer.load(tiny)
    backend = build_rollout(config, Actor.from_pretrained(tiny), tokenizer)

    def prompt_at(position):
        return Prompt("", np.array([1 + position, *text(30, position)], np.int32), {})

    try:
        RolloutStream(config, backend, Layout(), ChatRenderer(tokenizer), prompt_at, 0, 96).take(0)
        engine = backend.engine
        assert engine.prefill_tokens == 8 * (30 + (6 if function else 0))
        assert engine.cache.used_pages == 0
        assert function or engine.cache.capacity == 2 * 5
    finally:
        backend.shutdown()


@pytest.mark.slow
def test_a_resumed_run_of_episodes_is_the_same_bit_for_bit_whatever_was_evaluated(tmp_path):
    episodes = {"rollout.function": f"{__name__}:three_turns", "rollout.max_new_tokens": 24, "rollout.max_batch": 4}
    settings = ppo_settings(tmp_path) | episodes | {"algorithm.epochs": 1, "train.microbatch_tokens": 999}
    settings |= {"rollout.prompts_per_step": 3, "algorithm.dynamic_sampling": 1, "data.eval": settings["data.train"]}
    # The first part ends with an evaluation that the whole run does not make.
    expected = record_run(ppo_config(settings, output=tmp_path / "whole"))
    parts = [record_run(ppo_config(settings, train__steps=steps)) for steps in (1, 2)]
    assert [rows for part in parts for rows in part["rollouts"]] == expected["rollouts"]
    assert results_only(parts[-1]["metrics"][-1:]) == results_only(expected["metrics"][-1:])
