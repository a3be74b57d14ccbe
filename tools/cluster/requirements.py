"""Prints mpt's dependencies for the Dockerfile, less torch and Triton if the base image has torch.

NVIDIA's torch is a pre-release and its Triton goes by another name, so pip would replace both, and break apex and
transformer-engine, which are compiled against them.
"""

import importlib.metadata
import importlib.util
import re
import sys
import tomllib
from pathlib import Path

requirements = tomllib.loads(Path(sys.argv[1]).read_text())["project"]["dependencies"]
if importlib.util.find_spec("torch"):
    version = importlib.metadata.version("torch")
    found = tuple(map(int, version.split(".")[:2]))
    needed = next(each for each in requirements if each.startswith("torch>=")).removeprefix("torch>=")
    if found < tuple(map(int, needed.split("."))):
        sys.exit(f"The base image has torch {version}, and mpt needs {needed} or later. Choose a newer BASE.")
    requirements = [each for each in requirements if not re.match(r"(torch|triton)[><=;]", each)]
    requirements.append(f"torch=={version}")
print(*requirements, sep="\n")
