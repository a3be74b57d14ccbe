"""Runs Python with packages that must stay out of the test environment, since they would change other tests."""

import os
import subprocess
import sys
import zlib
from pathlib import Path

from filelock import FileLock

CACHE = Path(sys.prefix, "other-packages")


def install(*requirements):
    """The folder that holds exactly these packages, without their dependencies. pip fills it on first use."""
    folder = CACHE / f"{zlib.crc32(' '.join(requirements).encode()):08x}"
    CACHE.mkdir(exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            unfinished = folder.with_suffix(".partial")
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
            subprocess.run([*pip, "--target", unfinished, *requirements], check=True)
            unfinished.rename(folder)
    return folder


def run_with(requirements, script, *args):
    """Runs the code `script` with `args` in `sys.argv[1:]`, and returns what it printed."""
    paths = [str(install(*requirements)), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-c", script, *map(str, args)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
