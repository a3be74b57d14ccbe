"""Files and folders that are named after a step."""

import re
from pathlib import Path


def numbered(folder: Path, prefix: str, suffix: str) -> list[tuple[int, Path]]:
    """The numbers and paths, in order, of the names that mpt would write. checkpoint_007 is somebody's copy."""
    pattern = re.compile(f"{prefix}(0|[1-9][0-9]*){re.escape(suffix)}")
    matches = ((pattern.fullmatch(path.name), path) for path in folder.glob(f"{prefix}*"))
    return sorted((int(match[1]), path) for match, path in matches if match)
