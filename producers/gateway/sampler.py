"""Answering a request from the policy."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from rollstream.engines.interface import Generation
from rollstream.producers.gateway.chat_request import ChatReply
from rollstream.producers.gateway.context import GatewayContext
from rollstream.producers.gateway.errors import ApiError
from rollstream.producers.gateway.exchange import Exchange
from rollstream.producers.gateway.logprobs import TextScorer
from rollstream.producers.gateway.readers import reader_for
from rollstream.producers.gateway.sampling_settings import reply_limit, sampling_for
from rollstream.producers.gateway.untrained import why_not_sampled
from rollstream.producers.recorder.prompts import Prompt
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.text.grammars import reply_grammar
from rollstream.text.reply_parser import Piece
from rollstream.text.reply_reader import as_message

OnPieces = Callable[[int, list[Piece]], None]


class Sampler:
    def __init__(self, desk: GatewayContext, exchange: Exchange, prompt: Prompt, id: str) -> None:
        self._desk, self._exchange, self._prompt, self._id = desk, exchange, prompt, id
        self._ask = ask = exchange.ask
        self._tools = [] if ask.tool_choice == "none" else ask.tools
        if self._tools:
            desk.chat.require_tools()
        self._limit = reply_limit(desk, ask, len(prompt.tokens))
        sampling = sampling_for(desk, ask, exchange.session, self._limit)
        grammar = self._grammar(sampling.max_new_tokens)
        self._sampling = replace(sampling, grammar=grammar, top_logprobs=ask.top_logprobs)

    async def replies(self, on_pieces: OnPieces = lambda *_: None) -> list[ChatReply]:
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
        engine = self._desk.recipe.rollout.engine
        for number, (reply, generation) in enumerate(choices):
            await self._exchange.record(
                as_message(reply.pieces),
                (self._prompt.routed(generation.prompt_experts), generation.segments),
                id=f"{self._id}.{number}" if number else self._id,
                finish=reply.finish,
                untrained=why_not_sampled(generation.segments, self._sampling, engine),
            )
        return [reply for reply, _ in choices]

    async def _sample(self, number: int, on_pieces: OnPieces) -> tuple[ChatReply, Generation]:
        ask = self._ask
        one_call = not ask.parallel_calls and self._sampling.grammar is None
        reader = reader_for(self._desk.chat, self._prompt, ask, self._tools, one_call=one_call)
        scorer = TextScorer(self._desk.chat, ask.top_logprobs)

        def watch(token: int) -> bool:
            on_pieces(number, scorer.take(token, reader.feed(token)))
            return reader.done

        sampling = replace(self._sampling, seed=self._sampling.seed + number)
        generation = await self._desk.engine.generate(self._prompt.tokens, sampling, watch)
        # A forced reply holds nothing but calls, so what is left is one that was cut off.
        only_calls = ask.tool_choice == "required" and bool(reader.pieces)
        last = [] if only_calls and generation.finish == "length" else reader.finish()
        on_pieces(number, scorer.finish(generation, last))
        tokens = sum(len(segment.tokens) for segment in generation.segments)
        if generation.finish == "length" and not reader.stop_string:
            # An engine may have less room than the model has.
            cause = self._limit.name if tokens >= self._limit.tokens else "the engine's context"
            self._exchange.announce(f"a reply was cut at {cause}")
        reply = ChatReply(
            scorer.pieces,
            "stop_string" if reader.stop_string else generation.finish,
            reader.stop_string,
            tokens,
            reader.reasoning_tokens,
        )
        return reply, generation

    def _grammar(self, limit: int) -> str | None:
        ask, required = self._ask, self._ask.tool_choice == "required"
        if ask.schema is None and not required:
            if any(tool["function"].get("strict") for tool in self._tools):
                ask.notice("a tool's schema is enforced only where tool_choice forces a call")
            return None
        allowed = ask.allowed_tools
        tools = [t for t in self._tools if allowed is None or t["function"]["name"] in allowed]
        schema = None if required else ask.schema
        chat, prompt = self._desk.chat, self._prompt.text
        return reply_grammar(chat, prompt, schema, tools, ask.parallel_calls, limit, ask.notice)
