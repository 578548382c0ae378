"""Bubblewrap's command line: what sandboxed code can see."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe.environments import SandboxSettings
from rollstream.schemas.user_input import one_line

WORK = "/testbed"  # where SWE-bench's scripts expect a repository
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
_SYSTEM_SETTINGS = ("/etc/alternatives", "/etc/ld.so.cache")
_ISOLATION = ("--unshare-all", "--unshare-user", "--die-with-parent", "--cap-drop", "ALL")
_NOBODY = ("--hostname", "sandbox", "--uid", "1000", "--gid", "1000")
_OPT_OUT = "or run such code with your own permissions, by sandbox.type=unsafe"


@cache
def bubblewrap() -> list[str]:
    """The start of its command line, once that has been seen to work. Raises InputError."""
    if (program := shutil.which("bwrap")) is None:
        raise InputError(
            "code that a model wrote runs only in a sandbox, and there is none: install "
            f"bubblewrap (Linux only), {_OPT_OUT}"
        )
    files = [*_system(), "--proc", "/proc", "--dev", "/dev"]
    # Older releases lack the first of these, which closes much of the kernel to the code.
    for extra in (["--disable-userns"], []):
        start = [program, *_ISOLATION, *_NOBODY, *extra, *files]
        probe = subprocess.run([*start, "/bin/sh", "-c", ":"], capture_output=True, text=True)
        if probe.returncode == 0:
            return start
    raise InputError(
        f"bubblewrap cannot make a sandbox here ({one_line(probe.stderr)}): allow user "
        f"namespaces, {_OPT_OUT}"
    )


def isolating_command(
    settings: SandboxSettings, work: Path, mounts: Mapping[str, str]
) -> list[str]:
    """The words that put a command in the sandbox. `mounts` maps inside to outside, read-only."""
    command = [*bubblewrap()]
    for place in ("/tmp", "/dev/shm"):  # these are memory
        command += ["--size", str(settings.memory_mb * 2**20 // 4), "--tmpfs", place]
    for inside, outside in {**{each: each for each in visible(settings)}, **mounts}.items():
        command += ["--ro-bind", outside, inside]
    command += ["--bind", str(work), WORK, "--chdir", WORK]
    return [*command, "--remount-ro", "/dev", "--remount-ro", "/", "--"]


def visible(settings: SandboxSettings) -> list[str]:
    """This Python with its packages, and what the recipe adds."""
    return list(dict.fromkeys([*settings.mounts, sys.prefix, sys.base_prefix]))


def _system() -> Iterator[str]:
    for path in filter(os.path.exists, _SYSTEM + _SYSTEM_SETTINGS):
        linked = os.path.islink(path) and path in _SYSTEM
        yield from ("--symlink", os.readlink(path), path) if linked else ("--ro-bind", path, path)
