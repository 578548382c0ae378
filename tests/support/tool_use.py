"""Asking a gateway for a call of one tool, under any chat template."""

from contextlib import asynccontextmanager

import aiohttp

from rollstream.producers.gateway.gateway import trial_gateway
from rollstream.producers.gateway.keys import create_key
from rollstream.schemas.errors import InputError
from tests.support.records import recipe

PROPERTIES = {
    "city": {"type": "string", "description": "Where."},
    "zip": {"type": "string", "description": "Which part."},
    "days": {"type": "integer", "description": "How long."},
    "units": {"type": "array", "items": {"type": "string"}, "description": "In what."},
}
FUNCTION = {
    "name": "get-weather",
    "description": "Forecasts the weather.",
    "parameters": {"type": "object", "properties": PROPERTIES, "required": ["city"]},
}
TOOLS = [{"type": "function", "function": FUNCTION}]


@asynccontextmanager
async def asking(chat, engine):
    settings = recipe(gateway={}, rollout={"max_new_tokens": 2000})
    async with (
        trial_gateway(settings, chat, 32_000, engine, "admin") as (turn_log, url),
        aiohttp.ClientSession() as http,
    ):
        headers = {"authorization": f"Bearer {await create_key(turn_log, 'someone')}"}

        async def ask(messages, **fields):
            body = {"model": "m", "messages": messages, "tools": TOOLS} | fields
            async with http.post(f"{url}/v1/chat/completions", json=body, headers=headers) as got:
                answer = await got.json()
            if got.status != 200:
                raise InputError(answer["error"]["message"])
            return answer["choices"][0]["message"]

        yield ask
