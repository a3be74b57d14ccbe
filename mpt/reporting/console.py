"""What the first rank prints: one line per step or, on a terminal, a progress bar and a line now and then."""

import shutil
import sys
from collections import deque
from collections.abc import Mapping
from datetime import timedelta

from mpt.errors import printable

HEADLINES = {
    "reward/mean": "reward {:.3f}",
    "kl/ref": "kl {:.2f}",
    "train/loss": "loss {:.3f}",
    "train/accuracy": "accuracy {:.3f}",
    "perf/tokens_per_second": "{:,.0f} tok/s",
}
BAR_WIDTH = 16
MILESTONES = 10
MAX_CHARACTERS = 20_000
CLEAR_LINE = "\r\x1b[K"


def is_milestone(step: int, steps: int) -> bool:
    """True at the first step, and about ten more times in a run."""
    return step == 1 or step * MILESTONES // steps > (step - 1) * MILESTONES // steps


class Console:
    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._recent_seconds: deque[float] = deque(maxlen=20)
        self._bar = ""

    def say(self, text: str) -> None:
        """Control characters are shown and not acted on, since the text may quote a model, a file or a key."""
        if self.enabled:
            shown = printable(text, MAX_CHARACTERS)
            print(f"{CLEAR_LINE if self._bar else ''}{shown}\n{self._bar}", end="", flush=True)

    def step(self, step: int, steps: int, metrics: Mapping[str, float | None]) -> None:
        seconds = metrics["time/step"] or 0.0
        self._recent_seconds.append(seconds)
        mean_seconds = sum(self._recent_seconds) / len(self._recent_seconds)
        left = timedelta(seconds=round(mean_seconds * (steps - step)))
        shown = [form.format(metrics[name]) for name, form in HEADLINES.items() if metrics.get(name) is not None]
        count = f"step {step:{len(str(steps))}}/{steps}"
        line = "  ".join([count, *shown, f"{seconds:.1f} s", f"ETA {left}"])
        if not (self.enabled and sys.stdout.isatty()):
            self.say(line)
            return
        filled = "#" * (BAR_WIDTH * step // steps)
        bar = f"[{filled:{BAR_WIDTH}}] {count}  ETA {left}  {'  '.join(shown)}"
        self._bar = bar[: shutil.get_terminal_size().columns - 1] if step < steps else ""
        lasting_line = f"{line}\n" if is_milestone(step, steps) else ""
        print(CLEAR_LINE + lasting_line + self._bar, end="", flush=True)

    def evaluation(self, step: int, metrics: Mapping[str, float | None]) -> None:
        shown = []
        for name, value in metrics.items():
            is_nothing_cut = "cut_share" in name and value == 0
            if value is not None and not is_nothing_cut:
                shown.append(f"{name.removeprefix('eval/')} {value:.3f}")
        self.say("  ".join([f"eval at step {step}:", *shown]))

    def sample(self, prompt: str | list[dict], completion: str) -> None:
        text = prompt if isinstance(prompt, str) else str(prompt[-1].get("content"))
        # With repr, the terminal shows a model's escape codes and does not act on them.
        self.say(f"  {text[-60:]!r} -> {completion[:160]!r}")
