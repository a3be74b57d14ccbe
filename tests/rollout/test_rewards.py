import asyncio
import contextlib
import functools
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch

from mpt.config.data import DataConfig
from mpt.config.reward import RewardConfig
from mpt.data.prompts import Prompt, load_prompts
from mpt.errors import UsageError
from mpt.parallel.layout import Layout
from mpt.rewards.background import BackgroundCalls
from mpt.rewards.functions import Completion, RewardFunctions
from mpt.rewards.scorer import Scorer
from tests.data.tiny import assistant, tiny_tokenizer, user


def group(content="q", **columns):
    prompt = Prompt(content, np.array([5], dtype=np.int32), columns)
    return [Completion(prompt, np.array([7, 1]), "yes", "stop"), Completion(prompt, [8], "no", "length")]


def rewards(*functions, **config):
    return RewardFunctions(RewardConfig(**config), [(function, 1.0) for function in functions])


@contextlib.contextmanager
def scoring(functions):
    """Yields a function that scores groups of completions, as a step does."""
    background = BackgroundCalls(functions.config, functions.all, functions.config.workers)
    try:
        scorer = Scorer(functions, background, Layout(), max_steps=9)
        scorer.wait_for_workers()
        yield lambda *groups: scorer.finish([scorer.start(each, step=3) for each in groups])
    finally:
        background.close()


def score_with(functions, *groups):
    with scoring(functions) as score_groups:
        return score_groups(*groups)


def score(*functions, completions=None, **config):
    return score_with(rewards(*functions, **config), completions or group())


def test_a_function_gets_trls_arguments():
    seen = {}

    def reward(prompts, completions, **others):
        seen.update(others, prompts=prompts, completions=completions)
        others["log_metric"]("length", np.float32(2))
        others["log_extra"]("guess", torch.tensor([4, 5]))
        return [0, 1]

    scores = score(reward, reward, completions=group([user("q")], answer={"n": "007"}))
    assert seen["prompts"] == [[user("q")]] * 2
    assert seen["completions"] == [[assistant("yes")], [assistant("no")]]
    assert repr(seen["completion_ids"]) == "[[7, 1], [8]]"
    assert (seen["finish_reason"], seen["answer"]) == (["stop", "length"], [{"n": "007"}] * 2)
    assert (seen["trainer_state"].global_step, seen["trainer_state"].max_steps) == (3, 9)
    assert (scores.metrics, scores.extras) == ({"length": [2.0, 2.0]}, {"guess": [4, 5], "guess_2": [4, 5]})


def test_a_function_gets_only_what_it_accepts():
    def reward(completions, *, gold_answer, bonus=10):
        return [(text == gold) + bonus for text, gold in zip(completions, gold_answer, strict=True)]

    assert score(reward, completions=group(**{"Gold Answer": "no", "unused": 1})).total == [10, 11]


def test_missing_and_colliding_columns_are_found_before_any_call():
    with pytest.raises(UsageError, match=r"needs the argument 'solution'.*answer.*data\.columns\.solution"):
        rewards(lambda solution: 1 / 0).check(group(answer=1)[0].prompt)
    with pytest.raises(UsageError, match=r"'finish_reason'.*Rename the column"):
        rewards(lambda **_: 1 / 0).check(group(finish_reason="old")[0].prompt)
    assert score(lambda prompts: [1, 2], completions=group(finish_reason="old")).total == [1, 2]


def test_terms_are_weighted_and_none_is_not_zero(tmp_path):
    path = tmp_path / "my rewards.py"
    path.write_text("def first(**_): return [1, None, 2, None]\ndef second(**_): return [4, 4, None, None]")
    scores = score(completions=group() * 2, function={f"{path}:first": 2, f"{path}:second": -0.5})
    assert scores.total == [0, -2, 4, None]
    assert scores.terms == {"first": [1, None, 2, None], "second": [4, 4, None, None]}


def test_names_are_unique():
    class Judge:
        def __call__(self): ...

    assert rewards(Judge(), Judge(), functools.partial(score), lambda: 0).names == [
        "Judge",
        "Judge_2",
        "score",
        "lambda",
    ]


def test_changing_an_argument_harms_nobody():
    def vandal(prompts, completion_ids, tests):
        for values in (*prompts, *completion_ids, *tests):
            values.append(0)
        return [len(p) + len(i) + len(t) for p, i, t in zip(prompts, completion_ids, tests, strict=True)]

    completions = group([user("q")], tests=[])
    assert list(score(vandal, vandal, completions=completions).terms.values()) == [[6, 5], [6, 5]]
    assert (completions[1].prompt.content, completions[1].prompt.columns) == ([user("q")], {"tests": []})


def test_no_completions_call_nothing():
    scores = score_with(rewards(lambda: 1 / 0))
    assert (scores.total, scores.terms) == ([], {"lambda": []})


@pytest.mark.parametrize(
    "result", [torch.tensor([1, 0]), np.array([True, False]), (True, np.float16(0)), [torch.ones(1), torch.tensor(0)]]
)
def test_any_numbers_serve_as_scores(result):
    assert repr(score(lambda: result).total) == "[1.0, 0.0]"


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([0, float("nan")], "nan for sample 1"),
        (torch.tensor([float("inf"), 0]), "inf for sample 0"),
        ([0, "1"], "'1' for sample 1"),
        ([[0, 1], [0, 1]], "for sample 0"),
        ([1], "1 scores for 2 completions"),
        (1.0, "must return a list"),
        (None, "must return a list"),
    ],
)
def test_a_wrong_result_names_the_function_and_the_sample(result, message):
    def judge():
        return result

    with pytest.raises(UsageError, match=f"judge .*{message}"):
        score(judge)


def test_log_extra_needs_a_value_for_each_sample():
    with pytest.raises(UsageError, match="1 values of 'note' for 2"):
        score(lambda log_extra: log_extra("note", ["a"]) or [0, 0])


def test_an_exception_keeps_its_traceback():
    def broken():
        raise KeyError("mine")

    async def broken_later():
        broken()

    for function in (broken, broken_later):
        with pytest.raises(KeyError, match="mine") as caught:
            score(function)
        assert caught.traceback[-1].name == "broken"


def test_async_functions_run_together_on_one_loop():
    barrier, loops = asyncio.Barrier(4), set()

    async def meet():
        await barrier.wait()
        loops.add(asyncio.get_running_loop())
        return [1, 0]

    with scoring(rewards(meet, meet, timeout=5)) as score_groups:
        for _ in range(2):
            assert score_groups(group(), group()).total == [2, 0, 2, 0]
    assert len(loops) == 1


def test_scoring_works_inside_an_event_loop_and_on_another_thread():
    async def reward():
        return [1, 2]

    async def notebook():
        return score(reward)

    assert asyncio.run(notebook()).total == [1, 2]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(score, reward).result().total == [1, 2]


def test_verls_files_and_functions(tmp_path):
    row = {
        "data_source": "gsm8k",
        "prompt": [user("q")],
        "reward_model": {"style": "rule", "ground_truth": "no"},
        "extra_info": {"index": 4},
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    (prompt,) = load_prompts(tmp_path / "a.parquet", tiny_tokenizer(), DataConfig(), 50)

    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": (solution_str == ground_truth) * extra_info["index"], "acc": 1, "source": data_source}

    async def length(solution_str, **_):
        return len(solution_str)

    scores = score(compute_score, length, completions=group(prompt.content, **prompt.columns))
    assert scores.terms == {"compute_score": [0, 4], "length": [3, 2]}
    assert (scores.metrics, scores.extras) == ({"acc": [1, 1]}, {"acc": [1, 1], "source": ["gsm8k"] * 2})
    with pytest.raises(UsageError, match="without 'score'"):
        score(lambda solution_str: {"acc": 1})


@pytest.mark.timeout(60, method="thread")
def test_a_function_can_use_sigalrm():
    def give_up(*_):
        raise TimeoutError

    def reward():
        previous = signal.signal(signal.SIGALRM, give_up)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        try:
            time.sleep(30)
        except TimeoutError:
            return [1, 1]
        finally:
            signal.signal(signal.SIGALRM, previous)

    assert score(reward, timeout=float("inf")).total == [1, 1]


def sleeps():
    time.sleep(30)


def retries():
    while True:
        with contextlib.suppress(Exception):
            time.sleep(30)


def swallows():
    for _ in range(3):
        with contextlib.suppress(BaseException):
            time.sleep(30)
    return [0, 0]


def holds_the_gil():
    re.match("(a+)+$", "a" * 30 + "b")


async def waits():
    await asyncio.sleep(30)


async def blocks_the_loop():
    time.sleep(30)


@pytest.mark.parametrize("function", [sleeps, retries, swallows, holds_the_gil, waits, blocks_the_loop])
def test_the_time_limit_stops_a_function(function, monkeypatch):
    monkeypatch.setattr("mpt.rewards.event_loop.GRACE_SECONDS", 0.5)

    async def quick():
        return [0, 0]

    start = time.monotonic()
    with pytest.raises(UsageError, match=rf"{function.__name__} ran for longer than reward\.timeout=0\.2"):
        score(function, *([quick] if function is waits else []), timeout=0.2)
    assert time.monotonic() - start < 5
    assert signal.getsignal(signal.SIGVTALRM) == signal.SIG_DFL


def exits():
    sys.exit(0)


async def exits_while_awaited():
    sys.exit()


@pytest.mark.parametrize("function", [exits, exits_while_awaited])
def test_a_function_cannot_end_the_run_as_a_success(function):
    with pytest.raises(UsageError, match=f"{function.__name__} ended with a SystemExit"):
        score(function)


def test_a_function_that_cannot_be_interrupted_ends_the_process():
    code = """
import time
from mpt.config.reward import RewardConfig
from mpt.rewards import call, main_thread, time_limit
def stubborn():
    while True:
        try:
            time.sleep(30)
        except BaseException:
            pass
time_limit.GRACE_SECONDS = 0.2
arguments = call.RewardCall("stubborn", call.Form.TRL, {}, {}, frozenset(), {}, range(1))
main_thread.run_on_main_thread(stubborn, [arguments], RewardConfig(timeout=0.1), None)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=25)
    assert result.returncode == 1
    assert "stubborn ran for longer than reward.timeout" in result.stderr
