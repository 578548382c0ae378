"""Weight files, deltas and checksums, in the run's folder or in a store."""

from rollstream.store.client import require_usable

__all__ = ["require_usable"]
