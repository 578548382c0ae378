"""Writes that outlast a crash, and noticing a full disk before one fails."""

import errno
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from rollstream.schemas.errors import RunFailed

# Lets the broker log the stop and shut down in order.
RESERVE_BYTES = 32 * 2**20


def require_room(path: Path, size: int = 0) -> None:
    """`path` need not exist yet."""
    folder = next(each for each in (path, *path.parents) if os.path.exists(each))
    free, needed = shutil.disk_usage(folder).free, size + RESERVE_BYTES
    if free < needed:
        raise RunFailed(
            f"the disk of {folder} is full ({free / 1e6:,.0f} MB free, {needed / 1e6:,.0f} MB "
            "needed): make room, and the same command goes on from here"
        )


def flush(*paths: Path) -> None:
    """Makes files, or the entries of folders, outlast a power loss."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def flush_tree(folder: Path) -> None:
    """Flushes all that a folder holds, and the entries that lead to it."""
    flush(*folder.rglob("*"), folder)
    flush_parents(folder)


def flush_parents(path: Path) -> None:
    """Any of the folders above it may be new."""
    for parent in path.absolute().parents:
        try:
            flush(parent)
        except OSError as error:
            # Other people's folders, and file systems that cannot flush a folder.
            if error.errno not in (errno.EACCES, errno.EINVAL, errno.EROFS):
                raise


def write_whole(path: Path, lines: Iterable[str]) -> None:
    """A crash leaves the old file or the new one."""
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)
    flush(draft)
    draft.replace(path)
    flush_parents(path)
