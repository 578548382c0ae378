"""Writes what a GPU host with no network lacks, in parts of under 60 MB."""

import argparse
import json
import re
import sys
import tempfile
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from packaging.requirements import Requirement

from benchmarks.arguments import existing_file
from benchmarks.bundle import PARTS_FOLDER, ROOT, BundleError
from benchmarks.bundle.parts import write_parts
from benchmarks.bundle.wheels import Host, fetch_wheel, lacking, read_packages
from rollstream.log.jars import ensure_jars, user_cache_folder
from rollstream.schemas.errors import RollstreamError
from rollstream.text.model_files import fetch_model

USUAL_PACKAGES = Path(__file__).with_name("host-packages.txt")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOR_TESTS = ("hypothesis", "pillow", "pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist")
_FOR_INSTALLING = ("pip", "packaging")


def needs_by_archive() -> dict[str, list[Requirement]]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    core = [*project["dependencies"], *FOR_TESTS, *_FOR_INSTALLING]
    return {"core": list(map(Requirement, core)), "qlora": [Requirement("bitsandbytes")]}


def build(host: Host, with_model: bool, scratch: Path) -> dict[str, dict[str, Path]]:
    """Each archive's files, by their names in it."""
    _require_torch(host)
    fetch, archives = partial(fetch_wheel, host=host, folder=scratch), {}
    for archive, needs in needs_by_archive().items():
        wheels, left = lacking(needs, host, fetch)
        print(f"{archive}: {', '.join(wheel.name.partition('-')[0] for wheel in wheels)}")
        facts = scratch / f"{archive}.json"
        facts.write_text(json.dumps({"python": host.python, "left_to_the_host": left}))
        archives[archive] = {facts.name: facts} | {f"wheels/{each.name}": each for each in wheels}
    for jar in ensure_jars(print):
        archives["core"][f"cache/{jar.relative_to(user_cache_folder())}"] = jar
    if with_model:
        files = (each for each in fetch_model(MODEL).iterdir() if each.is_file())
        archives["model"] = {f"model/{each.name}": each for each in files}
    return archives


def _require_torch(host: Host) -> None:
    """It is far too large to carry, and must suit the host's driver."""
    if "torch" not in host.packages:
        raise BundleError("the list of packages has no torch, which the host must have")
    (need,) = (each for each in needs_by_archive()["core"] if each.name == "torch")
    if not host.has(need):
        raise BundleError(f"the host has torch {host.packages['torch']}, but needs {need}")


def _like(pattern: str, example: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise argparse.ArgumentTypeError(f"must look like {example}")
        return text

    return check


def main() -> None:
    parser = argparse.ArgumentParser(prog="make gpu-bundle ARGS=", description=__doc__)
    add = parser.add_argument
    add("--packages", type=existing_file, default=USUAL_PACKAGES, help="the host's `pip freeze`")
    add("--python", type=_like(r"3\.(1[1-9]|[2-9]\d)", "3.11 or a later one"), default="3.12")
    add("--glibc", type=_like(r"2\.\d\d", "2.35"), default="2.35")
    add("--machine", choices=["x86_64", "aarch64"], default="x86_64")
    add("--model", action="store_true", help=f"add {MODEL}, for the quickstart")
    add("--to", type=Path, default=PARTS_FOLDER, metavar="FOLDER")
    options = parser.parse_args()
    try:
        # A host's pip may be missing from the Python that has its torch.
        packages = {n: v for n, v in read_packages(options.packages).items() if n != "pip"}
        host = Host(options.python, int(options.glibc[2:]), options.machine, packages)
        with tempfile.TemporaryDirectory() as scratch:
            for archive, files in build(host, options.model, Path(scratch)).items():
                for path in write_parts(options.to, archive, files):
                    print(f"{path}: {path.stat().st_size / 1e6:.1f} MB")
    except (BundleError, RollstreamError, OSError) as error:
        sys.exit(f"error: {error}")
    print("On the host, in a copy of this folder: python3 -m benchmarks.bundle run FOLDER")


if __name__ == "__main__":
    main()
