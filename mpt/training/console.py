"""What a run prints: plain lines, from the first rank only."""

from collections import deque
from collections.abc import Mapping
from datetime import timedelta

HEADLINES = {
    "reward/mean": "reward {:.3f}",
    "kl/ref": "kl {:.2f}",
    "train/loss": "loss {:.3f}",
    "train/accuracy": "accuracy {:.3f}",
    "perf/tokens_per_second": "{:,.0f} tok/s",
}


class Console:
    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._recent_seconds: deque[float] = deque(maxlen=20)

    def say(self, text: str) -> None:
        if self.enabled:
            print(text, flush=True)

    def step(self, step: int, steps: int, metrics: Mapping[str, float | None]) -> None:
        self._recent_seconds.append(seconds := metrics["time/step"] or 0.0)
        left = timedelta(seconds=round(sum(self._recent_seconds) / len(self._recent_seconds) * (steps - step)))
        shown = [form.format(metrics[name]) for name, form in HEADLINES.items() if metrics.get(name) is not None]
        self.say("  ".join([f"step {step:{len(str(steps))}}/{steps}", *shown, f"{seconds:.1f} s", f"ETA {left}"]))

    def evaluation(self, step: int, metrics: Mapping[str, float | None]) -> None:
        shown = (f"{name.removeprefix('eval/')} {value:.3f}" for name, value in metrics.items() if value is not None)
        self.say("  ".join([f"eval at step {step}:", *shown]))

    def sample(self, prompt: object, completion: str) -> None:
        # repr, so that a model's escape codes are shown and not acted on.
        self.say(f"  {repr(prompt)[-80:]} -> {completion!r:.160}")
