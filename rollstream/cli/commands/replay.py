"""`rollstream replay`: trains again from the log and compares checksums, or forks."""

import json
import shlex

from rollstream.runs.attach import AttachedRun, RunRef
from rollstream.runs.replay.compare import compare, starting_point
from rollstream.runs.replay.fork import fork
from rollstream.schemas.errors import InputError
from rollstream.terminal import note, say


def command(
    ref: RunRef, overrides: list[str], into: str | None, start: int | None, as_json: bool
) -> None:
    if overrides and into is None:
        raise InputError("a replay follows the logged settings: add --into NAME to fork")
    report = note if as_json else say

    async def replay(run: AttachedRun) -> dict[str, object]:
        origin = await starting_point(run, start)
        if into is None:
            return {"same": await compare(run, origin, report)}
        folder = str(await fork(run, origin, into, overrides, lambda event: report(str(event))))
        report(f"save the model with: rollstream export {shlex.quote(folder)} FOLDER")
        return {"folder": folder}

    result = ref.ask(replay)
    if as_json:
        print(json.dumps(result))
