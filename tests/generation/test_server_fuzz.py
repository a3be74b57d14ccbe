import random

from tools.fuzz.server import TAPE_BYTES, fuzzing


def test_random_requests_are_answered_in_full_or_refused():
    generator = random.Random(0)
    with fuzzing() as fuzzer:
        for _ in range(500):
            fuzzer.check(generator.randbytes(TAPE_BYTES))
    assert min(fuzzer.statuses[200], fuzzer.statuses[400]) > 50
