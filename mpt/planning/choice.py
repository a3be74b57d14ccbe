"""The keys that change a run's memory and speed, and leave its result alone."""

from collections.abc import Collection
from typing import Any, NamedTuple

from mpt.config.rl import RLConfig

KEYS = {
    **{name: f"parallel.{name}" for name in ("tp", "pp", "virtual_stages", "ep", "cp")},
    **{name: f"train.{name}" for name in ("microbatch_tokens", "recompute", "offload")},
    **{f"rollout_{name}": f"rollout.{name}" for name in ("ranks", "tp", "pp", "ep")},
    "cache_gib": "rollout.cache_gib",
}


class Choice(NamedTuple):
    tp: int
    pp: int
    virtual_stages: int
    ep: int
    cp: int
    microbatch_tokens: int
    recompute: bool
    offload: bool | None
    """Only RL has this key, and those that follow."""
    rollout_ranks: int = 0
    rollout_tp: int | None = None
    rollout_pp: int | None = None
    rollout_ep: int | None = None
    cache_gib: float | None = None

    @staticmethod
    def of(config: Any) -> "Choice":
        parallel, train = config.parallel, config.train
        splits = parallel.tp, parallel.pp, parallel.virtual_stages, parallel.ep, parallel.cp
        training = *splits, train.least_microbatch_tokens, train.recompute
        if not isinstance(config, RLConfig):
            return Choice(*training, None)
        rollout = config.rollout
        generation = rollout.ranks, rollout.tp, rollout.pp, rollout.ep, rollout.cache_gib
        return Choice(*training, config.train.offload, *generation)

    @property
    def unusual(self) -> set[str]:
        """The fields that are printed only when they are set, and that are set here."""
        return {name for name, default in _IMPLIED.items() if getattr(self, name) != default}

    def keys(self, also: Collection[str] = ()) -> str:
        """The keys to paste. `also` names fields that would otherwise go without saying."""
        hidden = _IMPLIED.keys() - self.unusual - set(also)
        values = {KEYS[name]: value for name, value in self._asdict().items() if name not in hidden}
        return " ".join(f"{key}={'null' if value is None else value}".lower() for key, value in values.items())


_IMPLIED = {"ep": 1, "cp": 1, "offload": None} | Choice._field_defaults
