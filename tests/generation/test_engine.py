import random
from dataclasses import replace

import pytest
import torch
import transformers

from mpt import Layout, ParallelConfig, UsageError
from mpt.generation import SamplingConfig
from mpt.generation.cache import KVCache
from mpt.generation.server.scoring import score_tokens
from mpt.models.config import GPTConfig
from mpt.models.gpt import GPTModel
from mpt.models.pretrained import Pretrained
from mpt.parallel.weights import fill_weights
from mpt_kernels import sample
from tests.generation.oracle import drain, make_engine, next_logprobs, processed, token_logprobs
from tests.ranks import rank_device, run_ranks
from tests.tiny import EOS, VOCAB, make_model, make_tokenizer, save_model

MODES = [
    {},
    {"temperature": 0.6},
    {"temperature": 1.5, "top_k": 7},
    {"top_p": 0.6},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.8},
    {"temperature": 0},
]
# Lengths on both sides of a page's edge, and a prompt that is asked for twice.
PROMPTS = [random.Random(length).choices(range(len(VOCAB)), k=length) for length in (1, 2, 16, 17, 18, 50, 33, 17)]
SAMPLINGS = [
    SamplingConfig(budget, n_samples_per_prompt=1 + index % 3, stop_ids=[5], stop=["zz"], **MODES[index % len(MODES)])
    for index, budget in enumerate((40, 1, 3, 33, 17, 30, 21, 9))
]


def run_crowd(engine):
    groups = [engine.add(*request, seed) for seed, request in enumerate(zip(PROMPTS, SAMPLINGS, strict=True))]
    drain(engine)
    return [(each.tokens, each.logprobs, each.finish_reason) for group in groups for each in group]


def assert_same(samples, expected):
    for (tokens, logprobs, reason), wanted in zip(samples, expected, strict=True):
        assert (tokens, reason) == (wanted[0], wanted[2])
        assert logprobs == pytest.approx(wanted[1], abs=2e-5)


@pytest.fixture(scope="module")
def alone(tiny):
    """Each sample of the crowd, made with nothing else in the engine."""
    engine, samples = make_engine(tiny), []
    for seed, (prompt, sampling) in enumerate(zip(PROMPTS, SAMPLINGS, strict=True)):
        for index in range(sampling.n_samples_per_prompt):
            (each,) = engine.add(prompt, replace(sampling, n_samples_per_prompt=1), seed, first_index=index)
            drain(engine)
            samples.append((each.tokens, each.logprobs, each.finish_reason))
    return samples


@pytest.mark.hub
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@pytest.mark.slow
def test_greedy_equals_transformers_on_real_models(name):
    engine = make_engine(name, prefill_tokens=16)
    texts = ["Once upon a", "The three laws of motion, first set down in the seventeenth century, say that a body at"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = hf_model.generate(**batch, max_new_tokens=16, do_sample=False)[:, -16:].tolist()
    done = engine.generate(tokenizer(texts)["input_ids"], SamplingConfig(16, temperature=0), [0, 0])
    assert [each.tokens for each in done] == expected


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("chunk", [1, 3, 100])
def test_logprobs_over_a_cache_equal_the_full_pass(tmp_path, family, chunk):
    engine, hf_model = make_engine(save_model(tmp_path, family), prefill_tokens=chunk), make_model(family)
    for temperature in (0.5, 1.5):
        sampling = SamplingConfig(6, temperature, top_k=5, ignore_eos=True)
        for each in engine.generate([[7, EOS, 9, 3], PROMPTS[3]], sampling, [0, 1]):
            expected = token_logprobs(hf_model, each.prompt_ids, each.tokens, temperature)
            assert each.logprobs == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prefill_tokens": 7},
        {"max_batch": 3},
        {"pages": 9},
        {"burst": 3},
        {"burst": 16},
        {"pages": 7, "burst": 5, "speculation": "off"},
    ],
    ids=str,
)
def test_a_sample_is_the_same_however_it_is_scheduled(tiny, alone, options):
    engine = make_engine(tiny, **options)
    assert_same(run_crowd(engine), alone)
    assert (engine.scheduler.preemptions > 0) == ("pages" in options)
    assert len({tuple(tokens) for tokens, _, _ in alone}) > 10


PENALIZED = [
    SamplingConfig(30, 0, repetition_penalty=1.8),
    SamplingConfig(7, 0.3),
    SamplingConfig(33, 0.3, presence_penalty=1.5),
    SamplingConfig(20, 0.5, min_p=0.4),
    SamplingConfig(40, 0.4, top_p=0.9, min_p=0.1, frequency_penalty=-0.2, repetition_penalty=1.3),
]


def run_penalized(engine):
    """Each prompt's last 3 tokens count as earlier output."""
    prompts = zip(PROMPTS[2:], PENALIZED, strict=False)
    rows = [engine.add(prompt, replace(each, ignore_eos=True), 0, generated=3)[0] for prompt, each in prompts]
    drain(engine)
    return rows


@pytest.mark.parametrize("options", [{}, {"burst": 16}, {"burst": 3, "pages": 9}], ids=str)
def test_min_p_and_penalties_follow_transformers_and_leave_the_logprobs(tiny, options):
    hf_model = make_model()
    for row in run_penalized(make_engine(tiny, **options)):
        ids, start = row.all_ids.tolist(), len(row.prompt_ids)
        logits, positions = hf_model(torch.tensor([ids])).logits[0].detach(), torch.arange(start - 1, len(ids) - 1)
        scores = torch.stack([processed(logits[each], ids[: each + 1], start - 3, row.sampling) for each in positions])
        temperature = torch.full(positions.shape, float(row.sampling.temperature > 0))
        assert (
            row.tokens
            == sample(scores.float(), torch.full_like(positions, row.seed), positions, temperature)[0].tolist()
        )
        expected = token_logprobs(hf_model, row.prompt_ids, row.tokens, row.sampling.temperature)
        assert row.logprobs == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize(
    "setting",
    [{"min_p": 1.1}, {"presence_penalty": -3}, {"frequency_penalty": float("nan")}, {"repetition_penalty": 0}],
    ids=str,
)
def test_a_setting_out_of_range_is_named(setting):
    with pytest.raises(UsageError, match=next(iter(setting))):
        SamplingConfig(1, **setting)


def crowd_on_ranks(path, low_path, tp, pp):
    layout = Layout.create(ParallelConfig(tp, pp), rank_device())
    crowds = [run_crowd(make_engine(path, layout, **options)) for options in ({}, {"pages": 9, "prefill_tokens": 7})]
    penalized = [row.tokens for row in run_penalized(make_engine(path, layout))]
    engine = make_engine(low_path, layout)
    low = engine.generate([[1, 2]], SamplingConfig(4, n_samples_per_prompt=30, ignore_eos=True), [0])
    scores = score_tokens(engine.model, low[0].all_ids, 2, 3, 1.0)
    return crowds, [(each.tokens, each.logprobs) for each in low], scores, penalized


@pytest.mark.parametrize(("tp", "pp"), [(2, 2), (1, 3)])
@pytest.mark.slow
def test_layouts_give_the_same_samples_and_never_a_padding_token(tiny, alone, tmp_path, tp, pp):
    # Real logits near -50, so that a padding row's logit of 0 would always win.
    low_model = make_model("gpt2", tie_word_embeddings=False)
    with torch.no_grad():
        norm = low_model.transformer.ln_f
        norm.weight[0], norm.bias[0], low_model.lm_head.weight[:, 0] = 0, 1, -50
        assert low_model(torch.tensor([[1, 2]])).logits.max() < -45
    low_model.save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    first, *others = run_ranks(tp * pp, crowd_on_ranks, tiny, str(tmp_path), tp, pp)
    assert all(other == first for other in others)
    crowds, low, scores, penalized = first
    assert penalized == [row.tokens for row in run_penalized(make_engine(tiny))]
    for crowd in crowds:
        assert_same(crowd, alone)
    for tokens, logprobs in low:
        assert logprobs == pytest.approx(token_logprobs(low_model, [1, 2], tokens), abs=1e-4)
    assert [score.logprob for score in scores] == pytest.approx(low[0][1], abs=1e-4)
    best = next_logprobs(low_model, [1, 2, *low[0][0]])[1:-1].topk(3).indices
    assert [[token for token, _ in score.top] for score in scores] == best.tolist()


@pytest.mark.parametrize("mode", MODES[:-1], ids=str)
def test_sampled_tokens_follow_the_distribution(tiny, mode):
    """Against transformers' filters, at two positions: the second given the likeliest first token."""
    hf_model, prompt, sampling = make_model(), [4, 8], SamplingConfig(2, n_samples_per_prompt=3000, **mode)
    done = make_engine(tiny, max_batch=3000).generate([prompt], replace(sampling, ignore_eos=True), [0])
    tokens = torch.tensor([each.tokens for each in done])
    first = int(tokens[:, 0].mode().values)
    rows = next_logprobs(hf_model, [*prompt, first], sampling.temperature)[1:]
    if sampling.top_k > 0:
        rows = transformers.TopKLogitsWarper(sampling.top_k)(None, rows)
    rows = transformers.TopPLogitsWarper(sampling.top_p)(None, rows)
    for drawn, probabilities in zip((tokens[:, 0], tokens[tokens[:, 0] == first, 1]), rows.softmax(1), strict=True):
        counts, expected = drawn.bincount(minlength=len(VOCAB)), probabilities * len(drawn)
        assert not counts[probabilities == 0].any()
        # Rare tokens share one cell.
        cells = torch.where(expected >= 5, torch.arange(len(VOCAB)), len(VOCAB))
        counts, expected = cells.bincount(counts.double()), cells.bincount(expected)
        statistic = ((counts - expected).square() / expected)[expected > 0].sum()
        freedom = (expected > 0).sum().double() - 1
        assert torch.special.gammaincc(freedom / 2, statistic / 2) > 1e-3


def test_requests_with_one_prompt_share_its_prefix(tiny):
    engine, sampling = make_engine(tiny), SamplingConfig(5, n_samples_per_prompt=2, ignore_eos=True)
    engine.add(PROMPTS[5], sampling, 0)
    engine.step()
    engine.add(PROMPTS[5], sampling, 1)
    drain(engine)
    assert engine.prefill_tokens == 49


def test_new_weights_leave_nothing_of_the_old_cache(tiny, tmp_path):
    engine, sampling, new_path = make_engine(tiny), SamplingConfig(10, ignore_eos=True), save_model(tmp_path, seed=1)
    (each,) = engine.add(PROMPTS[4], sampling, 0)
    for _ in range(4):
        engine.step()
    fill_weights(engine.model, engine.model.layout, Pretrained(new_path).weights())
    engine.weights_changed(7)
    (later,) = engine.generate([PROMPTS[4]], sampling, [1])
    old, new = (token_logprobs(make_model(seed=seed), PROMPTS[4], each.tokens) for seed in (0, 1))
    assert each.logprobs == pytest.approx(old[:4] + new[4:], abs=2e-5)
    assert each.versions == [0] * 4 + [7] * 6
    assert later.tokens == make_engine(new_path).generate([PROMPTS[4]], sampling, [1])[0].tokens


@pytest.mark.parametrize("burst", [1, 16])
def test_stop_strings_are_found_inside_and_across_tokens_and_chunks(tmp_path, burst):
    vocab = ["<eos>", *(f"({index:03})" for index in range(1, len(VOCAB)))]
    engine = make_engine(save_model(tmp_path, vocab=vocab), burst=burst)
    sampling = SamplingConfig(12, ignore_eos=True)
    tokens = engine.generate([[3, 4]], sampling, [0])[0].tokens
    text = "".join(vocab[token] for token in tokens)
    assert len(set(tokens[:7])) == 7

    def stopped(stop, given=0, generated=0):
        (each,) = engine.add([3, 4, *tokens[:given]], replace(sampling, stop=["never", stop]), 0, 0, generated)
        drain(engine)
        assert len(each.tokens) == len(each.logprobs) == len(each.versions)
        return each.tokens if each.finish_reason == "stop" else None

    assert stopped(text[1:4]) == tokens[:1]
    assert stopped(text[16:19]) == tokens[:4]
    assert stopped(text[12:28]) == tokens[:6]
    assert stopped(text[12:28], given=5, generated=5) == tokens[5:6]
    assert stopped(text[12:28], given=5, generated=2) is None
    assert stopped(text[12:23], given=5, generated=5) is None
    assert stopped(vocab[4] + text[:2]) is None


def test_an_immediate_eos_is_an_answer_of_one_token(tiny):
    engine, sampling = make_engine(tiny), SamplingConfig(3, temperature=50, n_samples_per_prompt=400)
    ended = [each for each in engine.generate([[5]], sampling, [0]) if each.tokens[0] == EOS]
    assert {(len(each.tokens), len(each.logprobs), each.finish_reason) for each in ended} == {(1, 1, "stop")}
    ignoring = engine.generate([[5]], replace(sampling, ignore_eos=True), [0])
    assert {(len(each.tokens), each.finish_reason) for each in ignoring} == {(3, "length")}


def test_extreme_sampling_settings_give_finite_logprobs(tiny):
    engine = make_engine(tiny)
    for mode in ({"temperature": 1e-6}, {"temperature": 1e6}, {"top_p": 1e-300}, {"top_k": 2**31}):
        (each,) = engine.generate([[5]], SamplingConfig(2, **{"top_p": 0.9} | mode), [0])
        assert torch.tensor(each.logprobs).isfinite().all()


@pytest.mark.parametrize(
    ("prompt", "budget", "message"),
    [
        ([], 1, "no tokens"),
        ([101], 1, "Token ids"),
        ([-1], 1, "Token ids"),
        ([1], 96, "96 pos"),
        ([1], 48, "cache_gib"),
    ],
)
def test_impossible_requests_are_refused(tiny, prompt, budget, message):
    engine = make_engine(tiny, pages=4)
    with pytest.raises(UsageError, match=message):
        engine.add(prompt, SamplingConfig(budget), 0)
    assert len(engine.generate([[1]], SamplingConfig(47, ignore_eos=True), [0])[0].tokens) == 47


def test_the_caches_room_follows_training_and_not_an_earlier_larger_cache(monkeypatch):
    cache, peaks = KVCache(GPTModel(GPTConfig(16, 1, 16, 16, num_heads=1, max_positions=16)), 1), [0]
    cache.model.layout, cache.entry_bytes = Layout(torch.device("cuda")), 1
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: max(peaks))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (100, 100))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    stays = []
    for pages, training in [(20, 40), (20, 40), (70, 40), (20, 40), (20, 70)]:
        cache.capacity = pages
        peaks.append(10 + pages)
        cache.note_rollout_peak()
        cache.capacity *= pages < 50
        peaks.append(training + cache.capacity)
        cache.note_training_peak()
        cache.capacity = pages
        stays.append(cache.fits_beside_training)
    assert stays == [True, True, False, True, False]
