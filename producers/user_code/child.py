"""The program that a function runs in: JSON lines on a channel that print() cannot reach.

It first answers `{"async", "foreign"}` or `{"error"}`, and then each `{"id", "arguments"}`
with `{"id", "outcome", "seconds"}`. `{"cancel": id}` cancels an async call.
"""

import asyncio
import ctypes
import inspect
import json
import os
import queue
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from rollstream.producers.agents.function import load_agent, turn_dspy_cache_off
from rollstream.producers.rewards.styles import load_reward
from rollstream.producers.user_code.functions import (
    AGENT,
    REWARD,
    Loaded,
    Outcome,
    is_async,
    raised,
    returned,
)
from rollstream.schemas.errors import InputError
from rollstream.schemas.user_functions import Contract, Function, load_function

_PR_SET_PDEATHSIG = 1

Message = dict[str, Any]


class _Channel:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._descriptor = descriptor
        self._requests: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def receive(self) -> Message | None:
        """The next request, or None once the parent has hung up."""
        return self._requests.get()

    def send(self, message: Message) -> None:
        data = json.dumps(message).encode() + b"\n"
        try:
            while data:
                data = data[os.write(self._descriptor, data) :]
        except ConnectionError:
            os._exit(0)

    def answer(self, request: Message, outcome: Outcome, started: float) -> None:
        self.send({"id": request["id"], "outcome": outcome, "seconds": time.monotonic() - started})

    def _listen(self) -> None:
        # The function's own alarms must interrupt the main thread.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with open(self._descriptor, "rb", closefd=False) as lines, suppress(OSError, ValueError):
            for line in lines:
                self._requests.put(json.loads(line))
        self._requests.put(None)
        time.sleep(1)  # an idle main thread exits in this time, and flushes the user's files
        os._exit(0)


def main(descriptor: int, name: str, timeout: float, contract: Contract) -> None:
    # Ctrl-C reaches the whole process group, and the parent decides when to stop.
    signal.signal(signal.SIGINT, lambda *_: None)
    if sys.platform == "linux":
        # The listening thread cannot run while the function is stuck in C code.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    channel = _Channel(descriptor)
    try:
        function, foreign = _load(name, contract)
    except InputError as error:
        channel.send({"error": str(error)})
        return
    channel.send({"async": is_async(function), "foreign": foreign})
    if is_async(function):
        asyncio.run(_serve_together(channel, function, timeout))
    else:
        _serve_in_turn(channel, function)


def _load(name: str, contract: Contract) -> Loaded:
    if contract.key == AGENT.key:
        turn_dspy_cache_off()
    adapting = {REWARD.key: load_reward, AGENT.key: load_agent}.get(contract.key)
    return adapting(name) if adapting else Loaded(load_function(name, contract))


def _serve_in_turn(channel: _Channel, function: Function) -> None:
    loop = asyncio.new_event_loop()
    while request := channel.receive():
        started = time.monotonic()
        try:
            result = function(*request["arguments"])
            # A plain decorator can hide that a function is async.
            outcome = returned(
                loop.run_until_complete(result) if inspect.isawaitable(result) else result
            )
        except BaseException as error:
            outcome = raised(error)
        channel.answer(request, outcome, started)


async def _serve_together(channel: _Channel, function: Function, timeout: float) -> None:
    running: dict[int, asyncio.Task[None]] = {}

    async def serve(request: Message) -> None:
        started = time.monotonic()
        limit = asyncio.timeout(timeout)
        try:
            async with limit:
                outcome = returned(await function(*request["arguments"]))
        except BaseException as error:
            outcome = raised(error)
        del running[request["id"]]
        channel.answer(request, {"timed_out": True} if limit.expired() else outcome, started)

    loop = asyncio.get_running_loop()
    intake = ThreadPoolExecutor(1)  # the function may keep the default executor busy
    async with asyncio.TaskGroup() as calls:
        while request := await loop.run_in_executor(intake, channel.receive):
            if "cancel" not in request:
                running[request["id"]] = calls.create_task(serve(request))
            elif call := running.get(request["cancel"]):
                call.cancel()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], float(sys.argv[3]), Contract(*json.loads(sys.argv[4])))
