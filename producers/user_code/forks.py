"""A fresh process for each use of the user's code, forked from one that has imported it.

Nothing that a fork changes outlasts it, and one that hangs or dies takes no other with it.
"""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Self

import psutil

from rollstream.producers.user_code.process import LOAD_TIMEOUT
from rollstream.schemas.errors import InputError, RollstreamError

MAX_MESSAGE_BYTES = 128_000_000
_SERVER = Path(__file__).with_name("fork_server.py")
_START_SECONDS = 60
_STDERR = 2

Answerer = Callable[[Any], Awaitable[object]]


class ChildFailed(RollstreamError):
    """Worded to follow the name of what ran in the fork."""


class Fork:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.busy = False
        """It has not answered its last call, and so can take no other."""

    async def call(
        self, method: str, *arguments: object, timeout: float, answer: Answerer | None = None
    ) -> Any:
        """The time that `answer` takes over the fork's questions does not count."""
        self.busy = True
        self.send({"method": method, "arguments": arguments})
        while "ask" in (message := await self.receive(timeout)):
            assert answer is not None
            self.send(await answer(message["ask"]))
        self.busy = False
        if "error" in message:
            raise ChildFailed(message["error"])
        return message["result"]

    def send(self, message: object) -> None:
        self._writer.write(json.dumps(message).encode() + b"\n")

    async def receive(self, timeout: float) -> dict[str, Any]:
        try:
            async with asyncio.timeout(timeout):
                line = await self._reader.readline()
        except TimeoutError:
            raise ChildFailed(f"gave no answer within {timeout:g} s") from None
        except ValueError:
            raise ChildFailed(f"gave over {MAX_MESSAGE_BYTES // 10**6} MB") from None
        except ConnectionError:
            line = b""
        if not line.endswith(b"\n"):
            raise ChildFailed("ended its process")
        return dict(json.loads(line))


class ForkServer:
    def __init__(
        self,
        name: str,
        host: Path,
        settings: object,
        env: Mapping[str, str],
        python: str = sys.executable,
    ) -> None:
        """`host` is the file whose `load` gets the settings. `name` is for messages."""
        self.name = name
        self._command = [python, "-P", "-u", str(_SERVER)]
        self._host, self._settings, self._env = host, settings, env
        self._server: subprocess.Popen[bytes] | None = None
        self._starting = asyncio.Lock()

    async def __aenter__(self) -> Self:
        """Raises InputError if the code cannot be loaded."""
        await self._start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._stop()

    @asynccontextmanager
    async def fork(self) -> AsyncIterator[Fork]:
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=ours, limit=MAX_MESSAGE_BYTES)
        fork, process = Fork(reader, writer), None
        try:
            with theirs:
                await self._hand_over(theirs)
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process((await fork.receive(_START_SECONDS))["result"])
            yield fork
        finally:
            if process and fork.busy:
                _kill_tree(process)
            writer.transport.abort()  # at which an idle fork ends itself

    async def _hand_over(self, channel: socket.socket) -> None:
        async with self._starting:
            try:
                if self._server is None or self._server.poll() is not None:
                    await self._start()
                while True:
                    with suppress(BlockingIOError):
                        socket.send_fds(self._control, [b"."], [channel.fileno()])
                        return
                    await asyncio.sleep(0.01)
            except (InputError, OSError) as error:
                raise ChildFailed(f"could not be started again: {error}") from None

    async def _start(self) -> None:
        self._stop()
        self._control, theirs = socket.socketpair()
        try:
            with theirs:
                self._server = subprocess.Popen(
                    [*self._command, str(theirs.fileno()), str(self._host)],
                    stdin=subprocess.DEVNULL,
                    stdout=_STDERR,
                    env=self._env,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is for the parent to act on
                )
        except OSError as error:
            self._control.close()
            raise InputError(f"cannot start {self._command[0]}: {error.strerror}") from None
        reader, writer = await asyncio.open_connection(sock=self._control.dup())
        try:
            greeter = Fork(reader, writer)
            greeter.send(self._settings)
            if error_text := (await greeter.receive(LOAD_TIMEOUT)).get("error"):
                raise ChildFailed(error_text)
        except BaseException as error:
            self._stop()
            if isinstance(error, ChildFailed):
                raise InputError(f"loading {self.name}: {error}") from None
            raise
        finally:
            writer.transport.abort()

    def _stop(self) -> None:
        if self._server is not None:
            self._control.close()
            self._server.kill()
            self._server.wait()
            self._server = None


def _kill_tree(process: psutil.Process) -> None:
    """Also what has left its group, as an MCP server has."""
    with suppress(psutil.Error, ProcessLookupError):
        for child in process.children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
        os.killpg(process.pid, signal.SIGKILL)
