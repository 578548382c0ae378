"""The part of SGLang's HTTP API that a run uses, and the key that it is called with."""

import asyncio
import copy
import json
import os
import re
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import aiohttp

from rollstream.schemas.errors import InputError, RollstreamError, one_line
from rollstream.schemas.recipe import Recipe
from rollstream.store.disk import ensure_key, read_key, write_key

API_KEY_VARIABLE = "SGLANG_API_KEY"
API_KEY_FILE = "sglang.key"
ADMIN_KEY_VARIABLE = "SGLANG_ADMIN_API_KEY"
ANSWER_SECONDS = 30
MAX_ANSWER_BYTES = 2**28

_ADAPTER = re.compile(r"[^/]+/[0-9a-f]{8}/\d+")

Json = dict[str, Any]


def given_api_key() -> str:
    return os.environ.get(API_KEY_VARIABLE, "").strip()


def find_api_key(recipe: Recipe) -> str:
    """The key that a client of the run's servers sends. Empty if there is none."""
    return given_api_key() or read_key(api_key_file(recipe)) or ""


def store_api_key(recipe: Recipe) -> str:
    """Saves the key for a server that is about to start: the environment's, or a new one."""
    if given := given_api_key():
        write_key(api_key_file(recipe), given)
    return ensure_key(api_key_file(recipe), partial(secrets.token_hex, 32))


def api_key_file(recipe: Recipe) -> Path:
    return recipe.run.folder / API_KEY_FILE


class ServerDown(RollstreamError):
    """The server gave no usable answer, and may be back later."""


class ServerRefused(InputError):
    """The server refused a request, and would refuse it again."""


class KeyRefused(InputError):
    pass


def open_session() -> aiohttp.ClientSession:
    # SGLang closes an idle connection after 5 s.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    return aiohttp.ClientSession(connector=connector)


def label_of(run: str, version: int) -> str:
    """What a server calls a whole version. Weights without the run's labels are not the run's."""
    return f"{run}/{version}"


def new_adapter_label(run: str, version: int) -> str:
    """Names an adapter, and the server whose newest it is. No two loads share one."""
    return f"{run}/{secrets.token_hex(4)}/{version}"


def is_adapter(label: object) -> bool:
    return bool(_ADAPTER.fullmatch(str(label)))


def version_in(label: object, run: str) -> int | None:
    name, _, number = str(label).rpartition("/")
    if is_adapter(label):
        name = name.partition("/")[0]
    return int(number) if name == run and number.isdecimal() and len(number) < 19 else None


class Api:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        url: str,
        admin_key: str = "",
        api_key: Callable[[], str] = given_api_key,
    ) -> None:
        self.url = url.rstrip("/")
        self.adapter: str | None = None
        """Every generation asks for it."""
        self._session = session
        self._admin_key, self._api_key = admin_key, api_key

    def __str__(self) -> str:
        return f"the SGLang server at {self.url}"

    def with_adapter(self, adapter: str | None) -> Self:
        """A copy, so that requests which are under way still know their own."""
        other = copy.copy(self)
        other.adapter = adapter
        return other

    def label_used(self, label: object) -> str:
        """The label of the weights behind an answer. A request keeps its adapter after updates."""
        same_run = str(label).split("/")[0] == str(self.adapter).split("/")[0]
        return self.adapter if self.adapter and is_adapter(label) and same_run else str(label)

    async def require_ready(self) -> None:
        async with self._request("/ready", None, ANSWER_SECONDS):
            pass

    async def get(self, path: str) -> Json:
        async with self._request(path, None, ANSWER_SECONDS) as response:
            return self._parse(await self._read(response))

    async def label(self) -> str:
        """The label of the weights that it serves now."""
        return str((await self.get("/model_info")).get("weight_version"))

    async def admin(self, path: str, body: Json, seconds: float = ANSWER_SECONDS) -> None:
        async with self._request(path, body, seconds, admin=True):
            pass

    async def update(self, folder: Path, label: str, seconds: float) -> float:
        """Loads whole weights, and returns how long the server was paused. It always resumes."""
        began = time.monotonic()
        try:
            # Running requests keep their tokens, and are prefilled again under the new weights.
            await self.admin("/pause_generation", {"mode": "retract"})
            body = {"model_path": str(folder), "weight_version": label, "flush_cache": True}
            await _see_through(self.admin("/update_weights_from_disk", body, seconds))
        finally:
            await self.admin("/continue_generation", {})
        return time.monotonic() - began

    async def load_adapter(self, folder: Path, label: str, seconds: float, pinned: bool) -> None:
        """Loads an adapter, with no pause or flush: the prefix cache keeps adapters' keys apart."""
        body = {"lora_name": label, "lora_path": str(folder), "pinned": pinned}
        await _see_through(self.admin("/load_lora_adapter", body, seconds))
        relabel = {"new_version": label, "abort_all_requests": False}
        await _see_through(self.admin("/update_weight_version", relabel))

    async def unload_adapters(self, kept: Collection[str], seconds: float) -> None:
        """Unloads all the followers' adapters but `kept`, once their requests have finished."""
        for card in (await self.get("/v1/models")).get("data") or []:
            if card.get("parent") and is_adapter(name := card.get("id")) and name not in kept:
                await _see_through(self.admin("/unload_lora_adapter", {"lora_name": name}, seconds))

    async def complete(self, body: Json) -> Json:
        """A generation that is not streamed."""
        async with self._request("/generate", body, None) as response:
            return self._parse(await self._read(response))

    async def generate(self, body: Json) -> AsyncGenerator[Json]:
        """A stream's events, or else the one reply. Closing this ends the generation."""
        if not body["stream"]:
            yield await self.complete(body)
            return
        async with self._request("/generate", body, None) as response:
            rest = bytearray()
            async for chunk in response.content.iter_any():
                rest += chunk
                # An event with experts has many chunks, and is searched only once.
                *lines, rest = rest.split(b"\n") if b"\n" in chunk else [rest]
                self._limit(len(rest))
                for line in lines:
                    if line.startswith(b"data: {"):
                        yield self._event(self._parse(line.removeprefix(b"data: ")))

    @asynccontextmanager
    async def _request(
        self, path: str, body: Json | None, seconds: float | None, *, admin: bool = False
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        key = self._admin_key if admin else self._api_key()
        if self.adapter and body and path == "/generate":
            body = body | {"lora_path": self.adapter}
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                self.url + path,
                json=body,
                headers={"Authorization": f"Bearer {key}"} if key else None,
                timeout=aiohttp.ClientTimeout(seconds, sock_connect=10),
                allow_redirects=False,
            ) as response:
                if response.status != 200:
                    raise self._failure(path, response.status, await self._read(response), admin)
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServerDown(f"{self} does not answer: {str(error) or 'timed out'}") from error

    def _failure(self, path: str, status: int, body: bytes, admin: bool) -> RollstreamError:
        if status == 403 and admin:
            return KeyRefused(f"{self} takes no updates: start it with {ADMIN_KEY_VARIABLE} set")
        if status == 401 and admin:
            return KeyRefused(f"{self} refused the key: set {ADMIN_KEY_VARIABLE} to the server's")
        if status in (401, 403):
            return KeyRefused(
                f"{self} refused the key: set {API_KEY_VARIABLE} to the server's. "
                f"One that the run started has it in <run.dir>/{API_KEY_FILE}"
            )
        if status == 404:
            return ServerRefused(
                f"{self.url} has no {path}: name an SGLang server itself, without /v1"
            )
        try:
            cause = _message(json.loads(body))
        except ValueError:
            cause = body.decode(errors="replace")
        kind = self._kind_of(status, cause)
        return kind(f"{self} answered {path} with {status}: {one_line(cause, 500)}")

    def _event(self, event: Json) -> Json:
        """Raises for an event that holds an error, since a stream answers 200 whatever is wrong."""
        if error := event.get("error"):
            cause = _message(event)
            kind = self._kind_of(error.get("code") if isinstance(error, dict) else None, cause)
            raise kind(f"{self} ended a reply: {one_line(cause, 500)}")
        return event

    def _kind_of(self, status: object, cause: str) -> type[RollstreamError]:
        """The error for a status. A server without the adapter has restarted or moved on."""
        lacks_adapter = self.adapter is not None and self.adapter in cause
        return ServerRefused if status == 400 and not lacks_adapter else ServerDown

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        body = bytearray()
        async for chunk in response.content.iter_any():
            body += chunk
            self._limit(len(body))
        return bytes(body)

    def _limit(self, size: int) -> None:
        if size > MAX_ANSWER_BYTES:
            raise ServerDown(f"{self} sent an answer of over {MAX_ANSWER_BYTES >> 20} MB")

    def _parse(self, text: bytes | bytearray) -> Json:
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError):
            raise ServerDown(f"{self} sent something that is no JSON object") from None


def _message(answer: object) -> str:
    keys = ("error", "error_message", "message")
    while isinstance(answer, dict) and (inner := next(filter(None, map(answer.get, keys)), None)):
        answer = inner
    return str(answer)


async def _see_through(request: Awaitable[None]) -> None:
    """Awaits an update even when cancelled, for a while: SGLang dies if its client hangs up."""
    task = asyncio.ensure_future(request)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        with suppress(RollstreamError, TimeoutError):
            await asyncio.wait_for(task, ANSWER_SECONDS)
        raise
