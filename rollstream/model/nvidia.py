"""What NVIDIA's driver says of its GPUs, and which build of torch suits them. It needs no torch."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from rollstream.model.accelerator import CUDA
from rollstream.schemas.errors import InputError, one_line

_DEVICE_FILE = "/dev/nvidiactl"
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"


@dataclass(frozen=True)
class _Build:
    """A build of PyTorch. A driver runs each one of its major version of CUDA, or of an older."""

    name: str
    oldest_driver: int
    capabilities: tuple[float, float]


_BUILDS = (_Build("cu130", 580, (7.5, float("inf"))), _Build("cu126", 525, (5.0, 9.9)))


@dataclass(frozen=True)
class Card:
    name: str
    driver: str
    capability: float | None
    """Drivers before version 510 do not tell it."""

    def __str__(self) -> str:
        capability = f" (compute capability {self.capability})" if self.capability else ""
        return f"{self.name}{capability} with NVIDIA driver {self.driver}"


def has_device_file() -> bool:
    """Whether the driver's file is there: a container may have GPUs without the driver's tool."""
    return os.path.exists(_DEVICE_FILE)


def cards() -> list[Card]:
    """This machine's cards, hidden or not. Raises if it has some and the driver does not work."""
    if not shutil.which(CUDA.tool):
        return []
    for fields in ("name,driver_version,compute_cap", "name,driver_version"):
        works, said = _query(fields)
        if works:
            rows = ([part.strip() for part in line.split(",")] for line in said.splitlines())
            return [Card(row[0], row[1], _number(row[2:])) for row in rows if len(row) > 1]
    # The tool is often installed where there is no card, as on a cluster's login node.
    if "No devices were found" in said or ("couldn't communicate" in said and not _on_the_bus()):
        return []
    raise InputError(
        f"NVIDIA's driver does not work, for {CUDA.tool} says: {one_line(said, 300)}. After an "
        "update of the driver, restart the machine; or else install it again"
    )


def diagnose(card: Card, torch: str, toolkit: str | None) -> str | None:
    """Why torch, built for that version of CUDA, cannot use the card, and what would mend it."""
    driver = int(card.driver.partition(".")[0]) if card.driver[:1].isdecimal() else 0
    # A card whose driver is too old to say is from before the newest kinds.
    capability = card.capability or 7.5
    for_card = [b for b in _BUILDS if b.capabilities[0] <= capability <= b.capabilities[1]]
    own = next((b for b in _BUILDS if toolkit and b.name[2:4] == toolkit.partition(".")[0]), None)
    if not for_card:
        return "no build of torch that Rollstream runs on has kernels for so old a card"
    if toolkit is None:
        cause = f"torch {torch} is built without CUDA"
    elif own and driver < own.oldest_driver:
        cause = f"torch {torch} is for CUDA {toolkit}, which needs driver {own.oldest_driver}"
    elif own and own not in for_card:
        cause = f"torch {torch} has no kernels for this card"
    else:
        return None
    if build := next((b for b in for_card if driver >= b.oldest_driver), None):
        return f"{cause}. Install the build that fits: {_install(torch, build)}"
    update = (
        f"{cause}. No build fits this driver: update it to {for_card[0].oldest_driver} or newer"
    )
    return update if own == for_card[0] else f"{update}, and then: {_install(torch, for_card[0])}"


def _install(torch: str, build: _Build) -> str:
    python = shlex.quote(sys.executable)
    packages = ["torch", *["torchvision"] * bool(importlib.util.find_spec("torchvision"))]
    again = " ".join(f"--reinstall-package {name}" for name in packages)
    wanted = " ".join([f"torch=={torch.partition('+')[0]}", *packages[1:]])
    get_uv = "" if importlib.util.find_spec("uv") else f"{python} -m pip install uv && "
    return f"{get_uv}{python} -m uv pip install --torch-backend {build.name} {again} {wanted}"


def _query(fields: str) -> tuple[bool, str]:
    command = [CUDA.tool, f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    works = result.returncode == 0
    return works, result.stdout if works else (result.stdout + result.stderr).strip().rstrip(".")


def _number(words: list[str]) -> float | None:
    return float(words[0]) if words and words[0].replace(".", "", 1).isdecimal() else None


def _on_the_bus() -> bool:
    return any(
        (device / "vendor").read_text().strip() == _VENDOR
        and (device / "class").read_text().startswith(_DISPLAY_CLASS)
        for device in _PCI_DEVICES.glob("*")
    )
