"""A project folder with two runs that the first release, commit 2de773d, has made.

Later code must never make `first_release.tar.xz` again. This is how that commit made it, in
/tmp/project, with `socket.gethostname` returning "host":

- `model/` is `write_tiny_model` with one layer of width 16. The recipes and data are beside it.
- `runs/tiny`: `rollstream up tiny.yaml`, to its end at version 4.
- `runs/online`: `rollstream up online.yaml`, and `rollstream key runs/online agent`. With that
  key the users ann, bob and cy each said "say one". Ann's reply was rated 1, and Bob's 0. Ctrl-C
  stopped the run at version 1.

The archive leaves out `logs/`, `broker.log` and `admin.key`.
"""

import shutil
from pathlib import Path


def unpack_project(folder):
    shutil.unpack_archive(Path(__file__).with_suffix(".tar.xz"), folder, filter="data")
    return folder


def unpack_store(folder):
    """A store in which that commit's test `Writer` has sent the three versions of `events.json`."""
    shutil.unpack_archive(Path(__file__).with_name("first_store.tar.xz"), folder, filter="data")
    return folder
