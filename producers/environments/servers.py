"""Starts the process from which each episode of the recipe's environment is forked."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from rollstream.processes.library_python import LibraryPython, find_library
from rollstream.producers.environments.tau2.benchmark import tau2_server
from rollstream.producers.sandbox.folders import scratch_folder
from rollstream.producers.sandbox.sandbox import Sandbox
from rollstream.producers.user_code.forks import UserForkServer
from rollstream.producers.user_code.process import CHILD, Program
from rollstream.producers.user_code.variables import user_environment
from rollstream.schemas.recipe import Recipe

_HERE = Path(__file__).parent
_BRIDGES = {
    "openenv": _HERE / "stepping/openenv_bridge.py",
    "verifiers": _HERE / "verifiers/bridge.py",
}
# Or the order of a set would differ between workers, and with it what a seed deals.
_SAME_HASHES = {"PYTHONHASHSEED": "0"}
_NO_UPLOADS = {
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PRIME_INFERENCE_URL": "disabled://set-a-judge-in-the-recipe",
}


@asynccontextmanager
async def environment_server(recipe: Recipe) -> AsyncIterator[UserForkServer]:
    """Loads the environment, or raises InputError."""
    settings, variables = recipe.environment, user_environment(recipe) | _SAME_HASHES
    assert settings is not None and recipe.agent is not None
    images = {"images": recipe.model.images}
    async with scratch_folder() as folder:
        if settings.tau2:
            server = tau2_server(settings.tau2, variables)
        elif settings.sandboxed:
            server = UserForkServer("the environment", _in_sandbox(recipe, folder, variables))
        elif settings.openenv:
            named = {"url": settings.openenv, "options": settings.options} | images
            server = UserForkServer(
                "the environment", Program(_BRIDGES["openenv"], named, variables)
            )
        else:
            keys = {"function", "textarena", "options", "mcp", "check"}
            named = settings.model_dump(include=keys) | {"dir": recipe.agent.dir} | images
            server = UserForkServer("the environment", Program(_HERE / "host.py", named, variables))
        async with server:
            yield server


def library_sandbox(recipe: Recipe) -> Sandbox:
    """The recipe's sandbox, with the library's Python first in its PATH."""
    mounts = [*_library(recipe).prefixes[:1], *recipe.sandbox.mounts, *_library(recipe).prefixes]
    return Sandbox(recipe.sandbox.model_copy(update={"mounts": mounts}))


def _library(recipe: Recipe) -> LibraryPython:
    settings = recipe.environment
    assert settings is not None and settings.sandboxed
    return find_library(settings.sandboxed, settings.python, getattr(settings, settings.sandboxed))


def _in_sandbox(recipe: Recipe, folder: Path, variables: dict[str, str]) -> Program:
    """The library's bridge. Nothing tells which of its environments evaluate a reply."""
    settings, found, sandbox = recipe.environment, _library(recipe), library_sandbox(recipe)
    assert settings is not None and settings.sandboxed
    sandbox.require()
    bridge = _BRIDGES[settings.sandboxed]
    mounts = {each: os.path.realpath(each) for each in (*found.sources, str(CHILD), str(bridge))}
    own = _SAME_HASHES if sandbox.isolates else variables
    own = sandbox.environment(folder) | own | _NO_UPLOADS
    named = found._asdict() | {"options": settings.options, "images": recipe.model.images}
    return Program(bridge, named, own, found.python, sandbox.command([], folder, mounts))
