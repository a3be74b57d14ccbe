import json

import pytest

from mpt import GRPOConfig, GRPOTrainer, UsageError, load_config
from tests.tiny import read_rows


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


def test_an_evaluation_saves_its_samples_in_the_form_of_the_rollouts(keys, tmp_path):
    def size(completions):
        return list(map(len, completions))

    changes = {"output": tmp_path / "out", "train.steps": 1, "eval.samples_per_prompt": 2}
    config = load_config(None, keys | changes | {"rollout.prompts_per_step": 1}, GRPOConfig)
    GRPOTrainer(config, reward_fn=[exact, passing], metric_fn=size).train()
    assert sorted(path.name for path in (tmp_path / "out/eval_samples").iterdir()) == ["step_0.jsonl", "step_1.jsonl"]
    rows = read_rows(tmp_path / "out/eval_samples/step_1.jsonl")
    assert [(row["set"], row["reward"]) for row in rows] == [("math", 3), ("math", 3), ("code", 2), ("code", 2)]
    assert all(row["metrics"] == {"size": len(row["completion"])} for row in rows)
    assert rows[0].keys() >= read_rows(tmp_path / "out/rollouts/step_1.jsonl")[0].keys() - {"advantage"}
