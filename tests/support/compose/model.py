"""The compose files as the real `docker-compose config` expands them."""

import json
import os
import shutil
import subprocess

from tests.support.compose.dockerfile import ROOT
from tests.support.programs import program

GPU = ("compose.yaml", "compose/gpu.yaml")
VLLM = (*GPU, "compose/vllm.yaml")


def copy_checkout(target):
    """Without the developer's own .env."""
    for name in ("compose", "examples"):
        shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("node_modules"))
    shutil.copy(ROOT / "compose.yaml", target)
    return target


def expand(checkout, files=(), **variables):
    options = [word for file in files for word in ("-f", file)]
    result = subprocess.run(
        [program("docker-compose"), *options, "config", "--format", "json"],
        cwd=checkout,
        env={"PATH": os.environ["PATH"], "HOME": str(checkout)} | variables,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")
    # Its output is a compose file again, in which a dollar sign is doubled.
    return json.loads(result.stdout.replace("$$", "$"))
