"""Running the embedded broker on a folder's data."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NoReturn

from rollstream.concurrency import first_to_end
from rollstream.log.cluster import Cluster
from rollstream.log.embedded import archive_classes, prepare_broker
from rollstream.log.login import CLIENT_FILE
from rollstream.log.run_log import RunLog
from rollstream.log.topics import create_topics
from rollstream.processes.children import Child, Children
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.kafka import KafkaSettings
from rollstream.store.locks import await_lock

_START_SECONDS = 120
_STOP_SECONDS = 20


class BrokerInUse(Exception):
    pass


@dataclass(frozen=True)
class Broker:
    cluster: Cluster
    children: Children
    start: Callable[[], list[Child]]
    """With the same ports and password each time, so that clients find it again."""

    @property
    def bootstrap(self) -> str:
        return self.cluster.bootstrap

    @property
    def pid(self) -> int:
        return self.children.running[0].process.pid

    async def fail_on_exit(self) -> NoReturn:
        raise (await self.children.first_exit()).failure()


@asynccontextmanager
async def embedded_broker(
    folder: Path,
    say: Callable[[str], None],
    give_up: Callable[[], bool] = lambda: False,
    *,
    run_folder: Path | None = None,
    fsync: bool = True,
    host: str | None = None,
) -> AsyncIterator[Broker]:
    """Waits while another command has the folder, and raises BrokerInUse once `give_up` holds.

    The login goes to `client.properties` in `run_folder`, or else beside the data.
    """
    run_folder = run_folder or folder
    for each in (run_folder, folder):
        each.mkdir(0o700, parents=True, exist_ok=True)
    say_once = cache(say)

    def on_busy() -> None:
        if give_up():
            raise BrokerInUse
        say_once(f"waiting for another rollstream command that has the broker of {folder} open")

    # Two brokers on one folder would damage it.
    async with await_lock(folder / "lock", on_busy), AsyncExitStack() as stack:
        children = await stack.enter_async_context(Children.open(_STOP_SECONDS))
        launch = await asyncio.to_thread(
            prepare_broker, folder, say, run_folder / CLIENT_FILE, fsync=fsync, host=host
        )

        def start() -> list[Child]:
            return [children.start("broker", launch.command, log=folder / "broker.log", cwd=folder)]

        start()
        broker = Broker(Cluster.of(KafkaSettings(), launch.bootstrap, run_folder), children, start)
        await first_to_end(broker.fail_on_exit(), _answers(broker.cluster))
        yield broker
        await stack.aclose()
        await asyncio.to_thread(archive_classes, folder, say)


@asynccontextmanager
async def writable_log(
    recipe: Recipe, folder: Path, say: Callable[[str], None]
) -> AsyncIterator[tuple[RunLog, Broker | None]]:
    """The run's topics, created on the recipe's cluster or else on a broker in `folder`."""
    async with AsyncExitStack() as stack:
        broker, bootstrap = None, recipe.kafka.bootstrap
        if bootstrap is None:
            own = embedded_broker(
                folder,
                say,
                run_folder=recipe.run.folder,
                fsync=recipe.kafka.fsync is not False,
                host=recipe.kafka.host,
            )
            broker = await stack.enter_async_context(own)
            bootstrap = broker.bootstrap
        cluster = Cluster.of(recipe.kafka, bootstrap, recipe.run.folder)
        await create_topics(cluster, recipe, say)
        yield await stack.enter_async_context(RunLog.open(recipe.run.name, cluster)), broker


async def _answers(cluster: Cluster) -> None:
    async with replace(cluster, timeout=_START_SECONDS).admin():
        pass
