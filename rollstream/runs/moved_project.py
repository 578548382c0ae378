"""Finding a run's model and other files again, when no recipe says where they have gone."""

import os
from contextlib import suppress
from pathlib import Path

from rollstream.events import Notify
from rollstream.log.control import logged_inputs
from rollstream.log.run_log import RunLog
from rollstream.producers import fingerprints
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.paths import Move, local_paths, with_paths
from rollstream.text.adapter_folder import ADAPTER_CONFIG
from rollstream.text.model_files import fetch_model, read_template

_REWARDS = {"reward.function", "reward.group", "environment.function"}
_CHECKED = {"model.path", "model.chat_template", *_REWARDS}


async def found_again(log: RunLog, recipe: Recipe, notify: Notify) -> Recipe:
    """The recipe, with the new places of those of its files that have moved together."""
    lost = {key: path for key, path in local_paths(recipe).items() if not os.path.exists(path)}
    if not lost:
        return recipe
    run, logged = recipe.run.folder, await logged_inputs(log)
    homes = dict.fromkeys(move for path in lost.values() for move in _to_the_run(path, run))
    nearby = [move for key in lost if key in _CHECKED for move in _renamings(lost[key])]
    found = {}
    for move in (*homes, *nearby):
        targets = {key: move.of(path) for key, path in lost.items()}
        if paths := {key: path for key, path in targets.items() if _is_trusted(path, run)}:
            found[move] = paths
    for move, paths in sorted(found.items(), key=lambda each: -len(each[1])):
        moved = with_paths(recipe, paths)
        with suppress(InputError, OSError):
            now = _fingerprints(moved, paths)
            same = {name: logged[name] == now[name] for name in now.keys() & logged.keys()}
            # A folder that holds the run is its project, whose reward may have been edited since.
            needed = [
                same[name] for name in same if name in fingerprints.FIXED or move not in homes
            ]
            if all(needed) and (same or move in homes):
                notify(f"the run's files have moved from {move.old} to {move.new}")
                return moved
    return recipe


def _to_the_run(path: Path, run: Path) -> list[Move]:
    """The moves by which a folder that is gone would now hold the run."""
    gone = [folder for folder in reversed(path.parents) if not os.path.exists(folder)]
    return [Move(old, new) for old in gone for new in run.parents]


def _renamings(path: Path) -> list[Move]:
    """The moves to a sibling of its old place, but for an adapter, whose base would be fetched."""
    old = next(each for each in (*reversed(path.parents), path) if not os.path.exists(each))
    try:
        return [
            Move(old, new)
            for new in sorted(old.parent.iterdir())
            if not os.path.exists(new / ADAPTER_CONFIG)
        ]
    except OSError:
        return []


def _is_trusted(path: Path, run: Path) -> bool:
    """Whether it exists, and no other user can have put it there: a reward is code."""
    try:
        return path.stat().st_uid in (run.stat().st_uid, os.getuid(), 0)
    except OSError:
        return False


def _fingerprints(recipe: Recipe, paths: dict[str, Path]) -> dict[str, str]:
    """The fingerprints of the inputs that lie at these paths."""
    found, template = {}, recipe.model.chat_template
    if "model.path" in paths:
        own = template if template and os.path.exists(template) else None
        found = fingerprints.of_model(fetch_model(recipe.model.path, weights=False), own)
    elif template and "model.chat_template" in paths:
        found = fingerprints.of_template(read_template(template))
    if paths.keys() & _REWARDS:
        found |= fingerprints.of_rewards(recipe)
    return found
