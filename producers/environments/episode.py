"""An episode from its first message to its score."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, Self

from rollstream.data.prompts import agents_prompt
from rollstream.data.scenarios import facts_to_tell, has_scenario, reference_actions
from rollstream.producers.chat_clients.interface import ChatClient
from rollstream.producers.chat_clients.opening import ChatClients
from rollstream.producers.environments.checks import replay, run_checker, was_told
from rollstream.producers.environments.talk import Overflow, Talk
from rollstream.producers.environments.tau2.episode import final_score, play_benchmark
from rollstream.producers.environments.user import SimulatedUser
from rollstream.producers.environments.world import NotThePolicy, World, world_forks
from rollstream.producers.rewards.function import Score, read_score
from rollstream.producers.sandbox.sandbox import Sandbox
from rollstream.producers.user_code.forks import Forks
from rollstream.schemas.conversations import Message
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Task
from rollstream.schemas.user_input import one_line


@dataclass(frozen=True)
class Episode:
    talk: Talk
    score: Score | None
    """None if neither the task nor the environment has a check, or a reward overrules it."""
    overflow: str | None
    """The limit that ended it."""


class Environment:
    def __init__(
        self, recipe: Recipe, forks: Forks, user: SimulatedUser | None, judge: ChatClient | None
    ) -> None:
        assert recipe.environment is not None
        self.settings = recipe.environment
        self._recipe, self._forks, self._user, self._judge = recipe, forks, user, judge
        self.sandbox = Sandbox(recipe.sandbox)

    @classmethod
    @asynccontextmanager
    async def open(cls, recipe: Recipe, speakers: ChatClients | None = None) -> AsyncIterator[Self]:
        async with AsyncExitStack() as stack:
            forks = await stack.enter_async_context(world_forks(recipe))
            speakers, user, judge = speakers or ChatClients(recipe, stack), None, None
            if recipe.user:
                user = SimulatedUser(await speakers.get("user"), is_script=bool(recipe.user.script))
            if recipe.judge and recipe.tau2:
                judge = await speakers.get("judge")
            yield cls(recipe, forks, user, judge)

    def world(self, row: dict[str, Any]) -> AbstractAsyncContextManager[World]:
        return World.open(self._forks, row, self.settings.tool_timeout)

    async def play(self, task: Task, policy: ChatClient) -> Episode:
        """Raises NotThePolicy."""
        row, score, overflow = task.row, None, None
        async with self.world(row) as world:
            talk = Talk(policy, self.settings, row)
            try:
                if self.settings.tau2:
                    assert self._user is not None
                    score = await play_benchmark(world, talk, row, self._user, self._judge)
                else:
                    await self._converse(task, world, talk)
            except Overflow as limit:
                overflow = str(limit)
            if overflow and not talk.turns:
                raise NotThePolicy("bad_task", f"{overflow} leaves no room for a first reply")
            if self._recipe.scores_replies and not self._recipe.synth:
                score = None
            elif self.settings.tau2:
                score = await final_score(score, row, world, talk.messages, self.sandbox)
            else:
                score = await self.score(row, world, talk.messages)
        return Episode(talk, score, overflow)

    async def score(
        self, row: dict[str, Any], world: World, transcript: list[Message]
    ) -> Score | None:
        if code := row.get("checker"):
            passed = await run_checker(self.sandbox, code, await world.state(), transcript)
        elif outcome := await world.run("the check", "check", transcript):
            try:
                return read_score(outcome)
            except ValueError as error:
                raise NotThePolicy("environment_error", f"the check {error}") from None
        elif (actions := reference_actions(row)) is not None:
            passed = await world.state() == await self._state_after(row, actions)
        elif not (passed := bool(facts_to_tell(row))):
            return None
        return Score(float(passed and was_told(facts_to_tell(row), transcript)), {})

    async def _state_after(self, row: dict[str, Any], actions: list[dict[str, Any]]) -> Any:
        async with self.world(row) as reference:
            for number, result in enumerate(await replay(reference, actions)):
                if result.failed:  # or doing nothing would pass, and doing right would not
                    problem = (
                        f"evaluation_criteria.actions.{number} fails ({one_line(result.text)})"
                    )
                    raise NotThePolicy("bad_task", problem)
            if (state := await reference.state()) is None:
                raise NotThePolicy("bad_task", "its actions need an environment that has a `state`")
            return state

    async def _converse(self, task: Task, world: World, talk: Talk) -> None:
        talk.tools, talk.messages = world.tools, self._opening(task, world)
        if has_scenario(task.row) and not any(each["role"] == "user" for each in talk.messages):
            await self._hear_user(task, talk)
        while True:
            reply = await talk.reply()
            for call in reply.get("tool_calls", ()):
                talk.mind_the_time()
                function = call["function"]
                talk.add_result(
                    call["id"], await world.call(function["name"], function["arguments"])
                )
            if talk.has_unreadable_call(reply):
                talk.refuse_unreadable_call()
            elif not reply.get("tool_calls") and not await self._hear_user(task, talk):
                return

    def _opening(self, task: Task, world: World) -> list[Message]:
        data = self._recipe.data.of_set(task.dataset)
        if self._user and has_scenario(task.row) and task.row.get(data.prompt_field) is None:
            messages = [{"role": "system", "content": data.system}] if data.system else []
        else:
            try:
                messages = agents_prompt(task.row, data)
            except InputError as error:
                raise NotThePolicy("bad_task", str(error)) from None
        own = [{"role": "system", "content": world.instructions}] if world.instructions else []
        return own + messages

    async def _hear_user(self, task: Task, talk: Talk) -> bool:
        """Whether the episode goes on."""
        if self._user is None:
            return False
        with talk.off_the_clock():
            words = await self._user.next_words(task.row, talk.messages)
        if words is not None:
            talk.messages.append({"role": "user", "content": words})
        return words is not None
