"""Keeps apart the rollouts that an agent function plays in one child process.

Every child process imports this, so it stays clear of pydantic and NumPy.
"""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from rollstream.producers.agents.variables import for_rollout, write_settings

FOLDER_VARIABLE = "ROLLSTREAM_AGENT_FOLDER"
"""The parent's folder for rollouts' files. It removes that, also if this process was killed."""


def turn_dspy_cache_off() -> None:
    """Takes effect when DSPy is imported, if it ever is.

    Its caches ignore the key and the URL, so one rollout would answer the next one's calls, and no
    variable reaches the one in memory.
    """
    sys.meta_path.insert(0, _DspyHook())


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


class _DspyHook:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "dspy":
            return None
        found = (each.find_spec(name, path, target) for each in sys.meta_path if each is not self)
        spec = next(filter(None, found), None)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_configure(module: ModuleType) -> None:
            execute(module)
            if configure := getattr(module, "configure_cache", None):
                configure(enable_disk_cache=False, enable_memory_cache=False)

        spec.loader.exec_module = execute_and_configure  # type: ignore[method-assign]
        return spec
