"""Folders and key files that only their owner can open."""

import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rollstream.schemas.errors import InputError

_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def make_private(folder: Path) -> None:
    """Creates the folder with mode 700, or takes other users' rights from one that exists."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    found = folder.stat()
    if not found.st_mode & _OTHERS:
        return
    remedy = "so other users could read the run: name a new folder inside it"
    if found.st_mode & stat.S_ISVTX:  # as /tmp is, which root could close to everybody
        raise InputError(f"{folder} is a shared folder, {remedy}")
    try:
        folder.chmod(stat.S_IMODE(found.st_mode) & ~_OTHERS)
    except OSError:
        # A file system without modes refuses even the owner. Its mount decides who may read.
        if found.st_uid != os.geteuid():
            raise InputError(f"{folder} belongs to another user, {remedy}") from None


def read_key(path: Path) -> str | None:
    """None if there is no such file."""
    try:
        key = path.read_text(errors="replace").strip()
    except FileNotFoundError:
        return None
    if not key:
        raise InputError(f"{path} is empty: delete it to have a new key made")
    return key


def ensure_key(path: Path, generate: Callable[[], str]) -> str:
    """The key in this file, which is made if need be. Processes that race get the same one."""
    while (key := read_key(path)) is None:
        draft = _draft(path, generate())
        with suppress(FileExistsError):
            os.link(draft, path)
        os.unlink(draft)
        if path.is_symlink():
            raise InputError(f"{path} is a link to nothing")
    return key


def write_key(path: Path, key: str) -> None:
    """Whole or not at all, with mode 600."""
    os.replace(_draft(path, key), path)


def _draft(path: Path, key: str) -> str:
    make_private(path.parent)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}")
    with open(descriptor, "w") as file:
        file.write(key + "\n")
        file.flush()
        os.fsync(descriptor)
    return draft
