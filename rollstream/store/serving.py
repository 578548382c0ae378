"""Scratch folders for what a server is loading, which do not pile up after crashes."""

import fcntl
import shutil
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def serving_folder(run_folder: Path) -> Iterator[Path]:
    """Each has a lock file beside it. Only a host's own locks can be trusted on a shared disk."""
    root = run_folder / "serving" / socket.gethostname()
    root.mkdir(parents=True, exist_ok=True)
    for folder in filter(Path.is_dir, list(root.iterdir())):
        with suppress(OSError), folder.with_suffix(".lock").open("r+") as abandoned:
            fcntl.flock(abandoned, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _delete(folder)
    folder = root / uuid.uuid4().hex[:8]
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        folder.mkdir()
        try:
            yield folder
        finally:
            _delete(folder)


def _delete(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.with_suffix(".lock").unlink(missing_ok=True)
