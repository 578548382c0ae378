"""How a command's failure reaches the terminal, and with which exit code."""

import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress

from rollstream.schemas.errors import RollstreamError
from rollstream.terminal import printable

INTERRUPTED = 130
ERROR_PREFIX = "error: "
FAILURE_FILE_VARIABLE = "ROLLSTREAM_FAILURE_FILE"
"""Names a file that gets a copy of the failure, where no supervisor reads the output."""
MAX_FAILURE_CHARS = 16_384
INTERRUPTED_LINE = "interrupted"

_HEADER = "Traceback (most recent call last):"
_MESSAGE_LINES = 6
_LINES_AFTER = 12


def report(error: RollstreamError | OSError) -> int:
    _print_failure(ERROR_PREFIX + printable(str(error), keep_lines=True))
    return error.exit_code if isinstance(error, RollstreamError) else 1


def report_bug() -> int:
    """Prints the traceback of the exception that is being handled."""
    _print_failure(traceback.format_exc().rstrip())
    return 1


def exit_code_of(work: Callable[[], int | None]) -> int:
    """Does the work, and reports a failure with a known cause."""
    try:
        return work() or 0
    except (RollstreamError, OSError) as error:
        return report(error)
    except KeyboardInterrupt:
        _copy_failure(INTERRUPTED_LINE)
        return INTERRUPTED


def own_error(lines: list[str]) -> str | None:
    """The last failure that `report` has printed in this output."""
    own = (line for line in reversed(lines) if line.startswith(ERROR_PREFIX))
    return next((line.removeprefix(ERROR_PREFIX) for line in own), None)


def last_traceback(lines: list[str]) -> str:
    """The traceback with which this output ends, if any, without what else was printed."""
    headers = [n for n, line in enumerate(lines) if line.strip(" +|").endswith(_HEADER)]
    frames = [n for n, line in enumerate(lines) if line.lstrip(" |").startswith('File "')]
    if not frames:
        return ""
    # The header of a deep one is no longer in the output's tail.
    first = max((n for n in headers if n < frames[-1]), default=frames[0])
    indented = (n for n in range(frames[-1], len(lines)) if not lines[n].startswith(" "))
    message = next(indented, len(lines))
    if len(lines) - message > _MESSAGE_LINES + _LINES_AFTER:  # the process went on after it
        return ""
    return "\n".join(lines[first : message + _MESSAGE_LINES])


def _print_failure(text: str) -> None:
    _copy_failure(text)
    print(text, file=sys.stderr, flush=True)


def _copy_failure(text: str) -> None:
    """Of a trainer's ranks the first one counts, since the others fail for the lack of it."""
    if path := os.environ.get(FAILURE_FILE_VARIABLE):
        with suppress(OSError), open(path, "x", errors="backslashreplace") as file:
            file.write(text[-MAX_FAILURE_CHARS:])
