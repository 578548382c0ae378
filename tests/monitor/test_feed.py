"""The reading on a real broker: live and later, after a crash, and in the terminal."""

import asyncio
import random
from contextlib import suppress

from rollstream.consumers.closed import ClosedGroups
from rollstream.consumers.grouper.grouper import Grouper
from rollstream.log.control import begin_run
from rollstream.log.topics import Topic
from rollstream.monitor.feed import BATCH_LIMIT, Monitor, read_metrics
from rollstream.monitor.groups import group_metric
from rollstream.monitor.points import Point
from rollstream.monitor.steps import report_missing_steps, report_step
from rollstream.producers.dispatcher.dispatcher import with_collapse
from rollstream.runs.progress import LogFeed, Reporter
from rollstream.schemas.records import Drop, Estimate, Evaluation, Metric, Stop
from rollstream.schemas.rollouts import Trajectory
from tests.support.monitor import Story, rollouts
from tests.support.records import FACTS, recipe, weights


def points_in(news):
    return [each for each in news if isinstance(each, Point)]


async def close(log, name, rewards):
    await log.write(Topic.METRICS, group_metric(name, rollouts(name, rewards), {}, recipe()))


async def test_a_reader_that_follows_and_one_that_comes_later_get_the_same_points(log):
    rng, live, expected = random.Random(0), [], []

    async def write():
        for version in range(1, 13):
            expected.append(count := rng.randrange(3))
            for n in range(count):
                await close(log, name := f"dropped-{version}-{n}", [0, 0])
                time = rng.choice([1, 1e10])  # another host's clock decides nothing
                await log.write(Topic.DROPS, Drop(group=name, stage="s", reason="r", time=time))
            await close(log, f"g{version}", [0, 1])
            await report_step(log, weights(version, [f"g{version}"]))

    async with Monitor.open(log) as monitor:
        writing = asyncio.create_task(write())
        while not writing.done():
            with suppress(TimeoutError):
                async with asyncio.timeout(rng.choice([0.001, 1])):
                    live += points_in(await monitor.poll(0.01))
        await writing
        live += points_in([each async for each in monitor.catch_up()])
    async with Monitor.open(log) as monitor:
        assert points_in([each async for each in monitor.catch_up()]) == live
    assert [point.values["dropped"] for point in live] == expected
    assert [point.values["reward"] for point in live] == [1 / (2 + 2 * n) for n in expected]


async def test_steps_that_were_committed_and_not_reported_are_made_up_for_once(log):
    await report_missing_steps(log)
    events = [weights(n, [f"g{n}"] * (n != 3)) for n in range(1, 5)]
    for event in events:
        await close(log, f"g{event.version}", [event.version])
        await log.write(Topic.WEIGHTS, event)
    await report_step(log, events[0])
    for _ in range(2):
        await report_missing_steps(log)
    assert sum(each.name == "step" for each in await log.records(Topic.METRICS, Metric)) == 3
    await report_step(log, events[-1])  # by the trainer that was replaced
    rows = await read_metrics(log)
    assert [(row["version"], row["reward"]) for row in rows] == [(1, 1), (2, 2), (4, 4)]


async def test_rows_have_each_versions_newest_measurement_of_the_newest_setup(log):
    for version, mean, setup in [(0, 0.1, "a"), (2, 0.2, "a"), (0, 0.3, "b"), (0, 0.4, "b")]:
        metrics = {"reward": Estimate(mean=mean, low=0, high=1)}
        await log.write(
            Topic.CONTROL, Evaluation(version=version, metrics=metrics, rows=1, setup=setup)
        )
        values = {"version": version, "reward": mean}
        await log.write(Topic.METRICS, Metric(role="evaluator", name="evaluation", values=values))
    assert await read_metrics(log) == [{"version": 0, "eval/reward": 0.4}]


async def test_a_collapse_is_told_once_with_its_reply_and_ends_a_run_as_failed(log, make_recipe):
    settings, events = make_recipe(), []
    await begin_run(log, settings)
    grouper = Grouper(settings, FACTS, lambda _: 0, ClosedGroups(0, {}))
    solved = Stop(outcome="solved", message="the task is solved")

    async def answer(tasks):
        starts = await log.ends(Topic.TRAJECTORIES)
        for task in tasks:
            for each in rollouts(f"g{task}", [float(task % 4 == 0)] * 2, [[29, 30]] * 2, task):
                await log.write(Topic.TRAJECTORIES, each, 0)
        async for entry in log.scan(Topic.TRAJECTORIES, starts):
            assert isinstance(entry.record, Trajectory)
            for output in await grouper.handle(entry):
                await log.write(*output)

    assert await with_collapse(solved, log) == solved
    async with LogFeed.open(log) as feed:
        feed.report_to(Reporter(settings, events.append))
        for tasks in (range(12), range(12, 16)):
            await answer(tasks)
            await feed.drain()
    warning, prompt, reply = events
    assert (warning.kind, warning.values["groups"]) == ("warning", 12)
    assert warning.message.startswith("warning: The model has collapsed to one reply: 20 of")
    assert (prompt.message, reply.message) == ("  prompt: <user>f<assistant>", "  reply:  no")
    stop = await with_collapse(solved, log)
    assert (stop.outcome, "collapsed to one reply" in stop.message) == ("failed", True)


async def test_a_resumed_terminal_knows_the_groups_from_before_and_repeats_no_line(log):
    events = []
    for name, rewards in {"a": [0, 1], "b": [1, 0.5]}.items():
        await close(log, name, rewards)
    await report_step(log, weights(1, ["a"]))
    async with LogFeed.open(log) as feed:
        feed.report_to(Reporter(recipe(), events.append))
        await report_step(log, weights(2, ["b"]))
        await feed.drain()
    (step,) = events
    assert (step.values["version"], step.values["reward"]) == (2, 0.75)


async def test_an_online_runs_warning_names_a_group_and_quotes_no_user(log):
    events, settings = [], recipe(gateway={})
    story = Story(settings, Reporter(settings, events.append))
    for task in range(12):
        story.group([float(task % 4 == 0)], [[29]], task=task, name=f"conv-{task}")
    await story.reporter.warn(log)
    assert [each.kind for each in events] == ["warning", "detail"]
    assert events[1].message.endswith(" conv-11`") and "rollstream explain" in events[1].message


async def test_a_long_log_is_decoded_a_batch_at_a_time_and_nothing_is_passed_over(log):
    versions = range(1, 3 * BATCH_LIMIT)
    steps = (Metric(role="trainer", name="step", values={"version": n}) for n in versions)
    await asyncio.gather(*(log.write(Topic.METRICS, each) for each in steps))
    async with Monitor.open(log) as monitor:
        first = points_in(await monitor.poll(30))
        rest = points_in([each async for each in monitor.catch_up()])
    assert 0 < len(first) <= BATCH_LIMIT
    assert sorted(each.version for each in first + rest) == list(versions)
