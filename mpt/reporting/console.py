"""What the first rank prints: one line per step or, on a terminal, a progress bar and a line now and then."""

import shutil
import sys
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta

from mpt.credentials import hide_credentials
from mpt.errors import printable
from mpt.rewards.functions import Completion
from mpt.rewards.scores import Scores

HEADLINES = {
    "reward/mean": "reward {:.3f}",
    "distill/kl": "teacher-kl {:.3f}",
    "train/loss": "loss {:.3f}",
    "train/accuracy": "accuracy {:.3f}",
    "rollout/length": "len {:.0f}",
    "rollout/cut_share": "cut {:.0%}",
    "actor/entropy": "ent {:.2f}",
    "reward/zero_signal_share": "no-signal {:.0%}",
    "kl/ref": "kl {:.2f}",
    "perf/tokens_per_second": "{:,.0f} tok/s",
}
"""The most important come first, since a narrow progress bar loses the last."""
ENDINGS = {"stop": "ended by itself", "length": "cut at the length limit", "error": "the episode failed"}
BAR_WIDTH = 16
MILESTONES = 10
MAX_CHARACTERS = 20_000
CLEAR_LINE = "\r\x1b[K"
LOG_WIDTH = 120
LEAST_WIDTH = 40
GAP = "  "
INDENT = "    "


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
            # The bar on this line may be another rank's.
            print(f"{CLEAR_LINE if sys.stdout.isatty() else ''}{shown}\n{self._bar}", end="", flush=True)

    def step(self, step: int, steps: int, metrics: Mapping[str, float | None]) -> None:
        seconds = metrics["time/step"] or 0.0
        self._recent_seconds.append(seconds)
        mean_seconds = sum(self._recent_seconds) / len(self._recent_seconds)
        left = f"ETA {timedelta(seconds=round(mean_seconds * (steps - step)))}"
        known = {name: value for name, value in metrics.items() if value is not None}
        if "reward/mean" not in known:
            # Distillation needs no rewards, and learns from every group.
            known.pop("reward/zero_signal_share", None)
        shown = [form.format(known[name]) for name, form in HEADLINES.items() if name in known]
        count = f"{step:{len(str(steps))}}/{steps}"
        fields = [f"step {count}", *shown, f"{seconds:.1f} s", left]
        if not (self.enabled and sys.stdout.isatty()):
            # In a log file a step stays on one line, for grep.
            self.say(GAP.join(fields))
            return
        self._bar = _bar(step / steps, [count, left, *shown]) if step < steps else ""
        lasting = f"{_wrapped(fields)}\n" if is_milestone(step, steps) else ""
        print(CLEAR_LINE + lasting + self._bar, end="", flush=True)

    def end_bar(self) -> None:
        """For a run that ends before its last step."""
        if self._bar:
            self._bar = ""
            print(CLEAR_LINE, end="", flush=True)

    def evaluation(self, step: int, metrics: Mapping[str, float | None]) -> None:
        shown = []
        for name, value in metrics.items():
            is_nothing_cut = "cut_share" in name and value == 0
            if value is not None and not is_nothing_cut:
                shown.append(f"{name.removeprefix('eval/')} {value:.3f}")
        self.say(_wrapped([f"eval at step {step}:", *shown]))

    def sample(self, completions: Sequence[Completion], scores: Scores, title: str = "sample") -> None:
        """Shows the first of them, if there is any, with its reward and how it ended."""
        if not (self.enabled and completions):
            return
        completion = completions[0]
        ending = ENDINGS.get(completion.finish_reason, completion.finish_reason)
        fields = [f"  {title}: reward {_number(scores.total[0])}", f"{len(completion.ids):,} tokens, {ending}"]
        terms = scores.terms_of(0)
        if len(terms) > 1:
            fields += [f"{name}={_number(term)}" for name, term in terms.items()]
        prompt = completion.prompt.content
        question = prompt if isinstance(prompt, str) else str(prompt[-1].get("content"))
        self.say("\n".join([_wrapped(fields), _excerpt("prompt", question), _excerpt("answer", completion.text)]))


def _width() -> int:
    """A terminal's last column stays free, since writing there moves some cursors to the next line."""
    return max(shutil.get_terminal_size().columns - 1, LEAST_WIDTH) if sys.stdout.isatty() else LOG_WIDTH


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.4g}"


def _wrapped(fields: Iterable[str]) -> str:
    """Lines break only between fields."""
    first, *others = fields
    lines = [first]
    width = _width()
    for field in others:
        if len(lines[-1] + GAP + field) <= width:
            lines[-1] += GAP + field
        else:
            lines.append(INDENT + field)
    return "\n".join(lines)


def _bar(progress: float, fields: Sequence[str]) -> str:
    """One line that fits the terminal. The drawing is the first part to go, and then the last fields."""
    width = shutil.get_terminal_size().columns - 1
    drawing = f"[{'#' * int(BAR_WIDTH * progress):{BAR_WIDTH}}]"
    whole = GAP.join([drawing, *fields])
    if len(whole) <= width:
        return whole
    shorter = (GAP.join(fields[:count]) for count in range(len(fields), 0, -1))
    return next((line for line in shorter if len(line) <= width), "")


def _excerpt(label: str, text: str) -> str:
    """One line. A long text keeps its start and its end, where the final answer or an endless loop shows."""
    start = f"{INDENT}{label} "
    # With repr, the terminal shows a model's escape codes and does not act on them.
    # Credentials are hidden before the cut, which could leave a part of one that is no longer recognised.
    quoted = repr(hide_credentials(text))
    room = _width() - len(start)
    if len(quoted) <= room:
        return start + quoted
    mark = " [...] "
    head = (room - len(mark)) // 3
    tail = room - len(mark) - head
    return start + quoted[:head] + mark + quoted[-tail:]
