"""Notes what the host is, and fails if torch cannot use its GPU."""

import argparse
import os
import platform
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from benchmarks.figures import Figures

_LIBRARIES = ("torch", "triton", "transformers", "deepspeed", "bitsandbytes")


def version_of(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def unmet(needs: list[str]) -> list[str]:
    return [
        f"{need} (the host has {found or 'none'})"
        for need in map(Requirement, needs)
        if not (found := version_of(need.name)) or not need.specifier.contains(found, True)
    ]


def note_gpu(figures: Figures) -> None:
    import torch

    from rollstream.model.device import memory_of, pick_device
    from rollstream.schemas.errors import RollstreamError

    try:
        device = pick_device("cuda")
    except RollstreamError as error:
        sys.exit(f"{error}\nTo try the bundle without a GPU, add --no-gpu.")
    name = torch.get_device_module(device).get_device_name(device)
    figures.add(gpu=name, count=torch.accelerator.device_count(), gb=memory_of(device) / 1e9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("needs", nargs="*", help="what the bundle left to the host")
    parser.add_argument("--figures", type=Path)
    parser.add_argument("--no-gpu", action="store_true")
    options = parser.parse_args()
    figures = Figures("host", options.figures)
    versions = {name: version_of(name) or "absent" for name in _LIBRARIES}
    figures.add(python=platform.python_version(), cores=os.cpu_count(), **versions)
    if lacks := unmet(options.needs):
        advice = 'make gpu-bundle ARGS="--packages FILE", with this host\'s `pip freeze` in FILE'
        figures.add(unmet="; ".join(lacks), if_a_stage_fails=advice)
    if options.no_gpu:
        figures.add(gpu="none, so these figures say nothing of one")
    else:
        note_gpu(figures)


if __name__ == "__main__":
    main()
