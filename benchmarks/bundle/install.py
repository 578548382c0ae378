"""Installs the parts into an environment that sees the host's packages and changes none of them."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

from benchmarks.bundle import ROOT, BundleError
from benchmarks.bundle.parts import Part, unpack


@dataclass(frozen=True)
class Installation:
    folder: Path

    @property
    def python(self) -> Path:
        return self.folder / "env/bin/python"

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def environment(self) -> dict[str, str]:
        return os.environ | {
            "PATH": os.pathsep.join([str(self.python.parent), *os.get_exec_path()]),
            "ROLLSTREAM_CACHE": str(self.folder / "cache"),
            "HF_HUB_OFFLINE": "1",
            "PYTHONUNBUFFERED": "1",
        }

    def left_to_the_host(self) -> list[str]:
        return sorted({need for facts in self._facts() for need in facts["left_to_the_host"]})

    def install(self, archives: list[list[Part]]) -> None:
        """Does nothing if the same is installed already."""
        done = self.folder / "done"
        identity = repr([sys.executable, str(ROOT), *(parts[0].digest for parts in archives)])
        if done.exists() and done.read_text() == identity:
            return
        if self.folder.exists():
            shutil.rmtree(self.folder)
        for parts in archives:
            unpack(parts, self.folder)
        own = f"{sys.version_info.major}.{sys.version_info.minor}"
        if others := {facts["python"] for facts in self._facts()} - {own}:
            raise BundleError(
                f"the bundle is for Python {others.pop()}, but {sys.executable} is {own}: "
                f'use the Python that has torch, or `make gpu-bundle ARGS="--python {own}"`'
            )
        venv.create(self.folder / "env", symlinks=True)
        self._install_wheels()
        self._reach_the_host()
        done.write_text(identity)

    def _facts(self) -> list[dict[str, str]]:
        return [json.loads(file.read_text()) for file in self.folder.glob("*.json")]

    def _install_wheels(self) -> None:
        wheels = sorted(self.folder.glob("wheels/*.whl"))
        (pip,) = self.folder.glob("wheels/pip-*.whl")
        flags = ["--isolated", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir"]
        command = [self.python, "-I", pip / "pip", "install", *flags, *set(wheels) - {pip}]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise BundleError(f"pip could not install the wheels: {result.stderr.strip()}")

    def _reach_the_host(self) -> None:
        """venv's own switch would miss the packages of a host's virtual environment."""
        folders = site.getsitepackages()
        if site.ENABLE_USER_SITE:
            folders.insert(0, site.getusersitepackages())
        lines = [str(ROOT), *(f"import site; site.addsitedir({each!r})" for each in folders)]
        own = sysconfig.get_path("purelib", "venv", {"base": self.folder / "env"})
        Path(own, "host.pth").write_text("\n".join(lines) + "\n")
