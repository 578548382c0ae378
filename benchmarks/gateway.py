"""What the gateway adds, with an engine that answers at once: errors, latency and log bytes.

The gateway runs in a process of its own, on a real broker, with SmolLM2's tokenizer and template.
Beside it, in the same process, a bare server gives a fixed reply: the difference is the gateway's.

With `--gateways N`, that many share `turns`, and each request goes to any of them, as from a load
balancer. It then gives each one's share of the bytes, and the CPU time of a turn.
"""

import argparse
import asyncio
import json
import logging
import random
import sys
import tempfile
import time
from contextlib import AsyncExitStack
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
MAX_SHARE = 1.4
"""Times an even share of the bytes."""

_WORDS = Path(__file__).parents[1].joinpath("LICENSE").read_text().split()


def _recipe(folder: str, bootstrap: str | None = None, partitions: int = 1) -> Recipe:
    gateway = {"port": 0, "admin_key": ADMIN, "settle": 0, "partitions": partitions}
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

    async def cpu(_: web.Request) -> web.Response:
        return web.json_response(time.process_time())

    app = web.Application()
    app.router.add_post("/cpu", cpu)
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
    def __init__(self, http: aiohttp.ClientSession, urls: list[str], key: str) -> None:
        self._http, self.urls, self._key = http, urls, key

    async def health(self) -> list[Any]:
        async def of(url: str) -> Any:
            headers = {"authorization": f"Bearer {self._key}"}
            async with self._http.get(f"{url}/health", headers=headers) as answer:
                return await answer.json()

        return await asyncio.gather(*map(of, self.urls))

    async def post(self, path: str, body: object, url: str | None = None) -> Any:
        headers = {"authorization": f"Bearer {self._key}"}
        async with self._http.post(
            f"{url or random.choice(self.urls)}{path}", json=body, headers=headers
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


async def _crowd(client: Client, log: RunLog, bares: list[str]) -> bool:
    async def cpu_seconds() -> float:
        return float(sum([await client.post("/cpu", None, each) for each in bares]))

    async def rated() -> list[float]:
        ids, times = await client.converse(TURNS_EACH)
        await client.post("/rl/set_reward", {"reward": 1, "interaction_id": ids[-1]})
        return times

    cpu_before, began = await cpu_seconds(), time.monotonic()
    results = await asyncio.gather(*(rated() for _ in range(CONVERSATIONS)), return_exceptions=True)
    seconds = time.monotonic() - began
    times = [each for result in results if isinstance(result, list) for each in result]
    errors = sum(isinstance(result, BaseException) for result in results)
    await asyncio.sleep(5)
    cpu_ms = 1000 * (await cpu_seconds() - cpu_before) / max(len(times), 1)
    sent = [
        e.record async for e in log.scan(Topic.TRAJECTORIES) if isinstance(e.record, Trajectory)
    ]
    whole = len({each.group for each in sent if each.sampled_count == TURNS_EACH * REPLY_TOKENS})
    print(
        f"{CONVERSATIONS} conversations at once, {TURNS_EACH} turns each: {errors} errors, {whole} "
        f"whole trajectories, {len(times) / seconds:.0f} turns/s, median {median(times):.0f} ms"
    )
    print(f"CPU time of all gateways: {cpu_ms:.2f} ms a turn, with its rating and trajectory")
    return not errors and whole == CONVERSATIONS


async def _shares(client: Client, log: RunLog) -> bool:
    async with log.reader(Topic.TURNS, await log.starts(Topic.TURNS)) as reader:
        messages = reader.messages_until(await log.ends(Topic.TURNS))
        total = sum([len(message.value or b"") async for message in messages])
    shares = [each["turn_bytes"] / total for each in await client.health()]
    print(f"of {total:,} bytes on turns, the gateways read", *(f"{each:.1%}" for each in shares))
    return max(shares) <= MAX_SHARE / len(shares)


async def _wait_until_divided(client: Client, partitions: int) -> None:
    async with asyncio.timeout(60):
        while sum(len(each["partitions"]) for each in await client.health()) != partitions:
            await asyncio.sleep(0.2)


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


async def _start_gateway(stack: AsyncExitStack, folder: str, log: RunLog) -> list[str]:
    """Its URL, and that of the bare server beside it."""
    command = [sys.executable, "-m", "benchmarks.gateway", "--serve", folder, log.cluster.bootstrap]
    server = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    stack.push_async_callback(server.wait)
    stack.callback(server.kill)
    assert server.stdout is not None
    return list(json.loads(await server.stdout.readline()))


async def _measure(folder: str, gateways: int, partitions: int) -> bool:
    recipe = _recipe(folder, partitions=partitions)
    async with (
        writable_log(recipe, Path(folder, "kafka"), print) as (log, _),
        AsyncExitStack() as stack,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http,
    ):
        started = [await _start_gateway(stack, folder, log) for _ in range(gateways)]
        urls, bares = [url for url, _ in started], [bare for _, bare in started]
        key = (await Client(http, urls, ADMIN).post("/rl/create_key", {"name": "a"}))["api_key"]
        client = Client(http, urls, key)
        if gateways > 1 and partitions > 1:
            await _wait_until_divided(client, partitions)
            return all([await _crowd(client, log, bares), await _shares(client, log)])
        lone, crowd = await _lone(client, bares[0]), await _crowd(client, log, bares)
        return all([lone, crowd, await _long(client, log, bares[0])])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gateways", type=int, default=1)
    parser.add_argument(
        "--partitions", type=int, help="by default 1 for one gateway, or 3 for each"
    )
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.serve:
        asyncio.run(_serve(*given.serve))
    logging.disable()
    print(machine())
    partitions = given.partitions or (3 * given.gateways if given.gateways > 1 else 1)
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not asyncio.run(_measure(folder, given.gateways, partitions)))


if __name__ == "__main__":
    main()
