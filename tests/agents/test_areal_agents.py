"""Agents that were written for AReaL, with the real SDKs against the real gateway."""

import asyncio
import sys

import pytest

from rollstream.log.topics import Topic
from rollstream.producers.agents.function import load_agent
from rollstream.producers.agents.workflow import AgentWorkflow
from rollstream.producers.jobs import Job
from rollstream.producers.user_code.functions import is_async
from rollstream.schemas.errors import InputError
from rollstream.schemas.records import Task
from tests.support.gateway import ADMIN, gateway_on
from tests.support.kafka import records

AGENTS = """
import asyncio, os

class Inline:
    def __init__(self, **sampling):
        self.sampling = sampling

    async def run(self, data, **extra):
        from openai import AsyncOpenAI
        assert os.environ["OPENAI_API_KEY"] == "for a judge"
        assert (await extra["http_client"].get(extra["base_url"] + "/health")).is_success
        async with AsyncOpenAI(**extra, max_retries=0) as client:
            reply = await client.chat.completions.create(messages=data["messages"], model="default")
        return {reply.id: data["worth"] * (reply.choices[0].message.content == "ok")}

class Claude:
    async def run(self, data, base_url, api_key, http_client, **extra):
        from anthropic import AsyncAnthropic
        client = AsyncAnthropic(base_url=base_url, api_key=api_key, http_client=http_client)
        await client.messages.create(messages=data["messages"], model="default", max_tokens=9)
        return data["worth"]

async def subprocess_style(data, **unused):
    from openai import AsyncOpenAI
    await asyncio.sleep(0.1)  # another call in this process would change the variables meanwhile
    assert os.environ["OPENAI_BASE_URL"].startswith("http://127.0.0.1")
    await AsyncOpenAI().chat.completions.create(messages=data["messages"], model="default")
    return data["worth"]

claude = Claude()
"""


@pytest.mark.parametrize(
    "name", ["Inline", "subprocess_style", pytest.param("claude", marks=pytest.mark.slow)]
)
async def test_each_rollout_gets_its_own_session(
    name, make_recipe, chat_model, log, tmp_path, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "for a judge")
    (tmp_path / "agent.py").write_text(AGENTS)
    recipe = make_recipe(
        model={"path": str(chat_model)},
        data={"train": "tasks.jsonl", "prompt_field": "question"},
        agent={"function": f"{tmp_path}/agent.py:{name}", "concurrency": 2},
        gateway={"port": 0, "admin_key": ADMIN},
    )
    tasks = [Task(row={"question": f"q{n}", "worth": n + 1}, source="t:1") for n in range(2)]
    jobs = [Job(task, "ticket-0", 2, slot) for slot, task in enumerate(tasks)]
    async with (
        gateway_on(recipe, log) as gateway,
        AgentWorkflow.open(recipe, gateway.url, ADMIN) as agent,
    ):
        transcripts = await asyncio.gather(*map(agent.run, jobs))
    ends = await records(log, Topic.TRAJECTORIES)
    outcomes = {each.slot: getattr(each, "detail", None) or each.returns() for each in ends}
    assert outcomes == {0: [1], 1: [2]}
    assert [[m["content"] for m in each] for each in transcripts] == [["q0", "ok"], ["q1", "ok"]]


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def load(code):
        (tmp_path / "shapes.py").write_text(code)
        return load_agent(f"{tmp_path}/shapes.py:agent")

    yield load
    sys.modules.pop("shapes", None)


@pytest.mark.parametrize(
    ("code", "foreign", "shares_a_process"),
    [
        ("async def agent(data, url, key, **kwargs): ...", False, True),
        ("async def agent(*args, **kwargs): ...", False, True),
        (
            "class A:\n  def __call__(s, a, b, c): ...\n  async def run(s, d): ...\nagent = A()",
            False,
            False,
        ),
        ("async def agent(data, http_client=None, base_url=None, api_key=None): ...", True, True),
        ("async def agent(data, **kw): return lambda: kw", True, True),
        ("class A:\n  async def run(s, data, **kw): kw.get('base_url')\nagent = A()", True, True),
        ("async def agent(data, **kw): ...", True, False),
        ("async def agent(data): ...", True, False),
    ],
)
def test_how_an_agent_is_called(load, code, foreign, shares_a_process):
    loaded = load(code)
    assert (loaded.foreign, is_async(loaded.function)) == (foreign, shares_a_process)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("class agent:\n  def __init__(s, n): ...\n  async def run(s, d): ...", "needs arguments"),
        ("class agent:\n  def __init__(s): 1 / 0\n  async def run(s, d): ...", r"Zero.*py:2"),
        ("def agent(task): ...", r"an agent takes \(task, base_url, api_key\).*AReaL's"),
    ],
)
def test_an_agent_that_cannot_be_called_is_refused(load, code, message):
    with pytest.raises(InputError, match=message):
        load(code)
