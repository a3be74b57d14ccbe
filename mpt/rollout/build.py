"""Chooses a rollout engine by name."""

from mpt.config.rollout import RolloutConfig
from mpt.data.tokenizer import Tokenizer
from mpt.errors import UsageError
from mpt.models.roles import Actor
from mpt.plugins import load_callable
from mpt.rollout.hybrid import HybridEngine
from mpt.rollout.interface import RolloutEngine


def build_rollout(
    config: RolloutConfig, model: Actor | None = None, tokenizer: Tokenizer | None = None
) -> RolloutEngine:
    """An engine named as `file.py:name` is called with these three arguments."""
    if config.engine == HybridEngine.name:
        if model is None or tokenizer is None:
            raise UsageError("The hybrid engine needs both a model and a tokenizer.")
        return HybridEngine(config, model, tokenizer)
    if config.engine == "remote":
        from mpt.rollout.remote import RemoteEngine

        return RemoteEngine(config, model, tokenizer)
    if ":" not in config.engine:
        raise UsageError(f"Unknown rollout engine {config.engine!r}: choose hybrid_engine, remote or file.py:name.")
    return load_callable(config.engine)(config, model, tokenizer)
