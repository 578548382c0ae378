"""That conversation as an agent, which reaches the model through the gateway."""

from openai import AsyncOpenAI, DefaultAsyncHttpxClient
from turns import TURNS, observation, opening, score

connections = DefaultAsyncHttpxClient()


async def run(task: dict, base_url: str, api_key: str) -> float:
    client = AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=connections)
    messages, replies = opening(task), []
    for _ in range(TURNS):
        answer = await client.chat.completions.create(model="any", messages=messages)
        replies.append(reply := answer.choices[0].message.content or "")
        messages += [{"role": "assistant", "content": reply}, observation(reply)]
    return score(task, replies)
