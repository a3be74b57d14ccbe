"""A run's data sets, read through one renderer of chats, and what a resume must know about them."""

import contextlib
import datetime
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, Protocol, TypeVar

from mpt.checkpoint.continuity import require_same_data
from mpt.checkpoint.manifest import Manifest
from mpt.checkpoint.output import Output
from mpt.data.chat.release import ReleaseRenderer
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.examples import ExampleSet
from mpt.errors import UsageError
from mpt.reporting.console import Console
from mpt.training.loader import ModelLoader

_MAX_NOTES = 12


class DataSet(Protocol):
    @property
    def fingerprint(self) -> str: ...


AnySet = TypeVar("AnySet", bound=DataSet)


class DataSets(Generic[AnySet]):
    def __init__(
        self, loader: ModelLoader, console: Console, read: Callable[[ChatRenderer], dict[str, AnySet]]
    ) -> None:
        """`read` gives the sets by key: data.train, and data.eval or data.eval.NAME. A resume may call it again."""
        self._read = read
        self._console = console
        self._output = Output(loader.config)
        self._loader = loader
        tokenizer = loader.tokenizer
        world = loader.layout.world
        # A template may write today's date. It stays that of the run's first day, on every rank.
        self._likely_dates = world.broadcast_object(self._start_dates() if world.is_first else [])
        arguments = getattr(loader.config.data, "chat_template_kwargs", None)
        self.renderer = ChatRenderer(tokenizer, None, arguments, self._likely_dates[0])
        self.sets = read(self.renderer)
        # A set's fingerprint covers its rows, but not the source that each belongs to.
        self._source_digests = {
            key: each.sources.digest() for key, each in self.sets.items() if hasattr(each, "sources")
        }
        # Generation stops at these, and the export lists them as its EOS.
        tokenizer.end_ids |= self.renderer.end_ids()

    def state(self) -> dict[str, Any]:
        return {"data": _fingerprints(self.sets), "sources": self._source_digests, "date": str(self.renderer.date)}

    def restore(self, state: Mapping[str, Any], is_resume: bool) -> None:
        """Refuses to resume on other data. Afterwards `sets` may be new."""
        if not is_resume:
            return
        if "date" in state:
            self._use_date(datetime.date.fromisoformat(state["date"]))
        elif self._is_data_of_release(state["data"]):
            return
        require_same_data(state["data"], _fingerprints(self.sets), is_resume)
        require_same_data(state.get("sources", self._source_digests), self._source_digests, is_resume)

    def say_what_is_left_out(self, key: str, unit: str, dropped: int, cut: int, unused: Counter[str]) -> None:
        if dropped or cut:
            self._console.say(f"{key}: {dropped} overlong {unit} dropped, {cut} cut")
        notes = sorted(unused.items(), key=lambda note: (-note[1], note[0]))
        for what, rows in notes[:_MAX_NOTES]:
            self._console.say(f"{key}: unused in {rows:,} {'row' if rows == 1 else 'rows'}: {what}")
        if len(notes) > _MAX_NOTES:
            self._console.say(f"{key}: {len(notes) - _MAX_NOTES:,} more things are unused, each in fewer rows")

    def _use_date(self, date: datetime.date) -> None:
        if date != self.renderer.date:
            is_written = self.renderer.writes_date
            self.renderer.date = date
            if is_written:
                self.sets = self._read(self.renderer)

    def _start_dates(self) -> list[datetime.date]:
        """When the run started. Checkpoints of 0.1.0 do not say, so there the files' times give some guesses."""
        today = datetime.date.today()
        if not self._loader.trains:
            # A checkpoint is evaluated on the prompts that its run saw.
            checkpoint = self._loader.origin.checkpoint
            saved = Manifest(checkpoint).state["job"].get("date") if checkpoint else None
            return [datetime.date.fromisoformat(saved) if saved else today]
        newest = self._output.newest_manifest()
        if newest is None:
            return [today]
        folder, state = newest
        if "date" in state["job"]:
            return [datetime.date.fromisoformat(state["job"]["date"])]
        files = [path for path in (self._output.settings, folder) if path.exists()]
        written = [datetime.date.fromtimestamp(path.stat().st_mtime) for path in files]
        return list(dict.fromkeys([*written, today, min(written) - datetime.timedelta(days=1)]))

    def _is_data_of_release(self, saved: Mapping[str, str]) -> bool:
        """Whether mpt 0.1.0, which rendered some chats wrongly, got these fingerprints from this same data."""
        dates = self._likely_dates if self.renderer.writes_date else self._likely_dates[:1]
        for date in dates:
            self._use_date(date)
            current = _fingerprints(self.sets)
            if {key: each.partition(":")[0] for key, each in current.items()} == saved:
                return True
            if self.renderer.has_read_chats and any(self._matches(saved, sets) for sets in self._as_released()):
                changed = " and ".join(key for key in current if current[key] != saved[key])
                self._console.say(
                    f"Warning: the checkpoint is from mpt 0.1.0, which gave the chats in {changed} wrong tokens, or "
                    "trained the wrong ones; see the changelog. The run carries on with the right tokens. "
                    "To train on nothing else, start again with another output."
                )
                return True
        return False

    def _as_released(self) -> Iterator[dict[str, AnySet]]:
        """The sets as they are, in case only the trained spans have changed, and then as 0.1.0 read them."""
        yield self.sets
        renderer = ReleaseRenderer(self.renderer.tokenizer, None, self.renderer.arguments, self.renderer.date)
        # If it cannot read them, the checkpoint was made from other data.
        with contextlib.suppress(UsageError):
            yield self._read(renderer)

    @staticmethod
    def _matches(saved: Mapping[str, str], sets: Mapping[str, DataSet]) -> bool:
        def is_same(one: DataSet, fingerprint: str) -> bool:
            if isinstance(one, ExampleSet):
                return one.text_fingerprint(one.fingerprint) == one.text_fingerprint(fingerprint)
            return one.fingerprint == fingerprint

        return saved.keys() == sets.keys() and all(is_same(sets[key], saved[key]) for key in sets)


def _fingerprints(sets: Mapping[str, DataSet]) -> dict[str, str]:
    return {key: each.fingerprint for key, each in sets.items()}
