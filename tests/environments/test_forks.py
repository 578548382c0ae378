"""The child protocol as a benchmark's own host uses it."""

import asyncio
import os
import signal

import pytest

from rollstream.producers.user_code.forks import UserForkServer
from rollstream.producers.user_code.process import ChildFailed, Program

pytestmark = pytest.mark.integration

HOST = """
import os

class load:
    def __init__(self, settings, ask):
        self.said, self.ask = [settings], ask

    def converse(self, turns):
        self.said += [self.ask(turn) for turn in range(turns)]
        return self.said

    def server(self):
        return os.getppid()
"""


@pytest.fixture
async def server(tmp_path):
    (tmp_path / "host.py").write_text(HOST)
    async with UserForkServer("a host", Program(tmp_path / "host.py", "hi", os.environ)) as forks:
        yield forks


async def test_a_fork_asks_its_parent_in_mid_call_and_shares_nothing_with_another(server):
    async def converse(name):
        async def answer(turn):
            return f"{name}{turn}"

        async with server.fork() as fork:
            return await fork.call("converse", 2, timeout=60, answer=answer)

    said = await asyncio.gather(converse("a"), converse("b"))
    assert said == [["hi", "a0", "a1"], ["hi", "b0", "b1"]]


async def test_an_error_costs_one_call_and_a_dead_server_is_started_again(server):
    async with server.fork() as fork:
        with pytest.raises(ChildFailed, match="raised TypeError"):
            await fork.call("converse", "two", timeout=60)
        first = await fork.call("server", timeout=60)
    os.kill(first, signal.SIGKILL)
    os.waitid(os.P_PID, first, os.WEXITED | os.WNOWAIT)
    async with server.fork() as fork:
        assert await fork.call("server", timeout=60) != first
