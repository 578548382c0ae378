"""Checking and measuring on a GPU host with no network. docs/reference/gpu-bundle.md tells how.

`build` runs where there is a network. `__main__` runs on the host before anything is installed,
so it and what it imports need only the standard library.
"""

from pathlib import Path

ROOT = Path(__file__).parents[2]
PARTS_FOLDER = ROOT / "gpu-bundle"


class BundleError(Exception):
    """Its message is for the user, and says what to do."""
