"""Running the trainer as the process that `up` would start."""

import asyncio
import os

from rollstream.log.topics import Topic
from tests.support.cli import COMMAND
from tests.support.kafka import records


async def train(log, recipe, steps, env=None):
    """Returns the exit code, and its errors and notices."""
    recipe = recipe.model_copy(update={"train": recipe.train.model_copy(update={"steps": steps})})
    (path := recipe.run.folder.with_suffix(".json")).write_text(recipe.model_dump_json())
    before = len(await records(log, Topic.METRICS))
    trainer = await asyncio.create_subprocess_exec(
        *COMMAND,
        "run",
        "trainer",
        path,
        stderr=asyncio.subprocess.PIPE,
        env=os.environ | (env or {}),
    )
    _, errors = await trainer.communicate()
    notices = [each.message for each in (await records(log, Topic.METRICS))[before:]]
    return trainer.returncode, errors.decode() + "\n".join(notices)
