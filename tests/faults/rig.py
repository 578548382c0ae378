"""A tiny run under `up`, with the hooks in every role, that a test can hurt."""

import asyncio
import itertools
import json
import os
import subprocess
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from aiokafka.errors import KafkaError

from rollstream.log.cluster import Cluster
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas import wire
from rollstream.schemas.events import Weights
from rollstream.schemas.rollouts import Reward
from tests.faults import hooks
from tests.faults.checker import Evidence
from tests.support.cli import COMMAND, at_each_start, write_task
from tests.support.records import trajectory

SITE = at_each_start(f"""
if sys.orig_argv[3:5] == ["rollstream", "run"]:
    sys.path.append({str(Path(__file__).parents[2])!r})
    from tests.faults.hooks import install

    install(sys.orig_argv[5])
""")
# Rollouts take a while, so that a fault finds some under way and restarts find a free core.
REWARD = """
import asyncio


async def reward(task, transcript):
    reply = transcript[-1]["content"]
    await asyncio.sleep(0.2 + sum(map(ord, reply)) % 10 / 10)
    return sum(character.isdigit() for character in reply) / 6
"""
SETTINGS = [
    "run.dir=run",
    "train.steps=1000000",
    "train.lr=1e-4",
    "train.checkpoint_every=5",
    "rollout.group_size=4",
    "staleness.run_ahead=1",
    # Generous, so that any drop is a fault's doing.
    "staleness.max_lag=1000000",
    "advantage.drop_no_signal=false",
    "rejection_sampling.upper=1e9",
]


class Rig:
    def __init__(self, folder):
        self.folder = folder
        self.up = self.log = None
        self.extras = []
        """Roles that joined through `rollstream run`, each with its process."""
        self._lines, self._read_to = [], 0

    @classmethod
    @asynccontextmanager
    async def start(cls, folder, model, *overrides):
        write_task(folder, model)
        (folder / "reward.py").write_text(REWARD)
        (folder / "site").mkdir()
        (folder / "site/sitecustomize.py").write_text(SITE)
        (folder / "journal").touch()
        rig = cls(folder)
        async with AsyncExitStack() as stack:
            rig.up = rig.spawn("up.out", "up", "tiny.yaml", *SETTINGS, *overrides)
            stack.callback(rig._end)
            await rig.until((folder / "run/run.json").exists, "the broker")
            status = json.loads((folder / "run/run.json").read_text())
            opening = RunLog.open(status["name"], Cluster(status["bootstrap"]))
            rig.log = await stack.enter_async_context(opening)
            await rig.until(lambda: rig.version, "the first step")
            yield rig

    def spawn(self, output, *arguments):
        env = {"PYTHONPATH": str(self.folder / "site"), hooks.VARIABLE: str(self.folder)}
        with (self.folder / output).open("a") as file:
            command = [*COMMAND[:1], "-P", *COMMAND[1:], *arguments]
            return subprocess.Popen(
                command, cwd=self.folder, env=os.environ | env, stdout=file, stderr=file
            )

    def join(self, role):
        self.extras.append((role, process := self.spawn(f"{role}.out", "run", role, "run")))
        return process

    def pids(self, role):
        own = json.loads((self.folder / "run/run.json").read_text())["pids"].get(role, [])
        return own + [
            each.pid for kind, each in self.extras if kind == role and each.poll() is None
        ]

    def journal(self, kind=None):
        with (self.folder / "journal").open("rb") as file:
            file.seek(self._read_to)
            whole = file.read().rpartition(b"\n")
        self._read_to += len(whole[0] + whole[1])
        self._lines += map(json.loads, whole[0].splitlines())
        return [line for line in self._lines if kind in (None, line["kind"])]

    @property
    def version(self):
        return max((line["version"] for line in self.journal("committed")), default=0)

    @property
    def output(self):
        return (self.folder / "up.out").read_text()

    def is_ready(self, pid):
        return any(line["pid"] == pid for line in self.journal("ready"))

    async def until(self, condition, what, seconds=180):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert self.up.poll() is None, f"up ended before {what}:\n{self.output[-3000:]}"
            assert time.monotonic() < deadline, f"waited in vain for {what}:\n{self.output[-3000:]}"
            await asyncio.sleep(0.1)
        return result

    async def steps(self, count):
        goal = self.version + count
        await self.until(lambda: self.version >= goal, f"version {goal}")

    async def freeze_at(self, role, point):
        """Returns the id of the process that has stopped itself there."""
        before = len(self.journal("frozen"))
        (self.folder / f"armed.{role}.{point}").touch()
        (line,) = await self.until(lambda: self.journal("frozen")[before:], f"{role} at {point}")
        await asyncio.sleep(0.05)
        return line["pid"]

    async def produce_from_outside(self):
        """Plain JSON through a client of its own, with each reward apart from its trajectory."""
        topic = self.log.full_name(Topic.TRAJECTORIES)
        async with self.log.cluster.producer() as producer:

            async def send(record):
                while True:
                    with suppress(KafkaError):
                        value = wire.to_json(record).encode()
                        return await producer.send_and_wait(topic, value, record.group.encode())
                    await asyncio.sleep(0.2)

            for number in itertools.count():
                for slot in range(2):
                    record = trajectory(f"outside-{number}", slot, reward=None)
                    await send(record)
                    hooks.journal_trajectory(self.folder, record)
                    await asyncio.sleep(0.4)
                    await send(Reward(group=record.group, rollout=record.rollout, reward=slot))

    async def evidence(self, seconds=180):
        """Gives every group that has been begun its turn. One that was lost never gets it."""
        settled = len(self.journal())
        waiting = {line["group"] for line in self.journal("trajectory")}
        deadline = time.monotonic() + seconds
        async with self.log.reader(Topic.WEIGHTS, {0: 0}) as weights:
            while waiting and time.monotonic() < deadline:
                for entry in await weights.poll(0.5):
                    if isinstance(entry.record, Weights):
                        waiting -= set(entry.record.groups)
        return await Evidence.gather(self.log, self.journal(), settled)

    def _end(self):
        for process in [*(each for _, each in self.extras), self.up]:
            process.terminate() if process is self.up else process.kill()
            try:
                process.wait(60)
            finally:
                process.kill()
