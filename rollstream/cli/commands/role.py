"""`rollstream run ROLE`: one role, until the run stops."""

import os
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from rollstream.processes.exits import INTERRUPTED, report
from rollstream.runtime.role_process import run_role
from rollstream.schemas.errors import RollstreamError
from rollstream.terminal import say


def command(role: str, path: Path, overrides: list[str]) -> NoReturn:
    code = _exit_code(role, path, overrides)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # a thread may be in the middle of a pass, and the log has all that matters


def _exit_code(role: str, path: Path, overrides: list[str]) -> int:
    try:
        stop = run_role(role, path, overrides, say)
    except KeyboardInterrupt:
        return INTERRUPTED
    except (RollstreamError, OSError) as error:
        return report(error)
    except Exception:
        traceback.print_exc()
        return 1
    if isinstance(stop, int):
        return stop
    if stop.outcome == "failed":
        return report(RollstreamError(stop.message))
    say(stop.message)
    return 0
