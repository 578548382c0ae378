"""A pydantic-ai agent with typed output and one tool. Only `run` knows that it is being trained."""

from dataclasses import dataclass
from typing import Literal

from openai import DefaultAsyncHttpxClient
from pydantic_ai import Agent, RunContext, UnexpectedModelBehavior, UsageLimitExceeded, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

Item = Literal["apples", "bolts", "candles", "forks", "lamps", "ropes"]


@dataclass
class Shop:
    stock: dict[str, int]
    found: bool = False


agent = Agent(deps_type=Shop, output_type=int)


@agent.tool
async def count_in_stock(context: RunContext[Shop], item: Item) -> int:
    """Looks up how many of an item are in stock."""
    shop = context.deps
    shop.found |= item in shop.stock
    return shop.stock.get(item, 0)


connections = DefaultAsyncHttpxClient()  # shared, since building one takes longer than a call


async def run(task: dict, base_url: str, api_key: str) -> dict:
    provider = OpenAIProvider(base_url=base_url, api_key=api_key, http_client=connections)
    model, shop = OpenAIChatModel("any", provider=provider), Shop({task["item"]: task["count"]})
    try:
        limits = UsageLimits(request_limit=2)
        result = await agent.run(task["prompt"], model=model, deps=shop, usage_limits=limits)
        right, answered = result.output == task["count"], result.usage.requests == 2
    except (UsageLimitExceeded, UnexpectedModelBehavior):  # the policy's doing, so it is scored
        right = answered = False
    # So small a model is almost never right at first, so the steps on the way earn a little.
    reward = 0.8 * right + 0.1 * shop.found + 0.1 * (shop.found and answered)
    return {"reward": reward, "right": float(right)}
