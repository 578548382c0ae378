"""The trainer's tests, under ZeRO and on the mesh, with the oldest torch that we allow."""

import os
import re
import subprocess

import pytest
from packaging.version import Version

from tests.support.oldest_torch import PYTHON, ROOT, oldest_torch


@pytest.fixture(scope="module")
def python():
    if not PYTHON.exists():
        pytest.skip(
            f"needs torch {oldest_torch()} in {PYTHON.parents[1]}: `make test-slow` does it"
        )
    code = "from importlib.metadata import version; print(version('torch'))"
    found = Version(subprocess.check_output([PYTHON, "-c", code], text=True))
    assert Version(found.base_version) == oldest_torch(), "run `make test-slow` again"
    return PYTHON


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", ["gradients", "learner", "parallel"])
def test_the_trainer_works(python, name, tmp_path):
    command = [python, "-m", "pytest", "-q", "--tb=short", f"--basetemp={tmp_path}"]
    command += ["-m", "not slow and not gpu", f"tests/trainer/test_{name}.py"]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-10_000:] + result.stderr
    assert re.search(r"\d+ passed", result.stdout)
