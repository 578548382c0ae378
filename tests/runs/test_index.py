"""The index of groups, without a broker."""

import asyncio
import re
import threading
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollstream.log.topics import Topic
from rollstream.runs.drop_reasons import MEANINGS
from rollstream.runs.group_search import (
    PAGE,
    GroupQuery,
    drops_of,
    find_groups,
    group_row,
    outcomes_of,
)
from rollstream.runs.index import GroupIndex
from rollstream.runs.task_queries import TaskQuery, find_tasks
from rollstream.runs.task_text import MAX_TEXT_CHARS, fold, task_text
from rollstream.schemas.errors import InputError, RecordsGone
from rollstream.schemas.records import Drop
from rollstream.schemas.rollouts import Expiry, Reward, Segment
from tests.support.records import FACTS, entry, recipe, trajectory
from tests.support.rollout_logs import Script, failure, ticket
from tests.support.tiny import VOCAB_SIZE

GROUP, SIZE = "ticket-0", 3
PENALISED = recipe(
    advantage={"overlong_reward_penalty": True, "overlong_tokens": 4}, rollout={"max_new_tokens": 4}
)


@pytest.fixture
def script():
    return Script(recipe())


async def ask(script, query, *args):
    with closing(GroupIndex(recipe(), lambda group: 0)) as index:
        for topic, each in script.entries:
            index.add(topic, each)
        return await index.ask(query, *args)


async def names(script, **query):
    return [
        each["name"] for each in (await ask(script, find_groups, GroupQuery(**query)))["groups"]
    ]


@st.composite
def records(draw):
    """Anything that a producer may send for one group, with repeats and bad records."""
    number, value = draw(st.integers(0, 4)), st.sampled_from([-2.0, 0.0, 0.5, 1.0])
    kind = draw(st.sampled_from(["trajectory"] * 8 + ["reward"] * 3 + ["failure", "expiry"]))
    if kind == "expiry":
        return Expiry(group=GROUP)
    if kind == "reward":
        return Reward(group=GROUP, rollout=f"{GROUP}-{number}", reward=draw(value))
    if kind == "failure":
        return failure(GROUP, number, SIZE)
    segments = [Segment(tokens=[draw(st.sampled_from([2] * 9 + [VOCAB_SIZE]))])]
    for _ in range(draw(st.integers(0, 2))):
        own = {"role": draw(st.sampled_from([None, "a", "b"])), "version": 0}
        own["turn_return"] = draw(st.none() | value)
        segments.append(Segment(tokens=[5], logprobs=[-1.0], **own))
    return trajectory(
        GROUP,
        number,
        draw(value | value | st.none()),
        draw(st.sampled_from([SIZE] * 9 + [2])),
        segments=segments,
        slot=draw(st.none() | st.integers(0, SIZE)),
        unscored=draw(st.sampled_from([None, None, True])),
        role_rewards=draw(st.none() | st.fixed_dictionaries({"a": value})),
    )


@settings(max_examples=100)
@given(st.lists(records(), min_size=2, max_size=8), st.randoms())
def test_rewards_are_those_that_the_grouper_reports_in_any_order_of_topics(sent, random):
    async def check():
        script = Script(PENALISED, facts=FACTS)
        script.put(Topic.TASKS, ticket(0, {"prompt": "hi"}, size=SIZE))
        await script.send(*sent, Expiry(group=GROUP))
        reported = next((each.values for each in script.records(Topic.METRICS)), {})
        with closing(GroupIndex(PENALISED, lambda group: 0)) as index:
            for wanted in random.sample(list(Topic), len(Topic)):
                for topic, each in script.entries:
                    if topic == wanted:
                        index.add(topic, each)
                await index.ask(find_tasks, TaskQuery())
            found = await index.ask(find_tasks, TaskQuery())
            (task,) = found["tasks"]
            assert task["rollouts"] == reported.get("rollouts", 0)
            assert task["reward"] == pytest.approx(reported.get("reward"))
            assert (await index.ask(group_row, GROUP))["reward"] == pytest.approx(task["reward"])
            assert found["roles"] == [r for r in "ab" if f"reward/role/{r}" in reported]
            for role in found["roles"]:
                (own,) = (await index.ask(find_tasks, TaskQuery(role=role)))["tasks"]
                assert own["rollouts"] == reported[f"rollouts/role/{role}"]
                assert own["reward"] == pytest.approx(reported[f"reward/role/{role}"])

    asyncio.run(check())


async def test_every_reason_in_the_manual_is_found_and_explained_in_every_scope(script):
    manual = (Path(__file__).parents[2] / "docs/reference/topics.md").read_text()
    rows = re.findall(r"^\| ((?:group|rollout|record)[a-z, ]*) \| (`.*?`) \|", manual, re.M)
    cases = [
        (s, r) for scopes, own in rows for s in scopes.split(", ") for r in own.split("`")[1::2]
    ]
    assert {reason for _, reason in cases} == MEANINGS.keys()
    with closing(GroupIndex(recipe(), lambda group: 0)) as index:
        for scope, reason in cases:
            own = {"scope": scope, "stage": "gateway", "reason": reason, "detail": "because"}
            index.add(Topic.DROPS, entry(Drop(group=f"{scope} {reason}", **own)))
        for reason, meaning in MEANINGS.items():
            found = await index.ask(find_groups, GroupQuery(outcome=reason))
            wanted = {f"{scope} {reason}" for scope, own in cases if own == reason}
            assert {each["name"] for each in found["groups"]} == wanted
            assert found["outcomes"][reason] == found["total"] == len(wanted)
            for group in found["groups"]:
                said = group if group["stage"] else group["drops"][0]
                assert (said["meaning"], said["detail"]) == (meaning, "because")
        assert (await index.ask(find_groups, GroupQuery(outcome="open")))["total"] == 0


async def test_a_record_that_names_no_group_can_be_opened(script):
    script.put(Topic.DROPS, Drop(group="", scope="record", stage="grouper", reason="unreadable"))
    (name,) = await names(script, outcome="unreadable")
    assert name and (await ask(script, drops_of, name))[0]["count"] == 1


async def test_a_failure_counts_once_with_the_groupers_drop_of_it(script):
    name = await script.group("hi", [("a", 0), ("b", 1), "KeyError: 'x'"], trained=True)
    (drop,) = await ask(script, drops_of, name)
    assert (drop["scope"], drop["count"], drop["detail"]) == ("rollout", 1, "KeyError: 'x'")
    fate = {"outcome": "trained", "detail": "", "meaning": None, "trained_in": 1}
    assert await ask(script, outcomes_of, [name, "other"]) == {name: fate | {"has_rollouts": True}}


@settings(max_examples=30)
@given(st.text(min_size=1, max_size=12), st.booleans())
def test_any_text_of_a_task_finds_it(text, in_a_message):
    async def check():
        script = Script(recipe())
        value = [{"role": "user", "content": f"< {text} >"}] if in_a_message else {"a": [text]}
        name = await script.group("hi", [("a", 0), ("b", 1)], row={"prompt": value})
        assert await names(script, search=text) == [name]

    asyncio.run(check())


@pytest.mark.parametrize(
    ("search", "is_found"),
    [
        *((each, True) for each in ('"ÉTÉ"', "e\u0301te\u0301", "c:\\new", "STRASSE 5", "100%")),
        ("first second", True),
        *((each, False) for each in ('\\"', "c:\\\\new", "t\\ns", '"prompt"', "s_y", "1%0")),
    ],
)
async def test_a_search_is_for_plain_text_whatever_its_case(script, search, is_found):
    await script.group('Say "été" in C:\\new, Straße 5, 100% first\nsecond', [("a", 0), ("b", 1)])
    assert bool(await names(script, search=search)) == is_found


def test_a_task_reads_as_text():
    row = {
        "prompt": [{"role": "system", "content": "Be brief"}, {"role": "user", "content": '"É"\\'}],
        "tests": [{"in": 1, "out": None}],
        "tags": [],
    }
    lines = ["prompt:", "  system: Be brief", '  user: "É"\\', "tests:", "  -", "    in: 1"]
    assert task_text(row).split("\n") == [*lines, "    out: null", "tags: []"]
    assert task_text({"a": "x" * MAX_TEXT_CHARS}).endswith("x\n[3 more characters are left out]")
    assert (task_text({"a": "\ud800"}), fold("A\ud800\0B")) == ("a: ?", "a? b")


async def test_groups_are_sorted_and_limited_to_ranges(script):
    wide = await script.group("a", [("x", -1), ("x", 1)], version=1)
    low = await script.group("b", [("x", -0.5), ("long", -0.25)], version=3)
    high = await script.group("c", [("xx", 0.5), ("x", 0.75)], version=2)
    failed = await script.group("d", ["boom", "boom"], version=4)
    for query, found in [
        ({}, [failed, high, low, wide]),
        ({"sort": "reward"}, [low, wide, high, failed]),
        ({"sort": "-reward"}, [high, wide, low, failed]),
        ({"sort": "lowest"}, [wide, low, high, failed]),
        ({"sort": "-tokens"}, [low, high, wide, failed]),
        ({"sort": "version", "from_version": 2}, [high, low, failed]),
        ({"sort": "lowest", "from_version": 2, "to_version": 3}, [low, high]),
        ({"max_reward": -0.5}, [low, wide]),
        ({"min_reward": 0, "max_reward": 0.6}, [high]),
        ({"search": "BOOM"}, [failed]),
    ]:
        assert await names(script, **query) == found, query
    with pytest.raises(InputError, match="no version is at least 3 and at most 2"):
        GroupQuery(from_version=3, to_version=2)


async def test_pages_hold_every_group_once(script):
    written = [await script.group("a", [("x", 0), ("x", 1)]) for _ in range(PAGE + 2)]
    pages = [
        await ask(script, find_groups, GroupQuery(sort="reward", skip=n * PAGE)) for n in range(3)
    ]
    assert [page["total"] for page in pages] == [PAGE + 2] * 3
    assert sorted(each["name"] for page in pages for each in page["groups"]) == sorted(written)


async def test_a_copy_on_another_partition_is_passed_over():
    with closing(GroupIndex(recipe(), lambda group: 1)) as index:
        index.add(Topic.TRAJECTORIES, entry(trajectory(GROUP, 0), offset=0, partition=0))
        index.add(Topic.TRAJECTORIES, entry(trajectory(GROUP, 1), offset=1, partition=1))
        assert (await index.ask(group_row, GROUP))["rollouts"] == index.rollouts == 1


async def test_a_slow_query_leaves_the_event_loop_free_and_loses_no_entry():
    release = threading.Event()
    with closing(GroupIndex(recipe(), lambda group: 0)) as index:
        slow = asyncio.create_task(index.ask(lambda db: release.wait(60)))
        await asyncio.sleep(0)
        index.add(Topic.TRAJECTORIES, entry(trajectory("ticket-0")))
        given_up = asyncio.create_task(index.ask(group_row, "ticket-0"))
        await asyncio.sleep(0)
        given_up.cancel()
        await asyncio.wait([given_up])
        release.set()
        assert await slow and (await index.ask(group_row, "ticket-0"))["rollouts"] == 1
    with pytest.raises(RecordsGone):
        await index.ask(group_row, "ticket-0")
