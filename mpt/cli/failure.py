"""How a process ends, so that one rank's error is shown once and stops the whole job."""

import contextlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator

from mpt.errors import UsageError, printable

# Long enough for one rank to report what all ranks know, and for torchrun to stop the others.
HEAD_START = 3.0
MAX_TRACEBACK_CHARACTERS = 50_000


@contextlib.contextmanager
def ending_the_job_on_failure() -> Iterator[None]:
    try:
        yield
    except SystemExit as ending:
        if ending.code == 128 + signal.SIGINT:
            # Python would wait for the threads of a reward function or a tool, which Ctrl-C does not reach.
            _exit_now(128 + signal.SIGINT)
        if not ending.code and (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
            dist.destroy_process_group()
        raise
    except Exception as error:
        rank = os.environ.get("RANK")
        # torch's pipeline stages wrap what is raised inside them.
        mistake = next((each for each in (error, error.__cause__) if isinstance(each, UsageError)), None)
        # A training job's watchdog has chosen one rank of each node.
        speaks = getattr(error, "speaks_for_node", None)
        if speaks is False or (speaks is None and mistake and os.environ.get("LOCAL_RANK", "0") != "0"):
            time.sleep(HEAD_START)
        if speaks is not False:
            if not mistake:
                print(printable(traceback.format_exc(), MAX_TRACEBACK_CHARACTERS), end="", file=sys.stderr)
            cause = printable(str(mistake or repr(error)))
            print(f"mpt{f' rank {rank}' if rank else ''}: error: {cause}", file=sys.stderr)
        _exit_now(2 if mistake else 1)


def _exit_now(code: int) -> None:
    """Not sys.exit: tearing down process groups can wait forever for ranks that are inside a collective."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(code)
