"""How a process ends, so that one rank's error is shown once and stops the whole job."""

import contextlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator

from mpt.errors import UsageError, printable
from mpt.tracebacks import FULL_TRACEBACK_VARIABLE, start_at_users_code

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
        dist = sys.modules.get("torch.distributed")
        if not ending.code and dist and dist.is_initialized():
            dist.destroy_process_group()
        raise
    except Exception as error:
        # A library, or the user's own code, may wrap a mistake in an error of its own.
        mistake = next((each for each in (error, error.__cause__) if isinstance(each, UsageError)), None)
        # A training job's watchdog has chosen one rank of each node to print the error.
        speaks = getattr(error, "speaks_for_node", None)
        if speaks is False:
            time.sleep(HEAD_START)
        else:
            # Without a watchdog, a user's mistake is likely the same on all ranks, so the node's first one goes first.
            if speaks is None and mistake and os.environ.get("LOCAL_RANK", "0") != "0":
                time.sleep(HEAD_START)
            _print_error(error, mistake)
        _exit_now(2 if mistake else 1)


def _print_error(error: Exception, mistake: UsageError | None) -> None:
    if not mistake:
        if start_at_users_code(error):
            print(f"The traceback starts at your code. {FULL_TRACEBACK_VARIABLE}=1 shows all of it.", file=sys.stderr)
        print(printable("".join(traceback.format_exception(error)), MAX_TRACEBACK_CHARACTERS), end="", file=sys.stderr)
    rank = os.environ.get("RANK")
    program = f"mpt rank {rank}" if rank else "mpt"
    print(f"{program}: error: {printable(str(mistake or repr(error)))}", file=sys.stderr)


def _exit_now(code: int) -> None:
    """`sys.exit` would tear down the process groups, which can wait forever for ranks that are in a collective."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(code)
