"""Keys for rollouts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from mpt.config.generation import EngineConfig, SamplingConfig, SamplingKeys, sampling_settings
from mpt.config.parallel import ParallelConfig
from mpt.errors import UsageError, require, require_at_least, require_default


@dataclass
class RolloutConfig(SamplingKeys):
    engine: str = "hybrid_engine"
    """hybrid_engine generates on the training weights, remote on rollout.servers; or file.py:name."""
    prompts_per_step: int = 32
    """Prompts in a step, over all ranks."""
    samples_per_prompt: int = 1
    """Completions of each prompt."""
    max_new_tokens: int = 64
    """The longest completion. In an episode, all that follows the first prompt counts."""
    temperature: float = SamplingConfig.temperature
    """Of sampling, and of every log-prob in training."""
    stop_ids: list[int] = field(default_factory=list)
    """Token ids that end a completion, besides EOS."""
    save: bool = True
    """Writes every step's samples under rollouts/, and every evaluation's under eval_samples/."""
    keep_steps: int | None = None
    """How many of the newest steps keep their file under rollouts/; null keeps all."""
    function: str | None = None
    """file.py:name of a function, plain or async, that runs one episode: your own agent."""
    tools: list[str] = field(default_factory=list)
    """file.py:name of each function that the model may call. mpt runs the calls and appends their results."""
    environment: Any = None
    """file.py:name of a class with reset, tool methods and perhaps get_reward; or a mapping of names to those."""
    max_turns: int | None = None
    """The most assistant turns of an episode with rollout.tools or rollout.environment."""
    max_episodes: int | None = None
    """The most episodes that a replica runs at once, for scarce sandboxes. The others wait, without timing out."""
    max_failure_share: float = 0.25
    """Episodes that raise, exit or time out are excluded. Above this share of a step, the run saves and stops."""
    max_staleness: int = 0
    """Above 0, generation runs ahead of training, and a sample may come from weights this many steps old."""
    balance: bool = True
    """Shortens a rollout's tail: the longest samples start first, and replicas share their work."""
    ranks: int = 0
    """The last so many ranks only generate, and run the tools and rewards. At 0, all ranks generate and train."""
    tp: int | None = None
    """Tensor-parallel ranks in generation. null takes parallel.tp, or its largest divisor that fits the ranks."""
    pp: int | None = None
    """Pipeline stages in generation. null takes parallel.pp, or its largest divisor that fits the ranks."""
    ep: int | None = None
    """Like parallel.ep, in generation. null is 1 if generation has a layout or ranks of its own."""
    new_tokens_per_chunk: int = 256
    """Tokens asked for at a time: the most that a failed server or a checkpoint can lose of a sample."""
    servers: list[str] = field(default_factory=list)
    """URLs of `mpt serve` processes, for the remote engine."""
    weights_dir: str | None = None
    """The folder through which those servers get new weights: their server.weights_dir."""
    timeout: float = 600
    """Seconds that a request to a server, or an episode's work between two generations, may take."""
    retries: int = 5
    """How often a failed request is tried again, on another server if there is one."""

    def __post_init__(self) -> None:
        require_at_least(1, "rollout", self, "prompts_per_step", "new_tokens_per_chunk", "max_turns", "max_episodes")
        require_at_least(1, "rollout", self, "keep_steps", "tp", "pp", "ep")
        require_at_least(0, "rollout", self, "max_staleness", "retries", "ranks")
        require_at_least(0, "rollout", self, "temperature", "timeout", inclusive=False)
        share = self.max_failure_share
        require(0 <= share <= 1, f"rollout.max_failure_share must be from 0 to 1, not {share}.")
        environments = self.environment.values() if isinstance(self.environment, Mapping) else [self.environment]
        for key, specs in (("tools", self.tools), ("environment", environments if self.environment else [])):
            for spec in specs:
                is_spec = isinstance(spec, str) and ":" in spec
                require(is_spec, f"rollout.{key} must name code as file.py:name or module:name, not {spec!r:.60}.")
        require(
            bool(self.servers) == (self.engine == "remote"), "rollout.engine=remote and rollout.servers go together."
        )
        if self.engine == "remote":
            limits = (each.name for each in fields(EngineConfig))
            require_default("rollout", self, *limits, when="with rollout.engine=remote: set it on mpt serve")
        else:
            require_default("rollout", self, "weights_dir", when="without rollout.engine=remote")
        if self.engine != RolloutConfig.engine:
            require_default("rollout", self, "ranks", "tp", "pp", "ep", when=f"with rollout.engine={self.engine}")
        if self.ranks:
            self._check_fits(self.ranks)
        for number, url in enumerate(self.servers, 1):
            # The URL is not shown: without a scheme, a password in it would not be recognised.
            is_http = url.startswith(("http://", "https://"))
            require(is_http, f"rollout.servers must start with http://, unlike item {number}.")
        try:
            super().__post_init__()
            self.sampling()
        except UsageError as error:
            raise UsageError(f"rollout.{error}") from None

    def sampling(self, **changes: Any) -> SamplingConfig:
        settings: dict[str, Any] = sampling_settings(self) | {"n_samples_per_prompt": self.samples_per_prompt}
        return SamplingConfig(**settings | changes)

    def own_layout(self, training: ParallelConfig, training_ranks: int) -> ParallelConfig | None:
        """The sizes of generation's layout, or None if it reads the training shards in place.

        That layout spans `self.ranks`, or at 0 the `training_ranks` that hold the actor. DP takes what remains of them.
        """
        given = (self.tp or training.tp, self.pp or training.pp, self.ep or training.ep)
        if not self.ranks and given == (training.tp, training.pp, training.ep):
            return None
        ranks = self.ranks or training_ranks
        self._check_fits(ranks)
        ep = self.ep or 1
        tp = self.tp or math.gcd(training.tp, ranks // (ep * (self.pp or 1)))
        pp = self.pp or math.gcd(training.pp, ranks // (ep * tp))
        return ParallelConfig(tp, pp, ep=ep, timeout=training.timeout)

    def _check_fits(self, ranks: int) -> None:
        sizes = {name: size for name in ("tp", "pp", "ep") if (size := getattr(self, name))}
        keys = " x ".join(f"rollout.{name}={size}" for name, size in sizes.items())
        together = math.prod(sizes.values())
        remedy = "Change rollout.ranks" if self.ranks else "Start more with torchrun --nproc-per-node"
        require(
            ranks % together == 0,
            f"{keys} needs a multiple of {together} ranks that generate, but has {ranks}. {remedy}, or lower the size.",
        )
