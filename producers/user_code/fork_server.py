"""Loads a host once, and forks a process for each of the parent's sockets.

    python fork_server.py DESCRIPTOR HOST_FILE

It needs only the standard library, so that it also runs in a benchmark's own Python. The host's
`load(settings)` returns a function from `ask` to an object. A fork answers each line
`{"method", "arguments"}` with `{"result"}` or `{"error"}` from that object, and `ask` puts a
question to the parent in between.
"""

import ctypes
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

_PR_SET_PDEATHSIG = 1
_MAX_ERROR = 1000


def main(control: socket.socket, host_file: str) -> None:
    control.set_inheritable(False)
    settings = json.loads(control.makefile("rb").readline())
    describe = _describe
    try:
        host = runpy.run_path(host_file)
        describe = host.get("describe_error", describe)
        make = host["load"](settings)
    except BaseException as error:
        _send(control, {"error": describe(error)[:_MAX_ERROR]})
        return
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that ended forks need no wait()
    _send(control, {"result": None})
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as channel:
            if os.fork() == 0:
                control.close()
                _live(channel, make, describe)


def _live(
    channel: socket.socket, make: Callable[..., Any], describe: Callable[[BaseException], str]
) -> NoReturn:
    try:
        os.setpgid(0, 0)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if sys.platform == "linux":  # the watching thread cannot run while a tool is stuck in C
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()  # or every fork would draw the same numbers
        channel.set_inheritable(False)
        channel.setblocking(True)
        threading.Thread(target=_end_with, args=[channel], daemon=True).start()
        _send(channel, {"result": os.getpid()})
        _serve(channel, make, describe)
    finally:
        _end()


def _serve(
    channel: socket.socket, make: Callable[..., Any], describe: Callable[[BaseException], str]
) -> None:
    lines = channel.makefile("rb")

    def ask(question: object) -> Any:
        _send(channel, {"ask": question})
        return json.loads(lines.readline())

    host = make(ask)
    for request in map(json.loads, lines):
        try:
            _send(channel, {"result": getattr(host, request["method"])(*request["arguments"])})
        except BaseException as error:
            _send(channel, {"error": describe(error)[:_MAX_ERROR]})


def _end_with(channel: socket.socket) -> None:
    hang_up = select.poll()
    hang_up.register(channel, select.POLLHUP)
    hang_up.poll()
    _end()


def _end() -> NoReturn:
    os.killpg(os.getpid(), signal.SIGKILL)  # with whatever its tools have started
    os._exit(1)


def _send(channel: socket.socket, message: object) -> None:
    channel.sendall(json.dumps(message).encode() + b"\n")


def _describe(error: BaseException) -> str:
    return f"raised {traceback.format_exception_only(error)[-1].strip()}"


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), sys.argv[2])
