"""One rollout by the user's agent: a session, the agent's run in it, and its reward."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any, Self

import aiohttp

from rollstream.data import prompt_messages
from rollstream.producers.agents.command import run_command
from rollstream.producers.agents.gateway_client import GatewayClient, Refused
from rollstream.producers.rewards.function import RewardFailed, RewardRunner, Score, read_score
from rollstream.producers.user_code.loading import AGENT, Outcome
from rollstream.producers.user_code.pool import CallPool
from rollstream.producers.user_code.process import UserFunction
from rollstream.producers.workflow import Job
from rollstream.schemas.errors import InputError
from rollstream.schemas.events import Task
from rollstream.schemas.recipe import Recipe

Agent = Callable[[Task, str, str], Awaitable[Outcome]]
"""From a task, the gateway's URL and a key."""

# A command is a process for each rollout, and the calls of an async function share one.
_COMMANDS_AT_ONCE, _CALLS_AT_ONCE = 16, 1024
_SYNC_PROCESSES = 16


class _Failed(Exception):
    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


def agent_pool(recipe: Recipe) -> CallPool | None:
    if not (recipe.agent and recipe.agent.function):
        return None
    processes = recipe.agent.concurrency or _SYNC_PROCESSES
    return CallPool(UserFunction(recipe.agent.function, AGENT, recipe.rollout.deadline, processes))


def _prompt(task: Task, recipe: Recipe) -> list[dict[str, Any]] | None:
    """An agent's row need not have one."""
    try:
        return prompt_messages(task, recipe.data)
    except InputError:
        return None


class AgentWorkflow:
    def __init__(
        self, agent: Agent, gateway: GatewayClient, reward: RewardRunner | None, at_once: int
    ) -> None:
        self._agent = agent
        self.gateway = gateway
        self._reward = reward
        self._places = asyncio.Semaphore(at_once)

    @classmethod
    @asynccontextmanager
    async def open(
        cls, recipe: Recipe, url: str, admin_key: str, reward: RewardRunner | None
    ) -> AsyncIterator[Self]:
        settings, pool = recipe.agent, agent_pool(recipe)
        assert settings is not None
        if not recipe.scores_replies:
            reward = None  # its 0 would overrule the agent

        async def call(task: Task, url: str, key: str) -> Outcome:
            if pool and pool.foreign:
                return await pool.call([task.row, url, key, _prompt(task, recipe)])
            if pool:
                return await pool.call([task.row, f"{url}/v1", key])
            return await run_command(
                str(settings.command), settings.dir, recipe.rollout.deadline, task.row, url, key
            )

        async with AsyncExitStack() as stack:
            for runner in (pool, reward):
                if runner is not None:
                    stack.push_async_callback(runner.close)
                    await runner.start()
            http = await stack.enter_async_context(aiohttp.ClientSession())
            at_once = settings.concurrency or (_CALLS_AT_ONCE if pool else _COMMANDS_AT_ONCE)
            yield cls(call, GatewayClient(http, url, admin_key), reward, at_once)

    async def run(self, job: Job) -> list[dict[str, Any]]:
        """Returns the transcript, once the gateway has published the rollout or its failure."""
        async with self._places:
            return await self._attempt(job, may_retry=True)

    async def _attempt(self, job: Job, may_retry: bool) -> list[dict[str, Any]]:
        place = {
            "group": job.group,
            "group_size": job.group_size,
            "slot": job.slot,
            "floor": job.floor,
        }
        key, process = await self.gateway.start_session(
            task_id=job.group, min_version=job.min_version, **place
        )
        post = partial(self.gateway.post, key=key)
        outcome = await self._agent(job.task, self.gateway.url, key)
        seen: dict[str, Any] = {"messages": [], "interaction_ids": [], "rated": []}
        with suppress(Refused):  # it made no call
            seen = await post("transcript")
        ending: dict[str, Any] = {}
        try:
            for turn, score in (await self._scores(job, outcome, seen)).items():
                with suppress(Refused):  # it has ended the session itself
                    await post(
                        "set_reward",
                        interaction_id=turn,
                        reward=score.total,
                        reward_parts=score.parts,
                    )
        except _Failed as failure:
            ending = {"reason": failure.reason, "error": str(failure).replace(key, "<key>")}
            # A gateway's death is not the agent's fault, and must not use up the run's patience.
            if may_retry and await self.gateway.wait_until_up() != process:
                ending = {"discard": True}
        with suppress(Refused):  # the gateway has given it up, and said so on the log
            await post("end_session", **ending)
        return await self._attempt(job, False) if "discard" in ending else list(seen["messages"])

    async def _scores(
        self, job: Job, outcome: Outcome, seen: dict[str, Any]
    ) -> dict[str | None, Score]:
        """By response id, or None for the whole. A reward function overrules the agent."""
        source, turns = job.task.source, seen["interaction_ids"]
        if "timed_out" in outcome:
            raise _Failed("expired", f"the agent ran longer than rollout.deadline, on {source}")
        crashed = "error" in outcome and "nothing" not in outcome
        if not (crashed or turns):
            problem = "made no recorded call to the base URL that it was given"
            raise _Failed("nothing_sampled", f"the agent {problem}, on {source}")
        try:
            if self._reward and not crashed:
                return {None: await self._reward.score(job.task, seen["messages"])}
            if outcome.get("nothing") and seen["rated"]:
                return {}
            score = read_score(outcome)
        except RewardFailed as error:
            raise _Failed(error.reason, str(error)) from None
        except ValueError as error:
            raise _Failed("agent_error", f"the agent {error}, on {source}") from None
        if score.parts and score.parts.keys() <= set(turns):
            return {turn: Score(reward, {}) for turn, reward in score.parts.items()}
        return {None: score}
