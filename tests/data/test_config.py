import subprocess
import sys

import pytest

from mpt.config.data import DataConfig
from mpt.config.reward import RewardConfig
from mpt.config.settings import load_config
from mpt.errors import UsageError


def configured(schema, **values):
    return load_config(None, values, schema)


def test_sections_are_built_from_values():
    data = configured(DataConfig, train=["a.csv", "b.csv"], eval={"easy": "c.csv"}, columns={"prompt": "q"})
    assert (data.train, data.eval, data.columns) == (["a.csv", "b.csv"], {"easy": "c.csv"}, {"prompt": "q"})
    reward = configured(RewardConfig, function={"a.py:f": 2, "b:g": -0.5}, model_label=1)
    assert (reward.weighted_functions(), reward.model_label) == ([("a.py:f", 2.0), ("b:g", -0.5)], "1")


@pytest.mark.parametrize(
    ("schema", "values", "key"),
    [
        (DataConfig, {"train": 3}, "data.train"),
        (DataConfig, {"train": []}, "data.train"),
        (DataConfig, {"eval": {"easy": None}}, "data.eval.easy"),
        (DataConfig, {"max_prompt_tokens": 0}, "data.max_prompt_tokens"),
        (DataConfig, {"overlong": "cut"}, "data.overlong"),
        (RewardConfig, {"function": "reward.py"}, "reward.function"),
        (RewardConfig, {"function": {"a.py:f": "high"}}, "reward.function"),
        (RewardConfig, {"model_weight": float("nan")}, "reward.model_weight"),
        (RewardConfig, {"timeout": 0}, "reward.timeout"),
    ],
)
def test_a_wrong_value_names_its_key(schema, values, key):
    with pytest.raises(UsageError, match=key):
        configured(schema, **values)


def test_importing_loads_no_slow_library():
    code = (
        "import sys, mpt.data.prompts, mpt.rewards.functions;"
        "print({'torch', 'transformers', 'datasets', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
