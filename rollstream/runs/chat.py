"""A conversation with a version of a run."""

import secrets
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from typing import NamedTuple

from rollstream.data.messages import said, text_and_calls
from rollstream.data.prompts import system_for
from rollstream.engines.interface import Sampling
from rollstream.events import Notify
from rollstream.producers.policy.loading import Policy, open_policy
from rollstream.producers.recorder.prompts import (
    Prompt,
    PromptTooLong,
    exact_prompt,
    require_room,
)
from rollstream.producers.recorder.turn_tree import Node
from rollstream.producers.recorder.turns import record_turn
from rollstream.schemas.conversations import Message
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.text.reply_parser import Piece
from rollstream.text.reply_reader import ReplyReader, as_message

MIN_REPLY_TOKENS = 256  # a run's own limit may suit only its task


class Reply(NamedTuple):
    text: str
    cut_after: int | None
    """The number of tokens, if that limit ended it."""


def require_temperature(temperature: float | None) -> None:
    if temperature is not None and temperature != 0 and not 1e-6 <= temperature <= 100:
        raise InputError("--temperature must be 0, which is greedy, or from 0.000001 to 100")


@asynccontextmanager
async def open_chat(recipe: Recipe, notify: Notify) -> AsyncIterator["ChatSession"]:
    """Loads the recipe's model. A version's weights go into the session's `policy.engine`."""
    if recipe.algorithm == "reward_model":
        raise InputError(f"the run {recipe.run.name!r} trained a reward model, which cannot talk")
    async with open_policy(recipe, notify=notify) as policy:
        yield ChatSession(recipe, policy, notify)


class ChatSession:
    """One conversation at a time, prompted as the run prompted its model."""

    def __init__(self, recipe: Recipe, policy: Policy, notify: Notify) -> None:
        self.policy, self._data, self._notify = policy, recipe.data, notify
        self._rollout = recipe.rollout
        self._max_tokens = max(recipe.rollout.max_new_tokens, MIN_REPLY_TOKENS)
        self._is_plain = recipe.offline and not recipe.data.chat
        self._system = system_for([], recipe.data.system)
        self._turns: list[Message] = []
        self._last: dict[Node, Message] = {}
        """The turn whose sampled tokens the next one goes on from, as in the gateway."""

    def start_over(self, history: list[Message]) -> None:
        """Begins another conversation, in which these messages have been said."""
        own_system = [each for each in history if each["role"] == "system"]
        self._system = own_system or system_for([], self._data.system)
        self._turns, self._last = [each for each in history if each not in own_system], {}

    async def answer(
        self,
        line: str,
        temperature: float | None = None,
        show: Callable[[Iterable[Piece]], None] = lambda pieces: None,
    ) -> Reply:
        """Samples the reply to a user's line. `show` gets its pieces as they come."""
        line += self._data.suffix
        if self._is_plain:
            turns, prompt = list[Message](), self._as_it_is(line)
        else:
            turns, prompt = self._fitted([*self._turns, said("user", line)])
        room = min(self._max_tokens, self.policy.context_length - len(prompt.tokens))
        sampling = Sampling(
            max_new_tokens=room,
            temperature=self._rollout.temperature if temperature is None else temperature,
            top_p=self._rollout.top_p,
            top_k=self._rollout.top_k,
            seed=secrets.randbits(62),
        )
        reader = ReplyReader(self.policy.chat, prompt.text)

        def watch(token: int) -> bool:
            show(reader.feed(token))
            return False

        reply = await self.policy.engine.generate(prompt.tokens, sampling, watch)
        show(reader.finish())
        message = as_message(reader.pieces)
        fields = {"conversation": "chat", "id": "chat", "reply": message, "finish": reply.finish}
        last = record_turn(turns, [], (prompt, reply.segments), (), **fields)
        self._turns, self._last = [*turns, message], {last: message}
        return Reply(text_and_calls(message), room if reply.finish == "length" else None)

    def _as_it_is(self, line: str) -> Prompt:
        """The line alone: a run that trained without the template knows no turns."""
        chat = self.policy.chat
        prompt = Prompt(line, chat.encode_document(line))
        require_room(prompt, self.policy.context_length)
        return prompt

    def _fitted(self, turns: list[Message]) -> tuple[list[Message], Prompt]:
        """The prompt, without as many old exchanges as it takes to leave room for a reply."""
        chat, context = self.policy.chat, self.policy.context_length
        wanted = min(self._max_tokens, context // 4)
        while True:
            text = chat.render([*self._system, *turns])
            try:
                prompt = exact_prompt(chat, text, self._last, context)
                require_room(prompt, context - wanted if turns[1:] else context)
            except PromptTooLong:
                if not turns[1:]:
                    raise
                turns = turns[2:]
            else:
                if len(turns) <= len(self._turns):
                    self._notify("(the context is full: the oldest turns are left out)")
                return turns, prompt
