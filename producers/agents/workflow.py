"""One rollout by an agent: a session, the agent's run in it, and its reward."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from rollstream.concurrency import background_tasks
from rollstream.images.markers import MARKER, PLACE
from rollstream.producers.activity import QUEUED
from rollstream.producers.agents.gateway_client import GatewayClient, GatewayRefused
from rollstream.producers.agents.opening import Agent, open_agent
from rollstream.producers.chat_clients.endpoint import http_session
from rollstream.producers.chat_clients.opening import ChatClients
from rollstream.producers.gateway.untrained import NO_CALL
from rollstream.producers.jobs import Job, RolloutFailed
from rollstream.producers.recorder.returns import require_every_role
from rollstream.producers.rewards.interface import Score, Transcript, read_score
from rollstream.producers.rewards.review import Review
from rollstream.producers.rewards.runners import RecipeReward, open_reward
from rollstream.producers.user_code.functions import Outcome
from rollstream.schemas.recipe import Recipe

# Faults that may pass, and that the policy had no part in.
_WORTH_A_RETRY = ("environment_error", "user_error", "judge_error")

Scores = dict[str | None, Score]
"""By response id, or None for the whole rollout."""


@dataclass(frozen=True)
class _Attempt:
    key: str
    gateway: str
    """The id of the process that began the session."""
    outcome: Outcome
    seen: dict[str, Any]
    """The gateway's transcript."""

    @property
    def messages(self) -> Transcript:
        """The transcript, with `<image>` where the gateway saw an image."""
        if own := self.outcome.get("transcript"):
            return list(own)
        return [
            each | {"content": MARKER.sub(PLACE, each["content"])} for each in self.seen["messages"]
        ]

    @property
    def last_turns(self) -> dict[str, str]:
        """The last turn of each role that got a reply."""
        calls = zip(self.seen.get("roles", ()), self.seen["interaction_ids"], strict=False)
        return {role: turn for role, turn in calls if role and turn not in self.seen["lost"]}

    @property
    def last_turn(self) -> str:
        turns: list[str] = self.seen["interaction_ids"]
        return next((turn for turn in reversed(turns) if turn not in self.seen["lost"]), turns[-1])

    def rating(self, score: Score) -> dict[str, object]:
        if score.by_role is None:
            return {"reward": score.total, "reward_parts": score.parts}
        own = {role: score.by_role[role] + score.total for role in self.last_turns}
        parts = {name: part for name, part in score.parts.items() if name != "reward"}
        return {"reward": score.by_role | own, "reward_parts": parts}


@dataclass
class AgentWorkflow:
    """Runs an agent in a session of the gateway, scores what it did, and ends the session."""

    agent: Agent
    gateway: GatewayClient
    reward: RecipeReward | None
    review: Review
    retries: int

    def __post_init__(self) -> None:
        self._places = asyncio.Semaphore(self.agent.at_once)

    @classmethod
    @asynccontextmanager
    async def open(
        cls, recipe: Recipe, url: str, admin_key: str, *, inline_reward: bool = False
    ) -> AsyncIterator[Self]:
        async with AsyncExitStack() as stack:
            clients = ChatClients(recipe, stack)
            agent = await stack.enter_async_context(open_agent(recipe, clients))
            review = await stack.enter_async_context(Review.open(recipe, clients))
            reward = None
            if recipe.scores_replies:  # or its 0 would overrule the agent
                reward = await stack.enter_async_context(open_reward(recipe, inline=inline_reward))
            gateway = GatewayClient(await stack.enter_async_context(http_session()), url, admin_key)
            # A coding agent is ended by its sandbox, so that what it has done is still tested.
            if not (recipe.environment or recipe.swe):
                await stack.enter_async_context(background_tasks(gateway.end_runaways))
            retries = recipe.environment.retries if recipe.environment else 0
            yield cls(agent, gateway, reward, review, retries)

    async def run(self, job: Job) -> Transcript:
        """Returns the transcript, once the gateway has published the rollout or its failure."""
        try:
            attempt, scores = await self._until_scored(job)
            if not isinstance(scores, RolloutFailed):
                # It holds no place now, since it may wait for rollouts that need one.
                scores = await self._reviewed(job, attempt, scores)
        finally:
            self.review.leave(job)
        if isinstance(scores, RolloutFailed):
            detail = str(scores).replace(attempt.key, "<key>")
            await self._post("end_session", attempt, reason=scores.reason, error=detail)
        else:
            masked = {"masked": True} if attempt.outcome.get("masked") else {}
            for turn, score in scores.items():
                rating = attempt.rating(score)
                await self._post("set_reward", attempt, interaction_id=turn, **rating, **masked)
            await self._post("end_session", attempt)
        return attempt.messages

    async def _until_scored(self, job: Job) -> tuple[_Attempt, Scores | RolloutFailed]:
        retries, outlived_a_gateway = self.retries, False
        async with self._place():
            while True:
                attempt = await self._play(job)
                try:
                    return attempt, await self._scores(job, attempt)
                except RolloutFailed as failure:
                    # A gateway's death is not the agent's fault, and must not use up patience.
                    if not outlived_a_gateway and await self._gateway_died(attempt):
                        outlived_a_gateway = True
                    elif retries and failure.reason in _WORTH_A_RETRY:
                        retries -= 1
                        print(f"trying {job.group} again: {failure}", file=sys.stderr, flush=True)
                    else:
                        return attempt, failure
                await self._post("end_session", attempt, discard=True)

    @asynccontextmanager
    async def _place(self) -> AsyncIterator[None]:
        with QUEUED:
            await self._places.acquire()
        try:
            yield
        finally:
            self._places.release()

    async def _gateway_died(self, attempt: _Attempt) -> bool:
        return await self.gateway.wait_until_up() != attempt.gateway

    async def _play(self, job: Job) -> _Attempt:
        key, process = await self.gateway.start_session(
            task_id=job.group, min_version=job.min_version, **job.place
        )
        play = self.agent.play(job.task, self.gateway.url, key)
        outcome = await self.gateway.unless_runaway(key, play)
        seen: dict[str, Any] = {"messages": [], "interaction_ids": [], "rated": []}
        with suppress(GatewayRefused):  # it made no call
            seen = await self.gateway.post("transcript", key)
        return _Attempt(key, process, outcome, seen)

    async def _post(self, route: str, attempt: _Attempt, **fields: object) -> None:
        # The agent has ended the session itself, or the gateway has, and said so on the log.
        with suppress(GatewayRefused):
            await self.gateway.post(route, attempt.key, **fields)

    async def _scores(self, job: Job, attempt: _Attempt) -> Scores:
        """Scores an attempt, or raises RolloutFailed. A reward function overrules the agent."""

        def failed(reason: str, problem: str) -> RolloutFailed:
            return RolloutFailed(reason, f"{problem}, on {job.task.source}")

        turns, outcome = attempt.seen["interaction_ids"], attempt.outcome
        if attempt.seen.get("limited") and self.reward and "value" not in outcome:
            # The refusal most likely ended it. With no reward at all, the gateway gives the lowest.
            outcome = {"nothing": True}
        if "timed_out" in outcome:
            raise failed("expired", "the agent ran longer than rollout.deadline")
        if "reason" in outcome:
            raise failed(outcome["reason"], outcome["error"])
        crashed = "error" in outcome and "nothing" not in outcome
        if not (crashed or turns):
            raise RolloutFailed("nothing_sampled", f"on {job.task.source}, {NO_CALL}")
        try:
            if self.reward and not crashed:
                score = await self.reward.score(job.task, attempt.messages)
            elif outcome.get("nothing") and attempt.seen["rated"]:
                return {}
            elif outcome.get("nothing") and self.review.active:
                score = Score(0.0, {})
            else:
                score = read_score(outcome)
        except ValueError as error:
            raise failed("agent_error", f"the agent {error}") from None
        if score.parts and score.parts.keys() <= set(turns):
            return {turn: Score(reward, {}) for turn, reward in score.parts.items()}
        roles, named = attempt.last_turns.keys(), score.parts.keys()
        if roles and named and ("reward" not in named or named & roles):
            try:
                require_every_role(named, roles)
            except ValueError as error:
                who = "reward" if self.reward else "agent"
                raise failed(f"{who}_error", f"the {who} gave {error}") from None
            return {None: Score(0.0, {}, score.parts)}
        if counts := outcome.get("counts"):
            parts = {name: part for name, part in score.parts.items() if name != "reward"}
            score = Score(score.total, counts | parts)
        return {None: score}

    async def _reviewed(
        self, job: Job, attempt: _Attempt, scores: Scores
    ) -> Scores | RolloutFailed:
        """Adds the review to the last turn's score, and to every role's."""
        if not self.review.active:
            return scores
        last = None if None in scores else attempt.last_turn
        try:
            own = scores.get(last, Score(0.0, {}))
            reviewed = await self.review.add_to(own, job, attempt.messages)
        except RolloutFailed as error:
            return error
        shares: Scores = {}
        for turn in attempt.last_turns.values() if last else ():
            before = scores.get(turn, Score(0.0, {}))
            shares[turn] = replace(before, total=before.total + reviewed.total - own.total)
        return scores | shares | {last: replace(reviewed, by_role=own.by_role)}
