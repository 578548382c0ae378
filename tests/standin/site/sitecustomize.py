"""Gives the stand-in to each process that has this folder in PYTHONPATH."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3]))
from tests import standin

del sys.path[0]
standin.install()
