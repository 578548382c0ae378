"""Answering a request from the policy."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import replace

from rollstream.engines.interface import Generation, Sampling
from rollstream.producers.gateway.ask import Ask, Reply
from rollstream.producers.gateway.desk import Desk
from rollstream.producers.gateway.errors import ApiError
from rollstream.producers.gateway.exchange import Exchange
from rollstream.producers.recorder.prompts import Prompt
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.text.grammars import reply_grammar
from rollstream.text.reply_parser import Piece
from rollstream.text.reply_reader import ReplyReader, as_message

OnPieces = Callable[[int, list[Piece]], None]

# Below this the engine's arithmetic fails, and a caller means greedy anyway.
_LOWEST_TEMPERATURE = 1e-4


class Sampler:
    def __init__(self, desk: Desk, exchange: Exchange, prompt: Prompt, id: str) -> None:
        self._desk, self._exchange, self._prompt, self._id = desk, exchange, prompt, id
        self._ask = ask = exchange.ask
        self._tools = [] if ask.tool_choice == "none" else ask.tools
        if self._tools:
            desk.chat.require_tools()
        self._sampling = replace(_sampling(desk, ask, len(prompt.tokens)), grammar=self._grammar())

    async def replies(self, on_pieces: OnPieces = lambda *_: None) -> list[Reply]:
        """Returns once every choice is recorded. `on_pieces` is called for each token."""
        tasks = []
        try:
            images = await self._exchange.images_in(self._prompt)
            self._sampling = replace(self._sampling, images=images)
            tasks = [asyncio.create_task(self._sample(n, on_pieces)) for n in range(self._ask.n)]
            choices = await asyncio.gather(*tasks)
        except asyncio.CancelledError:
            self._desk.drop_turn(
                self._id, "client_gone", "the client hung up before the reply ended"
            )
            raise
        except InputError:
            raise
        except RollstreamError as error:
            self._desk.drop_turn(self._id, "engine_failed", str(error))
            raise ApiError(503, str(error), code="engine_failed") from error
        finally:
            for task in tasks:
                task.cancel()
        for number, (reply, generation) in enumerate(choices):
            await self._exchange.record(
                as_message(reply.pieces),
                (self._prompt.routed(generation.prompt_experts), generation.segments),
                id=f"{self._id}.{number}" if number else self._id,
                finish=reply.finish,
            )
        return [reply for reply, _ in choices]

    async def _sample(self, number: int, on_pieces: OnPieces) -> tuple[Reply, Generation]:
        ask = self._ask
        one_call = not ask.parallel_calls and self._sampling.grammar is None
        reader = ReplyReader(
            self._desk.chat, self._prompt.text, self._tools, ask.stop, one_call=one_call
        )

        def watch(token: int) -> bool:
            on_pieces(number, reader.feed(token))
            return reader.done

        sampling = replace(self._sampling, seed=self._sampling.seed + number)
        generation = await self._desk.engine.generate(self._prompt.tokens, sampling, watch)
        # A forced reply holds nothing but calls, so what is left is one that was cut off.
        only_calls = ask.tool_choice == "required" and bool(reader.pieces)
        on_pieces(number, [] if only_calls and generation.finish == "length" else reader.finish())
        tokens = sum(len(segment.tokens) for segment in generation.segments)
        reply = Reply(
            reader.pieces,
            "stop_string" if reader.stop_string else generation.finish,
            reader.stop_string,
            tokens,
            reader.reasoning_tokens,
        )
        return reply, generation

    def _grammar(self) -> str | None:
        ask, required = self._ask, self._ask.tool_choice == "required"
        if ask.schema is None and not required:
            if any(tool["function"].get("strict") for tool in self._tools):
                ask.notice("a tool's schema is enforced only where tool_choice forces a call")
            return None
        ask.notice(
            "a reply under a schema or a forced tool_choice is context, and is not trained on"
        )
        allowed = ask.allowed_tools
        tools = [t for t in self._tools if allowed is None or t["function"]["name"] in allowed]
        schema = None if required else ask.schema
        return reply_grammar(self._desk.chat, self._prompt.text, schema, tools, ask.parallel_calls)


def _sampling(desk: Desk, ask: Ask, prompt_tokens: int) -> Sampling:
    """The recipe fills in what the request leaves open, and caps its length."""
    defaults = desk.recipe.rollout
    temperature = defaults.temperature if ask.temperature is None else ask.temperature
    if forced := desk.settings.temperature:
        if ask.temperature not in (None, forced):
            ask.notice(f"gateway.temperature ({forced:g}) overrides the request's")
        temperature = forced
    if temperature < _LOWEST_TEMPERATURE:
        temperature = 0
        ask.notice("a reply at temperature 0 teaches nothing: gateway.temperature overrides it")
    if (ask.max_tokens or 0) > defaults.max_new_tokens:
        ask.notice(f"rollout.max_new_tokens limits a reply to {defaults.max_new_tokens} tokens")
    room = ask.max_total_tokens and ask.max_total_tokens - prompt_tokens
    return Sampling(
        max_new_tokens=min(filter(None, (ask.max_tokens, room, defaults.max_new_tokens))),
        temperature=temperature,
        top_p=defaults.top_p if ask.top_p is None else max(ask.top_p, 1e-9),
        top_k=ask.top_k or defaults.top_k,
        seed=secrets.randbits(62) if ask.seed is None else ask.seed,
        frequency_penalty=ask.frequency_penalty,
        presence_penalty=ask.presence_penalty,
        routes=desk.recipe.moe.routing_replay,
    )
