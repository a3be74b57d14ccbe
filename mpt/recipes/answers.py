"""Rewards for tasks whose answer is a number."""

import re
from typing import Any

NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


def last_number(text: str) -> float | None:
    found = NUMBER.findall(text)
    return float(found[-1].replace(",", "")) if found else None


def correct(completions: list[Any], answer: list[Any], **_: Any) -> list[float]:
    """1 where the completion's last number is that of the `answer` column. GSM8K's worked answers end in theirs."""
    texts = (each if isinstance(each, str) else each[-1]["content"] for each in completions)
    pairs = ((last_number(text), last_number(str(wanted))) for text, wanted in zip(texts, answer, strict=True))
    return [float(given is not None and given == wanted) for given, wanted in pairs]
