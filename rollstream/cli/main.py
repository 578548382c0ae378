"""The `rollstream` command. Each command is imported only when it runs, to keep the rest quick."""

import gc
import importlib
import io
import os
import sys
from typing import Any

from rollstream.cli.arguments import parse
from rollstream.processes.exits import INTERRUPTED, exit_code_of
from rollstream.processes.exposure import hide_admin_key
from rollstream.schemas.errors import InputError

_RUNS = ("starting", "role", "replay")


def main() -> None:
    hide_admin_key()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an ASCII terminal is no reason to fail
    # At Python's own 700, a quarter of importing torch and transformers is a search for garbage.
    # A role keeps that, since a cycle of its objects may hold a GPU's memory.
    if sys.argv[1:2] != ["run"]:
        gc.set_threshold(100_000)
    sys.exit(run_command(sys.argv[1:]))


def run_command(argv: list[str]) -> int:
    return exit_code_of(lambda: _call(**parse(argv)))


def _call(module: str, **options: Any) -> int:
    module, _, function = module.partition(":")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if sys.platform == "win32":
        raise InputError("Rollstream does not run on native Windows: use WSL2")
    commands = importlib.import_module(f"rollstream.cli.commands.{module}")
    if "run" in options:  # a command gets its RUN and --bootstrap as one `ref`
        from rollstream.cli.named_run import named_run

        options["ref"] = named_run(options.pop("run"), options.pop("bootstrap"))
    try:
        getattr(commands, function or "command")(**options)
    except BrokenPipeError:
        # The reader of a pipe, such as `head`, has seen enough. That cuts a run short.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return INTERRUPTED if module in _RUNS else 0
    return 0
