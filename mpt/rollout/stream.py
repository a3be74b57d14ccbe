"""The endless supply of training rollouts. A group's id is its prompt's position in the data order."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from mpt.data.prompts import Prompt, PromptSet
from mpt.data.sample import Sample
from mpt.rollout.collector import Collector, Rollouts
from mpt.rollout.episode import Progress
from mpt.rollout.partial import PartialRequest
from mpt.seeds import derive_seed


def choose_batch(deadlines: Mapping[int, int], finished: Collection[int], size: int, step: int) -> list[int] | None:
    """`size` finished groups, the most urgent first; or None, if the others could then not all meet their deadlines."""
    chosen = sorted(finished, key=lambda group: (deadlines[group], group))[:size]
    left = sorted(deadlines[group] for group in deadlines.keys() - chosen)
    is_feasible = all(deadline > step + place // size for place, deadline in enumerate(left))
    return sorted(chosen) if len(chosen) == size and is_feasible else None


class RolloutStream:
    """With `max_staleness` s, a replica keeps s further batches under way, and takes those groups that end first.

    A group that starts on the weights of step v is taken by step v + s at the latest, so none is ever thrown away.
    """

    def __init__(self, collector: Collector, prompts: PromptSet, seed: int, shuffle: bool) -> None:
        self.collector, self.config, self.dp = collector, collector.config, collector.layout.dp
        self.prompts, self.seed, self.shuffle = prompts, seed, shuffle
        self.position = 0
        self._sampling_seed = derive_seed(seed, "rollout")
        self._manager = collector.new_manager() if self.config.max_staleness else None
        self._batches_ahead = 0
        # These three are kept on a replica's first rank.
        self._deadlines: dict[int, int] = {}
        self._unstarted: dict[int, list[Progress]] = {}
        self._finished: dict[int, list[Sample]] = {}

    def take(self, step: int) -> Rollouts:
        """This replica's share of the next `prompts_per_step` groups. The engine has the weights of `step`."""
        if not self._manager:
            prompts = {group: self._prompt(group) for group in self._next_groups()}
            return self.collector.generate(prompts, self.config.sampling(), self._sampling_seed)
        new = [
            group for _ in range(self._batches_ahead, self.config.max_staleness + 1) for group in self._next_groups()
        ]
        self._batches_ahead = self.config.max_staleness
        samples = self._manager.drive(lambda: self._wait_for_batch(new, step))
        groups = dict.fromkeys(sample.group for sample in samples)
        return self.collector.rollouts(samples, {group: self._prompt(group) for group in groups})

    def unfinished(self) -> list[dict[str, Any]] | None:
        """The groups that this rank has under way, as JSON."""
        if not (self._manager and self.collector.layout.replica.is_first):
            return None
        progress: dict[Any, list[Progress]] = {**self._unstarted, **self._manager.progress()}
        progress |= {group: list(map(Progress.of, samples)) for group, samples in self._finished.items()}
        return [
            {"group": group, "deadline": deadline, "samples": [vars(each.snapshot()) for each in progress[group]]}
            for group, deadline in self._deadlines.items()
        ]

    def restore(self, position: int, saved: list[Callable[[], list[dict[str, Any]]]]) -> None:
        """`saved` reads what `unfinished` gave on each replica, however many there were."""
        self.position, self._batches_ahead = position, self.config.max_staleness if saved else 0
        self._deadlines, self._unstarted, self._finished = {}, {}, {}
        if self._manager:
            self._manager.cancel()
        if not (saved and self.collector.layout.replica.is_first):
            return
        entries: Iterable[dict[str, Any]] = saved[self.dp.rank]() if len(saved) == self.dp.size else self._redeal(saved)
        for entry in entries:
            self._deadlines[entry["group"]] = entry["deadline"]
            self._unstarted[entry["group"]] = [Progress(**fields) for fields in entry["samples"]]

    def _redeal(self, saved: list[Callable[[], list[dict[str, Any]]]]) -> Iterable[dict[str, Any]]:
        size = self.config.prompts_per_step
        order = sorted((entry["deadline"], entry["group"]) for read in saved for entry in read())
        own = {group for place, (_, group) in enumerate(order) if place % size in self.dp.share(size)}
        return (entry for read in saved for entry in read() if entry["group"] in own)

    def _next_groups(self) -> list[int]:
        start, self.position = self.position, self.position + self.config.prompts_per_step
        return [start + offset for offset in self.dp.share(self.config.prompts_per_step)]

    def _prompt(self, group: int) -> Prompt:
        return self.prompts[self.prompts.indices(group, 1, self.seed, self.shuffle)[0]]

    def _wait_for_batch(self, new: list[int], step: int) -> list[Sample]:
        manager, size = self._manager, len(self.dp.share(self.config.prompts_per_step))
        assert manager
        self._deadlines |= dict.fromkeys(new, step + self.config.max_staleness)
        for group in sorted([*self._unstarted, *new]):
            seed, earlier = derive_seed(self._sampling_seed, group), self._unstarted.pop(group, [])
            request = PartialRequest(group, self._prompt(group), self.config.sampling(), seed, earlier)
            if earlier and all(progress.finish_reason for progress in earlier):
                self._finished[group] = [progress.sample(self._prompt(group).ids, group) for progress in earlier]
            else:
                manager.request_queue.put(request)
        chosen: list[int] | None = None if size else []
        while chosen is None:
            manager.run_step()
            while not manager.reply_queue.empty():
                group, self._finished[group] = manager.reply_queue.get()
            chosen = choose_batch(self._deadlines, self._finished, size, step) if len(self._finished) >= size else None
        for group in chosen:
            del self._deadlines[group]
        return [sample for group in chosen for sample in self._finished.pop(group)]
