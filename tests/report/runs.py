"""Folders that look like those of runs, and the command that reads them."""

import json
import re

from typer.testing import CliRunner

from mpt.cli.main import build_app


def report(*arguments):
    return CliRunner().invoke(build_app(), ["report", *map(str, arguments)], catch_exceptions=False).output


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def step_row(step, **metrics):
    times = {"time/step": 3.0, "time/generate": 2.0, "time/actor": 1.0, "time/slowest/actor": 5.0}
    return {"step": step, "reward/mean": step / 10, **times, **metrics}


def sample_row(group, reward, completion="an answer", **fields):
    """With only the fields that version 0.1 wrote, unless more are given."""
    row = {"prompt": f"question {group}", "completion": completion, "prompt_ids": [1, 2], "completion_ids": [3, 4, 5]}
    row |= {"logprobs": [-0.5, -1e-08, -2.0], "reward": reward, "finish_reason": "stop", "group": group}
    return row | {"rewards": {"accuracy": reward}} | fields


def page_data(path):
    """The summary and the samples that a page holds."""
    found = dict(re.findall(r'<script type="application/json" id="data-(\w+)">(.*?)</script>', path.read_text()))
    return json.loads(found["summary"]), json.loads(found["samples"])
