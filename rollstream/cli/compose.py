"""The image's entry point."""

import argparse
import importlib
import sys
from pathlib import Path

from rollstream.processes.exits import INTERRUPTED, report
from rollstream.roles import ROLES
from rollstream.schemas.errors import RollstreamError


def parse(argv: list[str]) -> dict[str, object]:
    parser = argparse.ArgumentParser("python -m rollstream.cli.compose")
    commands = parser.add_subparsers(required=True, dest="module")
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


def main() -> int:
    options = parse(sys.argv[1:])
    module = importlib.import_module(f"rollstream.runtime.compose.{options.pop('module')}")
    try:
        module.command(**options)
    except (RollstreamError, OSError) as error:
        return report(error)
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0


if __name__ == "__main__":
    sys.exit(main())
