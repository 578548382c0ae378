"""Child processes that never outlive this one."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rollstream.processes.exits import last_traceback, own_error
from rollstream.processes.fork_server import Forked, ForkServer
from rollstream.processes.log_files import LogPipe
from rollstream.retry import wait_until
from rollstream.schemas.errors import InputError, RollstreamError

_POLL_SECONDS = 0.05
_CANCEL_SECONDS = 5
_FATAL_SIGNALS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT, signal.SIGILL)


@dataclass(frozen=True)
class Child:
    role: str
    process: subprocess.Popen[bytes] | Forked
    output: LogPipe | None
    launch: str | None = None
    """Set if this process stands in for one on another host."""

    @property
    def log(self) -> Path | None:
        return self.output.path if self.output else None

    def end(self) -> None:
        """Kills its process group. A stand-in first gets a moment to cancel its remote job."""
        if self.launch and not isinstance(self.process, Forked):
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(_CANCEL_SECONDS)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def ask_to_stop(self) -> None:
        """Sends SIGTERM. A stand-in would cancel its job at that, so its input is closed."""
        if self.launch and self.process.stdin:
            self.process.stdin.close()
        else:
            self.process.terminate()

    def failure(self) -> RollstreamError:
        """Why it ended: in its own words, if it had time for any."""
        code, lines = self._code, self.last_lines()
        where = f" (see {self.log})" if self.log else ""
        if code < 0:
            name = signal.Signals(-code).name
            hint = ", perhaps for lack of memory" if name == "SIGKILL" else ""
            return RollstreamError(f"the {self.role} process was killed by {name}{hint}{where}")
        if own := own_error(lines):
            kind = InputError if code == InputError.exit_code else RollstreamError
            return kind(f"{self.role}: {own}")
        # Java's frames say nothing, and its warnings may come after the cause.
        causes = [line for line in lines if line.startswith("Caused by: ")]
        said = causes or [line for line in lines if not line.startswith("\t")]
        last_words = f": {said[-1]}" if said else ""
        return RollstreamError(f"the {self.role} process exited with {code}{last_words}{where}")

    def trace(self) -> str:
        """The traceback that it ended with, if any."""
        return last_traceback(self.last_lines()) if self._code > 0 else ""

    @property
    def _code(self) -> int:
        """Negative for a signal, which a stand-in reports as a shell would."""
        code = self.process.returncode or 0
        return 128 - code if self.launch and code - 128 in _FATAL_SIGNALS else code

    def last_lines(self) -> list[str]:
        tail = self.output.drain() if self.output else b""
        return tail.decode(errors="replace").strip().splitlines()


class Children:
    """Starts and ends children. Each leads a process group, so Ctrl-C reaches us alone."""

    def __init__(self, reaper: subprocess.Popen[bytes]) -> None:
        self._reaper = reaper
        self.running: list[Child] = []

    @classmethod
    @asynccontextmanager
    async def open(cls, grace: float) -> AsyncIterator[Self]:
        """Ends the children on leaving, after `grace` seconds in which to stop by themselves."""
        script = [sys.executable, "-I", "-S", str(Path(__file__).with_name("reaper.py"))]
        with subprocess.Popen(
            script, stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        ) as reaper:
            children = cls(reaper)
            try:
                yield children
            finally:
                await children._stop(grace)

    def start(
        self,
        role: str,
        command: Sequence[str],
        *,
        log: Path | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        feed: bytes | None = None,
        launch: str | None = None,
    ) -> Child:
        """Starts a child. After `feed`, its input stays open for as long as this process lives."""
        with ExitStack() as stack:
            if output := LogPipe(log) if log else None:
                stack.callback(os.close, output.inlet)
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL if feed is None else subprocess.PIPE,
                bufsize=0,
                stdout=output.inlet if output else None,
                stderr=output.inlet if output else None,
                env=env,
                cwd=cwd,
                start_new_session=True,
            )
        self._tell_reaper(f"{'~' if launch else '+'}{process.pid}")
        if feed is not None:  # it may not fit in the pipe
            threading.Thread(target=_feed, args=(process, feed), daemon=True).start()
        self.running.append(child := Child(role, process, output, launch))
        return child

    def fork(
        self,
        server: ForkServer,
        role: str,
        command: Sequence[str],
        log: Path,
        env: Mapping[str, str],
    ) -> Child:
        """Like `start`, which it falls back on."""
        output = LogPipe(log)
        try:
            process = server.fork(command, output.inlet, env)
        finally:
            os.close(output.inlet)
        if process is None:
            return self.start(role, command, log=log, env=env)
        self._tell_reaper(f"+{process.pid}")
        self.running.append(child := Child(role, process, output))
        return child

    async def first_exit(self, among: Sequence[Child] | None = None) -> Child:
        """Waits for a child to end. Of several, a killed one is the cause of the others."""
        watched = self.running if among is None else among
        while not (ended := [each for each in watched if each.process.poll() is not None]):
            await asyncio.sleep(_POLL_SECONDS)
        return min(ended, key=lambda child: child.process.returncode or 0)

    def kill(self, children: Sequence[Child]) -> None:
        for child in list(children):
            child.end()
            child.process.wait()
            if child.output:
                child.output.drain()
            if child.process.stdin:
                child.process.stdin.close()
            self._tell_reaper(f"-{child.process.pid}")
            self.running.remove(child)

    async def _stop(self, grace: float) -> None:
        for child in self.running:
            child.process.terminate()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(grace):
                    await wait_until(
                        lambda: all(c.process.poll() is not None for c in self.running)
                    )
        finally:
            self.kill(self.running)

    def _tell_reaper(self, line: str) -> None:
        assert self._reaper.stdin is not None
        with suppress(BrokenPipeError):
            self._reaper.stdin.write(f"{line}\n".encode())


def _feed(process: subprocess.Popen[bytes], feed: bytes) -> None:
    assert process.stdin is not None
    with suppress(OSError, ValueError):
        while feed:
            feed = feed[process.stdin.write(feed) :]
