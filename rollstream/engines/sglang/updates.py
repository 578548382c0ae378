"""The requests that put a version on a server: as whole weights, or as an adapter."""

import asyncio
import time
from collections.abc import Awaitable, Collection
from contextlib import suppress
from pathlib import Path

from rollstream.engines.sglang.api import ANSWER_SECONDS, Api, is_adapter
from rollstream.schemas.errors import RollstreamError


async def update(api: Api, folder: Path, label: str, seconds: float) -> float:
    """Returns how long the server was paused. However it ends, the server goes on."""
    began = time.monotonic()
    try:
        # Running requests keep their tokens, and are prefilled again under the new weights.
        await api.admin("/pause_generation", {"mode": "retract"})
        body = {"model_path": str(folder), "weight_version": label, "flush_cache": True}
        await _see_through(api.admin("/update_weights_from_disk", body, seconds))
    finally:
        await api.admin("/continue_generation", {})
    return time.monotonic() - began


async def load_adapter(api: Api, folder: Path, label: str, seconds: float, pinned: bool) -> None:
    """Needs no pause and no flush: the prefix cache keeps each adapter's keys apart."""
    body = {"lora_name": label, "lora_path": str(folder), "pinned": pinned}
    await _see_through(api.admin("/load_lora_adapter", body, seconds))
    relabel = {"new_version": label, "abort_all_requests": False}
    await _see_through(api.admin("/update_weight_version", relabel))


async def unload_adapters(api: Api, kept: Collection[str], seconds: float) -> None:
    """All that any follower has loaded but `kept`. The server first finishes their requests."""
    for card in (await api.get("/v1/models")).get("data") or []:
        if card.get("parent") and is_adapter(name := card.get("id")) and name not in kept:
            await _see_through(api.admin("/unload_lora_adapter", {"lora_name": name}, seconds))


async def _see_through(request: Awaitable[None]) -> None:
    """SGLang dies if the client of an update hangs up, so a cancellation waits a while for it."""
    task = asyncio.ensure_future(request)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        with suppress(RollstreamError, TimeoutError):
            await asyncio.wait_for(task, ANSWER_SECONDS)
        raise
