"""Loads an agent function of ours or of AReaL's, and keeps its rollouts apart in one process.

Child processes import this, so it stays clear of pydantic and NumPy.
"""

import dis
import importlib
import importlib.util
import inspect
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from rollstream.producers.user_code.agent_variables import for_rollout, write_settings
from rollstream.producers.user_code.functions import AGENT, Loaded, Parameters, is_async
from rollstream.schemas.errors import InputError
from rollstream.schemas.user_functions import Function, check_signature, describe, import_named

Row = dict[str, Any]
FOLDER_VARIABLE = "ROLLSTREAM_AGENT_FOLDER"
"""The parent's folder for rollouts' files. It removes that, also if this process was killed."""


def load_agent(name: str) -> Loaded:
    """Imports the agent, and adapts it if it was written for AReaL."""
    sys.meta_path.insert(0, _DspyCacheOff())
    found = import_named(name, AGENT, lambda each: callable(each) or _has_run(each))
    run = _entry_point(found, name)
    if getattr(found, "is_scaffold", False) is True:
        return Loaded(run, foreign=True)  # so that it gets the prompt too
    parameters = Parameters(run)
    ours = parameters.take(3) and "http_client" not in parameters.positional[:3]
    keywords = parameters.accepted(dict.fromkeys(("base_url", "api_key", "http_client")))
    if ours or not (is_async(inspect.unwrap(run)) and parameters.take(1, keywords)):
        try:
            check_signature(run, name, AGENT)
        except InputError as error:
            raise InputError(f"{error}; nor is that AReaL's async run(data, **kwargs)") from None
        return Loaded(run)
    adapt = _by_keywords if _reads_keywords(run, parameters) else _by_environment
    return Loaded(adapt(run, parameters), foreign=True)


def _has_run(found: object) -> bool:
    return callable(getattr(found, "run", None))


def _entry_point(found: Any, name: str) -> Any:
    if not _has_run(found):
        return found
    if not inspect.isclass(found):
        return found if callable(found) and Parameters(found).take(3) else found.run
    if not Parameters(found).take(0):
        raise InputError(
            f"the agent {name} needs arguments: make one in its file, as "
            f"agent = {found.__name__}(...), and name that"
        )
    try:
        agent: Any = found()
        return agent.run
    except Exception as error:
        raise InputError(f"making the agent {name} raised {describe(error)}") from None


def _reads_keywords(run: Function, parameters: Parameters) -> bool:
    """Whether the agent takes its address from keywords. Here only its code can tell."""
    if "base_url" in parameters.named or parameters.rest is None:
        return "base_url" in parameters.named
    code = getattr(inspect.unwrap(run), "__code__", None)
    return code is None or any(
        parameters.rest in (step.argval if isinstance(step.argval, tuple) else (step.argval,))
        for step in dis.get_instructions(code)
        if "LOAD" in step.opname
    )


def _by_keywords(run: Function, parameters: Parameters) -> Function:
    """Adapts AReaL's inline mode. The environment's keys are left alone: they may be a judge's."""
    new_client = _http_clients()

    async def call(row: Row, url: str, key: str, prompt: list[Row] | None) -> object:
        # One for each call, because closing an SDK's client closes this too.
        async with new_client() as http:
            keywords = {"base_url": url, "api_key": key, "http_client": http}
            return await run(_data(row, prompt), **parameters.accepted(keywords))

    return call


def _by_environment(run: Function, parameters: Parameters) -> Function:
    """Adapts AReaL's subproc mode. The adapter is sync, so each call has a process to itself."""

    async def call(row: Row, url: str, key: str, prompt: list[Row] | None) -> object:
        lacking = {"api_key": key, "http_client": None}
        named = {name: value for name, value in lacking.items() if name in parameters.named}
        with rollout_environment(url, key):
            return await run(_data(row, prompt), **named)

    return lambda *arguments: call(*arguments)


def _data(row: Row, prompt: list[Row] | None) -> Row:
    """The row as AReaL's loaders give it, with the prompt under `messages`."""
    return ({"messages": prompt} if prompt else {}) | row


def _http_clients() -> Callable[[], Any]:
    # The SDKs that have moved to httpx2 may refuse a client of httpx.
    name = next(filter(importlib.util.find_spec, ("httpx2", "httpx")), None)
    if name is None:
        return nullcontext
    httpx = importlib.import_module(name)
    certificates = httpx.create_ssl_context()  # slow to load
    return lambda: httpx.AsyncClient(verify=certificates, timeout=None)


@contextmanager
def rollout_environment(url: str, key: str) -> Iterator[None]:
    """Gives the process a command's variables, so it must have no other rollout meanwhile."""
    with tempfile.TemporaryDirectory(
        prefix="rollstream-", dir=os.environ.get(FOLDER_VARIABLE), ignore_cleanup_errors=True
    ) as folder:
        write_settings(Path(folder), url)
        variables = for_rollout(os.environ, url, key, Path(folder))
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables)
        yield


class _DspyCacheOff:
    """An import hook that turns DSPy's caches off, if DSPy is ever imported.

    They ignore the key and the URL, so one rollout would answer the next one's calls, and no
    variable reaches the one in memory.
    """

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "dspy":
            return None
        others = (each for each in sys.meta_path if not isinstance(each, _DspyCacheOff))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_configure(module: ModuleType) -> None:
            execute(module)
            if configure := getattr(module, "configure_cache", None):
                configure(enable_disk_cache=False, enable_memory_cache=False)

        spec.loader.exec_module = execute_and_configure  # type: ignore[method-assign]
        return spec
