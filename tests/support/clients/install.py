"""Running this file installs each client in an environment of its own, under .venv/clients."""

import os
import shutil
import subprocess
import sys

from tests.support.clients.catalog import INSTALLED, NODE_PACKAGES, PYTHON_PACKAGES

NODE = INSTALLED / "node"
PACKAGES = PYTHON_PACKAGES | NODE_PACKAGES


def is_installed(name):
    stamp = INSTALLED / name / "installed"
    return stamp.exists() and stamp.read_text().split() == PACKAGES[name]


def search_path(name, rest):
    folders = [INSTALLED / name / "bin", INSTALLED / name / "node_modules/.bin", NODE / "bin"]
    return os.pathsep.join([*map(str, folders), rest])


def _steps(name):
    folder = INSTALLED / name
    if name in PYTHON_PACKAGES:
        uv = [sys.executable, "-m", "uv", "--quiet"]
        yield [*uv, "venv", "--allow-existing", "--python", sys.executable, folder]
        yield [*uv, "pip", "install", "--python", folder / "bin/python", *PACKAGES[name]]
        return
    if not NODE.exists() and shutil.which("micromamba"):  # Vercel's SDK needs Node 22
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", NODE]
        yield [*create, "--channel", "conda-forge", "nodejs=22"]
    npm = ["npm", "install", "--silent", "--no-audit", "--no-save", "--no-package-lock"]
    yield [*npm, "--engine-strict", "--prefix", folder, *PACKAGES[name]]


def install(name):
    environment = os.environ | {"PATH": f"{NODE / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    for step in _steps(name):
        subprocess.run(step, env=environment, check=True)
    (INSTALLED / name / "installed").write_text("\n".join(PACKAGES[name]))


if __name__ == "__main__":
    for name in PACKAGES:
        try:
            if not is_installed(name):
                install(name)
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"{name} was not installed, so its tests will skip: {error}", file=sys.stderr)
