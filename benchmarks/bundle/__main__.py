"""On a GPU host with no network: installs the parts of `make gpu-bundle`, and runs the checks."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.bundle import PARTS_FOLDER, BundleError
from benchmarks.bundle.install import Installation
from benchmarks.bundle.parts import archives_in, put_aside, whole_archive
from benchmarks.bundle.stages import (
    SHARES,
    heed_signals,
    limit_of,
    pytest_arguments,
    run_limited,
    verdicts_in,
)
from benchmarks.figures import Figures, as_text


def keep(options: argparse.Namespace) -> bool:
    kept = options.work / "parts"
    put_aside(options.parts, kept)
    if not (archives := archives_in(kept)):
        raise BundleError(f"there is no part in {options.parts}: `make gpu-bundle` writes them")
    for archive in archives:
        try:
            whole_archive(kept, archive)
            print(f"{archive} is whole")
        except BundleError as error:
            print(error)
    return True


def install(options: argparse.Namespace) -> Installation:
    kept = options.work / "parts"
    put_aside(options.parts, kept)
    names = {"core", *archives_in(kept)}
    if "quickstart" not in options.stages:
        names.discard("model")
    elif "model" not in names:
        raise BundleError("the quickstart needs the parts of `make gpu-bundle ARGS=--model`")
    installation = Installation(options.work / "installed")
    installation.install([whole_archive(kept, name) for name in sorted(names)])
    return installation


def run(options: argparse.Namespace) -> bool:
    began = time.monotonic()
    options.folder.mkdir(parents=True, exist_ok=True)
    installation = install(options)
    file = options.folder.absolute() / "figures.jsonl"
    Figures("install", file).add(seconds=time.monotonic() - began)

    def run_stage(stage: str, limit: float) -> bool:
        log, start, told = options.folder / f"{stage}.log", time.monotonic(), file.stat().st_size
        print(f"{stage}: started, with {limit:.0f} s; its output goes to {log}", flush=True)
        command = [installation.python, "-m", *arguments_of(stage, options, installation, file)]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            env = installation.environment | settings_of(stage, scratch)
            outcome = run_limited(command, env, log, limit)
        for line in file.read_bytes()[told:].splitlines():
            print(as_text(json.loads(line)))
        output = log.read_text(errors="replace")
        verdicts = verdicts_in(output)
        if stage == "tests" and outcome == "passed" and "passed" not in verdicts:
            outcome = "no test ran"
        if outcome != "passed":
            print(*(f"  | {line[:200]}" for line in output.splitlines()[-12:]), sep="\n")
        seconds = time.monotonic() - start
        Figures(stage, file).add(outcome=outcome, seconds=seconds, **verdicts)
        return outcome == "passed"

    def seconds_left() -> float:
        return max(began + 60 * options.minutes - time.monotonic(), 0)

    if not run_stage("host", seconds_left()):
        return False
    stages = [stage for stage in SHARES if stage in options.stages]
    passed = [run_stage(s, limit_of(stages[n:], seconds_left())) for n, s in enumerate(stages)]
    return all(passed)


def arguments_of(
    stage: str, options: argparse.Namespace, installation: Installation, file: Path
) -> list[str]:
    figures, device = f"--figures={file}", f"--device={'cpu' if options.no_gpu else 'cuda'}"
    if stage == "host":
        needs = installation.left_to_the_host()
        return ["benchmarks.bundle.host", figures, *["--no-gpu"] * options.no_gpu, *needs]
    if stage == "loop":
        return ["benchmarks.bundle.loop", figures, device]
    if stage == "quickstart":
        return ["benchmarks.bundle.loop", figures, device, f"--model={installation.model}"]
    if stage == "tests":
        return pytest_arguments()
    return ["benchmarks.gpu", figures, *["--tiny"] * options.no_gpu, *options.benchmark]


def settings_of(stage: str, scratch: str) -> dict[str, str]:
    """With caches of its own, a stage's first round compiles as a new user's would."""
    caches = {name: f"{scratch}/{name}" for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
    # Each of the tests' many processes would start a compiler and a thread for each core.
    few = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"} if stage == "tests" else {}
    return caches | few | {"TMPDIR": scratch}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 -m benchmarks.bundle", description=__doc__)
    commands = parser.add_subparsers(required=True)
    keeping = commands.add_parser("keep", help="check the parts that have come, and put them aside")
    running = commands.add_parser("run", help="install the parts, and run the stages")
    for each, command in ((keeping, keep), (running, run)):
        each.set_defaults(command=command)
        each.add_argument("--parts", type=Path, default=PARTS_FOLDER, help="where they arrive")
        each.add_argument(
            "--work",
            type=lambda text: Path(text).expanduser().absolute() / "rollstream-bundle",
            default="~/.cache",
            help="parts are kept and installed in a folder under this one (default: %(default)s)",
        )
    add = running.add_argument
    add("folder", type=Path, help="for figures.jsonl and each stage's log")
    add("--stages", nargs="+", choices=list(SHARES), default=["loop", "tests", "benchmark"])
    add("--minutes", type=_minutes, default=9.5, help="for all together (default: %(default)s)")
    add("--no-gpu", action="store_true", help="try it on the CPU and the tests' stand-in device")
    add("--benchmark", nargs=argparse.REMAINDER, default=[], help="the rest is benchmarks.gpu's")
    return parser.parse_args()


def _minutes(text: str) -> float:
    if not 0 < float(text) <= 24 * 60:
        raise argparse.ArgumentTypeError("must be above 0, and at most a day")
    return float(text)


def main() -> None:
    options = parse()
    heed_signals()
    try:
        sys.exit(not options.command(options))
    except (BundleError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
