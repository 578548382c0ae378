"""Finding a run's forks, which hold copies of its rollouts."""

from contextlib import suppress
from pathlib import Path

from rollstream.log.run_log import RunLog
from rollstream.log.topics import FLOW, Topic
from rollstream.schemas.errors import InputError
from rollstream.schemas.records import Start
from rollstream.schemas.rollouts import Trajectory
from rollstream.store.run_folder import RunFolder


def link_fork(parent: RunFolder, fork: RunFolder) -> None:
    """Leaves a link in the parent's folder, if that is here and can be written to."""
    if not parent.exists:
        return
    with suppress(OSError):
        parent.forks.mkdir(exist_ok=True)
        (parent.forks / f"{fork.path.name}-{len([*parent.forks.iterdir()])}").symlink_to(fork.path)
        fork.save_parent(parent)


def possible_forks(folder: RunFolder) -> list[RunFolder]:
    """The runs that it links to, and those beside it that no `up` began. Their logs can tell."""
    own = folder.path.resolve()
    homes = _homes(own)
    linked = [path for home in homes for path in RunFolder(home).forks.glob("*")]
    beside = [path for home in homes for path in home.parent.glob("*") if _looks_like_a_fork(path)]
    paths = {path.resolve() for path in (*linked, *beside)} - {own}
    return [RunFolder(path) for path in sorted(paths) if path.exists()]


def original_parent(fork: RunFolder, folder: RunFolder) -> RunFolder | None:
    """The run that has this fork, if `folder` is a copy of that run and so links to it too."""
    parent, own = fork.parent(), folder.path.resolve()
    if parent is None or not parent.exists or fork.path.parent == _homes(own)[-1].parent:
        return None
    is_linked = fork.path in {link.resolve() for link in parent.forks.glob("*")}
    return parent if is_linked and not own.is_relative_to(parent.path.resolve()) else None


async def descends_from(log: RunLog, parent: RunLog, conversations: set[str]) -> bool:
    """Whether `log` is a fork of `parent`, or a fork that holds these conversations of it."""
    starts = await log.records(Topic.CONTROL, Start)
    if not (starts and (origin := starts[0].origin)):
        return False
    parents = await parent.records(Topic.CONTROL, Start)
    if parents and origin.run == parent.name and starts[0].time > parents[0].time:
        return True
    # No other run has their ids, so this also finds a fork of a fork that has been deleted.
    for topic in FLOW:
        async for entry in log.scan(topic):
            for each in getattr(entry.record, "trajectories", [entry.record]):
                if isinstance(each, Trajectory):
                    names = {each.rollout, each.group, each.group.rpartition("-")[0]}
                    if names & conversations:
                        return True
    return False


def _homes(run: Path) -> list[Path]:
    """Its folder, and for a run that was set aside, the one above `earlier/` that it had."""
    return [run, run.parents[1]] if run.parent.name == "earlier" else [run]


def _looks_like_a_fork(path: Path) -> bool:
    with suppress(InputError, OSError):
        folder = RunFolder(path)
        return bool(
            folder.exists and folder.recipe().gateway and not (folder.logs / "up.log").exists()
        )
    return False
