"""`rollstream chat`: a conversation with a run's version, one line of standard input a turn."""

import asyncio
import io
import json
import logging
import secrets
import sys
from collections.abc import Iterable, Iterator
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

from rollstream.data.messages import said
from rollstream.data.prompts import system_for
from rollstream.engines.interface import Sampling
from rollstream.processes.interrupts import run_until_interrupted
from rollstream.producers.policy.loading import Policy, open_policy
from rollstream.producers.recorder.prompts import (
    Prompt,
    PromptTooLong,
    exact_prompt,
    require_room,
)
from rollstream.producers.recorder.turn_tree import Node
from rollstream.producers.recorder.turns import record_turn
from rollstream.runs.versions import find_version, still_kept
from rollstream.schemas.conversations import Message
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.terminal import note, printable
from rollstream.text.reply_parser import Piece, Reasoning, ToolCall
from rollstream.text.reply_reader import ReplyReader, as_message

MIN_REPLY_TOKENS = 256  # a run's own limit may suit only its task


def command(
    run: str, bootstrap: str | None, version: int | str | None, temperature: float | None
) -> None:
    if temperature is not None and temperature != 0 and not 1e-6 <= temperature <= 100:
        raise InputError("--temperature must be 0, which is greedy, or from 0.000001 to 100")
    logging.disable()
    found = run_until_interrupted(find_version(run, bootstrap, version))
    recipe = found.recipe
    if recipe.algorithm == "reward_model":
        raise InputError(f"the run {recipe.run.name!r} trained a reward model, which cannot talk")

    async def start(stack: AsyncExitStack) -> Policy:
        policy = await stack.enter_async_context(open_policy(recipe))
        latest = await still_kept(found, run, bootstrap, version)
        await policy.engine.load(latest.fetch())
        note(f"talking to version {latest.stored.version} of {recipe.run.name}; Ctrl-D ends")
        return policy

    # The loop rests between turns, so that Ctrl-C also reaches a read that is waiting.
    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        try:
            conversation = ChatSession(recipe, runner.run(start(stack)), temperature)
            for line in _lines():
                try:
                    runner.run(conversation.answer(line))
                except PromptTooLong as error:
                    if not sys.stdin.isatty():
                        raise
                    note(f"not sent: {error}")
        finally:
            runner.run(stack.aclose())


class ChatSession:
    def __init__(self, recipe: Recipe, policy: Policy, temperature: float | None) -> None:
        rollout = recipe.rollout
        self._policy, self._data = policy, recipe.data
        self._sampling = Sampling(
            max_new_tokens=max(rollout.max_new_tokens, MIN_REPLY_TOKENS),
            temperature=rollout.temperature if temperature is None else temperature,
            top_p=rollout.top_p,
            top_k=rollout.top_k,
        )
        self._turns: list[Message] = []
        self._last: dict[Node, Message] = {}
        """The turn whose sampled tokens the next one goes on from, as in the gateway."""
        self._is_plain = recipe.offline and not recipe.data.chat

    async def answer(self, line: str) -> None:
        """Prints the reply as it is sampled."""
        line += self._data.suffix
        if self._is_plain:
            turns, prompt = list[Message](), self._as_it_is(line)
        else:
            turns, prompt = self._fitted([*self._turns, said("user", line)])
        room = min(self._sampling.max_new_tokens, self._policy.context_length - len(prompt.tokens))
        sampling = replace(self._sampling, max_new_tokens=room, seed=secrets.randbits(62))
        reader = ReplyReader(self._policy.chat, prompt.text)

        def watch(token: int) -> bool:
            _show(reader.feed(token))
            return False

        reply = await self._policy.engine.generate(prompt.tokens, sampling, watch)
        _show(reader.finish())
        print(flush=True)
        if reply.finish == "length":
            note(f"(cut after {room:,} tokens)")
        message = as_message(reader.pieces)
        fields = {"conversation": "chat", "id": "chat", "reply": message, "finish": reply.finish}
        last = record_turn(turns, [], (prompt, reply.segments), (), **fields)
        self._turns, self._last = [*turns, message], {last: message}

    def _as_it_is(self, line: str) -> Prompt:
        """A run that trained without the template knows neither it nor earlier turns."""
        chat = self._policy.chat
        prompt = Prompt(line, chat.encode_document(line))
        require_room(prompt, self._policy.context_length)
        return prompt

    def _fitted(self, turns: list[Message]) -> tuple[list[Message], Prompt]:
        """Without as many of the oldest exchanges as it takes to leave room for a reply."""
        chat, context = self._policy.chat, self._policy.context_length
        wanted = min(self._sampling.max_new_tokens, context // 4)
        while True:
            text = chat.render([*system_for(turns, self._data.system), *turns])
            try:
                prompt = exact_prompt(chat, text, self._last, context)
                require_room(prompt, context - wanted if turns[1:] else context)
            except PromptTooLong:
                if not turns[1:]:
                    raise
                turns = turns[2:]
            else:
                if len(turns) <= len(self._turns):
                    note("(the context is full: the oldest turns are left out)")
                return turns, prompt


def _lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")  # no tokenizer takes bytes that are not text
    at_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if at_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` its editing keys)
    with suppress(EOFError):
        while True:
            if line := input("> " if at_terminal else "").strip():
                yield line
    if at_terminal:
        print()


def _show(pieces: Iterable[Piece]) -> None:
    for piece in pieces:
        if isinstance(piece, ToolCall):
            text = f"{piece.name}({json.dumps(piece.arguments, ensure_ascii=False)})"
        else:
            text = piece.text
        stream = sys.stderr if isinstance(piece, Reasoning) else sys.stdout
        parts = (printable(part, keep_lines=True) for part in text.split("\t"))
        print(*parts, sep="\t", end="", file=stream, flush=True)  # code may be indented with tabs
