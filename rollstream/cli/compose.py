"""The image's entry point."""

import argparse
import importlib
import sys
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from rollstream.processes.exits import exit_code_of
from rollstream.processes.interrupts import run_until_interrupted
from rollstream.processes.log_files import keep_warnings
from rollstream.roles import ROLES
from rollstream.terminal import say, show_event


def parse(argv: list[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser("python -m rollstream.cli.compose")
    commands = parser.add_subparsers(required=True, dest="command")
    prepare = commands.add_parser("prepare", help="begin or resume a run, and make it current")
    prepare.add_argument("path", type=Path, metavar="RECIPE")
    run = commands.add_parser("run", help="become one role of the current run")
    run.add_argument("role", choices=ROLES)
    for each in (prepare, run):
        each.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    commands.add_parser("watch", help="print the current run's progress")
    commands.add_parser("dashboard", help="serve the current run's dashboard")
    logins = commands.add_parser("logins", help="write the logins of Kafka and its UI")
    logins.add_argument("folder", type=Path)
    logins.add_argument("services", help="the broker's address in the containers")
    logins.add_argument("host", help="the broker's address on the host")
    proxy = commands.add_parser("ui_proxy", help="keep other origins from the Kafka UI")
    proxy.add_argument("upstream", metavar="URL")
    return vars(parser.parse_args(argv))


def run(command: str, **options: Any) -> None:
    """Imports only what that container needs."""
    module = "watch" if command == "dashboard" else command
    work = importlib.import_module(f"rollstream.runtime.compose.{module}")
    match command:
        case "prepare":
            work.prepare_current(**options, notify=say)
        case "run":
            work.become_role(**options, notify=say)
        case "logins":
            work.write_logins(**options)
            say(f"the logins of Kafka and its UI are in {options['folder']}")
        case "watch":
            _serve(work.watch_current(show_event))
        case "dashboard":
            _serve(work.serve_current(say))
        case "ui_proxy":
            _serve(work.serve_proxy(**options))


def _serve(work: Coroutine[Any, Any, None]) -> None:
    keep_warnings()
    run_until_interrupted(work)


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: run(**parse(sys.argv[1:]))))
