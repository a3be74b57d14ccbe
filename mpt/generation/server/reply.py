"""Turns the engine's progress on a job into OpenAI's choices, whole or a piece at a time."""

from collections.abc import Sequence
from itertools import accumulate

from mpt.data.chat.response_reader import ResponseReader
from mpt.data.routes import routes_as_text
from mpt.generation.server.protocol.choices import Usage, chat_choice, chat_logprob
from mpt.generation.server.protocol.fields import Json
from mpt.generation.server.request import ChatReading, Job
from mpt.generation.server.scoring import Score
from mpt.generation.server.worker import Progress
from mpt.generation.text import TextStream, TokenTexts


class Reply:
    def __init__(self, job: Job, reading: ChatReading | None, token_texts: TokenTexts) -> None:
        """Only a chat has a `reading`."""
        self.job = job
        self._reading = reading
        self._token_texts = token_texts
        self._tokenizer = token_texts.tokenizer
        self._texts: dict[int, TextStream] = {}
        self._readers: dict[int, ResponseReader] = {}
        self._sent: dict[int, int] = {}
        self._offsets: dict[int, int] = {}
        self._cached_tokens = 0

    def usage(self) -> Usage:
        return Usage(self.job.prompt_tokens, sum(self._sent.values()), self._cached_tokens)

    def piece(self, progress: Progress, scores: list[Score] | None) -> Json:
        """What a choice has gained since its last piece. `scores` cover its tokens, and with echo the prompt's too."""
        job, index, generation = self.job, progress.choice, progress.generation
        is_first = index not in self._sent
        new = slice(self._sent.get(index, 0), progress.count)
        self._sent[index] = progress.count
        # Usage counts each prompt once, so it asks only the prompt's first sample what was cached.
        if is_first and index % job.n == 0:
            self._cached_tokens += generation.cached_tokens

        tokens = generation.tokens[new]
        echoed = generation.prompt_ids.tolist() if job.echo and is_first else []
        choice = self._chat_piece(progress, tokens, is_first) if job.is_chat else self._text_piece(progress, echoed)
        if job.return_token_ids:
            choice |= {"token_ids": tokens, "weight_versions": generation.versions[new]}
            if is_first and not job.is_chat:
                choice["prompt_token_ids"] = generation.prompt_ids.tolist()
            if progress.finish_reason:
                choice["prefill_tokens"] = generation.prefill_tokens
        if (routes := generation.routes_of(new.start, new.stop)) is not None:
            choice["routes"] = routes_as_text(routes)
        if job.logprobs is not None:
            scores = scores or [Score(None, [])] * (len(echoed) + len(tokens))
            # A sampled token keeps the sampler's own log-prob.
            sampled = zip(generation.logprobs[new], scores[len(echoed) :], strict=True)
            scores = scores[: len(echoed)] + [Score(logprob, score.top) for logprob, score in sampled]
            ids = echoed + tokens
            choice["logprobs"] = self._chat_logprobs(ids, scores) if job.is_chat else self._logprobs(index, ids, scores)
        return choice

    def _text_piece(self, progress: Progress, echoed: list[int]) -> Json:
        index = progress.choice
        if index not in self._texts:
            self._texts[index] = TextStream(self._tokenizer, progress.generation, is_chat=False)
        text = self._texts[index].advance(progress.count, progress.finish_reason)
        if echoed:
            text = self._tokenizer.decode_batch([echoed])[0] + text
        return {"index": index, "finish_reason": progress.finish_reason, "logprobs": None, "text": text}

    def _chat_piece(self, progress: Progress, tokens: list[int], is_first: bool) -> Json:
        assert self._reading
        index, finish_reason = progress.choice, progress.finish_reason
        if is_first:
            self._readers[index] = self._reading.new_reader()
        reader = self._readers[index]
        reader.add(tokens[:-1] if self._ends_in_stop_word(progress) else tokens)
        calls = []
        if finish_reason:
            calls = self._readers.pop(index).finish().message.get("tool_calls", [])
        if not self._reading.allows_parallel_calls:
            calls = calls[:1]
        return chat_choice(index, reader.take(), calls, finish_reason, streams=self.job.stream, is_first=is_first)

    def _ends_in_stop_word(self, progress: Progress) -> bool:
        """A stop id is no part of the text. The reader hides a special token itself, and may need it to end a call."""
        if progress.finish_reason != "stop":
            return False
        last = progress.generation.tokens[progress.count - 1]
        is_special = self._token_texts.of([last])[0] in self._tokenizer.special_tokens
        return last in progress.generation.stop_ids and not is_special

    def _logprobs(self, index: int, ids: list[int], scores: list[Score]) -> Json:
        texts = self._token_texts.of(ids)
        *offsets, self._offsets[index] = accumulate(map(len, texts), initial=self._offsets.get(index, 0))
        tops = []
        for token, text, (logprob, top) in zip(ids, texts, scores, strict=True):
            rivals = [(self._token_texts.of([rival])[0], value) for rival, value in top if rival != token]
            tops.append(None if logprob is None else _by_text([(text, logprob), *rivals]))
        logprobs = [score.logprob for score in scores]
        return {"tokens": texts, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets}

    def _chat_logprobs(self, ids: Sequence[int], scores: list[Score]) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            return chat_logprob(self._token_texts.of([token])[0], logprob)

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*rival) for rival in top]}
            for token, (logprob, top) in zip(ids, scores, strict=True)
        ]
        return {"content": content}


def _by_text(pairs: list[tuple[str, float]]) -> dict[str, float]:
    """Likeliest first. Of tokens that read alike, such as parts of characters, the likeliest counts."""
    table: dict[str, float] = {}
    for text, logprob in sorted(pairs, key=lambda pair: -pair[1]):
        table.setdefault(text, logprob)
    return table
