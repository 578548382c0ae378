"""An episode from its first message to its score."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, Self

from rollstream.data.media import lists_images
from rollstream.data.prompts import agents_prompt
from rollstream.data.scenarios import facts_to_tell, has_scenario, reference_actions
from rollstream.producers.chat_clients.interface import ChatClient
from rollstream.producers.chat_clients.opening import ChatClients
from rollstream.producers.environments.checks import run_checker, was_told
from rollstream.producers.environments.inline_images import (
    as_text_only,
    row_images,
    with_row_images,
)
from rollstream.producers.environments.instance import EnvironmentInstance
from rollstream.producers.environments.policy_agent import Overflow, PolicyAgent
from rollstream.producers.environments.servers import environment_server, library_sandbox
from rollstream.producers.environments.stepping.episode import SteppedEpisode
from rollstream.producers.environments.tau2.benchmark import play_benchmark
from rollstream.producers.environments.user import SimulatedUser
from rollstream.producers.environments.verifiers.episode import VerifiersEpisode
from rollstream.producers.jobs import RolloutFailed
from rollstream.producers.rewards.interface import Score, read_score
from rollstream.producers.sandbox.sandbox import Sandbox
from rollstream.producers.user_code.forks import UserForkServer
from rollstream.schemas.conversations import Message
from rollstream.schemas.errors import InputError, one_line
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Task


@dataclass(frozen=True)
class Episode:
    agent: PolicyAgent
    score: Score | None
    """None if neither the task nor the environment has a check, or a reward overrules it."""
    overflow: str | None
    """The limit that ended it."""


class Environment:
    """Plays the recipe's episodes, each in an instance of its own."""

    def __init__(self, recipe: Recipe, forks: UserForkServer) -> None:
        assert recipe.environment is not None
        self.settings, self.sandbox = recipe.environment, Sandbox(recipe.sandbox)
        self._recipe, self._forks = recipe, forks
        self._user: SimulatedUser | None = None
        self._others: dict[str, ChatClient] = {}
        self._waiting = asyncio.Lock()

    @classmethod
    @asynccontextmanager
    async def open(cls, recipe: Recipe, clients: ChatClients | None = None) -> AsyncIterator[Self]:
        async with environment_server(recipe) as forks, AsyncExitStack() as stack:
            self, clients = cls(recipe, forks), clients or ChatClients(recipe, stack)
            if recipe.user:
                self._others["user"] = await clients.get("user")
                self._user = SimulatedUser(self._others["user"], bool(recipe.user.script))
            if recipe.judge and self.settings.asks_a_judge:
                self._others["judge"] = await clients.get("judge")
            yield self

    def instance(self, row: dict[str, Any]) -> AbstractAsyncContextManager[EnvironmentInstance]:
        timeout, images = self.settings.tool_timeout, self._recipe.model.images
        return EnvironmentInstance.open(self._forks, row, timeout, images)

    async def play(self, task: Task, policy: ChatClient) -> Episode:
        """Plays and scores one episode, or raises RolloutFailed."""
        row, score, overflow = task.row, None, None
        max_body_mb = self._recipe.gateway.max_body_mb if self._recipe.gateway else None
        async with self.instance(row) as instance:
            agent, stepped = PolicyAgent(policy, self.settings, row, max_body_mb), None
            try:
                if self.settings.tau2:
                    assert self._user is not None
                    judge = self._others.get("judge")
                    score = await play_benchmark(instance, agent, row, self._user, judge)
                elif self.settings.verifiers:
                    sandbox, images = library_sandbox(self._recipe), self._recipe.model.images
                    led = VerifiersEpisode(row, agent, self._others, sandbox, images)
                    score, overflow = await led.play(instance), led.overflow
                elif instance.steps:
                    stepped = SteppedEpisode(self._recipe, task, instance, agent, self._user)
                    await stepped.play(self._waiting, await self._row_images(row))
                else:
                    await self._converse(task, instance, agent)
            except Overflow as limit:
                overflow = str(limit)
            agent.messages = as_text_only(agent.messages)
            if overflow and not agent.turns:
                raise RolloutFailed("bad_task", f"{overflow} leaves no room for a first reply")
            if self._recipe.scores_replies and not self._recipe.synth:
                score = None
            elif stepped or self.settings.verifiers:
                score = stepped.score if stepped else score
            elif not self.settings.tau2:
                score = await self.score(row, instance, agent.messages)
            elif score is None:
                score = Score(0.0, {})  # τ²-bench's rule for any episode that is cut short
            elif score.total and (code := row.get("checker")):  # it can only lower the score
                state = await instance.state()
                passed = await run_checker(self.sandbox, code, state, agent.messages)
                score = Score(score.total * passed, score.parts | {"checker": float(passed)})
        return Episode(agent, score, overflow)

    async def score(
        self, row: dict[str, Any], instance: EnvironmentInstance, transcript: list[Message]
    ) -> Score | None:
        if code := row.get("checker"):
            passed = await run_checker(self.sandbox, code, await instance.state(), transcript)
        elif outcome := await instance.run("the check", "check", transcript):
            try:
                return read_score(outcome)
            except ValueError as error:
                raise RolloutFailed("environment_error", f"the check {error}") from None
        elif (actions := reference_actions(row)) is not None:
            passed = await instance.state() == await self._state_after(row, actions)
        elif not (passed := bool(facts_to_tell(row))):
            return None
        return Score(float(passed and was_told(facts_to_tell(row), transcript)), {})

    async def _state_after(self, row: dict[str, Any], actions: list[dict[str, Any]]) -> Any:
        async with self.instance(row) as reference:
            for number, result in enumerate(await reference.replay(actions)):
                if result.failed:  # or doing nothing would pass, and doing right would not
                    action = f"evaluation_criteria.actions.{number}"
                    raise RolloutFailed("bad_task", f"{action} fails ({one_line(result.text)})")
            state = await reference.state()
        if state is None:
            raise RolloutFailed("bad_task", "its actions need an environment that has a `state`")
        return state

    async def _converse(
        self, task: Task, instance: EnvironmentInstance, agent: PolicyAgent
    ) -> None:
        images = await self._row_images(task.row)
        agent.tools, agent.messages = instance.tools, self._opening(task, instance, images)
        if has_scenario(task.row) and not any(each["role"] == "user" for each in agent.messages):
            await self._hear_user(task, agent)
            if images:
                agent.messages[-1]["content"] = "".join(images) + agent.messages[-1]["content"]
        while True:
            reply = await agent.reply()
            for call in reply.get("tool_calls", ()):
                agent.check_deadline()
                function = call["function"]
                result = await instance.call(function["name"], function["arguments"])
                agent.add_result(call["id"], result)
            if agent.has_unreadable_call(reply):
                agent.refuse_unreadable_call()
            elif not reply.get("tool_calls") and not await self._hear_user(task, agent):
                return

    async def _row_images(self, row: dict[str, Any]) -> list[str]:
        # A row that a model has just written for `synth` is unchecked, and must name no file.
        if not (self._recipe.model.images and lists_images(row)) or self._recipe.synth:
            return []
        return await asyncio.to_thread(row_images, row)

    def _opening(
        self, task: Task, instance: EnvironmentInstance, images: list[str]
    ) -> list[Message]:
        data = self._recipe.data.of_set(task.dataset)
        if self._user and has_scenario(task.row) and task.row.get(data.prompt_field) is None:
            messages = [{"role": "system", "content": data.system}] if data.system else []
        else:
            try:
                messages = with_row_images(agents_prompt(task.row, data), images)
            except InputError as error:
                raise RolloutFailed("bad_task", str(error)) from None
        own = {"role": "system", "content": instance.instructions}
        return [own, *messages] if instance.instructions else messages

    async def _hear_user(self, task: Task, agent: PolicyAgent) -> bool:
        """Whether the episode goes on."""
        if self._user is None:
            return False
        with agent.deadline_paused():
            words = await self._user.next_words(task.row, agent.messages)
        if words is not None:
            agent.messages.append({"role": "user", "content": words})
        return words is not None
