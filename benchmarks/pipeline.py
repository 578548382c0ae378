"""The data plane with no model: a real broker, and a process for each stage.

The masker scores with a stand-in that echoes the recorded log-probs, so its mask is computed and
its scores travel. The last stage queues samples, and makes and divides batches as the trainer does.
"""

import asyncio
import logging
import multiprocessing
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.shapes import Shape, random_batch
from rollstream.consumers.faust.stage import run_stage
from rollstream.consumers.grouper.grouper import Grouper
from rollstream.consumers.masker.masker import Masker
from rollstream.engines.follower import Follower
from rollstream.log.broker import writable_log
from rollstream.log.cluster import Cluster
from rollstream.log.run_log import RunLog, only
from rollstream.log.topics import Topic
from rollstream.schemas.base import ticket_group
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.services import KafkaSettings
from rollstream.schemas.records import Metric
from rollstream.schemas.rollouts import Group, Trajectory, sampled_logprobs
from rollstream.text.model_files import ModelFacts
from rollstream.trainer.advantages import with_advantages
from rollstream.trainer.batch import Batch, divide
from rollstream.trainer.queue import SampleQueue

FACTS = ModelFacts(vocab_size=150_000, context_length=131_072, end_tokens=frozenset())


@dataclass(frozen=True)
class Load:
    shape: Shape
    """Its `groups` are those of one step."""
    steps: int

    @property
    def groups(self) -> int:
        return self.shape.groups * self.steps

    @property
    def tokens(self) -> int:
        return self.groups * self.shape.group_size * self.shape.length


@dataclass(frozen=True)
class Costs:
    seconds: float
    cpu_seconds: dict[str, float]
    grown_bytes: dict[str, int]
    """At each stage's peak, over what it held before the first record."""


class Flow:
    """What the processes share. The floor stands in for the dispatcher."""

    def __init__(self, context: Any, load: Load, recipe: Recipe, bootstrap: str) -> None:
        self.load, self.recipe, self.bootstrap = load, recipe, bootstrap
        self.go = context.Event()
        self.floor, self.trained, self.tokens = (context.RawValue("q") for _ in range(3))


class Echo:
    rounding = 1.0

    async def score_group(self, group: Group, follower: Follower) -> tuple[Any, int]:
        return sampled_logprobs(group.trajectories) * 1.01, follower.newest


async def producer(flow: Flow, log: RunLog) -> None:
    shape = flow.load.shape
    rollouts = random_batch(shape._replace(groups=1), FACTS.vocab_size)
    await log.report("producer", "ready")
    await asyncio.to_thread(flow.go.wait)

    async def publish(group: str, slot: int) -> None:
        like = rollouts[slot]
        names = {"group": group, "rollout": f"{group}-{slot}", "slot": slot}
        fields = dict(like) | names | {"floor": flow.floor.value, "time": time.time()}
        await log.write(Topic.TRAJECTORIES, Trajectory(**fields))

    async with asyncio.TaskGroup() as sending:
        for number in range(flow.load.groups):
            while (
                number - flow.trained.value
                >= (flow.recipe.staleness.least_ahead + 1) * shape.groups
            ):
                await asyncio.sleep(0.01)
            for slot in range(shape.group_size):
                sending.create_task(publish(ticket_group(number), slot))
    await asyncio.Event().wait()


async def grouper(flow: Flow, log: RunLog) -> None:
    home = partial(log.partition_of, Topic.TRAJECTORIES)
    await run_stage(log, "grouper", partial(Grouper, flow.recipe, FACTS, home))


async def masker(flow: Flow, log: RunLog) -> None:
    async with Follower.open(log, flow.recipe) as follower:
        await run_stage(log, "masker", partial(Masker, flow.recipe, FACTS, follower, Echo()))


async def trainer(flow: Flow, log: RunLog) -> None:
    recipe, size, trained = flow.recipe, flow.load.shape.groups, set()
    queue = SampleQueue(FACTS, recipe.lag_limit, None, size)
    async with log.reader(Topic.SAMPLES, await log.starts(Topic.SAMPLES)) as reader:
        await log.report("trainer", "ready")
        while True:
            while len(queue) < size:
                for entry in await reader.poll(1):
                    assert queue.offer(entry) is None
            samples = [each.sample for each in queue.take(size)]
            queue.state(reader.restart_offsets())
            batch = with_advantages(Batch.of(samples), samples, recipe, None, None)
            divide(batch, [[slice(0, len(batch.trajectories))]], 0, budget=32_768)
            trained |= {sample.group for sample in samples}
            while ticket_group(flow.floor.value) in trained:
                trained.remove(ticket_group(flow.floor.value))
                flow.floor.value += 1
            flow.tokens.value += sum(sample.token_count for sample in samples)
            flow.trained.value += size


def _play(stage: Any, flow: Flow) -> None:
    logging.disable(logging.ERROR)  # aiokafka's, while the broker picks a group's coordinator

    async def play() -> None:
        cluster = Cluster.of(KafkaSettings(), flow.bootstrap)
        async with RunLog.open(flow.recipe.run.name, cluster) as log:
            await stage(flow, log)

    asyncio.run(play())


async def carry(load: Load) -> Costs:
    """From the first trajectory's send to the last batch."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"run": {"name": "plane", "dir": Path(scratch)}, "model": {"path": "none"}}
        recipe = Recipe(**settings, rejection_sampling={"metric": "binary_kl", "upper": 2.0})
        async with writable_log(recipe, Path(scratch), print) as (log, broker):
            flow = Flow(context, load, recipe, log.cluster.bootstrap)
            stages = [
                context.Process(target=_play, args=(stage, flow), name=stage.__name__)
                for stage in (producer, grouper, masker, trainer)
            ]
            try:
                for stage in stages:
                    stage.start()
                await _until_ready(log, stages)
                return await _watch(flow, stages, broker.pid)
            finally:
                for stage in stages:
                    with suppress(AttributeError):
                        stage.kill()


async def _until_ready(log: RunLog, stages: list[Any]) -> None:
    ready: set[str] = set()
    async with log.reader(Topic.METRICS, {0: 0}) as reader:
        while len(ready) < len(stages):
            ready |= {each.role for each in only(Metric, await reader.poll(1))}
            _require_alive(stages)
    await asyncio.sleep(2)  # for the first rebalance


async def _watch(flow: Flow, stages: list[Any], broker: int) -> Costs:
    processes = {each.name: psutil.Process(each.pid) for each in stages}
    peaks = dict(idle := {name: each.memory_info().rss for name, each in processes.items()})
    processes["broker"] = psutil.Process(broker)
    used = {name: sum(each.cpu_times()[:2]) for name, each in processes.items()}
    start = time.perf_counter()
    flow.go.set()
    while flow.trained.value < flow.load.groups:
        await asyncio.sleep(0.05)
        peaks = {name: max(peak, processes[name].memory_info().rss) for name, peak in peaks.items()}
        _require_alive(stages)
    seconds = time.perf_counter() - start
    assert flow.tokens.value == flow.load.tokens
    used = {name: sum(each.cpu_times()[:2]) - used[name] for name, each in processes.items()}
    return Costs(seconds, used, {name: peaks[name] - idle[name] for name in peaks})


def _require_alive(stages: list[Any]) -> None:
    for stage in stages:
        if not stage.is_alive():
            raise SystemExit(f"the {stage.name} has ended")
