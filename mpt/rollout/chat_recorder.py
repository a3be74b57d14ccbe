"""Turns an episode's chat requests into contexts of token ids, and records their answers in one tree.

A request carries text, and tokenising an earlier answer again could give other ids than those that were sampled. So
a request that extends an earlier exchange reuses that one's ids, and only the text after them is tokenised.
"""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from mpt.data.chat.conversation import Conversation
from mpt.data.chat.messages import THINK_CLOSE, Message, split_reasoning, with_reasoning
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.chat.template import TemplateRefusal
from mpt.data.long_text import clipped
from mpt.data.tokenizer import Chat, common_length
from mpt.rollout.completion_text import as_appended
from mpt.rollout.token_tree import NO_TOKEN, TokenTree
from mpt.rollout.turn import Piece, Progress


@dataclass(frozen=True)
class Request:
    """A chat that is ready to be answered. Its context is the tree's path to `parent`, and then `ids`."""

    messages: Chat
    conversation: Conversation
    text: str
    parent: int
    ids: np.ndarray
    context: np.ndarray
    new_tokens: int
    """How many tokens it adds to the episode before anything is sampled. The first prompt is free."""
    name: str
    """Differs between any two requests of an episode, and does not depend on the order of unequal ones."""
    unrouted: int
    """How many of the context's last tokens are not yet in the tree, and so have no routes."""


@dataclass(frozen=True)
class _Exchange:
    """A request that has been answered. Its text is kept as a digest, or memory would be quadratic in turns."""

    prompt_length: int
    prompt_digest: bytes
    sampled_text: str
    end_token: str
    """The token that ended the turn, or nothing if a limit or a stop string did."""
    answer: Message
    last_token: int
    """The number in the tree of the last sampled token."""


class ChatRecorder:
    def __init__(self, renderer: ChatRenderer, progress: Progress) -> None:
        self._renderer = renderer
        self._progress = progress
        self._tree: TokenTree | None = None
        # Exchanges by the number of messages in their request, which is where their answer stands in later ones.
        self._exchanges: dict[int, list[_Exchange]] = defaultdict(list)
        self._answers: set[str] = set()
        self._times_asked: Counter[str] = Counter()

    def prepare(self, messages: Chat, conversation: Conversation, max_tokens: int) -> Request:
        """`messages` are normalized. A context far over `max_tokens` is not tokenised whole, but stays over."""
        text = conversation.prompt()
        exchange, known = self._longest_extended(messages, conversation, text)
        new_text = clipped(text[known:], max_tokens, self._renderer.encode)
        if exchange:
            parent = exchange.last_token
            ids = np.array(self._renderer.encode_after(exchange.end_token, new_text), np.int32)
        else:
            parent = NO_TOKEN
            ids = np.array(self._renderer.encode([new_text])[0], np.int32)
        context = ids
        new_tokens = 0
        if self._tree:
            context = np.concatenate((self._tree.context(parent), ids))
            new_tokens = len(ids) - self._tree.longest_match(parent, ids)[0]
        digest = xxhash.xxh3_128_hexdigest(context.tobytes())
        self._times_asked[digest] += 1
        name = f"{digest}/{self._times_asked[digest]}"
        unrouted = new_tokens if self._tree else len(context)
        return Request(messages, conversation, text, parent, ids, context, new_tokens, name, unrouted)

    def record(self, request: Request, piece: Piece, answer: Message) -> None:
        """Nothing is recorded before this, so a request that its client abandons leaves no trace."""
        progress, record = self._progress, self._progress.episode
        assert record
        if self._tree is None:
            self._tree = TokenTree(request.ids, progress)
            progress.prompt_ids = request.ids
            record.opening = list(map(_as_json, request.messages))
            record.messages = []
        assert record.messages is not None
        length_before = len(progress.tokens)
        end_of_context = self._tree.add_read(request.parent, request.ids)
        if len(progress.tokens) > length_before:
            record.messages += [
                as_appended(_as_json(each)) for each in self._new_messages(request.messages, record.opening)
            ]
        record.messages.append(_as_json(answer))
        self._answers.add(_gist(answer))

        tokenizer = self._renderer.tokenizer
        exchange = _Exchange(
            prompt_length=len(request.text),
            prompt_digest=_digest(request.text),
            sampled_text=tokenizer.continued_text(piece.tokens),
            end_token=self._renderer.added_token(piece.tokens[-1]) if piece.has_stopped else "",
            answer=answer,
            last_token=self._tree.add_sampled(end_of_context, piece),
        )
        self._exchanges[len(request.messages)].append(exchange)

    def _longest_extended(self, messages: Chat, conversation: Conversation, text: str) -> tuple[_Exchange | None, int]:
        """The last exchange that `text` begins with, and how many of its characters that one stands for."""
        for index in reversed(range(len(messages))):
            if messages[index]["role"] != "assistant":
                continue
            for exchange in reversed(self._exchanges.get(index, ())):
                # Many clients drop the reasoning of every turn, so the cheap comparison goes first.
                is_verbatim = text.startswith(exchange.sampled_text, exchange.prompt_length)
                if not (is_verbatim or _is_same_answer(messages[index], exchange.answer)):
                    continue
                if _digest(text[: exchange.prompt_length]) != exchange.prompt_digest:
                    continue
                if is_verbatim:
                    return exchange, exchange.prompt_length + len(exchange.sampled_text)
                if end := _end_of_reformatted_turn(exchange, conversation, index, text):
                    return exchange, end
        return None, 0

    def _new_messages(self, messages: Chat, opening: Chat) -> Chat:
        """Those after the last of the episode's own answers or, without one, those that the first request lacked."""
        for index in reversed(range(len(messages))):
            if messages[index]["role"] == "assistant" and _gist(messages[index]) in self._answers:
                return messages[index + 1 :]
        return messages[common_length(opening, list(map(_as_json, messages))) :]


def _end_of_reformatted_turn(exchange: _Exchange, conversation: Conversation, index: int, text: str) -> int | None:
    """Where the answer ends in `text`, if the template has written all of it, though with other spacing or quoting."""
    if not exchange.end_token:
        return None
    try:
        closed = conversation.template.render(conversation.messages[: index + 1], conversation.arguments)
    except TemplateRefusal:
        return None
    # The bound keeps a later turn's end token from being taken for this one's.
    end = text.find(exchange.end_token, exchange.prompt_length, len(closed) + len(exchange.end_token))
    written = text[exchange.prompt_length : end]
    if end < 0 or not all(part.strip() in written for part in split_reasoning(conversation.messages[index])):
        return None
    # Some templates drop a block of reasoning that is empty, and others add one.
    if (THINK_CLOSE in written) != (THINK_CLOSE in exchange.sampled_text):
        return None
    return end + len(exchange.end_token)


def _is_same_answer(given: Message, sampled: Message) -> bool:
    has_same_reasoning = split_reasoning(given)[0].strip() == split_reasoning(sampled)[0].strip()
    return has_same_reasoning and _gist(given) == _gist(sampled)


def _gist(answer: Message) -> str:
    """What is left of an answer when a client has dropped its reasoning, or renamed its calls."""
    calls = [call["function"] for call in answer.get("tool_calls", ())]
    return json.dumps([split_reasoning(answer)[1].strip(), calls], sort_keys=True, default=str)


def _digest(text: str) -> bytes:
    return xxhash.xxh3_128_digest(text.encode(errors="surrogatepass"))


def _as_json(message: Message) -> dict[str, Any]:
    """A copy as rewards, logs and checkpoints get it, with the reasoning under one name."""
    plain = with_reasoning(message, None)
    if reasoning := message.get("reasoning_content"):
        plain["reasoning_content"] = reasoning
    return json.loads(json.dumps(plain, default=str))
