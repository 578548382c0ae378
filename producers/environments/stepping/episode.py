"""Plays an environment by `reset` and `step`, for one player or several.

A host answers `reset(seed)` and `step(action)` with an object that has any of these:

    observation    text, other JSON, or a list of messages that replaces the conversation.
                   An image in it is a content part.
    reward, done   the reward is a number, named parts, or a number for each player
    players        all their names, after a reset, and `player`, the one who is to move
    instructions   the system message, after a reset
    tools          after a reset. An action is then a call, and a reply with none is the end.
    refused        why the action was not taken. A call that was made may have `failed`.
    full           after a reset: the server has no room for another episode
"""

import asyncio
from collections import defaultdict
from typing import Any

from rollstream.data.messages import said
from rollstream.data.prompts import prompt_if_any
from rollstream.producers.environments.inline_images import as_text, has_image, with_row_images
from rollstream.producers.environments.instance import EnvironmentInstance, ToolResult
from rollstream.producers.environments.policy_agent import Overflow, PolicyAgent
from rollstream.producers.environments.stepping.stepper import seed_of
from rollstream.producers.environments.user import SimulatedUser
from rollstream.producers.jobs import RolloutFailed
from rollstream.producers.rewards.interface import Score, read_score
from rollstream.producers.user_code.functions import returned
from rollstream.schemas.conversations import Message
from rollstream.schemas.errors import one_line
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Task

MAX_REFUSALS = 3
_POLL_SECONDS = 0.05

Step = dict[str, Any]


class SteppedEpisode:
    def __init__(
        self,
        recipe: Recipe,
        task: Task,
        instance: EnvironmentInstance,
        agent: PolicyAgent,
        opponent: SimulatedUser | None,
    ) -> None:
        assert recipe.environment is not None
        self._settings, self._data = recipe.environment, recipe.data
        self._task, self._instance, self._agent = task, instance, agent
        self._opponent = None if self._settings.self_play else opponent
        self._seed, self._patience = seed_of(task.row), recipe.rollout.deadline
        self._opening: list[Message] = []
        self._players: list[str] = []
        self._views: dict[str | None, list[Message]] = {}
        self._rewards: dict[str, float] = defaultdict(float)
        self._refusals = 0

    @property
    def score(self) -> Score:
        """The sum of the rewards so far."""
        if not self._players:
            return Score(self._rewards["reward"], dict(self._rewards))
        if seat := self._seat:
            return Score(self._rewards[seat], {})
        return Score(0.0, {}, {player: self._rewards[player] for player in self._players})

    @property
    def _seat(self) -> str | None:
        """The one player that the policy is, against an opponent. The seed picks it."""
        faces_one = self._opponent and len(self._players) > 1
        return self._players[self._seed % len(self._players)] if faces_one else None

    async def play(self, waiting: asyncio.Lock, images: list[str]) -> None:
        """Raises Overflow or RolloutFailed. Episodes queue at `waiting` for a server's room.

        `images` are the row's.
        """
        with self._agent.deadline_paused():
            step = await self._reset(waiting)
        self._players, self._agent.tools = step.get("players", []), step.get("tools", [])
        self._opening = self._opening_messages(step, images)
        if self._agent.tools:
            self._agent.messages = self._observe(None, step["observation"])
            await self._call_tools()
        else:
            await self._take_turns(step)

    async def _take_turns(self, step: Step) -> None:
        player = None
        while not step.get("done"):
            if "refused" not in step:
                player = step.get("player")
            view = self._observe(player, step["observation"])
            step = await self._step(player, await self._move(player, view))
            if self._refusals == MAX_REFUSALS:
                problem = f"{MAX_REFUSALS} refused actions in a row"
                if self._seat not in (None, player):
                    raise RolloutFailed("user_error", f"the opponent made {problem}")
                raise Overflow(problem)
        if not self._agent.turns:
            reason = "user_error" if self._seat else "bad_task"
            raise RolloutFailed(reason, "the episode ended before the model's first move")

    async def _reset(self, waiting: asyncio.Lock) -> Step:
        step: Step = {"full": True}
        if not waiting.locked():
            step = await self._instance.reset(self._seed)
        if step.get("full"):
            try:
                async with asyncio.timeout(self._patience), waiting:
                    while (step := await self._instance.reset(self._seed)).get("full"):
                        await asyncio.sleep(_POLL_SECONDS)
            except TimeoutError:
                problem = "the server had no free session within rollout.deadline"
                raise RolloutFailed("environment_error", problem) from None
        return step

    async def _move(self, player: str | None, view: list[Message]) -> str:
        if self._opponent and self._seat not in (None, player):
            with self._agent.deadline_paused():
                view.append(reply := await self._opponent.move(self._task.row, view))
        else:
            self._agent.messages = view
            reply = await self._agent.reply(None if self._seat else player)
        return str(reply["content"])

    async def _call_tools(self) -> None:
        agent = self._agent
        while True:
            reply = await agent.reply()
            for call in reply.get("tool_calls", ()):
                step = await self._step(None, call["function"])
                failed = "refused" in step or "failed" in step
                agent.add_result(call["id"], ToolResult(_as_text(step["observation"]), failed))
                if step.get("done"):
                    return
            if agent.has_unreadable_call(reply):
                agent.refuse_unreadable_call()
            elif not reply.get("tool_calls"):
                return

    async def _step(self, player: str | None, action: object) -> Step:
        step: Step = await self._instance.step(action)
        self._refusals = self._refusals + 1 if "refused" in step else 0
        if "refused" in step:
            self._agent.tool_errors += isinstance(action, str) and self._seat in (None, player)
            step["observation"] = f"Error: {one_line(step['refused'], 500)}"
            step["reward"] = self._settings.refused_reward or None
        if (reward := step.get("reward")) is not None:
            try:
                score = read_score(returned(reward))
            except ValueError as error:
                raise RolloutFailed("environment_error", f"as its reward, step {error}") from None
            self._add(player, score)
        return step

    def _add(self, player: str | None, score: Score) -> None:
        shares = score.parts | {"reward": score.total}
        if player:
            shares = score.parts or {player: score.total}
            for stranger in shares.keys() - set(self._players):
                problem = f"step gave a reward to {one_line(stranger, 80)}, who is no player"
                raise RolloutFailed("environment_error", problem)
        for name, share in shares.items():
            self._rewards[name] += share

    def _opening_messages(self, first: Step, images: list[str]) -> list[Message]:
        system = self._data.of_set(self._task.dataset).system
        if messages := prompt_if_any(self._task, self._data):
            messages = with_row_images(messages, images)
        else:
            # An environment that opens with an image has most likely made it of the row's.
            shown = "" if has_image(first.get("observation")) else "".join(images)
            messages = [said("system", system or ""), said("user", shown)]
        return _joined([said("system", first.get("instructions") or ""), *messages])

    def _observe(self, player: str | None, observation: object) -> list[Message]:
        """Adds an observation to what the player has seen and said, and returns all that."""
        if _is_conversation(observation):
            assert isinstance(observation, list)
            view = _joined([*self._opening, *observation])
        else:
            seen = said("user", _as_text(observation))
            view = self._views.get(player, self._opening)
            view = [*view, seen] if player in self._views else _joined([*view, seen])
        if not any(message["role"] == "user" for message in view):
            view.append({"role": "user", "content": "Begin."})
        self._views[player] = view
        return view


def _is_conversation(observation: object) -> bool:
    messages = observation if isinstance(observation, list) else []
    return bool(messages) and all(
        isinstance(each, dict) and "role" in each and isinstance(each.get("content"), str)
        for each in messages
    )


def _as_text(observation: object) -> str:
    return "" if observation is None else as_text(observation)


def _joined(messages: list[Message]) -> list[Message]:
    """Joins neighbours of one role and drops empty ones, since many templates refuse both."""
    joined: list[Message] = []
    for message in messages:
        if message["role"] not in ("system", "user"):
            joined.append(message)
        elif message["content"] and joined and joined[-1]["role"] == message["role"]:
            joined[-1] = message | {"content": f"{joined[-1]['content']}\n\n{message['content']}"}
        elif message["content"]:
            joined.append(message)
    return joined
