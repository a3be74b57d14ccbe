"""Says on the console when a step's samples can teach the policy little or nothing, and when rewards slow a run."""

from collections.abc import Mapping, Sequence

from mpt.algorithms.rounding import are_equal
from mpt.config.reward import RewardConfig
from mpt.config.rl import RLConfig
from mpt.reporting.console import Console
from mpt.reporting.metrics import Metrics
from mpt.rewards.function import Place

_STEPS_BETWEEN_REPEATS = 50
SLOW_SECONDS = 1.0
SLOW_SHARE = 0.5
"""Reward functions are slow if a step waits for them `SLOW_SECONDS`, and this share of its generation time."""


class SignalNotices:
    def __init__(self, config: RLConfig, console: Console) -> None:
        self.config, self.console = config, console
        self._last_said: dict[str, int] = {}

    def observe(self, step: int, metrics: Metrics, rewards: Sequence[float]) -> None:
        if not self.config.has_teacher:
            self._observe_rewards(step, metrics, rewards)
        self._observe_lengths(step, metrics)

    def _observe_rewards(self, step: int, metrics: Metrics, rewards: Sequence[float]) -> None:
        rollout = self.config.rollout
        if not rewards:
            self._say(step, "none", "every reward is None, so nothing is trained. Check the reward function.")
        elif are_equal(rewards) and rollout.prompts_per_step * rollout.samples_per_prompt > 1:
            self._say(step, "equal", f"every reward is {rewards[0]:g}, so no sample is preferred to another.")
        elif metrics.get("reward/zero_signal_share") == 1:
            self._say(step, "equal", "rewards are equal within every group, so no sample is preferred to another.")

    def _observe_lengths(self, step: int, metrics: Metrics) -> None:
        rollout = self.config.rollout
        cut_share = metrics["rollout/cut_share"] or 0
        if cut_share > 0.5 and not rollout.ignore_eos:
            limit = f"rollout.max_new_tokens={rollout.max_new_tokens}"
            self._say(step, "cut", f"{cut_share:.0%} of the samples were cut at {limit}. Raise it if they should end.")

    def _say(self, step: int, topic: str, text: str) -> None:
        if topic not in self._last_said or step - self._last_said[topic] >= _STEPS_BETWEEN_REPEATS:
            self._last_said[topic] = step
            self.console.say(f"Warning: in step {step}, {text}")


class SlowRewardNotice:
    """Speaks once in a run, and only if a key would help."""

    def __init__(self, config: RewardConfig, console: Console) -> None:
        self.config, self.console = config, console
        self._has_spoken = False

    def observe(self, step: int, generation_seconds: float, waits: Mapping[Place, float]) -> None:
        """`waits` has the seconds that the step spent on reward functions after generation, by where they run."""
        seconds = sum(waits.values())
        if self._has_spoken or seconds < max(SLOW_SECONDS, SLOW_SHARE * generation_seconds):
            return
        if advice := self._advice(max(waits, key=waits.__getitem__)):
            self._has_spoken = True
            times = f"{seconds:.1f} s for reward functions after {generation_seconds:.1f} s of generation"
            self.console.say(f"Warning: step {step} waited {times}. {advice}")

    def _advice(self, slowest: Place) -> str:
        workers = self.config.workers
        if slowest is Place.MAIN_THREAD and not workers:
            return "Set reward.workers to run them in parallel processes while generation goes on."
        if slowest is Place.MAIN_THREAD:
            return "A function that takes environments cannot use reward.workers. Make it async."
        sentences = []
        if slowest is Place.WORKER:
            sentences.append(f"Raise reward.workers above {workers}.")
        if not self.config.per_sample:
            sentences.append("If each function scores every sample alone, reward.per_sample=true splits the groups.")
        return " ".join(sentences)
