import copy
import json
import pickle
import random
from dataclasses import replace

import numpy as np
import pandas
import pytest

from mpt.errors import UsageError
from tests.data.tiny import assistant, user
from tests.rollout.test_rewards import group, rewards, score, score_with

TURNS = [assistant("call"), {"role": "tool", "content": "\\boxed{10}"}, assistant("done")]


def episode(content, **columns):
    return [replace(group(content, **columns)[0], text="call\\boxed{10}done", turns=TURNS)]


def arguments_for(completions):
    seen = {}
    score(lambda **given: seen.update(given) or [0] * len(completions), completions=completions)
    return seen


def test_appended_text_is_never_inside_an_assistant_message():
    chat, plain = arguments_for(episode([user("q")])), arguments_for(episode("q"))
    assert chat["completions"] == chat["turns"] == plain["turns"] == [TURNS]
    assert plain["completions"] == ["call\\boxed{10}done"]
    assert arguments_for(group())["turns"] == [[assistant("yes")], [assistant("no")]]


@pytest.mark.parametrize("column", ["turns", "Turns"])
def test_a_column_named_turns_wins(column):
    assert score(lambda turns, **_: turns, completions=episode("q", **{column: 4})).total == [4]


@pytest.mark.parametrize("content", ["q", [user("q")]])
def test_solution_str_holds_only_what_the_policy_wrote(content):
    seen = []
    score(lambda solution_str: seen.append(solution_str) or 0, completions=episode(content, turns=4))
    assert seen == ["call\ndone"]


class Counted:
    """Stands for a large value, and counts its copies."""

    copies = 0

    def __deepcopy__(self, memo):
        self.copies += 1
        return Counted()


@pytest.mark.parametrize(
    "function",
    [
        lambda completions: [0, 0],
        lambda completions, **others: [len(others["small"][0])] * len(others["large"]),
        lambda solution_str, **others: 0,
        lambda solution_str, ground_truth, extra_info: extra_info["index"] + len(extra_info.get("small")),
        lambda solution_strs, extra_infos, **others: [info["index"] for info in extra_infos],
    ],
)
def test_a_column_that_is_not_read_is_not_copied(function):
    large = Counted()
    info, settings = {"index": 1, "small": [], "large": large}, {"ground_truth": "no", "large": large}
    score(function, completions=group(large={"tests": [large]}, small=[], extra_info=info, reward_model=settings))
    assert large.copies == 0


LIST_READS = ["v[0]", "v[:1][0]", "next(iter(v))", "list(v)[0]", "[*v][0]", "next(reversed(v))", "v.pop(0)"]
LIST_READS += ["(v + [])[0]", "([] + v)[0]", "(v * 1)[0]", "(1 * v)[0]", "v.copy()[0]", "copy.copy(v)[0]"]
LIST_READS += ["sorted(v, key=len)[0]", "tuple(v)[0]", "max(v, key=len)", "next(zip(v))[0]", "sum([v], [])[0]"]
LIST_READS += ["np.array(v)[0]", "pandas.Series(v)[0]", "random.choice(v)", "pickle.loads(pickle.dumps(v))[0]"]
DICT_READS = ["v['a']", "v.get('a')", "v.pop('a')", "v.setdefault('a')", "[*v.values()][0]", "[*v.items()][0][1]"]
DICT_READS += ["dict(v)['a']", "{**v}['a']", "(v | {})['a']", "({} | v)['a']", "v.copy()['a']", "copy.copy(v)['a']"]
DICT_READS += ["(lambda a, **_: a)(**v)", "json.loads(json.dumps(v))['a']", "copy.deepcopy(v)['a']"]


@pytest.mark.parametrize("read", LIST_READS + DICT_READS)
def test_no_way_of_reading_reaches_the_rows_own_value(read):
    def spoil(given):
        modules = {"copy": copy, "np": np, "pandas": pandas, "random": random, "pickle": pickle, "json": json}
        cell = eval(read, {"v": given, **modules})
        assert cell == {"tests": [1]}
        cell["tests"].append(2)
        return 0

    def per_sample(solution_str, extra_info):
        return spoil(extra_info)

    function = per_sample if read in DICT_READS else lambda **others: [spoil(others["a"]), 0]
    cell = {"tests": [1]}
    score(function, function, completions=group(a=cell, extra_info={"a": cell}))
    assert cell == {"tests": [1]}


def test_a_function_keeps_its_own_changes_and_samples_stay_apart():
    def function(**others):
        others["a"][0].append(1)
        return [len(cell) for cell in others["a"]]

    assert score(function, completions=group(a=[])).total == [1, 0]


@pytest.mark.parametrize("columns", [{}, {"extra_info": None}, {"extra_info": {"index": 4}}])
def test_extra_info_is_always_a_dict_with_verls_count_of_turns(columns):
    seen = []
    two_tools = replace(episode("q", **columns)[0], turns=[*TURNS[:2], *TURNS[1:]])
    score(lambda solution_str, extra_info: seen.append(extra_info) or 0, completions=[*group(**columns), two_tools])
    own = columns.get("extra_info") or {}
    assert seen == [own | {"num_turns": count, "rollout_reward_scores": {}} for count in (2, 2, 4)]
    assert "num_turns" not in own


def test_verls_batch_form():
    def compute_score_batched(data_sources, solution_strs, ground_truths, extra_infos):
        assert (data_sources, [info["index"] for info in extra_infos]) == (["gsm8k"] * 2, [4, 4])
        return [{"score": text == truth, "acc": 1} for text, truth in zip(solution_strs, ground_truths, strict=True)]

    completions = group(data_source="gsm8k", reward_model={"ground_truth": "no"}, extra_info={"index": 4})
    scores = score(compute_score_batched, completions=completions)
    assert (scores.total, scores.metrics) == ([0, 1], {"acc": [1, 1]})


def test_a_column_does_not_replace_a_default_of_verls_scorer():
    def compute_score(solution_str, ground_truth, method="strict", format_score=0.0, score=1.0, bonus=None):
        return (score if solution_str == ground_truth else format_score) + (bonus or 0)

    def forwarding(solution_str, ground_truth, data_source, extra_info, **others):
        return compute_score(solution_str, ground_truth, **others)

    completions = group(ground_truth="no", data_source="a", Score=7, format_score=5, bonus=10)
    terms = score(compute_score, forwarding, completions=completions).terms
    assert terms == {"compute_score": [10, 11], "forwarding": [0, 1]}


def test_each_file_of_a_mix_has_its_ground_truth_in_its_own_place():
    mixed = [group(ground_truth="yes", reward_model=None)[0], group(reward_model={"ground_truth": "no"})[1]]
    assert score(lambda solution_str, ground_truth: solution_str == ground_truth, completions=mixed).total == [1, 1]


def test_a_column_that_only_some_sets_have_is_none_in_the_others():
    def math(completions, answer):
        return [None if gold is None else text == gold for text, gold in zip(completions, answer, strict=True)]

    def code(tests):
        return [None if each is None else len(each) for each in tests]

    sums, programs, bare = (group(**columns)[0].prompt for columns in ({"answer": "no"}, {"tests": [1, 2]}, {}))
    functions = rewards(math, code)
    notes = functions.check_sets(sums, {"data.eval.math": sums, "data.eval.code": programs})
    assert notes[-1] == "data.eval.code lacks answer: functions get None there"
    scores = score_with(functions, group(tests=[1, 2]))
    assert scores.terms == {"math": [None, None], "code": [2, 2]}
    with pytest.raises(UsageError, match=r"data\.train: .* needs the argument 'tests'"):
        rewards(math, code).check_sets(sums, {"data.eval": sums})
    with pytest.raises(UsageError, match=r"data\.eval: .* needs the argument 'answer'"):
        rewards(math).check_sets(sums, {"data.eval": bare})
    with pytest.raises(UsageError, match=r"data\.train: .* needs the argument 'answer'"):
        rewards(math).check_sets(bare, {"data.eval": sums})
