"""An agent as a function, which scores itself."""

import re

from openai import AsyncOpenAI, DefaultAsyncHttpxClient

connections = DefaultAsyncHttpxClient()  # shared, since building one takes longer than a call


async def run(task: dict, base_url: str, api_key: str) -> float:
    client = AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=connections)
    question = {"role": "user", "content": task["prompt"]}
    reply = await client.chat.completions.create(model="any", messages=[question])
    numbers = re.findall(r"\d+", reply.choices[0].message.content)
    return float(bool(numbers) and float(numbers[-1]) == task["answer"])
