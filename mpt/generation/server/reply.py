"""Writes choices in OpenAI's formats, whole or a piece at a time."""

import time
import uuid
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from mpt.data.tokenizer import Tokenizer
from mpt.generation.server.request import Job
from mpt.generation.server.scoring import Score
from mpt.generation.server.worker import Progress
from mpt.generation.text import INCOMPLETE, TextStream, token_texts

Json = dict[str, Any]


class Reply:
    def __init__(self, job: Job, model: str, tokenizer: Tokenizer, known_texts: dict[int, str]) -> None:
        self.job, self.tokenizer, self._known_texts = job, tokenizer, known_texts
        kind = "text_completion" if not job.is_chat else "chat.completion.chunk" if job.stream else "chat.completion"
        name = f"{'chatcmpl' if job.is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self.envelope: Json = {"id": name, "object": kind, "created": int(time.time()), "model": model}
        if job.is_chat and job.return_token_ids and not job.stream:
            self.envelope["prompt_token_ids"] = job.prompts[0].tolist()
        self._texts: dict[int, TextStream] = {}
        self._sent: dict[int, int] = {}
        self._offsets: dict[int, int] = {}

    def usage(self) -> Json:
        read, written = self.job.prompt_tokens, sum(self._sent.values())
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def piece(self, progress: Progress, scores: list[Score] | None) -> Json:
        """What a choice has gained since its last piece. `scores` cover its tokens, and with echo the prompt's too."""
        job, (_, index, generation, count, finish_reason) = self.job, progress
        is_first, new = index not in self._sent, slice(self._sent.get(index, 0), count)
        self._sent[index] = count
        if is_first:
            self._texts[index] = TextStream(self.tokenizer, generation, job.is_chat)
        text, tokens = self._texts[index].advance(count, finish_reason), generation.tokens[new]
        echoed = generation.prompt_ids.tolist() if job.echo and is_first else []
        if echoed:
            text = self.tokenizer.decode_batch([echoed])[0] + text
        choice: Json = {"index": index, "finish_reason": finish_reason, "logprobs": None}
        if job.is_chat:
            role = {"role": "assistant"} if is_first else {}
            choice["delta" if job.stream else "message"] = role | {"content": text}
        else:
            choice["text"] = text
        if job.return_token_ids:
            choice |= {"token_ids": tokens, "weight_versions": generation.versions[new]}
            if is_first and not job.is_chat:
                choice["prompt_token_ids"] = generation.prompt_ids.tolist()
        if job.logprobs is not None:
            scores = scores or [Score(None, [])] * (len(echoed) + len(tokens))
            # A sampled token keeps the sampler's own log-prob.
            sampled = zip(generation.logprobs[new], scores[len(echoed) :], strict=True)
            scores = scores[: len(echoed)] + [Score(logprob, score.top) for logprob, score in sampled]
            write = self._chat_logprobs if job.is_chat else self._plain_logprobs
            choice["logprobs"] = write(index, echoed + tokens, scores)
        return choice

    def _plain_logprobs(self, index: int, ids: list[int], scores: list[Score]) -> Json:
        texts = self._words(ids)
        *offsets, self._offsets[index] = accumulate(map(len, texts), initial=self._offsets.get(index, 0))
        tops = []
        for token, text, (logprob, top) in zip(ids, texts, scores, strict=True):
            rivals = [(self._words([rival])[0], value) for rival, value in top if rival != token]
            tops.append(None if logprob is None else _by_text([(text, logprob), *rivals]))
        logprobs = [score.logprob for score in scores]
        return {"tokens": texts, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets}

    def _chat_logprobs(self, _: int, ids: list[int], scores: list[Score]) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            (text,) = self._words([token])
            return {"token": text, "logprob": logprob, "bytes": None if INCOMPLETE in text else list(text.encode())}

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*rival) for rival in top]}
            for token, (logprob, top) in zip(ids, scores, strict=True)
        ]
        return {"content": content}

    def _words(self, ids: Sequence[int]) -> list[str]:
        return token_texts(self.tokenizer, ids, self._known_texts)


def _by_text(pairs: list[tuple[str, float]]) -> dict[str, float]:
    """Likeliest first. Of tokens that read alike, such as parts of characters, the likeliest counts."""
    table: dict[str, float] = {}
    for text, logprob in sorted(pairs, key=lambda pair: -pair[1]):
        table.setdefault(text, logprob)
    return table
