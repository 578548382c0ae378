"""`rollstream up` and `synth`, which run a recipe on this machine, and `install`.

Each imports what it needs, so that `up` can start its fork server first.
"""

import shlex
from pathlib import Path

from rollstream.processes.exposure import close_output
from rollstream.runtime.preloading import fork_server
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.terminal import note, say, show_event

_AGAIN = "the same command goes on from here"


def up(path: Path, overrides: list[str], fresh: bool) -> None:
    close_output()  # it gets the dashboard's token, and some of the model's replies
    with fork_server() as forks:
        from rollstream.config.loading import load_recipe
        from rollstream.runtime.up import Interrupted, run_to_end

        loaded = load_recipe(path, overrides)
        try:
            recipe, has_versions = run_to_end(loaded, show_event, fresh, "add --fresh", forks)
        except Interrupted:
            say(f"stopped: the same command{' without --fresh' if fresh else ''} goes on from here")
            raise
    if has_versions:
        best = " --version best" if recipe.data.has_eval and not recipe.promotes else ""
        run = shlex.quote(str(recipe.run.folder))
        say(f"see its curves and rollouts with: rollstream dashboard {run}")
        say(f"save the model with: rollstream export {run} FOLDER{best}")


def synth(path: Path, overrides: list[str]) -> None:
    from rollstream.config.loading import load_recipe
    from rollstream.planning.checks.preflight import check_synthesis
    from rollstream.processes.interrupts import run_until_interrupted
    from rollstream.processes.log_files import keep_warnings
    from rollstream.runtime.synthesis import synthesis_folder, synthesise

    recipe = load_recipe(path, overrides)
    check_synthesis(recipe, note)
    with synthesis_folder(recipe, say) as folder:
        keep_warnings(folder.logs / "synth.log")
        try:
            kept = run_until_interrupted(synthesise(recipe, folder, say))
        except KeyboardInterrupt:
            say(f"stopped: {_AGAIN}")
            raise
        except InputError:
            raise
        except RollstreamError as error:
            raise RollstreamError(f"{error}: {_AGAIN}") from None
    say(f"{kept.tasks:,} tasks for RL are in {kept.tasks_file}")
    say(f"{kept.dialogues:,} dialogues for SFT are in {kept.dialogues_file}")
    if not kept.tasks:
        say(f"nothing passed the checks: `rollstream tail {folder.path} synth` shows why")


def install(what: str, folder: Path | None) -> None:
    from rollstream.runtime.server_install import default_environment, install_server

    folder = install_server(what, folder, say)
    setting = "" if folder == default_environment(what) else f" {what}.environment={folder}"
    say(f"installed: use it with rollout.engine={what}{setting}")
