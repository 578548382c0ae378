"""Opening the log of a run, whether it is up or finished."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from rollstream.cli.broker import embedded_broker
from rollstream.cli.run_folder import RunFolder
from rollstream.cli.terminal import note
from rollstream.log.cluster import Cluster
from rollstream.log.control import read_control
from rollstream.log.run_log import RunLog
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import KafkaSettings, Recipe


@dataclass(frozen=True)
class AttachedRun:
    log: RunLog
    recipe: Recipe
    folder: RunFolder | None

    def is_over(self) -> bool:
        """Only an embedded broker ends with its run. Anyone may write to a cluster at any time."""
        return bool(self.folder and not self.recipe.kafka.bootstrap and not self.folder.is_up())


@asynccontextmanager
async def attach(run: str, bootstrap: str | None) -> AsyncIterator[AttachedRun]:
    """`run` is a folder, or a name if a bootstrap address is given."""
    if bootstrap is not None:
        async with RunLog.open(run, _named_cluster(bootstrap)) as log:
            start, _, _ = await read_control(log)
            if start is None:
                raise InputError(f"the run {run!r} has not logged its recipe yet")
            yield AttachedRun(log, Recipe.model_validate(start.recipe), None)
        return

    folder = RunFolder(Path(run))
    if not folder.exists and RunFolder(Path("runs", run)).exists:
        folder = RunFolder(Path("runs", run))
    recipe = folder.recipe()
    async with AsyncExitStack() as stack:
        address = recipe.kafka.bootstrap or folder.live_bootstrap()
        if address is None:
            broker = await stack.enter_async_context(embedded_broker(folder.kafka.absolute(), note))
            address = broker.bootstrap
        cluster = Cluster(address, recipe.kafka.timeout)
        log = await stack.enter_async_context(RunLog.open(recipe.run.name, cluster))
        yield AttachedRun(log, recipe, folder)


def _named_cluster(bootstrap: str) -> Cluster:
    try:
        return Cluster(str(KafkaSettings(bootstrap=bootstrap).bootstrap))
    except ValueError:
        raise InputError(f"--bootstrap takes HOST:PORT, not {bootstrap!r}") from None
