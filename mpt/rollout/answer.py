"""What an episode gives back for one chat request."""

from collections.abc import Sequence
from dataclasses import dataclass

from mpt.data.chat.messages import Message
from mpt.errors import UsageError


class BudgetSpent(BaseException):
    """The episode has no tokens left. It is no `Exception`, so that an agent's own error handling lets it through."""


class PromptTooLong(UsageError):
    """The episode's first request leaves the model no position for an answer."""


@dataclass(frozen=True)
class Answer:
    message: Message
    """The assistant's message in normalized form. Each of its tool calls has an `id`."""
    token_ids: Sequence[int]
    """What was sampled, with the end token."""
    logprobs: Sequence[float]
    prompt_tokens: int
    finish_reason: str
    """Either "stop" or "length"."""
    problem: str | None = None
    """A sentence for the model that says why its tool call could not be read."""
