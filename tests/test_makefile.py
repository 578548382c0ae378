"""How `make test` and `make test-slow` call pytest, and what they make of its exit codes."""

import subprocess
from pathlib import Path

import pytest

from tests.support.programs import program

PYTEST = """#!/bin/sh
echo "$*" >> {folder}/calls
case "$*" in *"and not gpu"*) exit {plain};; *) exit {gpu};; esac
"""


def make(folder, target, arguments="", plain=0, gpu=0):
    """Whether it passed, and each call's arguments."""
    scripts = {"pytest": PYTEST.format(folder=folder, plain=plain, gpu=gpu)}
    for name in ("pytest", "python", "npm"):
        (folder / name).write_text(scripts.get(name, "#!/bin/sh\n"))
        (folder / name).chmod(0o755)
    done = [
        f"--old-file={each}"
        for each in ("lint", "kafka", "tools", "clients", ".venv/dev.installed")
    ]
    command = [program("make", "it builds this project"), target, *done]
    command += [f"BIN={folder}", f"ARGS={arguments}"]
    code = subprocess.call(command, cwd=Path(__file__).parents[1], env={"PATH": str(folder)})
    return code == 0, (folder / "calls").read_text().splitlines()


@pytest.mark.parametrize(("target", "tier"), [("test", "not slow"), ("test-slow", "slow")])
def test_the_gpu_tests_get_a_process_of_their_own(tmp_path, target, tier):
    passed, (first, second) = make(tmp_path, target, "tests/log -k 'a or b'")
    assert passed and first.endswith(f"-m {tier} and not gpu tests/log -k a or b")
    assert second.endswith(f"-m gpu and {tier} tests/log -k a or b")


@pytest.mark.parametrize(
    ("plain", "gpu", "passes"),
    [(0, 5, True), (5, 0, True), (5, 5, False), (1, 0, False), (0, 1, False), (1, 5, False)],
)
def test_one_of_the_two_may_select_nothing_and_neither_may_fail(tmp_path, plain, gpu, passes):
    passed, calls = make(tmp_path, "test", plain=plain, gpu=gpu)
    assert (passed, len(calls)) == (passes, 2)


def test_markers_of_ones_own_are_run_once(tmp_path):
    passed, (call,) = make(tmp_path, "test", "-m gpu")
    assert passed and call.endswith("reorder -m gpu")
