"""What a server and its client both need in order to hold thousands of requests open."""

import resource

OPEN_FILES = 65536


def allow_many_connections() -> None:
    """Each request in flight takes a file descriptor, and many systems start a process with only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_FILES:
        wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
