"""Carries an agent's changes over to a clean checkout, but none to tests or to what runs them."""

import os
import shutil
import stat
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

# Each is matched against every part of a path.
_PROTECTED = (
    *("test", "tests", "test_*.py", "*_test.py", "*_tests.py", "tests.py", "conftest.py"),
    *("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini", "setup.cfg"),
    *("pyproject.toml", "sitecustomize*", "usercustomize*", "*.pth", "*.dist-info", "*.egg-info"),
    *(".git", "__pycache__", "*.pyc"),
)


def carry_over(work: Path, clean: Path, tests: Collection[str], patterns: Collection[str]) -> None:
    """`tests` are paths. It follows no link, since the agent may have aimed one at the host."""

    def is_free(name: str) -> bool:
        parts = PurePosixPath(name).parts
        return not (
            name in tests
            or any(fnmatchcase(part, pattern) for part in parts for pattern in _PROTECTED)
            or any(fnmatchcase(name, pattern) for pattern in patterns)
        )

    changed = set(filter(is_free, _plain_files(work)))
    for name in set(filter(is_free, _plain_files(clean))) - changed:
        (clean / name).unlink()
    for name in changed:
        target = clean / name
        places = [target, *target.parents][: len(PurePosixPath(name).parts)]
        blocked = any(each.is_symlink() for each in places) or target.is_dir()
        if not (blocked or any(each.is_file() for each in places[1:])):
            target.parent.mkdir(parents=True, exist_ok=True)
            mode = (work / name).stat().st_mode & 0o755 | 0o600
            (work / name).chmod(mode)
            shutil.copyfile(work / name, target)
            target.chmod(mode)


def _plain_files(root: Path) -> Iterator[str]:
    for parent, folders, files in os.walk(root):
        folders[:] = [name for name in folders if name != ".git"]
        for path in (Path(parent, name) for name in files):
            if stat.S_ISREG(path.lstat().st_mode):
                yield path.relative_to(root).as_posix()
