"""How a command's failure reaches the terminal, and with which exit code."""

import sys

from rollstream.schemas.errors import RollstreamError
from rollstream.terminal import printable

INTERRUPTED = 130
ERROR_PREFIX = "error: "


def report(error: RollstreamError | OSError) -> int:
    print(ERROR_PREFIX + printable(str(error), keep_lines=True), file=sys.stderr, flush=True)
    return error.exit_code if isinstance(error, RollstreamError) else 1
