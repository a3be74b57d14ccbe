"""Sends random requests to a tiny model's server in this process. Each must be answered in full, or get a 4xx.

python -m tools.fuzz.server --seconds 600             # seeded, for that much CPU time
python -m tools.fuzz.server --seconds 600 --atheris   # guided by coverage; needs `pip install atheris`
"""

import argparse
import collections
import contextlib
import http.client
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any

TAPE_BYTES = 256
TEXTS = [
    "hi",
    "the dog",
    "a",
    "",
    " ",
    "\n",
    "<eos>",
    "<|im_end|>",
    "</think>",
    "é😀",
    "\ud800",
    "\0\x1b[2J",
    "{{ 1 }}",
]
TEXTS += ["x" * 300, '{"a": 1}', "[" * 2000]
NUMBERS = [0, 1, -1, 2, 20, 21, 100, 101, 1025, 2**31, 2**63, -(2**63) - 1, 2**64, 10**400]
NUMBERS += [0.5, -0.0, 1e-6, 1e6, 1e-50, 1e-300, 1e308, float("inf"), float("nan")]
ROLES = ["user", "assistant", "system", "developer", "tool", ""]
KEYS = ["role", "content", "type", "text", "name", "tool_calls", "function", "arguments", "reasoning_content", "tools"]
KEYS += ["include_usage", "chat_template", "enable_thinking", "add_generation_prompt", "continue_final_message"]
KEYS += ["tokenize", "conversation", "messages", "return_dict", "documents", "eos_token", "self"]
KEYS += ["parameters", "properties", "description", "call_id", "output", "summary", "format", "effort"]
FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
# Values that are right for each field, so that many requests get as far as the engine.
FIELDS: dict[str, list[Any]] = {
    "max_tokens": [0, 1, 3, 17],
    "max_completion_tokens": [0, 2],
    "n": [1, 2, 5],
    "temperature": [0, 1e-6, 0.7, 1e6],
    "top_p": [1e-300, 0.5, 1],
    "top_k": [-1, 0, 1, 2**31],
    "seed": [0, -1, 2**64],
    "stop": ["a", ["e", "é😀"], []],
    "stop_token_ids": [[], list(range(60)), [-1, 2**64]],
    "logprobs": [0, 1, 20, True],
    "top_logprobs": [0, 3],
    "sample_index": [0, 2**31],
    "generated": [0, 1, 2],
    "session": ["a", "b", "\ud800"],
    "stream_options": [{"include_usage": True}],
    "chat_template_kwargs": [{}, {"enable_thinking": False}],
    "model": ["tiny"],
    "best_of": [1],
    "tools": [[], [{"type": "function", "function": FUNCTION}]],
    "tool_choice": ["auto", "none"],
    "min_p": [0, 0.5, 1],
    "presence_penalty": [-2, 0.5],
    "frequency_penalty": [-2, 2],
    "repetition_penalty": [1e-3, 1.2, 1e3],
    "cache_salt": ["a", "b", ""],
    "parallel_tool_calls": [True, False],
    "user": ["u"],
    **{name: [True, False] for name in ("echo", "stream", "ignore_eos", "return_token_ids", "add_generation_prompt")},
}
RESPONSES_FIELDS: dict[str, list[Any]] = {
    **{name: FIELDS[name] for name in ("temperature", "stream", "stop", "tool_choice", "model", "n", "cache_salt")},
    "instructions": TEXTS,
    "max_output_tokens": [1, 3, 17],
    "tools": [[], [{"type": "function", **FUNCTION}]],
    "text": [{"format": {"type": "text"}}],
    "reasoning": [{}],
    "include": [[]],
    "store": [True, False],
    "previous_response_id": [None],
}


class Tape:
    """Takes every decision from the given bytes, so that a fuzzer which mutates them steers the request."""

    def __init__(self, data: bytes) -> None:
        self.bytes = iter(data)

    def below(self, count: int) -> int:
        return next(self.bytes, 0) % count

    def pick(self, options: Sequence[Any]) -> Any:
        return options[self.below(len(options))]

    def mostly(self, right: Any) -> Any:
        return self.anything() if self.below(8) == 7 else right

    def anything(self, depth: int = 3) -> Any:
        kind = self.below(6 if depth else 4)
        if kind == 4:
            return [self.anything(depth - 1) for _ in range(self.below(4))]
        if kind == 5:
            return {self.pick(KEYS): self.anything(depth - 1) for _ in range(self.below(4))}
        return self.pick([NUMBERS, TEXTS, ROLES, [None, True, False]][kind])

    def prompt(self) -> Any:
        ids = [self.below(102) for _ in range(1 + self.below(20))]
        return self.pick([self.pick(TEXTS), ids, [ids, self.mostly(self.pick(TEXTS))]])

    def message(self) -> Any:
        text = self.pick(TEXTS)
        content = self.pick([text, [{"type": "text", "text": self.mostly(text)}]])
        message = {"role": self.mostly(self.pick(ROLES)), "content": self.mostly(content)}
        if self.below(8) == 7:
            function = {"name": self.mostly("f"), "arguments": self.anything()}
            message["tool_calls"] = [self.mostly({"type": "function", "function": self.mostly(function)})]
        if self.below(8) == 7:
            message[self.pick(KEYS)] = self.anything()
        return self.mostly(message)

    def item(self) -> Any:
        """One of the Responses API's input items."""
        text = self.pick(TEXTS)
        parts = [{"type": self.mostly("input_text"), "text": text}]
        kinds = [
            {"role": self.pick(ROLES), "content": self.pick([text, parts])},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": text},
            {"type": "function_call_output", "call_id": "c", "output": self.pick([text, parts])},
            {"type": "reasoning", "summary": parts},
        ]
        return self.mostly({name: self.mostly(value) for name, value in self.pick(kinds).items()})

    def request(self) -> tuple[str, bytes]:
        path = self.pick(["/v1/completions", "/v1/chat/completions", "/v1/responses"])
        options = FIELDS
        fields: dict[str, Any]
        if path == "/v1/completions":
            fields = {"max_tokens": 2, "prompt": self.prompt()}
        elif path == "/v1/chat/completions":
            fields = {"max_tokens": 2, "messages": [self.message() for _ in range(1 + self.below(4))]}
        else:
            options = RESPONSES_FIELDS
            fields = {"max_output_tokens": 2, "input": [self.item() for _ in range(1 + self.below(3))]}
        for _ in range(self.below(7)):
            name = self.pick([*options, "prompt", "messages", "input"])
            fields[name] = self.mostly(self.pick(options[name])) if name in options else self.anything()
        if self.below(16) == 15:
            function = FUNCTION | {"parameters": {"properties": self.anything()}, self.pick(KEYS): self.anything()}
            fields["tools"] = [{"type": "function", "function": function, **function}]
        if self.below(8) == 7:
            fields["chat_template_kwargs"] = {self.pick(KEYS): self.anything()}
        body = bytearray(json.dumps(fields).encode())
        while self.below(8) == 7:
            start = self.below(256) * len(body) // 256
            body[start : start + self.below(4)] = bytes(self.below(256) for _ in range(self.below(4)))
        return path, bytes(body)


class Fuzzer:
    def __init__(self, url: str) -> None:
        self.connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=100)
        self.statuses: collections.Counter[int] = collections.Counter()

    def check(self, tape: bytes) -> None:
        path, body = Tape(tape).request()
        try:
            self.connection.request("POST", path, body)
            response = self.connection.getresponse()
            _check_answer(path, response.status, response.getheader("Content-Type", ""), response.read())
        except Exception as error:
            raise AssertionError(f"POST {path} {body!r}") from error
        self.statuses[response.status] += 1


def _check_answer(path: str, status: int, content_type: str, answer: bytes) -> None:
    def refuse_constant(name: str) -> None:
        raise AssertionError(f"{name} is not JSON")

    if status != 200:
        assert 400 <= status < 500, answer
        message = json.loads(answer)["error"]["message"]
        assert 0 < len(message) < 1000, message
        assert "".join(message.split()).isprintable(), message
        return
    is_stream = content_type == "text/event-stream"
    lines = [line.removeprefix(b"data: ") for line in answer.splitlines() if line and not line.startswith(b"event: ")]
    if is_stream and path != "/v1/responses":
        assert lines.pop() == b"[DONE]"
    events = [json.loads(line, parse_constant=refuse_constant) for line in lines]
    if path == "/v1/responses":
        assert (events[-1]["response"] if is_stream else events[0])["status"] in ("completed", "incomplete")
        return
    choices = [choice for event in events for choice in event["choices"]]
    finished = sorted(each["index"] for each in choices if each["finish_reason"] in ("stop", "length", "tool_calls"))
    assert finished == list(range(1 + max(choice["index"] for choice in choices)))


@contextlib.contextmanager
def fuzzing(chat_template: str | None = None) -> Iterator[Fuzzer]:
    from tests.generation.oracle import make_engine
    from tests.generation.serving import serving_here
    from tests.tiny import make_tokenizer, save_model

    with tempfile.TemporaryDirectory() as folder:
        tokenizer = make_tokenizer()
        tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
        model = save_model(folder, vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=1024)
        tokenizer.save_pretrained(folder)
        # The cache is small, so that sequences are preempted and cached prefixes are dropped.
        with serving_here(make_engine(model, pages=64, prefill_tokens=200), chat_template) as server:
            fuzzer = Fuzzer(server.url)
            with contextlib.closing(fuzzer.connection):
                yield fuzzer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60, help="CPU time")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--chat-template", help="a Jinja file")
    parser.add_argument("--atheris", action="store_true")
    options = parser.parse_args()
    if options.atheris:
        import atheris

        with atheris.instrument_imports(include=["mpt.generation", "mpt.data"]):
            import mpt.generation.server.serving  # noqa: F401

    with contextlib.ExitStack() as running:
        fuzzer = running.enter_context(fuzzing(options.chat_template))
        deadline = time.process_time() + options.seconds

        def check(tape: bytes) -> None:
            fuzzer.check(tape)
            if time.process_time() > deadline:
                print(f"{fuzzer.statuses.total()} requests, by status: {dict(fuzzer.statuses)}", flush=True)
                running.close()
                # libFuzzer never returns, and would report an ordinary exit as a crash.
                os._exit(0)

        if options.atheris:
            atheris.Setup([sys.argv[0], f"-seed={options.seed}", f"-max_len={TAPE_BYTES}", "-len_control=0"], check)
            atheris.Fuzz()
        generator = random.Random(options.seed)
        while True:
            check(generator.randbytes(TAPE_BYTES))


if __name__ == "__main__":
    main()
