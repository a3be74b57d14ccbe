from typer.testing import CliRunner

from mpt.cli.main import build_app


def mpt(*words):
    """Runs a command in this process, and returns what it printed."""
    return CliRunner().invoke(build_app(), list(map(str, words)), catch_exceptions=False).output


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
