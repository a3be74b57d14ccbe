"""Seeds that come from counters, so that no result depends on which rank draws a number."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that is a function of `parts` alone."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
