"""Installing SGLang or vLLM in an environment of its own, since its pins conflict with ours."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from rollstream.events import Notify
from rollstream.log.jars import user_cache_folder
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.hosts import ServerSettings, SGLangSettings, VllmSettings

VERSIONS = {"sglang": "1.0.1", "vllm": "0.36.0"}
_KINDS: dict[str, type[ServerSettings]] = {"sglang": SGLangSettings, "vllm": VllmSettings}


def default_environment(engine: str) -> Path:
    named = os.environ.get(f"ROLLSTREAM_{engine.upper()}")
    return Path(named) if named else user_cache_folder() / f"{engine}-{VERSIONS[engine]}"


def server_python(recipe: Recipe) -> Path:
    servers, engine = recipe.servers, recipe.servers.engine
    folder = Path(servers.environment or default_environment(engine)).expanduser().absolute()
    if not (has_package(folder, engine) or has_package(folder, f"{engine}_cpu")):
        raise InputError(
            f"{servers.title} is not installed in {folder}: run `rollstream install {engine}`, "
            f"name its virtual environment in {engine}.environment, or running servers in "
            f"{engine}.urls"
        )
    return folder / "bin/python"


def install_server(engine: str, folder: Path | None, notify: Notify) -> Path:
    title, version = _KINDS[engine].title, VERSIONS[engine]
    if sys.platform != "linux":
        raise InputError(f"{title} runs on Linux only")
    folder = (folder or default_environment(engine)).expanduser().absolute()
    if folder.resolve() == Path(sys.prefix).resolve():
        raise InputError(
            f"{folder} is Rollstream's own environment, whose pins {title} would break"
        )
    python = str(folder / "bin/python")
    if not (folder / "pyvenv.cfg").exists():
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} is no virtual environment: name a new or empty folder")
        _run(sys.executable, "-m", "venv", str(folder))
    notify(f"installing {title} {version} into {folder}")
    uv = shutil.which("uv", path=Path(sys.executable).parent) or shutil.which("uv")
    with_uv = [uv or "", "pip", "install", "--python", python]
    # Some of the kernels that SGLang pins are pre-releases.
    with_uv += ["--prerelease", "allow"] if engine == "sglang" else []
    _run(*(with_uv if uv else [python, "-m", "pip", "install"]), f"{engine}=={version}")
    return folder


def has_package(folder: Path, name: str) -> bool:
    # A source install has only the record, and no package folder.
    return (folder / "bin/python").exists() and any(folder.glob(f"lib*/python*/*/{name}-*-info"))


def _run(*words: str) -> None:
    if code := subprocess.run(words, stdin=subprocess.DEVNULL).returncode:
        raise RollstreamError(f"`{' '.join(words)}` exited with {code}, for the reason above")
