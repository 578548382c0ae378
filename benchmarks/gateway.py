"""What the gateway adds, with an engine that answers at once: errors, latency and log bytes.

The gateway runs in a process of its own, on a real broker, with SmolLM2's tokenizer and template.
Beside it, in the same process, a bare server gives a fixed reply: the difference is the gateway's.
"""

import asyncio
import json
import logging
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import aiohttp
import numpy as np
from aiohttp import web

from benchmarks.harness import machine
from rollstream.engines.interface import Generation, Sampling, Watch
from rollstream.log.broker import writable_log
from rollstream.log.cluster import Cluster
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.producers.gateway.gateway import open_gateway
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.services import KafkaSettings
from rollstream.schemas.rollouts import Segment, Trajectory
from rollstream.text.chat import Chat
from rollstream.text.model_files import fetch_model

MODEL, ADMIN = "HuggingFaceTB/SmolLM2-135M-Instruct", "benchmark"
CONVERSATIONS, TURNS_EACH, LONG_TURNS = 500, 8, 200
REPLY_TOKENS, CONTEXT = 32, 32_768
MAX_ADDED_MS, MAX_GROWTH = 15, 1.1

_WORDS = Path(__file__).parents[1].joinpath("LICENSE").read_text().split()


def _recipe(folder: str, bootstrap: str | None = None) -> Recipe:
    gateway = {"port": 0, "admin_key": ADMIN, "settle": 0}
    sections = {"model": {"path": MODEL}, "kafka": {"bootstrap": bootstrap}, "gateway": gateway}
    return Recipe.model_validate({"run": {"name": "bench", "dir": folder}} | sections)


def _sentence(words: int) -> str:
    return " ".join(random.choices(_WORDS, k=words))


class InstantEngine:
    def __init__(self, chat: Chat) -> None:
        end = max(chat.end_tokens)
        texts = (_sentence(REPLY_TOKENS) for _ in range(10_000))
        self._replies = [[*chat.encode(text)[: REPLY_TOKENS - 1].tolist(), end] for text in texts]

    async def generate(
        self, prompt: Any, sampling: Sampling, watch: Watch | None = None
    ) -> Generation:
        tokens = random.choice(self._replies)
        for token in tokens if watch else ():
            watch(token)
        logprobs = -np.random.exponential(1, len(tokens)).astype(np.float32)
        return Generation([Segment(tokens=np.array(tokens), logprobs=logprobs, version=0)], "stop")

    async def load(self, weights: Any) -> None: ...

    async def close(self) -> None: ...


async def _serve(folder: str, bootstrap: str) -> None:
    async def bare(request: web.Request) -> web.Response:
        await request.json()
        return web.json_response({"choices": [{"message": {"role": "assistant", "content": "ok"}}]})

    app = web.Application()
    app.router.add_post("/chat/completions", bare)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    chat = Chat(fetch_model(MODEL, weights=False))
    engine = InstantEngine(chat)
    async with (
        RunLog.open("bench", Cluster.of(KafkaSettings(), bootstrap)) as log,
        open_gateway(_recipe(folder, bootstrap), log, chat, CONTEXT, engine) as (_, url),
    ):
        print(json.dumps([url, f"http://127.0.0.1:{runner.addresses[0][1]}"]), flush=True)
        await asyncio.Event().wait()


class Client:
    def __init__(self, http: aiohttp.ClientSession, url: str, key: str) -> None:
        self._http, self.url, self._key = http, url, key

    async def post(self, path: str, body: object, url: str | None = None) -> Any:
        headers = {"authorization": f"Bearer {self._key}"}
        async with self._http.post(
            f"{url or self.url}{path}", json=body, headers=headers
        ) as answer:
            answer.raise_for_status()
            return await answer.json()

    async def turn(self, history: list[Any], url: str | None = None) -> tuple[Any, float]:
        began = time.perf_counter()
        reply = await self.post("/chat/completions", {"model": "any", "messages": history}, url)
        return reply, 1000 * (time.perf_counter() - began)

    async def converse(
        self, turns: int, beside: str | None = None
    ) -> tuple[list[str], list[float]]:
        """With no id, so that the gateway must tell it from others by its history."""
        history, ids, times = list[Any](), [], []
        for _ in range(turns):
            history.append({"role": "user", "content": _sentence(20)})
            bare = (await self.turn(history, beside))[1] if beside else 0
            reply, took = await self.turn(history)
            history.append(reply["choices"][0]["message"])
            ids.append(reply["id"])
            times.append(took - bare)
        return ids, times


async def _crowd(client: Client, log: RunLog) -> bool:
    async def rated() -> list[float]:
        ids, times = await client.converse(TURNS_EACH)
        await client.post("/rl/set_reward", {"reward": 1, "interaction_id": ids[-1]})
        return times

    began = time.monotonic()
    results = await asyncio.gather(*(rated() for _ in range(CONVERSATIONS)), return_exceptions=True)
    seconds = time.monotonic() - began
    times = [each for result in results if isinstance(result, list) for each in result]
    errors = sum(isinstance(result, BaseException) for result in results)
    await asyncio.sleep(5)
    sent = [
        e.record async for e in log.scan(Topic.TRAJECTORIES) if isinstance(e.record, Trajectory)
    ]
    whole = len({each.group for each in sent if each.sampled_count == TURNS_EACH * REPLY_TOKENS})
    print(
        f"{CONVERSATIONS} conversations at once, {TURNS_EACH} turns each: {errors} errors, {whole} "
        f"whole trajectories, {len(times) / seconds:.0f} turns/s, median {median(times):.0f} ms"
    )
    return not errors and whole == CONVERSATIONS


async def _lone(client: Client, bare: str) -> bool:
    added = [each for _ in range(50) for each in (await client.converse(TURNS_EACH, bare))[1]]
    slowest = quantiles(added, n=100)[-1]
    print(f"a lone client: median {median(added):.1f} ms added, 99% {slowest:.1f} ms")
    return median(added) < MAX_ADDED_MS


async def _long(client: Client, log: RunLog, bare: str) -> bool:
    start = await log.ends(Topic.TURNS)
    _, added = await client.converse(LONG_TURNS, bare)
    sizes: list[int] = []
    async with log.reader(Topic.TURNS, start) as reader:
        while len(sizes) < LONG_TURNS:
            sizes += [len(message.value or b"") for message in await reader.advance()]
    totals = {turns: sum(sizes[:turns]) for turns in (25, 50, 100, 200)}
    growth = sum(sizes[-50:]) / sum(sizes[:50])
    print(f"log bytes by turns: {totals}; the last 50 take {growth:.2f} times the first 50")
    print(f"added there: median {median(added):.1f} ms, last 20 {median(added[-20:]):.1f} ms")
    return growth < MAX_GROWTH


async def _measure(folder: str) -> bool:
    async with writable_log(_recipe(folder), Path(folder, "kafka"), print) as (log, _):
        command = [sys.executable, "-m", "benchmarks.gateway", folder, log.cluster.bootstrap]
        server = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        try:
            assert server.stdout is not None
            url, bare = json.loads(await server.stdout.readline())
            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
                key = (await Client(http, url, ADMIN).post("/rl/create_key", {"name": "a"}))[
                    "api_key"
                ]
                client = Client(http, url, key)
                return all(
                    [
                        await _lone(client, bare),
                        await _crowd(client, log),
                        await _long(client, log, bare),
                    ]
                )
        finally:
            server.kill()
            await server.wait()


def main() -> None:
    if len(sys.argv) > 1:
        asyncio.run(_serve(*sys.argv[1:]))
    logging.disable()
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not asyncio.run(_measure(folder)))


if __name__ == "__main__":
    main()
