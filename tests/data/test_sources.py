"""Named sources: which one a row belongs to, and the order that mixes them."""

import pytest

from mpt.config.data import DataConfig
from mpt.data.flat import flatten, unflatten
from mpt.data.prompts import load_prompts, make_prompts
from mpt.data.sample import Sample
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
