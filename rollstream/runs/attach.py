"""Opening the log of a run, whether it is up or finished.

A command that stays open lends a finished run's broker, so that it keeps no other waiting.
"""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

from rollstream.concurrency import first_to_end, run_blocking
from rollstream.events import Notify
from rollstream.log.broker import BrokerInUse, embedded_broker
from rollstream.log.cluster import Cluster
from rollstream.log.control import logged_recipe, read_control
from rollstream.log.run_log import RunLog
from rollstream.retry import wait_until
from rollstream.runs.moved_project import found_again
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.services import KafkaSettings
from rollstream.store.locks import await_lock, is_free, is_locked, try_lock
from rollstream.store.run_folder import RunFolder

T = TypeVar("T")
# The address counts only while it is locked, so a lender that is killed leaves no offer behind.
_OFFER = "offer"
_BORROWERS = "borrowers"
_LENDER = "lender"


def _ignore(line: str) -> None:
    pass


@dataclass(frozen=True)
class AttachedRun:
    """A run's open log, and its recipe."""

    log: RunLog
    recipe: Recipe
    is_over: Callable[[], bool] = lambda: False
    """Only an embedded broker ends with its run. Anyone may write to a cluster at any time."""
    is_up: Callable[[], bool] = lambda: False
    """Whether an `up` on this machine holds the run's folder."""
    notify: Notify = _ignore
    """Takes notices and warnings for the user."""


class _WentDown(Exception):
    pass


@dataclass(frozen=True)
class RunRef:
    """Names a run, by its folder or by its name at `bootstrap`, and opens it for each question."""

    run: str
    bootstrap: str | None = None
    notify: Notify = _ignore
    wait: Callable[[Coroutine[Any, Any, Any]], Any] = run_blocking
    """Runs a coroutine to its end."""

    @property
    def folder(self) -> RunFolder | None:
        return find_folder(self.run) if self.bootstrap is None else None

    def attach(self, *, stays: bool = False) -> AbstractAsyncContextManager[AttachedRun]:
        return attach(self.run, self.bootstrap, self.notify, stays=stays)

    def ask(self, question: Callable[[AttachedRun], Awaitable[T]]) -> T:
        return cast(T, self.wait(self._ask(question)))

    def read(self, question: Callable[[AttachedRun], Awaitable[T]]) -> T:
        """Like `ask`, but asks again if the run ends meanwhile and takes its broker with it."""

        async def fail_when_down(folder: RunFolder) -> NoReturn:
            await wait_until(lambda: not folder.is_up(), every=0.2)
            raise _WentDown

        if (folder := self.folder) and folder.exists and folder.is_up():
            with suppress(_WentDown):
                return cast(T, self.wait(first_to_end(self._ask(question), fail_when_down(folder))))
        return self.ask(question)

    async def _ask(self, question: Callable[[AttachedRun], Awaitable[T]]) -> T:
        async with self.attach() as attached:
            return await question(attached)


@asynccontextmanager
async def attach(
    run: str, bootstrap: str | None, notify: Notify = _ignore, *, stays: bool = False
) -> AsyncIterator[AttachedRun]:
    """Opens the log of `run`: a folder, or a name if a bootstrap address is given.

    A command that `stays` until it is interrupted lends a finished run's broker, and borrows none.
    """
    if bootstrap is not None:
        async with RunLog.open(run, _named_cluster(run, bootstrap)) as log:
            start, _, _ = await read_control(log)
            if start is None:
                raise InputError(f"the run {run!r} has not logged its recipe yet")
            recipe = logged_recipe(start)
            kafka = recipe.kafka.model_copy(update={"bootstrap": log.cluster.bootstrap})
            yield AttachedRun(log, recipe.model_copy(update={"kafka": kafka}), notify=notify)
        return

    folder = find_folder(run)
    recipe = folder.recipe()
    folder.close_to_others()
    async with AsyncExitStack() as stack:
        address, is_over = recipe.kafka.bootstrap, lambda: False
        if address is None:
            address, is_over = await _reach_embedded(folder, stack, notify, stays)
            recipe = folder.recipe()  # an `up` that was starting has saved its own by now
        cluster = Cluster.of(recipe.kafka, address, folder.path)
        if recipe.kafka.bootstrap is None:
            cluster = cluster.patient()  # `up` may be restarting it
        log = await stack.enter_async_context(RunLog.open(recipe.run.name, cluster))
        recipe = await found_again(log, recipe, notify)
        yield AttachedRun(log, recipe, is_over, folder.is_up, notify)


def find_folder(run: str) -> RunFolder:
    given, by_name = RunFolder(Path(run)), RunFolder(Path("runs", run))
    return by_name if by_name.exists and not given.exists else given


async def _reach_embedded(
    folder: RunFolder, stack: AsyncExitStack, notify: Notify, stays: bool
) -> tuple[str, Callable[[], bool]]:
    """The broker of the `up` that has the folder, or one that is lent, or else one of our own."""
    data = folder.kafka.absolute()

    def can_borrow() -> bool:
        return not stays and is_offered(data)

    while not (address := await folder.live_bootstrap()):
        with ExitStack() as loan:
            if can_borrow() and (address := loan.enter_context(borrow(data))):
                stack.enter_context(loan.pop_all())
                await stack.enter_async_context(while_lent(data))
                return address, lambda: True
        if sys.stderr.isatty():  # only a person who waits needs to know
            notify("starting the run's own Kafka broker")
        with suppress(BrokerInUse):
            own = embedded_broker(
                data, notify, lambda: folder.is_up() or can_borrow(), run_folder=folder.path
            )
            address = (await stack.enter_async_context(own)).bootstrap
            if stays:
                await stack.enter_async_context(lend(data, address, notify))
            return address, lambda: True
    return address, lambda: not folder.is_up()


def _named_cluster(run: str, bootstrap: str) -> Cluster:
    try:
        settings = KafkaSettings(bootstrap=bootstrap)
    except ValueError:
        raise InputError(f"--bootstrap takes HOST:PORT, not {bootstrap!r}") from None
    return Cluster.of(settings, str(settings.bootstrap), Path("runs", run))


@asynccontextmanager
async def lend(folder: Path, bootstrap: str, notify: Notify) -> AsyncIterator[None]:
    """Offers the broker that runs on `folder`, and ends only once its borrowers have."""
    (folder / _OFFER).write_text(bootstrap)
    async with await_lock(folder / _LENDER):
        try:
            async with await_lock(folder / _OFFER):
                yield
        finally:
            if not is_free(folder / _BORROWERS):
                run = folder.parent
                notify(f"waiting for another command that reads {run}; Ctrl-C cuts it off")
            async with await_lock(folder / _BORROWERS):
                pass


def is_offered(folder: Path) -> bool:
    return (folder / _OFFER).exists() and is_locked(folder / _OFFER)


@contextmanager
def borrow(folder: Path) -> Iterator[str | None]:
    """The broker's address, or None if the offer has just been withdrawn."""
    with try_lock(folder / _BORROWERS, shared=True) as held:
        yield (folder / _OFFER).read_text() if held and is_offered(folder) else None


@asynccontextmanager
async def while_lent(folder: Path) -> AsyncIterator[None]:
    """Cuts a borrower off once its lender is gone, since nobody would restart that broker."""

    async def watch() -> None:
        await wait_until(lambda: not is_locked(folder / _LENDER), every=0.5)
        cut.reschedule(0)

    watching = asyncio.create_task(watch())
    try:
        async with asyncio.timeout(None) as cut:
            yield
    except TimeoutError:
        if not cut.expired():
            raise
        raise RollstreamError(
            f"the dashboard that lent the broker of {folder.parent} has ended: run this again"
        ) from None
    finally:
        watching.cancel()
