"""Figures by task."""

from contextlib import asynccontextmanager, closing

import pytest

from rollstream.log.retention import delete_below
from rollstream.log.topics import Topic
from rollstream.runs.attach import AttachedRun
from rollstream.runs.index import GroupIndex
from rollstream.runs.task_queries import RepliesQuery, TaskQuery, find_tasks, task_and_groups
from rollstream.runs.tasks import TaskReport
from rollstream.schemas.errors import InputError
from rollstream.schemas.rollouts import Expiry, Segment
from tests.support.gateway import chat_for
from tests.support.records import recipe, trajectory
from tests.support.rollout_logs import Script, ticket

WRONG, MIXED, RIGHT = ([("no", a), ("yes", b)] for a, b in ((0, 0), (0, 1), (1, 1)))


@asynccontextmanager
async def indexed(script, **sections):
    with closing(GroupIndex(recipe(**sections), lambda group: 0)) as index:
        for topic, entry in script.entries:
            index.add(topic, entry)
        yield index


async def find(script, sections=None, **query):
    async with indexed(script, **sections or {}) as index:
        return await index.ask(find_tasks, TaskQuery(**query))


def column(found, name):
    return [task[name] for task in found["tasks"]]


async def four_kinds(script):
    for version, learnt in enumerate([WRONG, MIXED, RIGHT]):
        await script.group("hard", WRONG, version, source="a.jsonl:9")
        await script.group("learnt", learnt, version, source="a.jsonl:10")
        await script.group("easy", [*RIGHT, "KeyError"], version, source="a.jsonl:11")
        await script.group("broken", ["KeyError"] * 2, version, source="a.jsonl:2")
    return script


async def test_dropped_groups_count_and_failures_are_apart():
    found = await find(await four_kinds(Script(recipe())))
    assert found["counts"] == {"never": 1, "sometimes": 1, "always": 1, "unscored": 1}
    assert column(found, "title") == ["hard", "learnt", "easy", "broken"]
    assert column(found, "pass_rate") == [0, 0.5, 1, None]
    assert (column(found, "rollouts"), column(found, "failed")) == ([6, 6, 6, 0], [0, 0, 3, 6])
    assert column(found, "change") == [0, 1, 0, None]
    assert [each["pass_rate"] for each in found["tasks"][1]["history"]] == [0, 0.5, 1]
    assert [(p["version"], p["passed"], p["rollouts"]) for p in found["over_time"]] == [
        (version, 2 + version, 6) for version in range(3)
    ]


async def test_tasks_are_searched_sorted_and_paged():
    script = await four_kinds(Script(recipe()))
    for query, titles, total in [
        ({"status": "never"}, ["hard"], 1),
        ({"search": "EAR"}, ["learnt"], 1),
        ({"search": "jsonl:11"}, ["easy"], 1),
        ({"sort": "-pass_rate"}, ["easy", "learnt", "hard", "broken"], 4),
        ({"sort": "-change", "limit": 1}, ["learnt"], 4),
        ({"sort": "source", "offset": 1, "limit": 2}, ["hard", "learnt"], 4),
    ]:
        found = await find(script, **query)
        assert (column(found, "title"), found["total"]) == (titles, total), query


async def test_solved_is_by_the_recipes_threshold():
    script = Script(recipe())
    await script.group("a", [("x", 0.5), ("y", 0.7)])
    for solved_at, status in ((1.0, "never"), (0.7, "sometimes"), (0.5, "always")):
        assert column(await find(script, {"reward": {"solved_at": solved_at}}), "status") == [
            status
        ]


async def test_a_task_is_its_row_and_set_wherever_the_file_has_it():
    script = Script(recipe())
    await script.group("a", MIXED, row={"prompt": "a", "n": 1}, source="old:1", dataset="math")
    await script.group("a", MIXED, row={"n": 1, "prompt": "a"}, source="new:5", dataset="math")
    await script.group("a", WRONG, row={"prompt": "a", "n": 2}, source="old:1", dataset="math")
    await script.group("a", RIGHT, row={"prompt": "a", "n": 1}, source="old:1", dataset="code")
    found = await find(script)
    assert (column(found, "groups"), found["sets"]) == ([1, 2, 1], ["code", "math"])
    assert column(found, "source") == ["old:1", "new:5", "old:1"]
    script.entries.sort(key=lambda each: -each[1].span.first * (each[0] == Topic.TASKS))
    assert await find(script) == found
    assert column(await find(script, set_name="code"), "status") == ["always"]
    with pytest.raises(InputError, match="no set 'maths': its sets are code, math"):
        await find(script, set_name="maths")


async def test_an_open_group_does_not_count_and_an_expired_one_has_failed_rollouts():
    script = Script(recipe())
    script.put(Topic.TASKS, ticket(0, {"prompt": "slow"}, size=3))
    await script.send(trajectory("ticket-0", reward=1.0, size=3))
    assert (await find(script))["total"] == 0
    await script.send(Expiry(group="ticket-0"), trajectory("ticket-0", 1, reward=0.0, size=3))
    (task,) = (await find(script))["tasks"]
    assert (task["rollouts"], task["passed"], task["failed"]) == (1, 1, 2)


async def test_each_role_has_its_own_pass_rate():
    script = Script(recipe())
    script.put(Topic.TASKS, ticket(0, {"prompt": "play"}))
    moves = [Segment(tokens=[5], logprobs=[-1.0], version=0, role=role) for role in ("x", "o")]
    game = {"segments": [Segment(tokens=[2]), *moves], "role_rewards": {"x": 1.0, "o": -1.0}}
    await script.send(*(trajectory("ticket-0", n, 0.0, **game) for n in range(2)))
    statuses = [column(await find(script, role=role), "status") for role in (None, "x", "o")]
    assert statuses == [["never"], ["always"], ["never"]]
    with pytest.raises(InputError, match="no role 'z': its roles are o, x"):
        await find(script, role="z")


async def test_an_outside_groups_task_is_its_prompt_and_a_conversation_has_none(chat_model):
    script = Script(recipe())
    for name, prompt in (("a", [2, 7]), ("b", [2, 7]), ("c", [2, 8]), ("conv-1f", [2, 9])):
        await script.send(*(trajectory(name, n, float(n), prompt=prompt) for n in range(2)))
    sections = {"model": {"path": str(chat_model)}}
    found = await find(script, sections, sort="groups")
    assert column(found, "groups") == [1, 2] and len(set(column(found, "title"))) == 2
    assert (await find(script, sections | {"gateway": {"max_age": 10**6}}))["total"] == 0


async def test_a_long_history_is_merged_and_its_groups_are_spread():
    script = Script(recipe())
    for version in range(50):
        await script.group("a", RIGHT if version >= 30 else WRONG, version)
    async with indexed(script) as index:
        (task,) = (await index.ask(find_tasks, TaskQuery()))["tasks"]
        assert len(task["history"]) == 24 and sum(p["passed"] for p in task["history"]) == 40
        assert (task["history"][0]["version"], task["history"][-1]["last_version"]) == (0, 49)
        for name, query, versions in [
            (task["id"], {"spread": True}, [0, 16, 32, 48, 49]),
            ("train.jsonl:1", {"newest_first": True, "limit": 2}, [49, 48]),
            ("ticket-3", {"offset": 47}, [47, 48, 49]),
        ]:
            found = await index.ask(task_and_groups, RepliesQuery(task=name, **query))
            assert ([each["version"] for each in found["groups"]], found["total"]) == (versions, 50)


@pytest.mark.integration
async def test_a_report_reads_the_log_and_a_tasks_replies(log, make_recipe, chat_model):
    own = make_recipe(model={"path": str(chat_model)})
    script = await four_kinds(Script.for_log(log, own, chat_for(chat_model).encode))
    await script.group("learnt", [("yes", 1), "KeyError", ("yes", 1)], 3, source="a.jsonl:10")
    await script.write(log)
    async with TaskReport.read(AttachedRun(log, own)) as report:
        assert not (await report.find())["trimmed"]
        rows = [task["row"] async for task in report.every(sort="source", limit=1)]
        assert rows == [{"prompt": each} for each in ("broken", "hard", "learnt", "easy")]
        found = await report.replies("a.jsonl:10", newest_first=True, limit=3)
        assert found["task"]["text"] == "prompt: learnt"
        replies = [
            [
                (each["text"] or each["error"], each["count"], each["passed"])
                for each in group["replies"]
            ]
            for group in found["groups"]
        ]
        assert replies == [
            [("yes", 2, True), ("KeyError", 1, None)],
            [("no", 1, True), ("yes", 1, True)],
            [("yes", 1, True), ("no", 1, False)],
        ]
        with pytest.raises(InputError, match="has no task 'b:1'"):
            await report.replies("b:1")
        with pytest.raises(InputError, match=r"limit: .* 100"):
            await report.find(limit=101)

        await delete_below(log, {Topic.TRAJECTORIES: await log.ends(Topic.TRAJECTORIES)})
        (group,) = (await report.replies("a.jsonl:10", limit=1))["groups"]
        assert group["replies"] == [] and "deleted" in group["missing"]
        assert not (await report.find())["trimmed"]  # it has counted them all
    async with TaskReport.read(AttachedRun(log, own)) as report:
        assert (await report.find())["trimmed"]


@pytest.mark.integration
async def test_a_run_without_tasks_to_solve_says_so(log, make_recipe):
    for sections, cause in [
        ({"algorithm": "sft", "data": {"train": "a.jsonl"}}, "replies in its data"),
        ({"gateway": {}}, "learns from conversations"),
    ]:
        with pytest.raises(InputError, match=cause):
            async with TaskReport.read(AttachedRun(log, make_recipe(**sections))):
                pass
