"""Makes the engines of an EP group step together, since each holds experts that the others' tokens need.

They agree on the host, before each burst, and then make the same collectives. An engine with no samples runs filler
rows. Without EP there is nobody to agree with, and nothing is sent.
"""

from collections.abc import Callable

from mpt.parallel.axis import Axis


class Lockstep:
    def __init__(self, ep: Axis) -> None:
        self.ep = ep
        self.is_anyone_decoding = False
        """Whether any engine of the group had samples in the last step."""

    @property
    def has_peers(self) -> bool:
        return self.ep.size > 1

    def agree_on_steps(self, steps: int) -> int:
        """Returns the length of the next burst, which is the longest that any engine of the group asks for."""
        return self._agree(steps, has_finished=False)[0]

    def serve_peers(self, run_filler: Callable[[int], object]) -> None:
        """Runs the other engines' bursts, until all engines of the group have come here.

        A step without samples is no sign of the end, since an episode may be waiting for a tool.
        """
        have_all_finished = False
        while not have_all_finished:
            steps, have_all_finished = self._agree(0, has_finished=True)
            if steps:
                run_filler(steps)

    def _agree(self, steps: int, has_finished: bool) -> tuple[int, bool]:
        steps, is_anyone_unfinished = self.ep.largest([steps, not has_finished])
        self.is_anyone_decoding = steps > 0
        return steps, not is_anyone_unfinished
