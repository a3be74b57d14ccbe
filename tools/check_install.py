"""Checks that mpt works after a plain install, from a wheel and from a git URL.

    python -m tools.check_install --torch torch==2.13.0 train.steps=1

It installs the repository's last commit into a new virtual environment, with no extras. Outside the repository, it then
runs the README's quick start, and each tutorial as far as its first `mpt` command. It needs a package index, and the
hub or a cache of its models.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.tutorials import TUTORIALS, read_tutorial

ROOT = Path(__file__).parents[1]
DISTRIBUTION = "mpt-toolkit"


class Environment:
    """A new virtual environment, in which nothing of the repository can be imported unless it is installed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        # Without a bytecode cache, each command would compile torch and transformers again.
        left_out = {"PYTHONPATH", "PYTHONDONTWRITEBYTECODE"}
        self.variables = {name: value for name, value in os.environ.items() if name not in left_out}
        self.variables["PATH"] = f"{folder / 'venv' / 'bin'}{os.pathsep}{os.environ['PATH']}"

    def run(self, *words: str | Path, folder: Path | None = None) -> str:
        """Returns what the command printed. If it fails, so does the check."""
        print(f"$ {shlex.join(map(str, words))}", flush=True)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        result = subprocess.run(words, cwd=folder or self.folder, env=self.variables, text=True, **pipes)
        if result.returncode:
            sys.exit(f"{result.stdout}\nThat command failed with code {result.returncode}.")
        return result.stdout

    def install(self, requirement: str | Path) -> None:
        self.run("pip", "install", "--no-compile", requirement)

    def empty_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))


def check_files(environment: Environment, commit: str) -> None:
    """Every file of the two packages must be installed, also those that the first commands do not read."""
    [packages] = environment.folder.glob("venv/lib/python*/site-packages")
    tracked = environment.run("git", "-C", ROOT, "ls-tree", "-r", "--name-only", commit, "mpt", "kernels/mpt_kernels")
    missing = [file for file in tracked.splitlines() if not (packages / file.removeprefix("kernels/")).exists()]
    if missing:
        sys.exit(f"These files were not installed. Add them to setup.py: {missing}")


def run_quick_start(environment: Environment, keys: list[str]) -> None:
    [command] = re.findall(r"^pip install \. && (.*)$", (ROOT / "README.md").read_text(), re.MULTILINE)
    folder = environment.empty_folder()
    environment.run(*shlex.split(command), *keys, folder=folder)
    if not list(folder.glob("runs/*/hf/*.safetensors")):
        sys.exit("The quick start left no model.")
    environment.run("mpt", "report", *folder.glob("runs/*"), "--html", "report.html", folder=folder)


def start_tutorial(environment: Environment, page: Path) -> None:
    tutorial, folder = read_tutorial(page.read_text()), environment.empty_folder()
    tutorial.write_files(folder)
    for words in tutorial.commands:
        environment.run(*words, folder=folder)
        if words[0] == "mpt":
            return
    sys.exit(f"{page} has no mpt command.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("keys", nargs="*", help="Keys that shorten the quick start, such as train.steps=1.")
    parser.add_argument("--torch", help="A torch to install first, such as a build for CPUs.")
    arguments = parser.parse_args()
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    url = f"git+{ROOT.resolve().as_uri()}@{commit}"

    with tempfile.TemporaryDirectory(prefix="mpt-install-") as folder:
        environment = Environment(Path(folder))
        if arguments.torch:
            environment.install(arguments.torch)
        environment.run("pip", "wheel", "--no-deps", "--wheel-dir", "wheels", url)
        [wheel] = Path(folder, "wheels").glob("*.whl")
        for source in (wheel, url):
            environment.install(source)
            check_files(environment, commit)
            run_quick_start(environment, arguments.keys)
            for page in sorted(TUTORIALS.glob("*.md")):
                start_tutorial(environment, page)
            # The dependencies stay, which saves most of the second install's time.
            environment.run("pip", "uninstall", "--yes", DISTRIBUTION)
            print(f"Works when installed from {source}", flush=True)


if __name__ == "__main__":
    main()
