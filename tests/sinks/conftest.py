import os

import pytest

from rollstream.log.control import begin_run
from rollstream.log.topics import Topic
from rollstream.schemas.records import Metric, Stop
from rollstream.store.run_folder import RunFolder

os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["WANDB_MODE"] = "offline"


class Run:
    """A run on the real broker, whose metrics the test writes."""

    def __init__(self, log, make_recipe):
        self.log, self._make_recipe = log, make_recipe
        self.folder = RunFolder(make_recipe().run.folder)
        self.path = self.folder.path
        self.folder.logs.mkdir(parents=True)

    def set_sinks(self, **sinks):
        self.folder.save_recipe(recipe := self._make_recipe(sinks=sinks))
        return recipe

    async def write(self, name, **values):
        await self.log.write(Topic.METRICS, Metric(role="test", name=name, values=values))

    async def stop(self):
        await self.log.write(Topic.CONTROL, Stop(outcome="done", message="done"))


@pytest.fixture
async def run(log, make_recipe, tmp_path, monkeypatch):
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "wandb-home"))
    made = Run(log, make_recipe)
    await begin_run(log, made.set_sinks())
    return made
