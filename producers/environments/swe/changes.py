"""Carries an agent's changes over to a clean checkout, but none to tests or to what runs them."""

import re
import shutil
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from rollstream.producers.sandbox.folders import entries

# Each is matched against every part of a path.
_PROTECTED = (
    *("test_*.py", "*_test.py", "*_tests.py", "tests.py", "conftest.py"),
    *("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini", "setup.cfg"),
    *("pyproject.toml", "sitecustomize*", "usercustomize*", "*.pth", "*.dist-info", "*.egg-info"),
    *(".git", "__pycache__", "*.pyc"),
)

_TEST_FOLDERS = {"test", "tests"}


def paths_of(patch: str) -> set[str]:
    return set(re.findall(r"^(?:--- a|\+\+\+ b)/([^\t\n]+)", patch, re.MULTILINE))


def carry_over(
    work: Path,
    clean: Path,
    tests: Collection[str],
    patterns: Collection[str],
    sources: Collection[str] = (),
) -> None:
    """`sources` are paths that are known to be no tests, whatever their folder is called.

    It follows no link, since the agent may have aimed one at the host.
    """

    def is_free(name: str) -> bool:
        parts = PurePosixPath(name).parts
        return not (
            name in tests
            or (_TEST_FOLDERS.intersection(parts) and name not in sources)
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
    for entry, _ in entries(root):
        if entry.is_file(follow_symlinks=False):
            yield Path(entry.path).relative_to(root).as_posix()
