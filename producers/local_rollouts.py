"""Rollouts that stay in this process, for `rollstream try` and for evaluation."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from rollstream.producers.agents.workflow import AgentWorkflow
from rollstream.producers.gateway.keys import new_key
from rollstream.producers.gateway.role import trial_gateway
from rollstream.producers.jobs import Job
from rollstream.producers.rewards.choice import reward_runner
from rollstream.producers.rewards.review import Review
from rollstream.producers.sandbox.sandbox import export_settings
from rollstream.producers.setup import Policy
from rollstream.producers.workflow import Rollout, SingleTurn
from rollstream.schemas.errors import InputError
from rollstream.schemas.events import Metric
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.rollouts import Failure, Trajectory

Run = Callable[[Job], Awaitable[Rollout]]


@asynccontextmanager
async def local_rollouts(
    recipe: Recipe,
    policy: Policy,
    *,
    debugging: bool = False,
    say: Callable[[str], None] = lambda notice: None,
) -> AsyncIterator[Run]:
    """While `debugging`, the reward runs here and nothing has a deadline, so breakpoints work."""
    export_settings(recipe.sandbox)
    chat, context, engine = policy.chat, policy.context_length, policy.engine
    reward = reward_runner(recipe, inline=debugging)
    if recipe.agent is None:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(reward.close)
            await reward.start()
            review = await stack.enter_async_context(Review.open(recipe))
            workflow = SingleTurn(recipe, chat, context, engine, reward, review)
            yield lambda job: workflow.run(job, None if debugging else recipe.rollout.deadline)
        return

    admin = new_key()
    async with (
        trial_gateway(recipe, chat, context, engine, admin) as (journal, url),
        AgentWorkflow.open(recipe, url, admin, reward if recipe.scores_replies else None) as agent,
    ):

        async def run(job: Job) -> Rollout:
            transcript = await agent.run(job)
            written = (each for _, each in reversed(journal.written))
            ends = (each for each in written if isinstance(each, Trajectory | Failure))
            own = (each for each in ends if (each.group, each.slot) == (job.group, job.slot))
            if (record := next(own, None)) is None:
                raise InputError("the agent ended its session itself, and set no reward")
            return Rollout(record, transcript)

        yield run
        for _, record in journal.written:
            if isinstance(record, Metric) and record.name == "notice":
                say(f"gateway: {record.message}")
