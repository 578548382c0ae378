"""How a command's failure reaches the terminal, and with which exit code."""

import sys
from collections.abc import Callable

from rollstream.schemas.errors import RollstreamError
from rollstream.terminal import printable

INTERRUPTED = 130
ERROR_PREFIX = "error: "


def report(error: RollstreamError | OSError) -> int:
    print(ERROR_PREFIX + printable(str(error), keep_lines=True), file=sys.stderr, flush=True)
    return error.exit_code if isinstance(error, RollstreamError) else 1


def exit_code_of(work: Callable[[], int | None]) -> int:
    """Does the work, and reports a failure with a known cause."""
    try:
        return work() or 0
    except (RollstreamError, OSError) as error:
        return report(error)
    except KeyboardInterrupt:
        return INTERRUPTED
