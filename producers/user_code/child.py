"""The program that the user's code runs in.

    python child.py DESCRIPTOR HOST_FILE serve|fork

It needs only the standard library, so that it also runs in a benchmark's own Python. The host
file's `load(settings, ask)` returns an object whose methods the parent calls. With `serve` this
process answers, and with `fork` it forks once for each socket that the parent hands it.

Messages are JSON lines on a socket, which print() cannot reach. The first holds the settings, and
its reply has the id 0.

    {"id", "method", "arguments"}    gets {"id", "seconds"} with "result", "error" or "ask"
    {"id", "answer"}                 answers an "ask", and gets the call's next reply
    {"cancel": id}                   cancels an async call
"""

import asyncio
import ctypes
import json
import os
import queue
import runpy
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NoReturn

_PR_SET_PDEATHSIG = 1
_MAX_ERROR = 1000

Message = dict[str, Any]


class _Channel:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self.descriptor = descriptor
        self.describe: Callable[[BaseException], str] = _describe
        self._requests: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._newest: Message = {"id": 0}

    def listen(self, on_hang_up: Callable[[], None]) -> None:
        """Reads requests in a thread. From now on, this process ends when its parent does."""

        def read() -> None:
            # The function's own alarms must interrupt the main thread.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            with suppress(OSError, ValueError), open(self.descriptor, "rb", closefd=False) as lines:
                for line in lines:
                    self._requests.put(json.loads(line))
            self._requests.put({})
            on_hang_up()

        if sys.platform == "linux":  # the thread cannot run while the user's code is stuck in C
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        threading.Thread(target=read, daemon=True).start()

    def receive(self) -> Message:
        """Waits for the next request. It is empty once the parent has hung up."""
        self._newest = self._requests.get()
        return self._newest

    def send(self, **reply: object) -> None:
        """Replies to the newest request, unless `id` names another."""
        data = json.dumps({"id": self._newest.get("id")} | reply).encode() + b"\n"
        with suppress(ConnectionError):
            while data:
                data = data[os.write(self.descriptor, data) :]

    def fail(self, error: BaseException) -> None:
        self.send(error=self.describe(error)[:_MAX_ERROR])

    def ask(self, question: object) -> Any:
        """Puts a question to the parent in the middle of a call."""
        self.send(ask=question)
        return self.receive()["answer"]


def main(channel: _Channel, host_file: str, forks: bool) -> None:
    with open(channel.descriptor, "rb", closefd=False) as lines:
        if not (settings := lines.readline()):
            return
    if not forks:
        # Ctrl-C reaches the whole process group, and the parent decides when to stop.
        signal.signal(signal.SIGINT, lambda *_: None)
        channel.listen(_exit_soon)
    try:
        module = runpy.run_path(host_file)
        channel.describe = module.get("describe_error", _describe)
        host = module["load"](json.loads(settings), channel.ask)
    except BaseException as error:
        channel.fail(error)
        return
    channel.send(result=(traits := getattr(host, "traits", {})))
    if forks:
        _serve_forks(channel, host)
    elif traits.get("async"):
        asyncio.run(_serve_together(channel, host))
    else:
        _serve_in_turn(channel, host)


def _serve_in_turn(channel: _Channel, host: object) -> None:
    while request := channel.receive():
        started = time.monotonic()
        try:
            result = getattr(host, request["method"])(*request["arguments"])
            channel.send(result=result, seconds=time.monotonic() - started)
        except BaseException as error:
            channel.fail(error)


async def _serve_together(channel: _Channel, host: object) -> None:
    """Runs calls side by side. Their methods are async, and raise nothing."""
    running: dict[int, asyncio.Task[None]] = {}

    async def serve(request: Message) -> None:
        started = time.monotonic()
        result = await getattr(host, request["method"])(*request["arguments"])
        del running[request["id"]]
        channel.send(id=request["id"], result=result, seconds=time.monotonic() - started)

    loop = asyncio.get_running_loop()
    intake = ThreadPoolExecutor(1)  # the function may keep the default executor busy
    async with asyncio.TaskGroup() as calls:
        while request := await loop.run_in_executor(intake, channel.receive):
            if "cancel" not in request:
                running[request["id"]] = calls.create_task(serve(request))
            elif call := running.get(request["cancel"]):
                call.cancel()


def _serve_forks(channel: _Channel, host: object) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that ended forks need no wait()
    control = socket.socket(fileno=channel.descriptor)
    control.setblocking(True)  # the user's code may have set a default time-out
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        if os.fork() == 0:
            _run_fork(channel, descriptors[0], host)
        os.close(descriptors[0])


def _run_fork(channel: _Channel, descriptor: int, host: object) -> NoReturn:
    try:
        os.setpgid(0, 0)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()  # or every fork would draw the same numbers
        os.dup2(descriptor, channel.descriptor, inheritable=False)
        os.close(descriptor)
        os.set_blocking(channel.descriptor, True)
        channel.listen(_kill_group)
        channel.send(result={"pid": os.getpid()})
        _serve_in_turn(channel, host)
    finally:
        _kill_group()


def _exit_soon() -> NoReturn:
    time.sleep(1)  # an idle main thread exits in this time, and flushes the user's files
    os._exit(0)


def _kill_group() -> NoReturn:
    os.killpg(os.getpid(), signal.SIGKILL)  # with whatever its tools have started
    os._exit(1)


def _describe(error: BaseException) -> str:
    return f"raised {traceback.format_exception_only(error)[-1].strip()}"


if __name__ == "__main__":
    main(_Channel(int(sys.argv[1])), sys.argv[2], sys.argv[3] == "fork")
