from dataclasses import replace

import pytest

from tests.data.tiny import assistant, user
from tests.rollout.test_rewards import group, score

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
