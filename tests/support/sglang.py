"""A stand-in for an SGLang server, whose faults a test can script. It counts up from the prompt."""

import asyncio
import base64
import json
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from aiohttp import web
from safetensors.torch import load_file

from rollstream.engines.servers.capabilities import Capabilities
from rollstream.engines.servers.engine import ServerEngine
from rollstream.engines.sglang.api import SGLangApi
from rollstream.schemas.rollouts import Group, Segment
from tests.support.records import FACTS, recipe, trajectory
from tests.support.tiny import CONTEXT, VOCAB_SIZE

RUN = "run"
ABLE = Capabilities(max_prompt=CONTEXT - 7, max_total=CONTEXT, grammars=True, seeded=False)
ROUTING = replace(ABLE, route_layers=2, route_experts=2)


def ids(*tokens):
    return np.array(tokens, np.int32)


def tokens_of(generation):
    return [token for segment in generation.segments for token in segment.tokens.tolist()]


def spans_of(generation):
    return [(segment.version, len(segment.tokens)) for segment in generation.segments]


def branched_group(name="g", version=0, temperature=1.0):
    """A tree with a shared reply, a tool's answer, a greedy reply, a dead end and two roots."""

    def given(*tokens, **fields):
        return Segment(tokens=list(tokens), **fields)

    def sampled(*tokens, **fields):
        fields = {"version": version, "temperature": temperature} | fields
        return given(*tokens, logprobs=[-5.0] * len(tokens), **fields)

    tree = [given(2, 20, 3), sampled(9, 14), given(30, 7), sampled(11, 25, 4)]
    tree += [sampled(12, parent=1), sampled(13, 15, temperature=0), sampled(16), given(17)]
    tree += [given(5, parent=-1), sampled(18, 19), sampled(21, parent=0)]
    line = [given(2, 20, 3), sampled(22, VOCAB_SIZE - 1, 23)]
    rollouts = [trajectory(name, n, float(n), segments=each) for n, each in enumerate([tree, line])]
    return Group(group=name, trajectories=rollouts, advantages=[-1.0, 1.0])


def sampled_paths(group):
    """For each sampled token, all tokens up to it and itself."""
    for rollout in group.trajectories:
        paths = []
        for segment, parent in zip(rollout.segments, rollout.parents(), strict=True):
            before = paths[parent] if parent >= 0 else []
            paths.append(path := before + segment.tokens.tolist())
            if segment.sampled:
                yield from (path[: end + 1] for end in range(len(before), len(path)))


def stub_logprob(path, label):
    """Of the last token. It tells contexts and versions apart."""
    return -4.0 - sum(n * token for n, token in enumerate(path, 1)) / 4096 - ord(label[-1]) / 256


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
        self.first_expert = 0
        """At position p, layer 1 uses this expert and the one p + 1 above. Layer 0 is dense."""
        self.next_labels = []
        """One is taken after each request for scores."""
        self.adapters = {}
        """By name, the tensors of those that are loaded."""
        self._using = Counter()
        self._adapter_lock = asyncio.Lock()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    async def start(self):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._answer)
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
            return await self._with_adapter(request, body)
        if path in ("/load_lora_adapter", "/unload_lora_adapter"):
            async with self._adapter_lock:
                return await self._change_adapters(body["lora_name"], body.get("lora_path"))
        if path == "/v1/models":
            cards = [{"id": name, "parent": "base"} for name in self.adapters]
            return web.json_response({"data": [{"id": "base", "parent": None}, *cards]})
        if path == "/update_weight_version":
            self.label = body["new_version"]
        if path == "/update_weights_from_disk":
            self.label = body["weight_version"]
            self.loaded.append(sorted(each.name for each in Path(body["model_path"]).iterdir()))
        return web.json_response(self.info | {"weight_version": self.label})

    async def _with_adapter(self, request, body):
        if (name := body.get("lora_path")) and name not in self.adapters:
            error = {"message": f"Got LoRA adapter that has never been loaded: {name}", "code": 400}
            if body.get("stream"):
                return web.Response(text=f"data: {json.dumps({'error': error})}\n\n")
            return web.json_response({"error": error}, status=400)
        self._using[name] += 1
        try:
            if "logprob_start_len" in body:
                return web.json_response({"meta_info": self._score(body)})
            return await self._generate(request, body)
        finally:
            self._using[name] -= 1

    async def _change_adapters(self, name, folder):
        """An unload takes the name away at once, and answers when its last request has ended."""
        if not self.info.get("enable_lora") or bool(folder) == (name in self.adapters):
            return web.json_response({"success": False, "error_message": "refused"}, status=400)
        if folder:
            self.adapters[name] = load_file(Path(folder, "adapter_model.safetensors"))
        else:
            del self.adapters[name]
            await until(lambda: not self._using[name])
        return web.json_response({"success": True})

    def _score(self, body):
        tokens, label = body["input_ids"], self.label
        self.label = self.next_labels.pop(0) if self.next_labels else label
        echoes = [token % (VOCAB_SIZE - 1) for token in tokens]  # as SGLang clips them
        used = body.get("lora_path") or label
        entries = [[stub_logprob(tokens[: n + 1], used), t, None] for n, t in enumerate(echoes)]
        entries = entries[body["logprob_start_len"] :]
        entries[0][0] = None
        meta = {"finish_reason": {"type": "length"}, "weight_version": label}
        return meta | {"input_token_logprobs": entries}

    def _routes(self, body, sampled):
        positions = range(body["routed_experts_start_len"], len(body["input_ids"]) + sampled - 1)
        rows = [[0, 0, self.first_expert + p + 1, self.first_expert] for p in positions]
        return base64.b64encode(np.array(rows, "<i4").tobytes()).decode()

    async def _generate(self, request, body):
        body = {"stream": False} | body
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
            if body.get("top_logprobs_num"):
                meta["output_top_logprobs"] = [[each, [None, 0, None]] for each in sampled]
            if finish and body.get("return_routed_experts"):
                meta["routed_experts"] = self._routes(body, number)
            if body["stream"]:
                await stream.write(f"data: {json.dumps({'meta_info': meta})}\n\n".encode())
            if finish:
                break
        return stream if body["stream"] else web.json_response({"meta_info": meta})


@asynccontextmanager
async def engine_on(*servers, facts=FACTS, able=ABLE, **sections):
    """The servers are started, and known to the engine."""
    engine = ServerEngine(SGLangApi, recipe(run={"name": RUN}, **sections), facts)
    try:
        for server in servers:
            engine.router.hear(able.announce((await server.start()).url, 0, "sglang"))
        await until(lambda: len(engine.router.versions) == len(servers))
        yield engine
    finally:
        await engine.close()
        for server in servers:
            server.frozen = False
            await server.stop()
