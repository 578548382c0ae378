"""An environment with the oldest torch that pyproject.toml allows. Running this file makes it.

UV_TORCH_BACKEND=cpu takes a far smaller build, where PyTorch's own index can be reached.
"""

import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from benchmarks.bundle.build import FOR_TESTS

ROOT = Path(__file__).parents[2]
FOLDER = Path(os.environ.get("ROLLSTREAM_OLDEST_TORCH") or Path(sys.prefix, "oldest-torch"))
PYTHON = FOLDER / "bin/python"
# Each torch has its own demands on these.
_WITH_TORCH = re.compile(r"torch|triton|nvidia-|cuda-|setuptools|sympy")


def oldest_torch():
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (torch,) = (need for need in map(Requirement, needs) if need.name == "torch")
    (lowest,) = (each.version for each in torch.specifier if each.operator == ">=")
    return Version(lowest)


def prepare():
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run(
        [*uv, "venv", "--allow-existing", "--python", sys.executable, FOLDER], check=True
    )
    pins = (ROOT / "constraints.txt").read_text().splitlines(keepends=True)
    with tempfile.NamedTemporaryFile("w") as constraints:
        constraints.writelines(pin for pin in pins if not _WITH_TORCH.match(pin))
        constraints.flush()
        install = [*uv, "pip", "install", "--python", PYTHON, "--constraints", constraints.name]
        install += ["--requirements", ROOT / "pyproject.toml", f"torch=={oldest_torch()}"]
        subprocess.run([*install, *FOR_TESTS], check=True)


if __name__ == "__main__":
    prepare()
