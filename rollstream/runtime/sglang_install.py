"""Installing SGLang in an environment of its own, since its pins conflict with ours."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from rollstream.events import Notify
from rollstream.log.jars import user_cache_folder
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.recipe import Recipe

SGLANG_VERSION = "1.0.1"
ENVIRONMENT_VARIABLE = "ROLLSTREAM_SGLANG"


def default_environment() -> Path:
    named = os.environ.get(ENVIRONMENT_VARIABLE)
    return Path(named) if named else user_cache_folder() / f"sglang-{SGLANG_VERSION}"


def sglang_python(recipe: Recipe) -> Path:
    folder = Path(recipe.sglang.environment or default_environment()).expanduser().absolute()
    if not has_package(folder, "sglang"):
        raise InputError(
            f"SGLang is not installed in {folder}: run `rollstream install sglang`, name its "
            "virtual environment in sglang.environment, or running servers in sglang.urls"
        )
    return folder / "bin/python"


def install_sglang(folder: Path | None, notify: Notify) -> Path:
    if sys.platform != "linux":
        raise InputError("SGLang runs on Linux only")
    folder = (folder or default_environment()).expanduser().absolute()
    if folder.resolve() == Path(sys.prefix).resolve():
        raise InputError(f"{folder} is Rollstream's own environment, whose pins SGLang would break")
    python = str(folder / "bin/python")
    if not (folder / "pyvenv.cfg").exists():
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} is no virtual environment: name a new or empty folder")
        _run(sys.executable, "-m", "venv", str(folder))
    notify(f"installing SGLang {SGLANG_VERSION} into {folder}")
    uv = shutil.which("uv", path=Path(sys.executable).parent) or shutil.which("uv")
    # Some of the kernels that it pins are pre-releases.
    with_uv = [uv or "", "pip", "install", "--python", python, "--prerelease", "allow"]
    _run(*(with_uv if uv else [python, "-m", "pip", "install"]), f"sglang=={SGLANG_VERSION}")
    return folder


def has_package(folder: Path, name: str) -> bool:
    # A source install has only the record, and no package folder.
    return (folder / "bin/python").exists() and any(folder.glob(f"lib*/python*/*/{name}-*-info"))


def _run(*words: str) -> None:
    if code := subprocess.run(words, stdin=subprocess.DEVNULL).returncode:
        raise RollstreamError(f"`{' '.join(words)}` exited with {code}, for the reason above")
