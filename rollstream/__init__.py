"""Asynchronous reinforcement learning for LLM agents, as a dataflow on Kafka.

run = rollstream.train("recipe.yaml")
run.export("tuned")
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from rollstream.api.recipes import (
        check,
        evaluate,
        import_areal,
        init,
        schema,
        synth,
        try_recipe,
    )
    from rollstream.api.run import Run, compare, open_run
    from rollstream.api.training import (
        StartedRun,
        install_sglang,
        install_vllm,
        run_role,
        start,
        train,
    )
    from rollstream.events import Event
    from rollstream.schemas.errors import InputError, RollstreamError

__all__ = [
    "Event",
    "InputError",
    "RollstreamError",
    "Run",
    "StartedRun",
    "check",
    "compare",
    "evaluate",
    "import_areal",
    "init",
    "install_sglang",
    "install_vllm",
    "open_run",
    "run_role",
    "schema",
    "start",
    "synth",
    "train",
    "try_recipe",
]

# Every process of a run imports this package, so each name is imported at its first use.
_MODULES = ("events", "schemas.errors", "api.run", "api.training", "api.recipes")


def __getattr__(name: str) -> Any:
    for module in _MODULES if name in __all__ else ():
        if found := getattr(import_module(f"rollstream.{module}"), name, None):
            return found
    raise AttributeError(f"module 'rollstream' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
