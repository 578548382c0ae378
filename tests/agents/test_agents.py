"""The user's command or function, run on a task against a gateway."""

import asyncio
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import psutil
import pytest

from rollstream.log.topics import Topic
from rollstream.producers.agents.command import run_command
from rollstream.producers.agents.workflow import AgentWorkflow
from rollstream.producers.dispatcher.dispatcher import run_dispatcher
from rollstream.producers.jobs import Job
from rollstream.schemas.base import ticket_number
from rollstream.schemas.errors import InputError
from rollstream.schemas.records import Task
from tests.support.cli import alive, wait_until
from tests.support.gateway import ADMIN, gateway_on, user
from tests.support.kafka import records, running, wait_for_records

pytestmark = pytest.mark.integration

AGENT = """
import asyncio, json, os, sys, urllib.request

def post(url, key, **body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"x-api-key": key})
    return json.load(urllib.request.urlopen(request))

def act(task, url, key):
    plan = task["plan"]
    if plan == "idle":
        return 1
    asked = [[{"role": "user", "content": text}] for text in ("one", "two")]
    first, second = (post(f"{url}/chat/completions", key, messages=m, store=False) for m in asked)
    if plan == "raise":
        raise ValueError(f"broken {key}")
    if plan == "rates itself":
        post(f"{url}/rl/set_reward", key, reward=0.25)
    by_turn, parts = {first["id"]: 1, second["id"]: 2}, {"a": 1, "b": 2}
    return {"number": 0.5, "parts": parts, "by turn": by_turn, "nan": float("nan")}.get(plan)

async def run(task, base_url, api_key):
    return await asyncio.to_thread(act, task, base_url, api_key)

def reward(task, transcript):
    return 7 * ([m["content"] for m in transcript] == ["two", "ok"])

if __name__ == "__main__":
    assert "ROLLSTREAM_ADMIN_KEY" not in os.environ
    result = act(json.load(sys.stdin), os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"])
    print("some chatter", json.dumps(result), sep="\\n")
"""
ENDS = {
    "number": [0.5, 0.5],
    "parts": [3, 3],
    "by turn": [3, 2],
    "rates itself": [0.25, 0.25],
    "nothing": "agent_error",
    "nan": "agent_error",
    "raise": "agent_error",
    "idle": "nothing_sampled",
}


@pytest.fixture
def recipe_with(make_recipe, chat_model, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "hi", "level": 3}\n')
    ways = {
        "command": {"command": "python agent.py", "dir": str(tmp_path)},
        "function": {"function": f"{tmp_path}/agent.py:run"},
        "remote": {"remote": True, "idle_timeout": 1},
    }

    def make(way, port=0, **sections):
        return make_recipe(
            model={"path": str(chat_model)},
            data={"train": str(tmp_path / "tasks.jsonl")},
            agent=ways[way],
            gateway={"port": port, "admin_key": ADMIN},
            **sections,
        )

    return make


def job(plan):
    return Job(
        Task(row={"plan": plan}, source="tasks.jsonl:1"), f"ticket-{list(ENDS).index(plan)}", 2, 1
    )


@pytest.mark.parametrize("way", ["command", "function"])
async def test_each_way_that_an_agent_can_end(recipe_with, log, way, monkeypatch):
    monkeypatch.setenv("ROLLSTREAM_ADMIN_KEY", "not for agents")
    recipe = recipe_with(way)
    async with (
        gateway_on(recipe, log) as gateway,
        AgentWorkflow.open(recipe, gateway.url, ADMIN) as agent,
    ):
        await asyncio.gather(*(agent.run(job(plan)) for plan in ENDS))
    ends = {
        list(ENDS)[ticket_number(each.group)]: each
        for each in await records(log, Topic.TRAJECTORIES)
    }
    assert {plan: getattr(e, "reason", None) or e.returns() for plan, e in ends.items()} == ENDS
    assert {(each.group_size, each.slot) for each in ends.values()} == {(2, 1)}
    assert ends["parts"].reward_parts == {"a": 1, "b": 2}
    assert "broken <key>" in ends["raise"].detail
    assert "tasks.jsonl:1" in ends["raise"].detail


async def test_a_reward_function_scores_an_agent_that_gives_none(recipe_with, log, tmp_path):
    recipe = recipe_with("command", reward={"function": f"{tmp_path}/agent.py:reward"})
    async with (
        gateway_on(recipe, log) as gateway,
        AgentWorkflow.open(recipe, gateway.url, ADMIN) as agent,
    ):
        await agent.run(job("nothing"))
        assert (await gateway.trajectories())[0].reward == 7
        with pytest.raises(InputError, match="not known"):
            async with AgentWorkflow.open(recipe, gateway.url, "wrong") as stranger:
                await stranger.run(job("number"))


async def test_a_rollout_that_a_gateways_death_broke_is_made_again(recipe_with, log):
    async with AsyncExitStack() as stack:
        first = await stack.enter_async_context(gateway_on(recipe_with("function"), log))
        first.engine.gate = asyncio.Semaphore(0)
        recipe = recipe_with("function", port=int(first.url.rpartition(":")[2]))
        async with AgentWorkflow.open(recipe, first.url, ADMIN) as agent:
            rollout = asyncio.create_task(agent.run(job("number")))
            while not first.engine.samplings:
                await asyncio.sleep(0.01)
            await stack.aclose()
            async with gateway_on(recipe, log):
                await rollout
    assert [each.type for each in await records(log, Topic.TRAJECTORIES)] == ["trajectory"]


async def test_a_remote_agent_gets_each_slot_once_and_a_silent_one_fails_alone(recipe_with, log):
    sections = {"rollout": {"group_size": 3}, "train": {"groups_per_step": 1}}
    recipe = recipe_with("remote", staleness={"run_ahead": 0}, **sections)
    async with running(run_dispatcher(recipe, log)), gateway_on(recipe, log) as gateway:
        gateway.key = await gateway.new_key("agent")
        jobs = await asyncio.gather(
            *(gateway.post("/rl/next_task", {"wait": 60}) for _ in range(3))
        )
        assert (jobs[0]["task"]["level"], jobs[0]["messages"]) == (3, [user("hi")])
        await gateway.post("/rl/next_task", key=jobs[0]["api_key"], status=401)
        for key in (each["api_key"] for each in jobs[:2]):
            await gateway.say(user("hi"), key=key)
            await gateway.rate(1, key)
            await gateway.post("/rl/end_session", key=key)
        assert await gateway.post("/rl/next_task", {"wait": 0.1}) == {"task": None}
        ends = await wait_for_records(log, Topic.TRAJECTORIES, 3)
    assert sorted((each.group, each.slot) for each in ends) == [("ticket-0", n) for n in range(3)]
    assert [getattr(each, "reason", "") for each in ends] == ["", "", "abandoned"]


async def test_a_task_is_never_taken_for_shell_code_and_much_output_is_no_harm(tmp_path):
    task = {"prompt": "$(touch hacked); `touch hacked` " + "x" * 500_000}
    command = "cat; head -c 3000000 /dev/zero; echo; echo 1"
    assert await run_command(command, tmp_path, 30, task, "url", "key", {}) == {"value": 1}
    assert await run_command("echo 2", tmp_path, 30, task, "url", "key", {}) == {"value": 2}
    assert not list(tmp_path.iterdir())


SLEEPER = "sleep 600 & echo $! > pid; wait"


def sleeper_in(folder):
    wait_until(lambda: (folder / "pid").exists() and (folder / "pid").read_text())
    return psutil.Process(int((folder / "pid").read_text()))


async def test_a_command_that_overruns_is_ended_with_its_children(tmp_path):
    call = asyncio.create_task(run_command(SLEEPER, tmp_path, 1.5, {}, "url", "key", {}))
    sleeper = await asyncio.to_thread(sleeper_in, tmp_path)
    assert await call == {"timed_out": True}
    wait_until(lambda: not alive([sleeper]), 10)


def test_a_command_does_not_outlive_a_killed_worker(tmp_path):
    program = "import asyncio; from rollstream.producers.agents.command import run_command; "
    program += f"asyncio.run(run_command({SLEEPER!r}, '.', 600, {{}}, 'url', 'key', {{}}))"
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path) as worker:
        sleeper = sleeper_in(tmp_path)
        # While a process becomes another program, its environment reads as empty.
        settings = Path(wait_until(lambda: sleeper.environ().get("CODEX_HOME"), 10))
        assert settings.exists()
        worker.kill()
    wait_until(lambda: not alive([sleeper]), 10)
    assert not settings.parent.exists()
