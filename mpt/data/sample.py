"""The one record that passes between rollouts, rewards and training."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Appended = tuple[int, int, list[dict[str, Any]]]
"""The start and stop in a completion of messages that an episode added, and those messages."""

TURN_REWARDS = "episode"
"""The name of the reward term that sums what `Episode.reward` gave."""


class RewardTerm(NamedTuple):
    name: str
    value: float
    weight: float


@dataclass
class EpisodeRecord:
    """What an episode leaves beside its tokens. JSON can hold all of it but the lease."""

    turns: int = 0
    tool_calls: int = 0
    tool_errors: int = 0
    """Calls that were malformed or raised. Both counts cover only the tools that mpt runs itself."""
    appended: list[Appended] = field(default_factory=list)
    opening: list[dict[str, Any]] = field(default_factory=list)
    """The messages of the first request, if the episode sent whole chats."""
    messages: list[dict[str, Any]] | None = None
    """All later messages of such an episode, each once, in the order of their arrival."""
    prompt: list[dict[str, Any]] | None = None
    """The row's prompt as an environment has completed it."""
    rewards: dict[str, float | None] = field(default_factory=dict)
    """The reward terms that the episode itself gave, by name."""
    failure: str | None = None
    """The traceback of an episode that raised, exited or hung. Its sample has no tokens, and is not scored."""
    lease: Any = None
    """Holds the episode's environment for the reward functions. It never leaves the process."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"lease": None}


@dataclass(eq=False)
class Sample:
    """A prompt and its completion. Unless it says otherwise, an array has an entry for each completion token."""

    prompt_ids: np.ndarray
    completion_ids: np.ndarray
    loss_mask: np.ndarray
    """False on tokens that are attended to but not trained on, such as a tool's output."""
    group: int
    """Samples of one group are compared with each other. The common prefix of their prompts is computed once."""
    finish_reason: str = "length"
    versions: np.ndarray | None = None
    """The version of the weights that sampled each token."""
    sampler_logprobs: np.ndarray | None = None
    """As the engine computed them while sampling. These per-token values are fp32, and None until a stage sets them."""
    old_logprobs: np.ndarray | None = None
    """Under the actor before the step's updates."""
    ref_logprobs: np.ndarray | None = None
    teacher_logprobs: np.ndarray | None = None
    teacher_hidden: np.ndarray | None = None
    """The teacher's last hidden state at each trained token, as flat bytes, since teachers differ in width."""
    values: np.ndarray | None = None
    advantages: np.ndarray | None = None
    returns: np.ndarray | None = None
    score: float | None = None
    reward_terms: list[RewardTerm] = field(default_factory=list)
    """The terms whose weighted sum is `score`, if the advantage estimator reads them."""
    columns: dict[str, Any] = field(default_factory=dict)
    source: str = ""
    """The name of the data source that its row belongs to, or nothing. See `mpt.data.sources`."""
    is_bound: bool = False
    """Stays in the micro-batch of the sample before it, as the second of a preference pair must."""
    is_rejected: bool = False
    """Belongs to the worse answer of a preference pair."""
    episode: EpisodeRecord | None = None
    """None for a single turn."""
    parents: np.ndarray | None = None
    """Makes the sample a tree: the token before each one in its own context, or -1 if it opens a context.

    An entry indexes the prompt followed by the completion, and is below the token's own index. None is a chain.
    """
    turn_rewards: np.ndarray | None = None
    """What an episode gave each turn, on the turn's last token. `score` includes their sum."""
    position_resets: np.ndarray | None = None
    """Completion tokens, by index, at which positions start again from 0. Only a chain can have resets."""
    attention_resets: np.ndarray | None = None
    """Completion tokens, by index, that start a new document. Such a sample's prompt is one token."""
    routes: np.ndarray | None = None
    """`[tokens, routed layers, top_k]`: the experts that the sampler chose in the row that predicts each token."""
    prompt_routes: np.ndarray | None = None
    """The same for each prompt token after the first. A group's samples agree on these where their prompts do."""
    sampler_entropy: float = math.nan
    """The sum over its sampled tokens, or NaN if the engine did not report it."""

    @staticmethod
    def for_last_token(ids: np.ndarray, group: int) -> "Sample":
        """A sample whose only scored row is the last token of `ids`."""
        return Sample(ids, np.zeros(1, np.int32), np.ones(1, bool), group)
