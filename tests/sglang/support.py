"""A stand-in for an SGLang server, whose faults a test can script. It counts up from the prompt."""

import asyncio
import json
from contextlib import asynccontextmanager
from pathlib import Path

import numpy as np
from aiohttp import web

from rollstream.engines.sglang.engine import SGLangEngine
from rollstream.engines.sglang.router import Abilities
from tests.support.records import FACTS, recipe
from tests.support.tiny import CONTEXT

RUN = "run"
ABLE = Abilities(max_prompt=CONTEXT - 7, max_total=CONTEXT, grammars=True, seeded=False)


def ids(*tokens):
    return np.array(tokens, np.int32)


def tokens_of(generation):
    return [token for segment in generation.segments for token in segment.tokens.tolist()]


def spans_of(generation):
    return [(segment.version, len(segment.tokens)) for segment in generation.segments]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


class Stub:
    def __init__(self, label=f"{RUN}/0", model=""):
        self.label, self.port = label, 0
        self.info = {"model_path": str(model), "max_req_input_len": 506, "max_req_len": 512}
        self.requests, self.calls, self.loaded = [], [], []
        self.canned = {}
        """By path: status, content type and body."""
        self.hold_after = None
        """Replies wait at this length until it is unset."""
        self.held = 0
        self.frozen = False
        self.abort_after = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    async def start(self):
        app = web.Application()
        app.router.add_route("*", "/{path}", self._answer)
        self._runner = web.AppRunner(app, shutdown_timeout=0.01, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        self.port = self._runner.addresses[0][1]
        return self

    async def stop(self):
        await self._runner.cleanup()

    async def _answer(self, request):
        path, body = request.path, await request.json() if request.method == "POST" else None
        await until(lambda: not self.frozen)
        if body is not None:
            (self.requests if path == "/generate" else self.calls).append(
                body if path == "/generate" else (path, body)
            )
        if path in self.canned:
            status, kind, text = self.canned[path]
            return web.Response(status=status, body=text.encode(), headers={"Content-Type": kind})
        if path == "/generate":
            return await self._generate(request, body)
        if path == "/update_weights_from_disk":
            self.label = body["weight_version"]
            self.loaded.append(sorted(each.name for each in Path(body["model_path"]).iterdir()))
        return web.json_response(self.info | {"weight_version": self.label})

    async def _generate(self, request, body):
        stream = web.StreamResponse()
        if body["stream"]:
            await stream.prepare(request)
        sampled, spans = [], []
        for number in range(1, (limit := body["sampling_params"]["max_new_tokens"]) + 1):
            self.held += 1
            try:
                await until(lambda: len(sampled) != self.hold_after)
            finally:
                self.held -= 1
            sampled.append([-number / 8, body["input_ids"][-1] + number, None])
            spans.append({"version": self.label, "start": number - 1, "end": number})
            finish = "abort" if number == self.abort_after else "length" * (number == limit)
            meta = {"weight_version": self.label, "finish_reason": None}
            meta |= {"output_token_logprobs": sampled, "completion_tokens": number}
            meta |= {"finish_reason": {"type": finish}, "weight_versions": spans} if finish else {}
            if body["stream"]:
                await stream.write(f"data: {json.dumps({'meta_info': meta})}\n\n".encode())
            if finish:
                break
        return stream if body["stream"] else web.json_response({"meta_info": meta})


@asynccontextmanager
async def engine_on(*servers, facts=FACTS, able=ABLE, **sections):
    """The servers are started, and known to the engine."""
    engine = SGLangEngine(recipe(run={"name": RUN}, **sections), facts)
    try:
        for server in servers:
            engine.router.hear(able.announce((await server.start()).url, 0))
        await until(lambda: len(engine.router.versions) == len(servers))
        yield engine
    finally:
        await engine.close()
        for server in servers:
            server.frozen = False
            await server.stop()
