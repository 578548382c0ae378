"""`rollstream synth`: writes tasks and dialogues for an environment, round by round."""

from pathlib import Path

from rollstream.config.loading import load_recipe
from rollstream.planning.checks.preflight import check_synthesis
from rollstream.processes.interrupts import run_until_interrupted
from rollstream.processes.library_logs import keep_warnings
from rollstream.runtime.synthesis import synthesis_folder, synthesise
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.terminal import note, say

_AGAIN = "the same command goes on from here"


def command(path: Path, overrides: list[str]) -> None:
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
