"""Saves the last finished step after a failure, if no update has touched its weights since.

When one rank fails, the others wait for it in collectives. So each saves from a thread, and they meet in the store.
"""

import contextlib
import time
from collections.abc import Callable

import torch

from mpt.checkpoint.output import Output
from mpt.checkpoint.saving import POLL_SECONDS, Contents, Saver

READY_SECONDS = 10.0
"""How long the ranks get to say that they can save. One that does not answer is dead, or its device is stuck."""
CATCH_UP_SECONDS = 1.0
"""How long a rank gets to finish a step that the failed rank has finished already."""
PARTING_SECONDS = 10.0
"""How long a rank of several waits for a save in flight that another rank may never complete."""


class _CalledOff(Exception):
    """Another rank cannot take part."""


class Rescue:
    def __init__(self, saver: Saver, output: Output, holding: Callable[[], contextlib.AbstractContextManager]) -> None:
        """Inside `holding()`, the tensors of a checkpoint stay in memory."""
        self.saver = saver
        self.output = output
        self.holding = holding
        self.finished: Contents | None = None
        """The last finished step, as it was before the next one moved the data position and the controllers."""
        self.is_agreed = False
        """Whether all ranks have said that they can save."""
        self._meetings = 0

    def is_possible(self) -> bool:
        finished = self.finished
        return finished is not None and finished.is_intact() and not self.saver.has_failed

    def is_worthwhile(self) -> bool:
        return self.is_possible() and self.finished is not None and self.finished.step > self.saver.newest_step

    def run(self, all_ranks_live: bool = True) -> None:
        """Every rank calls this once. It raises nothing, so that the failure's own cause is what the user sees."""
        saver = self.saver
        step = self.finished.step if self.finished else 0
        try:
            is_saved = all_ranks_live and self._save()
        except Exception as error:
            is_saved = False
            with contextlib.suppress(RuntimeError):
                saver.store.add("rescue/objections", 1)
            if not isinstance(error, _CalledOff):
                self.output.say(f"Saving step {step} failed: {error}")
        if not is_saved:
            saver.join(PARTING_SECONDS if saver.job.size > 1 else None)
        if step and saver.job.is_first:
            self._tell(step)

    def _save(self) -> bool:
        saver = self.saver
        deadline = time.monotonic() + (CATCH_UP_SECONDS if saver.job.size > 1 else 0)
        while self.finished and not self.is_possible() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        if not (self.is_possible() and saver.lock.acquire(timeout=READY_SECONDS)):
            raise _CalledOff
        # The lock is never released: the run is over, and the main thread must start no other save.
        finished = self.finished
        assert finished
        if saver.layout.device.type == "cuda":
            torch.cuda.synchronize(saver.layout.device)
        self._meet(f"{finished.step} after {saver.newest_step}", READY_SECONDS)
        self.is_agreed = True
        saver.join()
        if saver.has_failed:
            raise _CalledOff
        self._meet()
        if finished.step > saver.newest_step:
            self.output.say(f"Saving step {finished.step} before stopping")
            with self.holding():
                target = self.output.checkpoint(finished.step)
                write = saver.prepare(target, finished, self._meet, self.output.prune, copies=False)
                write()
            # torchrun stops all ranks when one exits, so none leaves before the first has published.
            self._meet()
        return True

    def _meet(self, claim: str = "ready", seconds: float = float("inf")) -> None:
        """A barrier that all ranks must enter with the same `claim`."""
        self._meetings += 1
        store = self.saver.store
        name = f"rescue/{self._meetings}"
        deadline = time.monotonic() + seconds
        if store.compare_set(f"{name}/claim", "", claim).decode() != claim:
            raise _CalledOff
        store.add(name, 1)
        while store.add(name, 0) < self.saver.job.size:
            if store.add("rescue/objections", 0) or time.monotonic() > deadline:
                raise _CalledOff
            time.sleep(POLL_SECONDS)

    def _tell(self, step: int) -> None:
        with contextlib.suppress(OSError):
            newest = self.output.newest_manifest()
            place = f"carries on from {newest[0]}" if newest else "starts again, since there is no checkpoint"
            self.output.say(f"Stopped after step {step}. The same command {place}.")
