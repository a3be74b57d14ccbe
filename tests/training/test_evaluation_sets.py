import json

import pytest

from mpt import GRPOConfig, GRPOTrainer, UsageError, load_config


def exact(completions, answer):
    return [None if each is None else float(each) for each in answer]


def passing(completions, tests):
    return [None if each is None else len(each) for each in tests]


@pytest.fixture
def keys(settings, tmp_path):
    rows = {"math": {"question": "the cat", "gold": "3"}, "code": {"prompt": "the dog", "tests": [1, 2]}}
    files = {name: tmp_path / f"{name}.jsonl" for name in rows}
    for name, row in rows.items():
        files[name].write_text(json.dumps(row))
    shared = {key: settings[key] for key in ("output", "model.path", "rollout.max_new_tokens")}
    columns = {"prompt": "question", "answer": "gold"}
    return shared | {"data.train": files["math"], "data.eval": files, "data.columns": columns}


def test_named_sets_may_have_different_columns(keys):
    metrics = GRPOTrainer(load_config(None, keys, GRPOConfig), reward_fn=[exact, passing]).evaluate()
    assert (metrics["eval/math/reward"], metrics["eval/code/reward"]) == (3, 2)


def test_a_renamed_column_that_no_set_has_is_refused(keys):
    with pytest.raises(UsageError, match="no column 'glod'"):
        GRPOTrainer(load_config(None, keys | {"data.columns.answer": "glod"}, GRPOConfig), reward_fn=passing)
