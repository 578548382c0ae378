"""A repository's files at a commit, without the history that holds the fix."""

import os
import subprocess
import tempfile
from pathlib import Path

from rollstream.schemas.errors import InputError
from rollstream.schemas.user_input import one_line

_GIT_SECONDS = 600
_PLAIN = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
_AUTHOR = ("-c", "user.name=rollstream", "-c", "user.email=rollstream@localhost")


def find_repository(repos: str, name: str) -> Path:
    names = dict.fromkeys([name.replace("/", "__"), name, name.rpartition("/")[2]])
    for each in names:
        for folder in (Path(repos, each), Path(repos, f"{each}.git")):
            if (folder / ".git").exists() or (folder / "HEAD").is_file():
                return folder
    raise InputError(f"swe.repos has no clone of {name}: it looked for {' and '.join(names)}")


def check_out(repository: Path, commit: str, folder: Path) -> None:
    """`folder` becomes a new repository with one commit. Raises InputError, as all here do."""
    folder.mkdir()
    store = repository / ".git" if (repository / ".git").exists() else repository
    with tempfile.TemporaryDirectory() as scratch:
        # With an index of its own, so that the user's clone is only read.
        place = {"GIT_DIR": str(store), "GIT_WORK_TREE": str(folder)}
        place["GIT_INDEX_FILE"] = os.path.join(scratch, "index")
        _git(folder, "read-tree", commit, env=place)
        _git(folder, "checkout-index", "--all", env=place)
    _git(folder, "init", "--quiet", "--template=")
    _git(folder, "add", "--all", "--force")
    _git(folder, *_AUTHOR, "commit", "--quiet", "--allow-empty", "--message", "Start")


def apply_patch(folder: Path, patch: str) -> set[str]:
    """Returns the paths that it touched. Never for a folder that an agent has had."""
    if not patch.strip():
        return set()
    _git(folder, "apply", "--index", "--whitespace=nowarn", feed=patch.removesuffix("\n") + "\n")
    listed = _git(folder, "diff", "--cached", "--name-only", "--no-renames", "-z")
    return set(filter(None, listed.split("\0")))


def _git(folder: Path, *arguments: str, feed: str = "", env: dict[str, str] = {}) -> str:  # noqa: B006
    own = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    try:
        done = subprocess.run(
            ["git", *arguments],
            cwd=folder,
            env=own | _PLAIN | env,
            input=feed.encode(),
            capture_output=True,
            timeout=_GIT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"git could not be run: {one_line(error)}") from None
    if done.returncode:
        raise InputError(f"git {arguments[0]} failed: {one_line(os.fsdecode(done.stderr))}")
    return os.fsdecode(done.stdout)
