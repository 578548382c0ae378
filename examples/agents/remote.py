"""An agent that asks for its tasks, at OPENAI_BASE_URL and with OPENAI_API_KEY."""

import asyncio
import re

from openai import APIConnectionError, AsyncOpenAI

AT_ONCE = 64


async def work(client: AsyncOpenAI) -> None:
    while True:
        job = await client.post("/rl/next_task", cast_to=object)
        if job["task"] is None:
            continue
        session = client.with_options(api_key=job["api_key"])
        reply = await session.chat.completions.create(model="any", messages=job["messages"])
        numbers = re.findall(r"\d+", reply.choices[0].message.content)
        right = bool(numbers) and float(numbers[-1]) == job["task"]["answer"]
        await session.post("/rl/set_reward", body={"reward": float(right)}, cast_to=object)
        await session.post("/rl/end_session", cast_to=object)


async def main() -> None:
    client = AsyncOpenAI(max_retries=8)  # enough to outlast a gateway's restart
    try:
        await asyncio.gather(*(work(client) for _ in range(AT_ONCE)))
    except APIConnectionError:
        print("the gateway is gone, so the run is over")


asyncio.run(main())
