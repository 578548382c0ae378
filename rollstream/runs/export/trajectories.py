"""`rollstream export --trajectories`: every finished rollout, as a file that `datasets` loads."""

import logging
import os
import tempfile
from collections import Counter
from pathlib import Path

from rollstream.log.topics import Topic
from rollstream.processes.interrupts import run_until_interrupted
from rollstream.runs.attach import attach
from rollstream.runs.export.outcomes import Fates
from rollstream.runs.export.trajectory_table import FORMATS, Write, row_of
from rollstream.runs.finished_rollouts import finished_rollouts
from rollstream.schemas.errors import InputError
from rollstream.terminal import note, say
from rollstream.text.decoding import Decoder
from rollstream.text.model_files import fetch_model, read_facts


def export_trajectories(run: str, bootstrap: str | None, target: Path) -> None:
    if (open_file := FORMATS.get(target.suffix.lower())) is None:
        raise InputError(f"{target} must end in {' or '.join(FORMATS)}, which picks the format")
    if os.path.lexists(target):
        raise InputError(f"{target} exists already: name a new file")
    logging.disable()
    folder = target.absolute().parent
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".export-") as scratch:
        draft = Path(scratch, target.name)
        with open_file(draft) as write:
            outcomes = run_until_interrupted(_copy(run, bootstrap, write))
        draft.rename(target)
    counts = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common())
    say(f"wrote {outcomes.total():,} rollouts to {target}: {counts}")


async def _copy(run: str, bootstrap: str | None, write: Write) -> Counter[str]:
    outcomes = Counter[str]()
    async with attach(run, bootstrap) as attached:
        log, model = attached.log, fetch_model(attached.recipe.model.path, weights=False)
        decoder = Decoder(model)
        if any((await log.starts(Topic.TRAJECTORIES)).values()):
            note("forget, gateway.max_age or kafka.keep_gb has deleted the oldest rollouts")
        with Fates.open() as fates:
            async for trajectory in finished_rollouts(log, read_facts(model)):
                if trajectory.unscored:
                    continue
                if not outcomes:
                    # Only now is the scan's end fixed, so no rollout is newer than these tickets.
                    await fates.read(log)
                fate = fates.of(trajectory.group)
                write(row_of(trajectory, fate, decoder))
                outcomes[fate.outcome] += 1
    if not outcomes:
        raise InputError(f"the log of {log.name!r} has no finished rollout with a reward")
    return outcomes
