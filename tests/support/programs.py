"""Programs that tests need and Python's installer does not bring."""

import os
import shutil
import sys
from pathlib import Path

import pytest


def program(name, source="`make tools` installs it, where there is micromamba"):
    folders = [Path(sys.prefix, "tools/bin"), os.environ["PATH"], "/usr/sbin"]
    if not (found := shutil.which(name, path=os.pathsep.join(map(str, folders)))):
        pytest.skip(f"needs {name}: {source}")
    return found
