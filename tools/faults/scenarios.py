"""Breaks PPO jobs of a tiny model on two CPU ranks, and checks that nothing is lost.

python -m tools.faults.scenarios            30 kills, a full disk, a truncated shard and a cut link
python -m tools.faults.scenarios --short    the same with 3 kills and forked workers
"""

import argparse
import functools
import json
import os
import random
import re
import resource
import tempfile
import time
from pathlib import Path

from mpt.checkpoint.reading import Checkpoint
from mpt.config.settings import to_yaml
from tests.resilience.runs import assert_same_output, checkpoint_names, small_settings
from tests.tiny import ppo_config, read_rows
from tools.faults.rig import ip, linked_namespaces, one_node, two_nodes

PHASES = ("generation", "update", "save")


class Scenarios:
    """Each method raises AssertionError, or returns what a user would have been told."""

    def __init__(self, folder, forked):
        self.folder = folder
        self.forked = forked
        self.config = folder / "run.yaml"
        settings = small_settings(folder) | {"data.eval": str(folder / "prompts.jsonl"), "checkpoint.every": 1}
        self.config.write_text(to_yaml(ppo_config(settings, eval__every=3, checkpoint__keep=1)))

    def kills(self, count, seed):
        draw = random.Random(seed)
        steps = 3 * count + 3
        # A row has the rank, the phase, and the steps and polls after which `worker.py` kills it.
        plan = [(draw.randrange(2), PHASES[n % 3], draw.randrange(3), draw.randint(1, 8)) for n in range(count)]
        self._run("calm", steps)
        printed = self._run("killed", steps, restarts=count, environment={"FAULT_KILLS": json.dumps(plan)})
        assert re.findall(r"SIGKILL to rank (\d) in (\w+)", printed) == [(str(r), phase) for r, phase, *_ in plan]
        calm = self.folder / "calm"
        killed = self.folder / "killed"
        assert_same_output(killed, calm, steps)
        assert checkpoint_names(killed) == checkpoint_names(calm)
        assert read_rows(killed / "eval.jsonl") == read_rows(calm / "eval.jsonl")
        assert len({(each / "hf" / "model.safetensors").read_bytes() for each in (calm, killed)}) == 1
        assert len({Checkpoint(each / "checkpoints" / "best_checkpoint").step for each in (calm, killed)}) == 1
        named = len(re.findall(r"error: Rank \d died in phase", printed))
        assert named, printed
        return f"{count} kills in {steps} steps, {named} named by a survivor; the output is bit for bit the same."

    def full_disk(self):
        self._run("full", 1)
        # Shards are larger than this, and nothing else is.
        limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (20_000, 20_000))
        printed = self._run("full", 4, fails=True, prepare=limit)
        Checkpoint(self.folder / "full" / "checkpoints" / "checkpoint_1").check_files()
        return _only_line(printed, "No room on the disk in phase save")

    def truncated_shard(self):
        self._run("cut", 2, "checkpoint.keep=2", "data.eval=null")
        os.truncate(self.folder / "cut" / "checkpoints" / "checkpoint_2" / "critic.exp_avg.00001.safetensors", 999)
        rows = (self.folder / "cut" / "rollouts" / "step_2.jsonl").read_text()
        printed = self._run("cut", 2, "checkpoint.keep=2", "data.eval=null")
        assert (self.folder / "cut" / "rollouts" / "step_2.jsonl").read_text() == rows
        assert checkpoint_names(self.folder / "cut") == ["checkpoint_1", "checkpoint_2", "damaged_checkpoint_2"]
        return _only_line(printed, "has 999 bytes instead of .* falling back to checkpoint_1")

    def cut_link(self):
        """Returns None if this process may not make network namespaces."""
        output = self.folder / "link"
        arguments = [self.config, f"output={output}", "train.steps=100000", "parallel.timeout=5", "data.eval=null"]
        with linked_namespaces() as namespaces:
            if not namespaces:
                return None
            nodes = two_nodes(self.folder, namespaces, 1, arguments, forked=self.forked)
            while nodes[0].process.is_alive() and not any(output.glob("checkpoints/checkpoint_*")):
                time.sleep(0.1)
            ip(f"-n {namespaces[1]} link set wire down")
            (first_code, first), (second_code, second) = (node.finish(60) for node in nodes)
        assert first_code and second_code
        Checkpoint(max(output.glob("checkpoints/checkpoint_*"), key=os.path.getmtime)).check_files()
        lines = _only_line(first, "error: .*Rank 1.* in phase"), _only_line(second, "lost contact .* in phase")
        return "\n".join(lines)

    def _run(self, name, steps, *keys, fails=False, **options):
        arguments = [self.config, f"output={self.folder / name}", f"train.steps={steps}", *keys]
        code, printed = one_node(self.folder / f"{name}.log", 2, arguments, forked=self.forked, **options).finish(3600)
        assert bool(code) == fails, printed
        return printed


def _only_line(printed, pattern):
    lines = [line for line in printed.splitlines() if re.search(pattern, line)]
    assert len(lines) == 1, printed
    return lines[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--short", action="store_true")
    parser.add_argument("--seed", type=int, default=0, help="decides the ranks and moments of the kills")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scenarios = Scenarios(Path(folder), forked=options.short)
        print("kills:", scenarios.kills(3 if options.short else 30, options.seed), flush=True)
        print("full disk:", scenarios.full_disk(), flush=True)
        print("truncated shard:", scenarios.truncated_shard(), flush=True)
        print("cut link:", scenarios.cut_link() or "NOT RUN: it needs `ip` and the right to make network namespaces.")


if __name__ == "__main__":
    main()
