"""The parent's handle on one child process that runs a function of the user's."""

import asyncio
import itertools
import json
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rollstream.producers.user_code.functions import Outcome
from rollstream.producers.user_code.variables import user_environment
from rollstream.schemas.errors import InputError
from rollstream.schemas.user_functions import Contract

LOAD_TIMEOUT = 300.0
MAX_ANSWER_BYTES = 16_000_000
_EXIT_TIMEOUT = 2.0
_CANCEL_TIMEOUT = 10.0
_STDERR = 2


@dataclass(frozen=True)
class UserFunction:
    name: str
    contract: Contract
    timeout: float
    workers: int
    """The most processes for calls that cannot share an event loop."""
    environment: Mapping[str, str] = field(default_factory=user_environment, repr=False)


@dataclass(frozen=True)
class CallResult:
    outcome: Outcome
    seconds: float = 0.0
    lost: bool = False
    """The process ended before it answered."""


class CallProcess:
    """Starts at once. Every call gets an answer, also when the process dies."""

    def __init__(self, function: UserFunction) -> None:
        self._name = f"the {function.contract.noun} {function.name}"
        arguments = [function.name, str(function.timeout), json.dumps(function.contract)]
        self._socket, theirs = socket.socketpair()
        with theirs:
            # -P: a file in the working folder must not shadow a module that the child needs.
            program = [sys.executable, "-P", "-u", "-m", "rollstream.producers.user_code.child"]
            self._process = subprocess.Popen(
                [*program, str(theirs.fileno()), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,
                env=function.environment,
                pass_fds=[theirs.fileno()],
            )
        self._ids = itertools.count()
        self._calls: dict[int, asyncio.Future[CallResult]] = {}
        self._greeting: asyncio.Future[dict[str, Any]] = asyncio.get_running_loop().create_future()
        self._killed = False
        self._listener = asyncio.create_task(self._listen())

    @property
    def alive(self) -> bool:
        return not self._killed and self._process.poll() is None

    @property
    def ended(self) -> bool:
        return self._listener.done()

    @property
    def open_calls(self) -> int:
        return len(self._calls)

    @property
    def foreign(self) -> bool:
        """Once it is loaded: whether the function was written for another library."""
        return bool(self._greeting.result()["foreign"])

    async def loaded(self) -> bool:
        """Waits for the function to be imported, and says whether it is async."""
        await asyncio.wait([self._greeting], timeout=LOAD_TIMEOUT)
        if not self._greeting.done():
            self.kill()
            raise InputError(f"importing {self._name} took over {LOAD_TIMEOUT:g} s")
        greeting = self._greeting.result()
        if "error" in greeting:
            self.kill()
            raise InputError(greeting["error"])
        return bool(greeting["async"])

    def call(self, arguments: list[Any]) -> asyncio.Future[CallResult]:
        answer: asyncio.Future[CallResult] = asyncio.get_running_loop().create_future()
        request = {"id": (number := next(self._ids)), "arguments": arguments}
        if self.ended:
            answer.set_result(self._lost())
        else:
            self._writer.write(json.dumps(request).encode() + b"\n")
            self._calls[number] = answer
        return answer

    def cancel(self, answer: asyncio.Future[CallResult]) -> None:
        """Cancels an async call. One that ignores that takes the process with it."""
        number = next((number for number, each in self._calls.items() if each is answer), None)
        if number is not None and self.alive:
            self._writer.write(json.dumps({"cancel": number}).encode() + b"\n")
            last_resort = answer.get_loop().call_later(_CANCEL_TIMEOUT, self.kill)
            answer.add_done_callback(lambda _: last_resort.cancel())

    def kill(self) -> None:
        self._killed = True
        self._process.kill()
        self._hang_up()

    async def close(self) -> None:
        self._hang_up()
        await asyncio.wait([self._listener])

    def _hang_up(self) -> None:
        # Unlike close(), this ends the stream even if the function forked and shares the socket.
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    async def _listen(self) -> None:
        reader, self._writer = await asyncio.open_connection(
            sock=self._socket, limit=MAX_ANSWER_BYTES
        )
        try:
            # At the end of the stream, the empty line is not JSON.
            with suppress(OSError, ValueError):
                self._greeting.set_result(json.loads(await reader.readline()))
                while message := json.loads(await reader.readline()):
                    answer = CallResult(message["outcome"], message["seconds"])
                    self._calls.pop(message["id"]).set_result(answer)
        finally:
            self._writer.transport.abort()
        await asyncio.to_thread(self._reap)
        lost = self._lost()
        if not self._greeting.done():
            problem = f"importing {self._name} {lost.outcome['error']}"
            self._greeting.set_result({"error": problem})
        while self._calls:
            self._calls.popitem()[1].set_result(lost)

    def _reap(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT)
        self._process.kill()
        self._process.wait()

    def _lost(self) -> CallResult:
        code = self._process.returncode
        how = f"exit code {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"
        return CallResult({"error": f"ended its process ({how})"}, lost=True)
