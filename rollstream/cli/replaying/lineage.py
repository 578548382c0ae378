"""Finding a run's forks, which hold copies of its rollouts."""

from contextlib import suppress
from pathlib import Path

from rollstream.cli.run_folder import RunFolder
from rollstream.log.run_log import RunLog, only
from rollstream.log.topics import Topic
from rollstream.schemas.errors import InputError
from rollstream.schemas.events import Start


def link_fork(parent: RunFolder, fork: RunFolder) -> None:
    """Leaves a link in the parent's folder, if that is here and can be written to."""
    if not parent.exists:
        return
    with suppress(OSError):
        parent.forks.mkdir(exist_ok=True)
        (parent.forks / f"{fork.path.name}-{len([*parent.forks.iterdir()])}").symlink_to(fork.path)


def possible_forks(folder: RunFolder) -> list[RunFolder]:
    """Those that it links to, and those beside it that no `up` began. Only their logs can tell."""
    own = folder.path.resolve()
    # A run that was set aside had its forks while it was in the folder above `earlier/`.
    homes = [own, own.parents[1]] if own.parent.name == "earlier" else [own]
    linked = [path for home in homes for path in RunFolder(home).forks.glob("*")]
    beside = [path for home in homes for path in home.parent.glob("*") if _looks_like_a_fork(path)]
    paths = {path.resolve() for path in (*linked, *beside)} - {own}
    return [RunFolder(path) for path in sorted(paths) if path.exists()]


async def is_fork_of(log: RunLog, parent: RunLog) -> bool:
    fork, run = await _first_start(log), await _first_start(parent)
    return bool(
        fork and run and fork.origin and fork.origin.run == parent.name and fork.time > run.time
    )


def _looks_like_a_fork(path: Path) -> bool:
    with suppress(InputError, OSError):
        folder = RunFolder(path)
        return bool(
            folder.exists and folder.recipe().gateway and not (folder.logs / "up.log").exists()
        )
    return False


async def _first_start(log: RunLog) -> Start | None:
    return next(iter(only(Start, [entry async for entry in log.scan(Topic.CONTROL)])), None)
