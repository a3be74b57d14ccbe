"""Named sources: which one a row belongs to, and the order that mixes them."""

import random
from collections import Counter

import numpy as np
import pytest

from mpt.config.data import DataConfig
from mpt.data.flat import flatten, unflatten
from mpt.data.history import PromptHistory, Visit
from mpt.data.order import Epochs, Mixture
from mpt.data.prompts import load_prompts, make_prompts
from mpt.data.sample import Sample
from mpt.data.sources import Sources
from mpt.errors import UsageError
from tests.data.tiny import tiny_tokenizer
from tests.supervised.runs import write_rows

TOKENIZER = tiny_tokenizer()


def test_a_rows_source_is_its_name_in_the_mapping_or_else_its_column(tmp_path):
    rows = [{"prompt": "a", "data_source": "x"}, {"prompt": "too long", "data_source": "y"}, {"prompt": "b"}]
    labelled, plain = write_rows(tmp_path / "a.jsonl", rows), write_rows(tmp_path / "b.jsonl", [{"prompt": "c"}])
    config = DataConfig(overlong="drop")
    by_column = load_prompts([labelled, plain], TOKENIZER, config, 4)
    assert [prompt.source for prompt in by_column] == ["x", "", ""]
    assert by_column.sources.sizes() == {"x": 1, "": 2}
    by_name = load_prompts({"math": labelled, "code": [plain, plain]}, TOKENIZER, config, 4)
    assert [prompt.source for prompt in by_name] == ["math", "math", "code", "code"]
    assert by_name[0].columns == {"data_source": "x"}


def test_an_evaluation_set_belongs_to_the_source_that_it_is_named_after():
    labelled = make_prompts([{"prompt": "a", "data_source": "x"}], TOKENIZER, DataConfig(), 9).sources
    plain = make_prompts(["a"], TOKENIZER, DataConfig(), 9).sources
    assert labelled.in_evaluation_set("math", ["math"]).names == ["math"]
    assert labelled.in_evaluation_set("hard", ["math"]).names == ["x"]
    assert plain.in_evaluation_set("hard", ["math"]).names == ["hard"]


def test_a_sample_keeps_its_source_between_ranks():
    ids = make_prompts(["a"], TOKENIZER, DataConfig(), 9)[0].ids
    samples = [Sample(ids, ids, ids > 0, 0, source=name) for name in ("math", "", "owner/code")]
    assert [sample.source for sample in unflatten(flatten(samples))] == ["math", "", "owner/code"]


@pytest.mark.parametrize("train", [{}, {"a.jsonl": 0.3}, {"math": {"easy": "a.jsonl"}}, {3: "a.jsonl"}])
def test_a_wrong_mapping_of_sources_is_refused(train):
    with pytest.raises(UsageError, match=r"data\.train"):
        DataConfig(train=train)


def test_positions_walk_through_permuted_epochs():
    order = Epochs(7, seed=3)
    stream = order.rows(range(70)).tolist()
    epochs = [tuple(stream[start : start + 7]) for start in range(0, 70, 7)]
    assert all(sorted(epoch) == list(range(7)) for epoch in epochs) and len(set(epochs)) == 10
    assert all(order.rows(range(start, start + 9)).tolist() == stream[start : start + 9] for start in range(60))
    assert Epochs(7, -3).rows(range(70)).tolist() != stream
    assert Epochs(7, None).rows(range(7 * 10**6 + 5, 7 * 10**6 + 9)).tolist() == [5, 6, 0, 1]
    assert order.rows([]).tolist() == []


@pytest.mark.parametrize("seed", range(3))
def test_a_mixture_keeps_its_weights_in_every_stretch_and_repeats_no_row_early(seed):
    generator = np.random.default_rng(seed)
    sources = Sources(list("abcd"), generator.permutation(np.arange(4).repeat(generator.integers(1, 30, 4))))
    weights = dict(zip("abc", generator.uniform(0.1, 3, 3), strict=True)) | {"d": 0}
    mixture = Mixture(sources, weights, seed)
    # The blend's pattern starts again within these positions.
    rows = mixture.rows(range(99_500, 100_500))
    for start in range(0, 900, 37):
        counts = Counter(map(sources.name_of, rows[start : start + 100]))
        assert all(abs(counts[name] - 100 * weights[name] / sum(weights.values())) < 2.5 for name in weights)
    assert "d" not in counts and len(mixture) == (sources.codes != 3).sum()
    visits = np.bincount(mixture.rows(range(500)), minlength=len(sources.codes))
    assert all(np.ptp(visits[sources.codes == code]) <= 1 for code in range(4))
    reordered = Mixture(sources, dict(reversed(weights.items())), seed)
    assert [reordered.rows([position])[0] for position in range(99_990, 100_010)] == rows[490:510].tolist()
    assert (Mixture(sources, weights, seed + 1).rows(range(99_500, 100_500)) != rows).any()


@pytest.mark.parametrize(
    ("names", "weights", "message"),
    [
        (["math", "code"], {"maths": 1, "code": 1}, "'maths', but no row.*Did you mean math"),
        (["math", "code"], {"math": 1}, "lacks code"),
        (["math", ""], {"math": 1}, "every row needs a source"),
        ([""], {"math": 1}, r"data\.train\.NAME"),
    ],
)
def test_weights_that_do_not_fit_the_data_are_refused(names, weights, message):
    with pytest.raises(UsageError, match=message):
        Mixture(Sources(names, np.arange(len(names))), weights, 0)


def test_a_history_equals_a_list_of_all_visits_and_its_snapshot_outlasts_a_step():
    generator = random.Random(0)
    history, seen = PromptHistory(12), {}
    snapshot, expected = history.snapshot(), []
    for _ in range(20):
        lengths = [generator.choices(range(50), k=2) for _ in range(4)]
        visits = [Visit(generator.randrange(11), generator.random() < 0.7, each) for each in lengths]
        history.record_step(visits)
        assert snapshot().tolist() == expected
        for visit in visits:
            seen.setdefault(visit.row, []).insert(0, visit)
        expected = []
        for row, own in sorted(seen.items()):
            streak = [*(visit.is_solved for visit in own), False].index(False)
            expected.append([row, len(own), streak, max(own[0].lengths), round(np.mean(own[0].lengths))])
        assert history.solved_streaks(np.array(sorted(seen))).tolist() == [each[2] for each in expected]
        snapshot = history.snapshot()
    loaded = PromptHistory(12)
    loaded.load(snapshot())
    assert [loaded[row] for row in range(12)] == [history[row] for row in range(12)]
