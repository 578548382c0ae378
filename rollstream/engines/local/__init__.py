"""The in-process engine: torch and transformers, on a CPU or a GPU."""

from rollstream.engines.local.engine import LocalEngine

__all__ = ["LocalEngine"]
