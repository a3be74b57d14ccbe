"""Says on the console when a step's samples can teach the policy little or nothing."""

from collections.abc import Sequence

from mpt.algorithms.rounding import are_equal
from mpt.config.rl import RLConfig
from mpt.reporting.console import Console
from mpt.reporting.metrics import Metrics

_STEPS_BETWEEN_REPEATS = 50


class SignalNotices:
    def __init__(self, config: RLConfig, console: Console) -> None:
        self.config, self.console = config, console
        self._last_said: dict[str, int] = {}

    def observe(self, step: int, metrics: Metrics, rewards: Sequence[float]) -> None:
        """`rewards` includes the step's lowest and highest, if it has any."""
        rollout = self.config.rollout
        if not rewards:
            self._say(step, "none", "every reward is None, so nothing is trained. Check the reward function.")
        elif are_equal(rewards) and rollout.prompts_per_step * rollout.samples_per_prompt > 1:
            self._say(step, "equal", f"every reward is {rewards[0]:g}, so no sample is preferred to another.")
        elif metrics.get("reward/zero_signal_share") == 1:
            self._say(step, "equal", "rewards are equal within every group, so no sample is preferred to another.")

        cut_share = metrics["rollout/cut_share"] or 0
        if cut_share > 0.5 and not rollout.ignore_eos:
            limit = f"rollout.max_new_tokens={rollout.max_new_tokens}"
            self._say(step, "cut", f"{cut_share:.0%} of the samples were cut at {limit}. Raise it if they should end.")

    def _say(self, step: int, topic: str, text: str) -> None:
        if topic not in self._last_said or step - self._last_said[topic] >= _STEPS_BETWEEN_REPEATS:
            self._last_said[topic] = step
            self.console.say(f"Warning: in step {step}, {text}")
