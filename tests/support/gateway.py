"""A gateway in the test's own process, on a real broker, and clients for it."""

import asyncio
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

import aiohttp

from rollstream.log.topics import Topic
from rollstream.producers.gateway.context import GatewayContext
from rollstream.producers.gateway.gateway import open_gateway, serve
from rollstream.producers.gateway.keys import create_key, digest_of
from rollstream.producers.gateway.turn_log import TurnLog
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.run import ModelSettings
from rollstream.text.chat import Chat
from tests.support.chat_model import CONTEXT
from tests.support.kafka import records, wait_for_records
from tests.support.scripted import ScriptedEngine

ADMIN = "the-admin-key"
READ = {
    "name": "read",
    "description": "Reads a file.",
    "parameters": {"type": "object", "properties": {"path": {"type": "string"}}},
}
READ_CALL = '<tool_call>\n{"name": "read", "arguments": {"path": "a.txt"}}\n</tool_call>'


@cache
def chat_for(folder, template="keeping"):
    return Chat(folder, ModelSettings(path="tiny", chat_template=f"{folder}/{template}.jinja"))


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text} | fields


def goes_on(gateway):
    """Whether the last prompt begins with all the tokens of the call before it."""
    one, two = gateway.engine.sampled[-2:]
    return two.prompt[: len(one.prompt + one.tokens)] == one.prompt + one.tokens


class Gateway:
    def __init__(self, log, context, url, http):
        self.log, self.context, self.url, self.http = log, context, url, http
        self.engine, self.chat = context.engine, context.chat
        self.key = None
        self._clients = []

    def openai(self, key=None, **options):
        import openai  # every test loads this file, and a GPU host may lack the clients

        return self._client(openai.AsyncOpenAI, f"{self.url}/v1", key, options)

    def anthropic(self, key=None, **options):
        import anthropic

        return self._client(anthropic.AsyncAnthropic, self.url, key, options)

    def _client(self, kind, url, key, options):
        self._clients.append(kind(base_url=url, api_key=key or self.key, max_retries=0, **options))
        return self._clients[-1]

    async def new_key(self, name):
        return await create_key(self.context.turn_log, name)

    async def post(self, path, body=None, key=None, status=200, **options):
        """Returns the answer as JSON, or as text if it is none."""
        headers = {"authorization": f"Bearer {key or self.key}"} | options.pop("headers", {})
        async with self.http.post(self.url + path, json=body, headers=headers, **options) as answer:
            is_json = answer.content_type == "application/json"
            content = await (answer.json() if is_json else answer.text())
        assert status in (None, answer.status), (answer.status, content)
        self.last = answer
        return content

    async def say(self, *messages, key=None, status=200, headers=None, **fields):
        body = {"model": "any", "messages": list(messages)} | fields
        return await self.post("/v1/chat/completions", body, key, status, headers=headers or {})

    async def rate(self, reward, key=None, status=200, **target):
        return await self.post("/rl/set_reward", {"reward": reward} | target, key, status)

    async def start_session(self, task_id="task", **fields):
        return await self.post("/rl/start_session", {"task_id": task_id} | fields, ADMIN)

    async def turns(self):
        return [each for each in await records(self.log, Topic.TURNS) if each.type == "turn"]

    async def trajectories(self, count=1):
        found = await wait_for_records(self.log, Topic.TRAJECTORIES, count)
        return sorted(found, key=lambda each: each.time)

    async def drops(self, count=1):
        return await wait_for_records(self.log, Topic.DROPS, count)

    def prompt(self, number=-1):
        return self.chat.decode(self.engine.sampled[number].prompt)


@asynccontextmanager
async def gateway_on(recipe, log, template="keeping", engine=None, context=CONTEXT, chat=None):
    chat = chat or chat_for(Path(recipe.model.path), template)
    async with (
        open_gateway(recipe, log, chat, context, engine or ScriptedEngine(chat)) as (opened, url),
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http,
    ):
        gateway = Gateway(log, opened, url, http)
        try:
            yield gateway
        finally:
            await asyncio.gather(*(client.close() for client in gateway._clients))


class MemoryGateway(Gateway):
    async def start_task(self, slot=0):
        """The key of a task's rollout."""
        return (await self.start_session(group="ticket-0", group_size=8, slot=slot))["api_key"]

    async def written(self, kind):
        await self._finish_writes()
        return [each for _, each in self.context.turn_log.written if each.type == kind]

    async def finish(self, key, reward=1):
        """Rates a session and ends it. Returns its trajectory or failure."""
        await self._finish_writes()
        await self.rate(reward, key, status=None)
        await self.post("/rl/end_session", key=key)
        written = reversed(self.context.turn_log.written)
        return next(each for topic, each in written if topic == Topic.TRAJECTORIES)

    async def _finish_writes(self):
        while self.context.background:
            await asyncio.wait(self.context.background)

    def trained(self, trajectory):
        replies = (each.tokens.tolist() for each in trajectory.segments if each.sampled)
        return [self.chat.decode(each).removesuffix("<|im_end|>") for each in replies]

    async def notices(self):
        return [each.message for each in await self.written("metric") if each.name == "notice"]


@asynccontextmanager
async def in_memory(model, context=4096, **sections):
    """A gateway with a scripted engine, an agent's key and no broker."""
    sections["gateway"] = {"port": 0, "settle": 0} | sections.get("gateway", {})
    recipe = Recipe.model_validate({"run": {"name": "r"}, "model": {"path": str(model)}} | sections)
    chat = chat_for(model)
    engine = ScriptedEngine(chat)
    opened = GatewayContext(
        recipe, recipe.gateway, chat, context, engine, TurnLog(), digest_of(ADMIN)
    )
    async with serve(opened) as url, aiohttp.ClientSession() as http:
        gateway = MemoryGateway(None, opened, url, http)
        gateway.key = await gateway.new_key("agent")
        try:
            yield gateway
        finally:
            await asyncio.gather(*(client.close() for client in gateway._clients))


async def talk_to_each_in_turn(gateways, number):
    """Holds and rates a conversation of four turns, which alternate between two gateways."""
    history = []
    for turn in range(4):
        history.append(user(f"{number} {turn}"))
        reply = await gateways[(number + turn) % 2].say(*history)
        history.append(reply["choices"][0]["message"])
    await gateways[0].rate(1, interaction_id=reply["id"])
