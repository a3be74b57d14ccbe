"""The real transformers 4.57, which many servers and evaluation tools still read models with."""

from tests.other_packages import run_with

REQUIREMENTS = ("transformers==4.57.*", "huggingface-hub==0.36.*", "tokenizers==0.22.*")


def run_in_transformers_4(script, *args):
    """Runs the code `script` with `args` in `sys.argv[1:]`, and returns what it printed.

    The first use downloads packages, so a test that calls this needs the `hub` marker.
    """
    return run_with(REQUIREMENTS, script, *args)
