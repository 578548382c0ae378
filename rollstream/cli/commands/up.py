"""`rollstream up`: runs the broker and every role on this machine."""

import shlex
from pathlib import Path

from rollstream.config.loading import load_recipe
from rollstream.processes.exposure import close_output
from rollstream.runtime.up import Interrupted, up
from rollstream.terminal import say, show_event


def command(path: Path, overrides: list[str], fresh: bool) -> None:
    close_output()  # it gets the dashboard's token, and some of the model's replies
    loaded = load_recipe(path, overrides)
    try:
        recipe, has_versions = up(loaded, show_event, fresh=fresh, fresh_hint="add --fresh")
    except Interrupted:
        say(f"stopped: the same command{' without --fresh' if fresh else ''} goes on from here")
        raise
    if has_versions:
        best = " --version best" if recipe.data.has_eval and not recipe.promotes else ""
        run = shlex.quote(str(recipe.run.folder))
        say(f"see its curves and rollouts with: rollstream dashboard {run}")
        say(f"save the model with: rollstream export {run} FOLDER{best}")
