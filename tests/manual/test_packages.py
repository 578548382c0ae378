"""A wheel and a git URL each give a command that trains outside the checkout.

Tests have no network, so the new environment borrows the dependencies of this one.
"""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
import urllib.request
import venv

import pytest

from tests.support.pages import ROOT
from tests.support.terminal import Terminal

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def output_of(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    """The tracked files as they are now, committed in a repository of their own."""
    copy = tmp_path / "checkout"
    for name in output_of("git", "ls-files", cwd=ROOT).splitlines():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    someone = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], [*someone, "commit", "-m", "All"]):
        output_of("git", *step, cwd=copy)
    return copy


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_the_quickstart(source, checkout, hub_cache, tmp_path):
    venv.create(fresh := tmp_path / "fresh")
    own = sysconfig.get_path("purelib", vars={"base": fresh})
    # A folder that a .pth file adds has its own passed over, and so the editable install is.
    with open(f"{own}/borrowed.pth", "w") as file:
        file.write(sysconfig.get_path("purelib"))
    uv, offline = [sys.executable, "-m", "uv"], ["--no-build-isolation", "--no-index", "--no-cache"]
    offline += ["--python", fresh / "bin/python"]
    package = f"git+{checkout.as_uri()}"
    if source == "wheel":
        output_of(*uv, "build", *offline, cwd=checkout)  # by way of the source archive
        (package,) = checkout.glob("dist/*.whl")
    output_of(*uv, "pip", "install", "--no-deps", *offline, package, cwd=tmp_path)
    shutil.rmtree(checkout)

    (elsewhere := tmp_path / "elsewhere").mkdir()
    with Terminal(elsewhere, hub_cache) as terminal:
        terminal.env["PATH"] = f"{fresh / 'bin'}:{terminal.env['PATH']}"
        terminal.env.pop("PYTHONPATH", None)
        assert terminal.run("python -c 'import rollstream; print(rollstream.__file__)'").startswith(
            own
        )
        terminal.run("rollstream init mine && rollstream up mine/recipe.yaml")
        assert json.loads(terminal.run("rollstream ledger runs/mine --json"))["trained"] == 8
        url = re.search(r"http://\S+", terminal.run("rollstream dashboard runs/mine --port 0"))[0]
        page = urllib.request.urlopen(url).read().decode()
        files = re.findall(r'(?:src|href)="/?([\w/]+\.\w+)"', page)
        assert files
        for name in files:
            assert urllib.request.urlopen(f"{url.partition('?')[0]}{name}").read()
