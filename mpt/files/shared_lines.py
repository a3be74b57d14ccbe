"""One JSON Lines file that several nodes fill at once, each in regions of its own."""

import itertools
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

PAGE_BYTES = 1 << 16
"""An NFS client writes whole pages back, so two nodes must never share one. This is the largest size in use."""


def regions_for(sizes: Iterable[int]) -> list[range]:
    """Adjacent regions of whole pages, with room for these numbers of bytes."""
    borders = itertools.accumulate((size + -size % PAGE_BYTES for size in sizes), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(borders)))


def fill_region(target: Path, region: range, sources: Iterable[Path]) -> None:
    """Copies the lines of `sources` to the disk. The last one gets spaces up to the region's end, which JSON allows."""
    if not region:
        return
    with open(os.open(target, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.seek(region.start)
        for path in sources:
            with path.open("rb") as source:
                shutil.copyfileobj(source, file)
        file.seek(-1, os.SEEK_CUR)
        file.write(b"\n".rjust(region.stop - file.tell()))
        file.flush()
        os.fsync(file.fileno())


def are_filled(target: Path, regions: Sequence[range]) -> bool:
    """False if a writer's regions are missing. A mounted object store keeps only what the last one has written."""
    try:
        with target.open("rb") as file:
            return all(os.pread(file.fileno(), 1, region.stop - 1) == b"\n" for region in regions if region)
    except OSError:
        return False
