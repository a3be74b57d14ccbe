"""Follows each tutorial, with the files and commands that its Markdown holds. A tiny model stands in for the hub's."""

import contextlib
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from tests.daily.commands import mpt
from tests.generation.serving import serving
from tests.planning.shapes import SHAPES
from tests.ranks import run_ranks
from tests.tiny import read_rows, save_model
from tools.tutorials import TUTORIALS, read_tutorial

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
TOY_SIZES = ["train.steps=2", "rollout.prompts_per_step=2", "rollout.samples_per_prompt=2", "rollout.max_new_tokens=8"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)


@pytest.fixture
def open_tutorial(model, tmp_path, tmp_path_factory, monkeypatch):
    """Writes a tutorial's files into an empty working folder, and returns its commands."""
    planned = tmp_path_factory.mktemp("planned")
    (planned / "config.json").write_text(json.dumps(SHAPES["0.5b"]))
    monkeypatch.chdir(tmp_path)

    def open_page(name):
        page = (TUTORIALS / name).read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", model)
        tutorial = read_tutorial(page.replace("HuggingFaceTB/SmolLM3-3B", str(planned)))
        tutorial.write_files(tmp_path)
        return tutorial.commands

    return open_page


def run_here(words, training_keys=()):
    """Runs a `python` or `mpt` command in this process, and returns what mpt printed."""
    if words[0] == "python":
        runpy.run_path(words[1], run_name="__main__")
        return ""
    assert words[0] == "mpt", words
    return mpt(*words[1:], *(training_keys if words[1] == "grpo" else ()))


def mpt_on_a_rank(folder, words):
    os.chdir(folder)
    mpt(*words)


def run_nodes(commands, port):
    """Runs torchrun commands side by side."""
    variables = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "kernels")])
    with contextlib.ExitStack() as stack:
        nodes = []
        for words in commands:
            arguments = [word.replace("29500", str(port)) for word in words[1:]]
            command = [sys.executable, "-m", "torch.distributed.run", *arguments]
            nodes.append(stack.enter_context(subprocess.Popen(command, env=os.environ | variables)))
            stack.callback(nodes[-1].terminate)
        assert [node.wait(250) for node in nodes] == [0] * len(nodes)


def test_math(open_tutorial):
    *commands, serve, request = open_tutorial("math.md")
    printed = "".join(run_here(words, TOY_SIZES) for words in commands)
    for shown in ["The dry run found no problem.", "no-signal", "eval at step 2", "pass@4"]:
        assert shown in printed
    assert Path("report.html").stat().st_size
    questions, answers = read_rows(Path("test.jsonl")), read_rows(Path("answers.jsonl"))
    assert [row["answer"] for row in answers] == [row["answer"] for row in questions]
    assert all(isinstance(row["completion"], str) for row in answers)
    transformers.AutoModelForCausalLM.from_pretrained("model")

    replies = [[{"role": "assistant", "content": text}] for text in ["96 or 80", "80 < 96", "Neither"]]
    assert runpy.run_path("rewards.py")["correct"](replies, answer=[96] * 3) == [0, 1, 0]

    assert serve == ["mpt", "serve", "model.path=model"]
    _, url, *_, body = request
    with serving(Path("model").resolve()) as server:
        status, reply = server.call(url.removeprefix("http://127.0.0.1:8000"), json.loads(body))
    assert status == 200
    assert reply["choices"][0]["message"]["role"] == "assistant"


def test_agent(open_tutorial, model):
    for words in open_tutorial("agent.md"):
        if words != ["pip", "install", "openai"]:
            run_here(words, [*TOY_SIZES, f"model.path={model}"])
    for run in [Path("runs/tool_use"), Path("runs/own_agent")]:
        assert [row["rollout/failed"] for row in read_rows(run / "metrics.jsonl")] == [0, 0]
        samples = read_rows(run / "rollouts/step_2.jsonl")
        assert [sample["messages"][-1]["role"] for sample in samples] == ["assistant"] * 4


def test_cluster(open_tutorial, port):
    printed, nodes = "", []
    for words in open_tutorial("cluster.md"):
        if words[0] != "torchrun":
            printed += run_here(words)
        elif "--nnodes" in words:
            nodes.append(words)
            if len(nodes) == int(words[words.index("--nnodes") + 1]):
                run_nodes(nodes, port)
        else:
            # Forked ranks start far sooner than torchrun's, which the two nodes cover.
            ranks = int(words[words.index("--nproc-per-node") + 1])
            run_ranks(ranks, mpt_on_a_rank, Path.cwd(), words[words.index("mpt") + 1 :])
    assert "Recommended" in printed

    alone, moved, ahead = (read_rows(Path("runs", name, "metrics.jsonl")) for name in ["alone", "toy", "async"])
    assert len(alone) == len(ahead) == 4
    assert all(row["actor/grad_norm"] > 0 for row in alone)
    for metric in ["reward/mean", "actor/grad_norm"]:
        assert [row[metric] for row in moved] == pytest.approx([row[metric] for row in alone], rel=1e-3)
