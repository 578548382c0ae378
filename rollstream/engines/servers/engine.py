"""The engine that samples from a run's SGLang or vLLM servers."""

import asyncio
import math
import resource
import time
from collections.abc import AsyncIterator, Collection
from contextlib import aclosing, asynccontextmanager, nullcontext, suppress
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from rollstream.concurrency import background_tasks
from rollstream.engines.grammar import Grammars
from rollstream.engines.interface import Generation, Sampling, Watch, check_request
from rollstream.engines.servers.api import Api, ServerRequest
from rollstream.engines.servers.client import ANSWER_SECONDS, Json, KeyRefused, ServerDown
from rollstream.engines.servers.images import PromptImages, server_images
from rollstream.engines.servers.keys import find_api_key
from rollstream.engines.servers.reply import ReplyRoutes, ServerReply, Token, segments_of
from rollstream.engines.servers.router import Router, Server
from rollstream.engines.servers.scoring import rescored
from rollstream.log.run_log import RunLog, only
from rollstream.log.topics import Topic
from rollstream.schemas.errors import InputError, RollstreamError, RunFailed, WeightsUnreadable
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Metric, StoredVersion
from rollstream.schemas.rollouts import Finish, Segment
from rollstream.text.model_files import ModelFacts, fetch_model

# A request that kills every server that it reaches must not be sent for ever.
MAX_ATTEMPTS = 8
STRAGGLER_SECONDS = 10.0
TOKENS_PER_ADAPTER = 512
"""A request keeps its adapter, so a reply is asked for in pieces, each from the newest."""
DRAWS_BEFORE_A_BAN = 4
"""A reply ends at a token that stands for an image, which is then drawn again. Where a ban would
change the log-probs, it comes only after so many draws, and for one token."""


class ServerEngine:
    def __init__(self, api: type[Api], recipe: Recipe, facts: ModelFacts) -> None:
        self.images = server_images(recipe)
        self._reserved = self.images.banned if self.images else frozenset[int]()
        key = partial(find_api_key, recipe)
        self.router = Router(
            api, recipe.run.name, recipe.servers.wait, recipe.rollout.max_batch, key
        )
        self._api = api
        self._recipe = recipe
        self._facts = facts

    async def generate(
        self, prompt: NDArray[np.int32], sampling: Sampling, watch: Watch | None = None
    ) -> Generation:
        """Samples a reply. If its server gives it up, it goes on from its last token on any."""
        check_request(prompt, sampling, self._facts.vocab_size, self._facts.context_length)
        images = None
        if self.images:
            images = await asyncio.to_thread(self.images.in_prompt, prompt, sampling.images)
        elif sampling.images:
            raise InputError("a prompt has images, and model.images is not set")
        tokens: list[Token] = []
        routes = ReplyRoutes() if sampling.routes else None
        fruitless = 0
        while True:
            context = np.append(prompt, np.array([each.id for each in tokens], np.int32))
            before = len(tokens)
            try:
                async with self.router.lease(context) as server:
                    stuck = fruitless >= DRAWS_BEFORE_A_BAN
                    finish = await self._ask(
                        server, context, images, sampling, watch, tokens, routes, stuck
                    )
                if finish:
                    segments = await self._segments(prompt, images, tokens, sampling)
                    reply = Generation(segments, finish)
                    return (
                        await self._with_routes(prompt, images, reply, routes) if routes else reply
                    )
                fault = f"{server.api} aborted it"
            except ServerDown as error:
                fault = str(error)
            except KeyRefused as error:  # no fault of this one task
                raise RunFailed(str(error)) from None
            if sampling.grammar and not watch:
                tokens.clear()  # a server cannot begin in the middle of a grammar
                if routes:
                    routes.keep(len(prompt))
            fruitless = 0 if len(tokens) > before else fruitless + 1
            if fruitless == MAX_ATTEMPTS or (sampling.grammar and tokens):
                raise RollstreamError(f"a reply could not be completed: {fault}")

    async def load(self, weights: StoredVersion) -> None:
        """Waits for the servers' followers to load the version, and then uses only those."""
        router, wait = self.router, self._recipe.servers.wait
        promoted = self._recipe.promotes
        before = set(router.versions)

        def arrived() -> bool:
            # A follower skips to the newest version, or to the served one, which may be older.
            now = set(router.versions)
            if promoted:
                return weights.version in now or bool(before and now - before)
            return max(now, default=-1) >= weights.version

        def no_stragglers() -> bool:
            return not any(router.least_version <= v < weights.version for v in router.versions)

        try:
            await router.wait_until(arrived, wait)
        except TimeoutError:
            kind = self._api.kind
            raise WeightsUnreadable(
                f"no {kind.title} server has loaded version {weights.version} in {wait:g} s "
                f"({kind.engine}.wait)"
            ) from None
        if promoted:
            router.promoted = weights.version
            return
        # Or the first to load it would get all the work that the version has set free.
        with suppress(TimeoutError):
            await router.wait_until(no_stragglers, STRAGGLER_SECONDS)
        router.least_version = weights.version

    async def close(self) -> None:
        await self.router.close()

    async def _ask(
        self,
        server: Server,
        context: NDArray[np.int32],
        images: PromptImages | None,
        sampling: Sampling,
        watch: Watch | None,
        tokens: list[Token],
        routes: ReplyRoutes | None,
        stuck: bool,
    ) -> Finish | None:
        """Sends one request and adds to `tokens`, also when it fails. None if the reply goes on."""
        api, capabilities = server.api, server.capabilities
        if tokens and tokens[-1].id in self._facts.end_tokens:
            return "stop"
        total = min(capabilities.max_total, self._facts.context_length)
        room = min(sampling.max_new_tokens - len(tokens), total - len(context))
        if len(context) > capabilities.max_prompt or room < 1:
            if tokens:
                return "length"
            raise InputError(
                f"a prompt of {len(context):,} tokens is over the {capabilities.max_prompt:,} "
                f"that {server.api} takes"
            )
        if sampling.grammar and not capabilities.grammars:
            raise InputError(f"{api} needs {api.grammar_flags} for a schema")
        room_in_prompt = capabilities.max_prompt - len(context)
        piece = _next_piece(sampling, room, room_in_prompt) if api.adapter else room
        reserved = self._reserved
        biased = bool(reserved) and stuck and not (api.bans_after_logprobs or sampling.grammar)
        piece = 1 if biased else piece
        request = ServerRequest(
            context,
            sampling,
            max_new_tokens=piece,
            end_tokens=self._facts.end_tokens | reserved,
            stream=watch is not None,
            seeded=capabilities.seeded,
            routes_from=routes.first_missing(api, capabilities) if routes else None,
            images=images,
            banned=reserved if biased or api.bans_after_logprobs else (),
        )
        reply = api.reply(api, self.router.run, server.version, sampling.top_logprobs)
        if images and request.stream and not api.streams_echo:
            await api.check_prompt(context, images)
        elif images:
            reply.unconfirmed = context
        before = len(tokens)
        try:
            stopped = await _receive(api, api.body_of(request), reply, watch, tokens, reserved)
        finally:
            if biased:  # the masks set a token without a number aside
                tokens[before:] = [each._replace(logprob=math.nan) for each in tokens[before:]]
        if routes:
            # An abort may come between a token and its route.
            with suppress(RunFailed) if reply.finish == "abort" else nullcontext():
                routes.take(api, reply, len(context) + len(reply.tokens))
        if not stopped and (taken := len(tokens) - before) < len(reply.tokens):  # a reserved one
            if routes:
                routes.keep(len(context) + taken)
            return None
        if stopped or (tokens and reply.finish == "stop"):
            return "stop"
        if reply.finish is None:
            raise ServerDown(f"{server.api} broke a reply off")
        return "length" if tokens and reply.finish == "length" and piece == room else None

    async def _segments(
        self,
        prompt: NDArray[np.int32],
        images: PromptImages | None,
        tokens: list[Token],
        sampling: Sampling,
    ) -> list[Segment]:
        given = self._api.gives_logprobs(sampling)
        segments = segments_of(tokens, sampling, given and sampling.temperature > 0)
        if sampling.grammar and any(each.sampled for each in segments):
            return await asyncio.to_thread(self._under_grammar, segments, sampling.grammar)
        if not given and sampling.temperature == 1 and not sampling.grammar:
            return await rescored(self.router, prompt, segments, images)
        return segments

    def _under_grammar(self, segments: list[Segment], grammar: str) -> list[Segment]:
        """Adds each token's allowed set, which a server's log-probs are over but it does not tell.

        The grammar is followed again here. If it forbids what the server sampled, the two read it
        differently, and the reply is context.
        """
        guide = self._grammars.guide(grammar)
        if all(guide.take(token) for each in segments for token in each.tokens.tolist()):
            return guide.split(segments)
        return [each.model_copy(update={"logprobs": None}) for each in segments]

    @cached_property
    def _grammars(self) -> Grammars:
        folder = fetch_model(self._recipe.model.path, weights=False)
        ends = self._api.grammar_ends(folder, self._facts.end_tokens)
        return Grammars(folder, self._facts.vocab_size, ends)

    async def _with_routes(
        self,
        prompt: NDArray[np.int32],
        images: PromptImages | None,
        reply: Generation,
        routes: ReplyRoutes,
    ) -> Generation:
        tokens = np.concatenate([prompt, *(each.tokens for each in reply.segments)])
        if not routes.covers(len(tokens)) and self.router.versions:
            # The reply is worth more than its routes.
            with suppress(RollstreamError, TimeoutError):
                async with asyncio.timeout(ANSWER_SECONDS):
                    await self._read_routes(tokens, images, routes)
        edges = accumulate((len(each.tokens) for each in reply.segments), initial=len(prompt))
        segments = [
            segment.model_copy(update={"experts": routes.of(*span)})
            for segment, span in zip(reply.segments, pairwise(edges), strict=True)
        ]
        return Generation(segments, reply.finish, routes.of(0, len(prompt)))

    async def _read_routes(
        self, tokens: NDArray[np.int32], images: PromptImages | None, routes: ReplyRoutes
    ) -> None:
        """Gets by one prefill the routes that a stream which was left early has not told."""
        async with self.router.lease(tokens) as server:
            api, context = server.api, tokens[:-1][: server.capabilities.max_prompt]
            reply = api.reply(api, self.router.run, server.version)
            start = routes.first_missing(api, server.capabilities)
            reply.experts = await api.routes_of(context, start, images)
            routes.take(api, reply, len(context) + 1)


def _next_piece(sampling: Sampling, room: int, room_in_prompt: int) -> int:
    """The tokens to ask one adapter for. Grammars and penalties do not survive a new request."""
    whole = sampling.grammar or sampling.is_penalised
    return room if whole or room_in_prompt < TOKENS_PER_ADAPTER else min(room, TOKENS_PER_ADAPTER)


async def _receive(
    api: Api,
    body: Json,
    reply: ServerReply,
    watch: Watch | None,
    tokens: list[Token],
    reserved: Collection[int],
) -> bool:
    """Adds what the watch has seen to `tokens`, also when it fails. True if the watch ended it."""
    shown, stopped = 0, False
    try:
        async with aclosing(api.generate(body)) as events:
            async for event in events:
                reply.take(event)
                while shown < len(reply.tokens) and not stopped:
                    if reply.tokens[shown].id in reserved:
                        break
                    shown += 1
                    stopped = bool(watch and watch(reply.tokens[shown - 1].for_watch))
                    if stopped and reply.finish is None:
                        await api.cut_short(reply)
                # Across an update, only the end of the stream tells each token's version.
                if stopped and reply.tokens[shown - 1].version is not None:
                    break
    except ServerDown:
        if not stopped:
            raise
    finally:
        tokens += reply.tokens[:shown]
    return stopped


@asynccontextmanager
async def open_engine(
    api: type[Api], recipe: Recipe, facts: ModelFacts, log: RunLog
) -> AsyncIterator[ServerEngine]:
    allow_many_connections()
    await asyncio.to_thread(server_images, recipe)  # the processor takes seconds to load, once
    engine = ServerEngine(api, recipe, facts)
    try:
        # Known servers stay in use while the broker is away.
        async with background_tasks(partial(_hear_announcements, log, engine.router)):
            yield engine
    finally:
        await engine.close()


async def _hear_announcements(log: RunLog, router: Router) -> NoReturn:
    recent = await log.offsets_at(Topic.METRICS, time.time() - 5)
    async with log.reader(Topic.METRICS, recent, skip_deleted=True) as reader:
        while True:
            for metric in only(Metric, await reader.poll(1.0)):
                router.hear(metric)


def allow_many_connections() -> None:
    """Raises the limit on open files: each reply takes one, and 1,024 is below a GPU's batch."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
