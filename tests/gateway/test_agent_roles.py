"""Calls that name their role, and the rewards that reach each."""

import asyncio

import aiohttp
import pytest

from rollstream.producers.agents.gateway_client import GatewayClient
from rollstream.producers.agents.workflow import AgentWorkflow
from rollstream.producers.gateway.completion_routes import take_role
from rollstream.producers.gateway.gateway import trial_gateway
from rollstream.producers.jobs import Job
from rollstream.producers.rewards.interface import Score
from rollstream.producers.rewards.review import Review
from rollstream.runs.online import rows
from rollstream.schemas.records import Task
from rollstream.schemas.rollouts import MAX_ROLES
from tests.support.chat_model import CONTEXT
from tests.support.gateway import ADMIN, chat_for, in_memory, user
from tests.support.records import recipe
from tests.support.scripted import ScriptedEngine


class Table:
    """A gateway with its records in memory, and an agent that makes the row's calls."""

    at_once = 1

    def __init__(self, turn_log, url, http):
        self.turn_log, self.url, self.http = turn_log, url, http
        self.client = GatewayClient(http, url, ADMIN)

    async def post(self, path, key, status=200, headers=None, **body):
        headers = {"x-api-key": key} | (headers or {})
        async with self.http.post(f"{self.url}/{path}", json=body, headers=headers) as answer:
            assert answer.status == status, await answer.text()
            return await answer.json()

    async def call(self, key, roles):
        """One call for each letter, and one with no role for a dash. Returns their ids."""
        ids = []
        for number, role in enumerate(roles):
            model = "any" if role == "-" else f"any@role={role}"
            asked = [user(f"round {number // 2}")]  # so that two roles get the same prompt
            ids.append(
                (await self.post("chat/completions", key, model=model, messages=asked))["id"]
            )
        return ids

    async def play(self, task, url, key):
        ids, value = await self.call(key, task.row["roles"]), task.row["value"]
        if isinstance(value, list):
            value = {id: each for id, each in zip(ids, value, strict=True) if each is not None}
        return {"value": value}

    async def rollout(self, roles, value, review=None):
        job = Job(Task(row={"roles": roles, "value": value}, source="row 1"), "ticket-0", 2, 0)
        await AgentWorkflow(self, self.client, None, review or Review(), 0).run(job)
        return self.written("trajectory", "failure")[-1]

    async def session(self):
        return (await self.client.start_session(task_id="game"))[0]

    def written(self, *types):
        return [record for _, record in self.turn_log.written if record.type in types]


@pytest.fixture
async def table(chat_model):
    chat, settings = chat_for(chat_model), recipe(gateway={"discount": 0.5})
    async with (
        trial_gateway(settings, chat, CONTEXT, ScriptedEngine(chat), ADMIN) as (turn_log, url),
        aiohttp.ClientSession() as http,
    ):
        yield Table(turn_log, url, http)


def earned(trajectory):
    roles = [each.role or "-" for each in trajectory.segments if each.sampled]
    return "".join(roles), trajectory.returns()


@pytest.mark.parametrize(
    ("roles", "value", "trained", "returns", "total"),
    [
        ("xoxox", {"x": 4, "o": -2}, "xoxox", [1, -1, 2, -2, 4], 1),
        ("xoxox", 4, "xoxox", [1, 2, 2, 4, 4], 4),
        ("xo", {"reward": 3, "style": 1}, "xo", [3, 3], 3),
        ("xoxo", [1, None, 2, -4], "xoxo", [2, -2, 2, -4], -0.5),
        ("x", {"x": -1, "o": 1}, "x", [-1], -1),
        ("x-o", 2, "x-o", [2, 2, 2], 2),
        ("x-o", {"x": 1, "o": 0}, "xo", [1, 0], 0.5),
        ("xo", [None, 1], "o", [1], 1),
        ("--", {"x": 1, "o": 2}, "--", [1.5, 3], 3),
    ],
)
async def test_a_reward_reaches_its_own_roles_turns(table, roles, value, trained, returns, total):
    trajectory = await table.rollout(roles, value)
    assert (*earned(trajectory), trajectory.reward) == (trained, returns, total)
    assert [each.reason for each in table.written("drop")] == ["role_unrated"] * (trained != roles)


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ({"x": 1}, "none for the role 'o'"),
        ({"x": 1, "0": -1}, "rewards for 'x', '0', and none for the role 'o'"),
        ({"X": 1, "O": -1}, "none for the role 'x'"),
        ({"right": 1, "style": 1}, "their total under 'reward'"),
        ({"x": 1, "o": -1, "reward": 1}, "both a total and rewards by role"),
    ],
)
async def test_a_map_that_does_not_fit_the_roles_fails_the_rollout(table, value, complaint):
    failure = await table.rollout("xo", value)
    assert failure.reason == "agent_error"
    assert complaint in failure.detail


async def test_a_key_that_is_no_role_is_reported_and_announced(table):
    trajectory = await table.rollout("xo", {"x": 1, "o": -1, "moves": 2})
    assert (trajectory.role_rewards, trajectory.reward_parts) == ({"x": 1, "o": -1}, {"moves": 2})
    await asyncio.sleep(0)
    assert "names 'moves', which made no call" in table.written("metric")[0].message


@pytest.mark.parametrize("value", [{"x": 1, "o": -1}, [1, -1]])
async def test_a_judges_verdict_is_shared_by_all_roles(table, value):
    class Generous(Review):
        active = True

        async def add_to(self, own, job, transcript):
            return Score(own.total + 10, own.parts | {"judge": 10})

    trajectory = await table.rollout("xo", value, Generous())
    assert (trajectory.role_rewards, trajectory.reward_parts) == ({"x": 11, "o": 9}, {"judge": 10})


async def test_roles_are_rated_one_by_one_and_the_last_rating_of_each_holds(table):
    key = await table.session()
    await table.call(key, "xoz")
    answer = await table.post("rl/set_reward", key, reward=5, role="x")
    assert "the role 'o' and the role 'z'" in answer["notice"]
    for body in ({"reward": 7}, {"reward": 1, "role": "x"}, {"reward": -1, "role": "o"}):
        assert "notice" not in await table.post("rl/set_reward", key, **body)
    for status, body, complaint in (
        (400, {"reward": 1, "role": "X"}, "the roles are x, o, z"),
        (400, {"reward": {"x": 1, "o": 1}}, "none for the role 'z'"),
        (400, {"reward": {}}, "for nobody, and none for the role 'x'"),
        (422, {"reward": {"x": 1}, "role": "x"}, "one number"),
        (422, {"reward": {"x": "good"}}, "reward.x"),
    ):
        assert complaint in str(await table.post("rl/set_reward", key, status, **body))
    (conversation,) = table.turn_log.store.conversations.values()
    listed = {row["role"]: row["reward"] for row in rows(conversation)}
    await table.post("rl/end_session", key)
    assert table.written("trajectory")[0].role_rewards == listed == {"x": 1, "o": -1, "z": 7}


async def test_online_a_role_finds_its_own_latest_conversation(gateway):
    for role in "xo":
        await gateway.say(user(f"you are {role}"), headers={"X-Rollstream-Role": role})
    assert "of the role 'z'" in (await gateway.rate(1, role="z", status=400))["detail"]
    await gateway.rate(1, role="x")
    await gateway.rate(-1, role="o")
    assert [each.role_rewards for each in await gateway.trajectories(2)] == [{"x": 1}, {"o": -1}]


@pytest.mark.parametrize("path", ["chat/completions", "responses", "messages"])
async def test_every_dialect_takes_the_role_in_three_places(table, path):
    key = await table.session()
    body = {"input": "hi"} if path == "responses" else {"messages": [user("hi")], "max_tokens": 9}
    await table.post(path, key, headers={"X-Rollstream-Role": "a"}, **body)
    await table.post(path, key, metadata={"rollstream_role": "b.1"}, **body)
    await table.post(path, key, model="openai/gpt-4o@role=c-2", **body)
    await table.post(path, key, model="claude@20250101", metadata={"role": "admin"}, **body)
    assert (await table.post("rl/transcript", key))["roles"] == ["a", "b.1", "c-2", None]


async def test_names_and_their_number_are_bounded(table):
    key = await table.session()

    async def refusal(**fields):
        answer = await table.post("chat/completions", key, 400, messages=[user("hi")], **fields)
        return answer["error"]["message"]

    for name in ("", "a b", "a\n", "é", "-a", "a" * 65, "reward", 1, ["a"]):
        assert "cannot be a role" in await refusal(metadata={"rollstream_role": name})
    assert "one role" in await refusal(model="m@role=a", headers={"X-Rollstream-Role": "b"})
    await table.call(key, [*map(str, range(MAX_ROLES)), "0", "-"])
    assert f"at most {MAX_ROLES} roles" in await refusal(model="m@role=more")


def test_a_provider_is_sent_no_role():
    body = {"model": "gpt@role=x", "metadata": {"rollstream_role": "x"}}
    assert take_role(body, {}) == ("x", {"model": "gpt"})
    body["metadata"]["user_id"] = "ann"
    assert take_role(body, {})[1]["metadata"] == {"user_id": "ann"}


async def test_a_map_over_separate_histories_says_how_to_join_them(chat_model):
    async with in_memory(chat_model) as gateway:
        for role in "xo":
            await gateway.say(user(f"you are {role}"), model=f"any@role={role}")
        assert "one conversation id" in (await gateway.rate({"x": 1, "o": -1}))["notice"]


async def test_made_up_keys_of_maps_leave_room_for_other_notices(chat_model):
    async with in_memory(chat_model, gateway={"settle": 60}) as gateway:
        await gateway.say(user("hi"), model="any@role=x")
        for number in range(101):
            await gateway.rate({"x": 1, f"part{number}": 0})
        await gateway.say(user("hi"), key=await gateway.start_task(), temperature=0)
        assert "temperature is passed over" in (await gateway.notices())[-1]
