"""`rollstream run ROLE`: one role, until the run stops."""

import os
import sys
from pathlib import Path
from typing import NoReturn

from rollstream.processes.exits import exit_code_of, report_bug
from rollstream.runtime.role_process import run_role
from rollstream.schemas.errors import RollstreamError
from rollstream.terminal import say


def command(role: str, path: Path, overrides: list[str]) -> NoReturn:
    try:
        code = exit_code_of(lambda: _run(role, path, overrides))
    except Exception:
        code = report_bug()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # a thread may be in the middle of a pass, and the log has all that matters


def _run(role: str, path: Path, overrides: list[str]) -> int:
    if isinstance(stop := run_role(role, path, overrides, say), int):
        return stop
    if stop.outcome == "failed":
        raise RollstreamError(stop.message)
    say(stop.message)
    return 0
