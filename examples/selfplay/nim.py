"""Nim: two players take one or two stones in turn, and whoever takes the last one wins."""

from itertools import cycle

from openai import AsyncOpenAI, DefaultAsyncHttpxClient

ROLES = ("first", "second")
MOVE = {"type": "json_schema", "json_schema": {"name": "take", "schema": {"enum": [1, 2]}}}

connections = DefaultAsyncHttpxClient()  # shared, since building one takes longer than a call


async def play(task: dict, base_url: str, api_key: str) -> dict[str, float]:
    """The model plays both sides, unless the row gives one to the fixed opponent."""
    client = AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=connections)
    players = [role for role in ROLES if role != task.get("opponent")]
    stones, turns = task["stones"], cycle(ROLES)
    while stones > 0:
        role = next(turns)
        stones -= await models_move(client, role, stones) if role in players else best_move(stones)
    return {player: float(player == role) for player in players}


async def models_move(client: AsyncOpenAI, role: str, stones: int) -> int:
    reply = await client.chat.completions.create(
        model=f"policy@role={role}",
        messages=[{"role": "user", "content": f"Stones: {stones}"}],
        response_format=MOVE,
    )
    return int(reply.choices[0].message.content)


def best_move(stones: int) -> int:
    """Whoever leaves a multiple of three wins, so this punishes every mistake."""
    return stones % 3 or 1
