"""A real ext4 on a loop device, which can lose all that was not synced, as in a power cut."""

import fcntl
import os
import shutil
import struct
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

_SHUTDOWN, _WITHOUT_FLUSHING = 0x8004587D, 2  # EXT4_IOC_SHUTDOWN, EXT4_GOING_FLAGS_NOLOGFLUSH
# Without the habits by which ext4 saves programs that forget to sync.
_OPTIONS = "loop,data=writeback,noauto_da_alloc,noinit_itable,commit=600"
_BYTES = 4 * 2**30  # a sparse file

NEEDS = "power cuts need root, a loop device and mkfs.ext4"


def is_possible():
    return os.geteuid() == 0 and Path("/dev/loop-control").exists() and shutil.which("mkfs.ext4")


class Disk:
    def __init__(self, folder):
        self._folder, self._image = folder, folder.with_suffix(".ext4")

    @classmethod
    @contextmanager
    def at(cls, folder):
        """Afterwards it is a plain folder with the same files."""
        disk = cls(folder)
        folder.mkdir()
        with disk._image.open("wb") as image:
            image.truncate(_BYTES)
        subprocess.run(["mkfs.ext4", "-q", disk._image], check=True)
        disk._mount()
        try:
            yield disk
        finally:
            try:
                copy = shutil.copytree(folder, folder.with_suffix(".copy"))
            finally:
                disk._unmount()
                disk._image.unlink()
            copy.replace(folder)

    def cut_power(self):
        """The processes that use it must have been killed."""
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.ioctl(descriptor, _SHUTDOWN, struct.pack("I", _WITHOUT_FLUSHING))
        finally:
            os.close(descriptor)
        self._unmount()
        # A new file, since a mount namespace that began meanwhile keeps the dead one mounted.
        copy = self._image.with_suffix(".next")
        subprocess.run(["cp", "--sparse=always", self._image, copy], check=True)
        copy.replace(self._image)
        self._mount()

    def _mount(self):
        subprocess.run(["mount", "-o", _OPTIONS, self._image, self._folder], check=True)

    def _unmount(self):
        deadline = time.monotonic() + 30  # killed processes take a moment to close their files
        while (done := subprocess.run(["umount", self._folder], capture_output=True)).returncode:
            assert time.monotonic() < deadline, done.stderr
            time.sleep(0.1)
