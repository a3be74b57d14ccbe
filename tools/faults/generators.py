"""Breaks asynchronous RL on two nodes in network namespaces, and checks that it learns and that nothing is lost.

The first node trains and the second only generates. After each fault, both nodes are started again.

python -m tools.faults.generators            two ranks on each node: an undisturbed run, and one with seven faults
python -m tools.faults.generators --short    one rank on each node, and four faults
"""

import argparse
import json
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

from mpt.checkpoint.reading import Checkpoint
from mpt.config.settings import to_yaml
from tests.tiny import ppo_config, ppo_settings, read_rows
from tools.faults.rig import linked_namespaces, two_nodes

PROMPTS, SAMPLES, TOKENS, STALENESS = 4, 8, 8, 2
STEPS = 24
# A kill names a node, the rank on it, and the phase.
SHORT_FAULTS = [("generator", 0, "ahead"), ("trainer", 0, "update"), "error", "sigterm"]
FAULTS = [*SHORT_FAULTS, ("generator", 1, "generation"), ("trainer", 1, "save"), ("generator", 1, "ahead")]
EXIT_SECONDS = 120


def letter_count(completions, trainer_state, **_):
    if trainer_state.global_step >= int(os.environ.get("FAULT_REWARD_STEP", STEPS)):
        raise RuntimeError("The verifier is down.")
    return [text.count("d") for text in completions]


class GeneratorScenario:
    """`run` raises AssertionError, or returns a summary."""

    def __init__(self, folder, namespaces, ranks):
        """`ranks` on each node."""
        self.folder = folder
        self.namespaces = namespaces
        self.ranks = ranks
        self.output = folder / "output"
        settings = ppo_settings(folder, num_hidden_layers=1) | {
            "reward.function": "tools.faults.generators:letter_count",
            "rollout.prompts_per_step": PROMPTS,
            "rollout.samples_per_prompt": SAMPLES,
            "rollout.max_new_tokens": TOKENS,
            "rollout.stop_ids": [],
            "rollout.ranks": ranks,
            "rollout.max_staleness": STALENESS,
            "algorithm.epochs": 1,
            "algorithm.kl_coef": 0.0,
            "algorithm.advantage": "grpo",
            "critic.on_actor": True,
            "optim.lr": 1e-2,
            "train.steps": STEPS,
            "train.microbatch_tokens": 999,
        }
        del settings["critic.path"], settings["reference.path"]
        (folder / "run.yaml").write_text(to_yaml(ppo_config(settings, checkpoint__every=1)))

    def run(self, faults):
        drafts = []
        for fault in faults:
            step = self._saved_step()
            if fault == "error":
                self._raise_in_reward(step)
            elif fault == "sigterm":
                self._terminate_generators(step)
            else:
                self._kill(*fault)
            assert step < self._saved_step() < STEPS
            drafts += self._in_flight()
        for code, printed in self._finish(self._start()):
            assert code == 0, printed
        kept = self._check_nothing_is_lost(drafts)
        rewards = [row["reward/mean"] for row in read_rows(self.output / "metrics.jsonl")]
        first, last = statistics.mean(rewards[:3]), statistics.mean(rewards[-3:])
        assert first < 1 and last > TOKENS / 2, rewards
        learning = f"The mean reward rose from {first:.2f} to {last:.2f} of {TOKENS} in {STEPS} steps."
        return f"{learning} {len(faults)} faults, each group trained once, and {kept:,} saved tokens in flight kept."

    def _kill(self, node, local_rank, phase):
        rank = local_rank + (self.ranks if node == "generator" else 0)
        results = self._finish(self._start(environment={"FAULT_KILLS": json.dumps([(rank, phase, 2, 1)])}))
        printed = "".join(text for _, text in results)
        assert all(code for code, _ in results), printed
        assert f"SIGKILL to rank {rank} in {phase}" in printed, printed
        assert re.search("error: Rank .* in phase", printed), printed

    def _raise_in_reward(self, step):
        """Without periodic checkpoints, only the save after the error can keep the finished steps."""
        results = self._finish(self._start("checkpoint.every=0", environment={"FAULT_REWARD_STEP": str(step + 1)}))
        for code, printed in results:
            assert code and "The verifier is down." in printed, printed
        assert self._saved_step() == self._logged_steps()

    def _terminate_generators(self, step):
        """Only the generators' node gets the signal, as when it is preempted."""
        nodes = self._start("checkpoint.every=0")
        while nodes[0].process.is_alive() and self._logged_steps() <= step:
            time.sleep(0.005)
        nodes[1].process.terminate()
        (code, printed), _ = self._finish(nodes)
        assert code and "Stopped by SIGTERM" in printed, printed
        assert self._saved_step() == self._logged_steps()

    def _check_nothing_is_lost(self, drafts):
        """Returns the number of tokens that were in flight at a checkpoint, and went on to be trained on."""
        rows = read_rows(self.output / "metrics.jsonl")
        assert [row["step"] for row in rows] == list(range(1, STEPS + 1))
        assert 0 < max(row["rollout/staleness"] for row in rows) <= STALENESS
        trained = {}
        for step in range(1, STEPS + 1):
            samples = read_rows(self.output / "rollouts" / f"step_{step}.jsonl")
            for start in range(0, len(samples), SAMPLES):
                assert samples[start]["group"] not in trained
                trained[samples[start]["group"]] = samples[start : start + SAMPLES]
        waiting = [entry["group"] for entry in self._in_flight()]
        assert len(trained) == STEPS * PROMPTS
        assert sorted([*trained, *waiting]) == list(range((STEPS + STALENESS) * PROMPTS))
        kept = 0
        for entry in drafts:
            for draft, sample in zip(entry["samples"], trained.get(entry["group"], ()), strict=False):
                length = len(draft["tokens"])
                assert sample["completion_ids"][:length] == draft["tokens"]
                # Tokens that later weights had drawn again would have other log-probs.
                assert all(abs(a - b) < 1e-6 for a, b in zip(sample["logprobs"], draft["logprobs"], strict=False))
                kept += length
        assert kept or not drafts
        return kept

    def _start(self, *keys, **options):
        return two_nodes(self.folder, self.namespaces, self.ranks, [self.folder / "run.yaml", *keys], **options)

    def _finish(self, nodes):
        return [node.finish(EXIT_SECONDS) for node in nodes]

    def _saved_step(self):
        folders = self.output.glob("checkpoints/checkpoint_*")
        return max((int(folder.name.rpartition("_")[2]) for folder in folders), default=0)

    def _logged_steps(self):
        metrics = self.output / "metrics.jsonl"
        return metrics.read_text().count("\n") if metrics.exists() else 0

    def _in_flight(self):
        checkpoint = Checkpoint(self.output / "checkpoints" / f"checkpoint_{self._saved_step()}")
        return [entry for read in checkpoint.rank_states() for entry in read()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--short", action="store_true")
    runs = {"faults": (1, SHORT_FAULTS)} if parser.parse_args().short else {"calm": (2, []), "faults": (2, FAULTS)}
    with tempfile.TemporaryDirectory() as folder, linked_namespaces() as namespaces:
        if not namespaces:
            parser.error("this needs `ip` and the right to make network namespaces")
        for name, (ranks, faults) in runs.items():
            print(f"{name}:", GeneratorScenario(Path(folder, name), namespaces, ranks).run(faults), flush=True)


if __name__ == "__main__":
    main()
