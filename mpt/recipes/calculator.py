"""A multi-turn example: the model writes <calc>37*12</calc>, and the result is appended for it to read."""

import operator
import re

from mpt.rollout import Episode

CALL = re.compile(r"<calc>\s*(-?\d{1,9})\s*([-+*])\s*(-?\d{1,9})\s*</calc>")
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


async def run(episode: Episode) -> dict[str, int]:
    calls = 0
    while "</calc>" in (text := await episode.generate(stop=["</calc>", "\n"])):
        call = CALL.search(text)
        episode.append(f" {OPERATIONS[call[2]](int(call[1]), int(call[3])) if call else 'error'}.")
        calls += 1
    return {"calls": calls}
