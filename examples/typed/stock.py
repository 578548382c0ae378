"""A pydantic-ai agent with typed output and one tool. Only `run` knows that it is being trained."""

from typing import Literal

from openai import DefaultAsyncHttpxClient
from pydantic_ai import Agent, RunContext, UnexpectedModelBehavior, UsageLimitExceeded, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

Item = Literal["apples", "bolts", "candles", "forks", "lamps", "ropes"]

agent = Agent(deps_type=dict, output_type=int)


@agent.tool
async def count_in_stock(context: RunContext[dict], item: Item) -> int:
    """Looks up how many of an item are in stock."""
    return context.deps.get(item, 0)


connections = DefaultAsyncHttpxClient()  # shared, since building one takes longer than a call


async def run(task: dict, base_url: str, api_key: str) -> float:
    provider = OpenAIProvider(base_url=base_url, api_key=api_key, http_client=connections)
    try:
        result = await agent.run(
            task["prompt"],
            model=OpenAIChatModel("policy", provider=provider),
            deps={task["item"]: task["count"]},
            usage_limits=UsageLimits(request_limit=2),
        )
    except (UsageLimitExceeded, UnexpectedModelBehavior):  # the policy's doing, so it is scored
        return 0
    return float(result.output == task["count"])
