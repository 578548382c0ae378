"""Finding and fetching the wheels that another host lacks."""

import email
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from benchmarks.bundle import ROOT, BundleError

_OLDER_TAGS = ("manylinux2014", "manylinux2010", "manylinux1")


@dataclass(frozen=True)
class Host:
    python: str
    glibc: int
    """The minor version."""
    machine: str
    packages: Mapping[str, Version | None]
    """None stands for any version."""

    def has(self, need: Requirement) -> bool:
        if (name := canonicalize_name(need.name)) not in self.packages:
            return False
        version = self.packages[name]
        return version is None or need.specifier.contains(version, prereleases=True)

    def applies(self, need: Requirement, extras: Iterable[str] = ()) -> bool:
        facts = {
            "python_version": self.python,
            "python_full_version": f"{self.python}.0",
            "platform_machine": self.machine,
            "platform_system": "Linux",
            "sys_platform": "linux",
            "os_name": "posix",
        }
        marker = need.marker
        return not marker or any(marker.evaluate(facts | {"extra": e}) for e in ("", *extras))

    @property
    def platforms(self) -> list[str]:
        """pip matches each tag exactly."""
        tags = [f"manylinux_2_{minor}" for minor in range(self.glibc, 4, -1)]
        return [f"{tag}_{self.machine}" for tag in (*tags, *_OLDER_TAGS)]


def read_packages(file: Path) -> dict[str, Version | None]:
    """What `pip freeze` printed. A name may also stand alone."""
    packages = {}
    for number, line in enumerate(file.read_text(errors="replace").splitlines(), 1):
        if not (line := re.sub(r"(^|\s)#.*", "", line).strip()) or line.startswith("-e "):
            continue
        name, _, version = line.partition(" @ ")[0].partition("==")
        try:
            name = canonicalize_name(name.strip(), validate=True)
            packages[name] = Version(version) if version else None
        except ValueError:
            raise BundleError(
                f"{file}, line {number}: expected NAME==VERSION or NAME, as `pip freeze` prints"
            ) from None
    return packages


def lacking(
    needs: Iterable[Requirement], host: Host, fetch: Callable[[Requirement], Path]
) -> tuple[list[Path], list[str]]:
    """The wheels for `needs` and for what those need in turn, and the needs left to the host."""
    wheels: dict[str, Path] = {}
    seen: dict[str, Requirement] = {}
    waiting = [need for need in needs if host.applies(need)]
    while new := {str(need): need for need in waiting if str(need) not in seen}:
        seen |= new
        absent = {_name(n): n for n in new.values() if not host.has(n) and _name(n) not in wheels}
        with ThreadPoolExecutor(4) as pool:
            wheels |= zip(absent, pool.map(fetch, absent.values()), strict=True)
        waiting = [
            further
            for need in new.values()
            if _name(need) in wheels
            for further in _needs_of(wheels[_name(need)])
            if host.applies(further, need.extras)
        ]
    for need in seen.values():
        wheel = wheels.get(_name(need))
        if wheel and not need.specifier.contains(parse_wheel_filename(wheel.name)[1], True):
            raise BundleError(f"{need} is needed, but {wheel.name} was chosen: pin one that fits")
    left = {f"{_name(need)}{need.specifier}" for need in seen.values() if _name(need) not in wheels}
    return sorted(wheels.values()), sorted(left)


def fetch_wheel(need: Requirement, host: Host, folder: Path) -> Path:
    """The version in constraints.txt. A pure Python package that has no wheel is built to one."""
    wanted = f"{need.name}{need.specifier}"
    for_host = ["--only-binary=:all:", "--implementation=cp", f"--python-version={host.python}"]
    for_host += [f"--platform={platform}" for platform in host.platforms]
    own = Path(tempfile.mkdtemp(dir=folder))
    if fault := _pip("download", *for_host, f"--dest={own}", wanted):
        second = _pip("wheel", f"--wheel-dir={own}", wanted)
        if second or not any(own.glob("*-none-any.whl")):
            raise BundleError(
                f"cannot get {wanted} for Python {host.python} on {host.platforms[0]}: {fault}\n"
                f"Building it here: {second or 'the result is for this machine only'}"
            )
    (wheel,) = own.glob("*.whl")
    return wheel


def _pip(verb: str, *arguments: str) -> str | None:
    """What went wrong, if anything did."""
    common = ["--quiet", "--no-deps", f"--constraint={ROOT / 'constraints.txt'}"]
    command = [sys.executable, "-m", "pip", verb, *common, *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    return result.stderr.strip()[-600:] or "pip failed" if result.returncode else None


def _needs_of(wheel: Path) -> Iterator[Requirement]:
    with zipfile.ZipFile(wheel) as files:
        (name,) = (n for n in files.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", n))
        metadata = email.message_from_string(files.read(name).decode())
    return map(Requirement, metadata.get_all("Requires-Dist", []))


def _name(need: Requirement) -> str:
    return canonicalize_name(need.name)
