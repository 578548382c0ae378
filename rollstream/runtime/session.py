"""A run's roles from their start to their end, under the supervisor."""

import asyncio
import time
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import NoReturn

from rollstream.concurrency import first_to_end, repeat_forever
from rollstream.events import Notify
from rollstream.log.broker import Broker
from rollstream.log.control import begin_run, read_control, wait_for_stop
from rollstream.log.health import HEARTBEAT_SECONDS, read_health
from rollstream.log.run_log import RunLog
from rollstream.processes.children import Children
from rollstream.processes.interrupts import allow_another_interrupt
from rollstream.roles import may_idle, process_counts
from rollstream.runs.progress import LogFeed, Reporter
from rollstream.runs.status import diagnose
from rollstream.runtime.launcher import Launcher
from rollstream.runtime.resume import repair
from rollstream.runtime.seen_ends import TailLost, note_ends
from rollstream.runtime.shutdown import wait_for_save
from rollstream.runtime.sinks_process import sinks_beside
from rollstream.runtime.state_writer import StateWriter
from rollstream.runtime.supervisor import Supervisor, Unit
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Metric, Stop
from rollstream.store.disk import require_room
from rollstream.store.run_folder import RunFolder

_ROLE_STOP_SECONDS = 10
_DISK_CHECK_SECONDS = 0.5
_STALL_SECONDS = 300
_QUEUE_SECONDS = 60
_LAST_WRITES_SECONDS = 8


async def run_roles(
    recipe: Recipe, log: RunLog, broker: Broker | None, progress: Reporter, launcher: Launcher
) -> Stop:
    """Runs the roles until the run stops. Starts all again if the broker loses its last writes."""
    folder, state = RunFolder(recipe.run.folder), StateWriter(recipe)
    async with sinks_beside(recipe, folder, progress.notice), AsyncExitStack() as stack:
        while True:
            try:
                async with LogFeed.open(log) as feed, Children.open(_ROLE_STOP_SECONDS) as children:
                    session = _Session(recipe, log, broker, progress, launcher, children, state)
                    return await session.run(feed)
            except TailLost as error:
                progress.notice(f"{error}: starting every role again")
                # The old producer's sequence numbers are ahead of the log too.
                log = await stack.enter_async_context(RunLog.open(log.name, log.cluster))
                await repair(log, recipe, folder, progress.notice)
                if finished := await begin_run(log, recipe):
                    return finished


class _Session:
    """One start of all roles: keeps them alive, and watches the disk and the heartbeats."""

    def __init__(
        self,
        recipe: Recipe,
        log: RunLog,
        broker: Broker | None,
        progress: Reporter,
        launcher: Launcher,
        children: Children,
        state: StateWriter,
    ) -> None:
        self._recipe, self._log, self._progress, self._launcher = recipe, log, progress, launcher
        self._folder, self._broker, self._state = RunFolder(recipe.run.folder), broker, state
        self._last_step = time.monotonic()
        self._gateway_url: str | None = None
        self._can_serve = recipe.online
        """Whether the gateway would outlast a failure, even if it is still starting."""
        self._queued: set[Unit] = set()
        self._patience = 12 if recipe.online else 1  # ratings are rare
        self._roles = [
            Unit(
                role,
                children,
                partial(launcher.start, role, index, children, self._folder, log.cluster.bootstrap),
                may_idle=may_idle(role, recipe),
            )
            for role, count in process_counts(recipe).items()
            for index in ([None] if role == "trainer" else range(count))
        ]
        units = list(self._roles)
        if broker:
            running = list(broker.children.running)
            units.insert(0, Unit("broker", broker.children, broker.start, running, reports=False))
        self._supervisor = Supervisor(
            units, recipe.run, progress.notice, self._publish, state.exited
        )

    async def run(self, feed: LogFeed) -> Stop:
        feed.report_to(self._progress)
        feed.listeners.append(self._hear)
        try:
            stop = await self._until_stop(feed)
        except TailLost:
            self._kill_trainer()
            raise
        except BaseException:
            await self._shut_down(feed, quiet_seconds=2)
            raise
        # A trainer that is done has saved already.
        await self._shut_down(feed, _ROLE_STOP_SECONDS if stop.outcome == "done" else 2)
        return stop

    async def _until_stop(self, feed: LogFeed) -> Stop:
        try:
            stop = await first_to_end(self._supervise(), wait_for_stop(self._log), feed.follow())
        except TailLost:
            raise
        except RollstreamError as error:
            await self._log_failure(error)
            if not self._can_serve or (isinstance(error, InputError) and not self._gateway_url):
                raise
            stop = Stop(outcome="failed", message=str(error))
        if stop.outcome == "failed" and self._can_serve:
            await first_to_end(self._serve_only(stop.message), repeat_forever(feed.follow))
        await feed.drain()
        return stop

    async def _log_failure(self, error: RollstreamError) -> None:
        """Stops the run on the log. Raises TailLost if that is the true cause."""
        try:
            require_room(self._folder.path)
        except RollstreamError:
            self._kill_trainer()
        try:
            async with asyncio.timeout(_LAST_WRITES_SECONDS if self._has_broker() else 0):
                await note_ends(self._log, self._folder, self._recipe)
                await self._state.fail(self._log, str(error))
        except TailLost:
            raise
        except (RollstreamError, TimeoutError):
            self._kill_trainer()  # it could not log a checkpoint either

    async def _shut_down(self, feed: LogFeed, quiet_seconds: float) -> None:
        """Stops the roles, and follows the log until the trainer has saved a checkpoint."""
        task = asyncio.current_task()

        def announce(line: str) -> None:
            with suppress(OSError):  # the terminal may be gone, and the trainer still saves
                self._progress.notice(line)
            allow_another_interrupt(task)  # only now: a wrapper may pass one signal on twice

        try:
            with suppress(RollstreamError):  # the next `up` repairs a lost tail
                stopping = self._stop_units(self._roles, announce, quiet_seconds)
                await first_to_end(
                    stopping, repeat_forever(feed.follow), self._beat_while_stopping()
                )
        finally:
            self._kill_trainer()
            for unit in self._roles:
                self._state.exited(unit.role, unit.silence)
            self._state.leave()
            with suppress(RollstreamError, OSError):  # a time-out is one too
                async with asyncio.timeout(_LAST_WRITES_SECONDS if self._has_broker() else 0):
                    await note_ends(self._log, self._folder, self._recipe)
                    await self._state.flush(self._log)
                    await feed.drain()

    async def _stop_units(self, units: list[Unit], notify: Notify, quiet_seconds: float) -> None:
        saving = [each for each in units if each.role == "trainer" and each.ready]
        ranks = [member for unit in saving if not unit.is_down for member in unit.members]
        for member in (member for unit in units for member in unit.members):
            if member in ranks:
                member.ask_to_stop()
            else:
                member.process.terminate()
        await wait_for_save(ranks, notify, quiet_seconds)

    async def _beat_while_stopping(self) -> None:
        while self._has_broker():
            await note_ends(self._log, self._folder, self._recipe)
            await self._state.beat(self._log, (), stopping=True)
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def _has_broker(self) -> bool:
        """False if the run's own has ended."""
        own = self._broker.children.running if self._broker else None
        return own is None or any(each.process.poll() is None for each in own)

    def _kill_trainer(self) -> None:
        self._kill([unit for unit in self._roles if unit.role == "trainer"])

    def _kill(self, units: list[Unit]) -> None:
        for unit in units:
            unit.owner.kill(unit.members)
            self._state.exited(unit.role, unit.silence)
            unit.members, unit.silence = [], {}

    async def _supervise(self) -> Stop:
        self._progress.emit("started", f"starting {', '.join(process_counts(self._recipe))}")
        for line in self._launcher.placement():
            self._progress.notice(line)
        return await first_to_end(self._start_and_keep_alive(), self._guard_disk(), self._beat())

    async def _start_and_keep_alive(self) -> Stop:
        forked = [unit for unit in self._roles if self._launcher.forks(unit.role)]
        for unit in self._roles:
            if unit not in forked:
                unit.start()
        await self._launcher.wait_for_fork_server()
        for unit in forked:
            unit.start()
        self._publish()
        return await first_to_end(*map(self._keep_alive, self._supervisor.units))

    async def _serve_only(self, cause: str) -> NoReturn:
        """Ends all roles but those that people's agents depend on."""
        serving = [unit for unit in self._supervisor.units if unit.serves or unit.role == "broker"]
        self._progress.notice(f"training has stopped: {cause}")
        self._progress.notice(
            "the gateway goes on serving and recording; to train again, stop and repeat this"
        )
        others = [unit for unit in self._roles if unit not in serving]
        await first_to_end(self._retire(others), *map(self._keep_serving, serving))

    async def _retire(self, units: list[Unit]) -> NoReturn:
        """Ends them, and goes on logging the crashes of the others."""

        async def flush() -> None:
            await self._state.flush(self._log)

        await self._stop_units(units, lambda _: None, 0)
        self._kill(units)
        with suppress(RollstreamError):
            self._publish()
        await repeat_forever(flush)

    async def _keep_serving(self, unit: Unit) -> NoReturn:
        if not unit.members:  # it was between two starts
            unit.start()
        while True:
            cause = await self._supervisor.wait_for_exit(unit)
            self._state.crashed(unit.role, str(cause), unit.trace)
            await self._supervisor.restart(unit, cause)

    def _hear(self, record: object) -> None:
        if isinstance(record, Metric):
            self._supervisor.hear(record)
            if (record.role, record.name) == ("gateway", "ready") and not self._gateway_url:
                self._gateway_url = record.message
                self._publish()
            if record.name == "step":
                self._last_step = time.monotonic()

    def _publish(self) -> None:
        require_room(self._folder.path)
        log, pids = self._log, self._supervisor.pids()
        self._folder.publish(log.name, log.cluster.bootstrap, pids, self._gateway_url)

    async def _keep_alive(self, unit: Unit) -> Stop:
        while True:
            cause = await self._supervisor.wait_for_exit(unit)
            # A role also exits because the run is over.
            if unit.reports and (stop := (await read_control(self._log))[1]):
                return stop
            self._state.crashed(unit.role, str(cause), unit.trace)
            try:
                await self._supervisor.restart(unit, cause)
            except RollstreamError:
                self._can_serve &= not unit.serves
                raise

    async def _guard_disk(self) -> NoReturn:
        while True:
            require_room(self._folder.path)
            await asyncio.sleep(_DISK_CHECK_SECONDS)

    def _mention_the_queue(self) -> None:
        for unit in self._roles:
            if unit.queued_seconds > _QUEUE_SECONDS and unit not in self._queued:
                self._queued.add(unit)
                scheduler, request = self._recipe.scheduler.type, self._launcher.requests[unit.role]
                self._progress.notice(f"the {unit.role} waits for {request} from {scheduler}")

    async def _beat(self) -> NoReturn:
        """Looks for hung roles after each write that returns: they could have written too."""
        while True:
            await note_ends(self._log, self._folder, self._recipe)
            await self._state.beat(self._log, self._supervisor.down_roles(), stopping=False)
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._supervisor.pass_time(HEARTBEAT_SECONDS)
            self._mention_the_queue()
            if (idle := time.monotonic() - self._last_step) > _STALL_SECONDS * self._patience:
                self._last_step = time.monotonic()
                why = diagnose(await read_health(self._log), self._recipe).text
                self._progress.notice(f"no step for another {idle / 60:.0f} minutes: {why}")
