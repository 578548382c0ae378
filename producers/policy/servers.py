"""Finding or starting the server that the evaluator or a command holds."""

import asyncio
import os
import pkgutil
import secrets
import shutil
import socket
import tempfile
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, closing
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from rollstream.concurrency import first_to_end
from rollstream.engines.remote import api_of
from rollstream.engines.servers.api import Api
from rollstream.engines.servers.client import ServerDown, open_session
from rollstream.engines.servers.engine import ServerEngine, allow_many_connections
from rollstream.engines.servers.image_check import examine_images
from rollstream.engines.servers.keys import admin_key_variable, find_api_key
from rollstream.engines.servers.labels import UNUSED, version_in
from rollstream.engines.servers.staging import Staging
from rollstream.events import Notify
from rollstream.log.jars import user_cache_folder
from rollstream.producers.policy.held_server import HeldServer
from rollstream.roles import PRIVATE_SERVER
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.store.locks import ScratchFolder
from rollstream.store.run_files import cache_folder
from rollstream.store.run_folder import RunFolder
from rollstream.text.model_files import ModelFacts, fetch_model

_POLL_SECONDS = 0.25
_COMMAND = "command."
"""It begins a command's labels. No run's name has a dot."""


class CannotStart(InputError):
    """This machine has no build of the server that it can run."""


class Address(NamedTuple):
    url: str
    admin_key: str
    keys_in: Path
    """The folder with the API key's file."""
    ended: Callable[[], Coroutine[Any, Any, NoReturn]] | None = None
    """For a server that this process has started. It raises the cause of its exit."""


@asynccontextmanager
async def evaluators_server(recipe: Recipe, facts: ModelFacts) -> AsyncIterator[HeldServer]:
    servers, name = recipe.servers, f"{recipe.run.name}.evaluator"
    model = await asyncio.to_thread(fetch_model, recipe.model.path)
    async with AsyncExitStack() as stack:
        scratch = stack.enter_context(closing(ScratchFolder(cache_folder(recipe)))).path
        if servers.eval_url:
            address = _running(recipe, servers.eval_url)
        else:
            (logs := RunFolder(recipe.run.folder).logs).mkdir(exist_ok=True)
            log = logs / f"evaluator-server-{socket.gethostname()}.log"
            address = await stack.enter_async_context(_start(recipe, model, scratch, log, True))
        api = await stack.enter_async_context(_connect(recipe, address))
        await _until_ready(api, address, servers.wait)
        if version_in(await api.label(), recipe.run.name) is not None:
            raise InputError(
                f"{api} samples for the run, so it cannot be {servers.engine}.eval_url: name one "
                "that has no follower, or restart it"
            )
        yield await stack.enter_async_context(_hold(recipe, facts, api, address, name, scratch))


@asynccontextmanager
async def commands_server(
    recipe: Recipe, facts: ModelFacts, notify: Notify
) -> AsyncIterator[HeldServer]:
    """One of `urls` that no run has, or else a new one. Raises CannotStart."""
    name = _COMMAND + secrets.token_hex(4)
    model = await asyncio.to_thread(fetch_model, recipe.model.path)
    async with AsyncExitStack() as stack:
        scratch = stack.enter_context(closing(ScratchFolder(_room_for_versions(recipe)))).path
        for url in recipe.servers.urls:
            api = await stack.enter_async_context(
                _connect(recipe, address := _running(recipe, url))
            )
            try:
                await api.require_ready()
                if (label := await api.label()) != UNUSED and not label.startswith(_COMMAND):
                    notify(f"{api} has been given a run's weights, so it is left alone")
                    continue
                holding = _hold(recipe, facts, api, address, name, scratch)
                server = await stack.enter_async_context(holding)
            except (ServerDown, InputError) as error:
                notify(str(error))
            else:
                yield server
                return
        log = await stack.enter_async_context(_log_of_a_command(recipe))
        address = await stack.enter_async_context(_start(recipe, model, scratch, log, False))
        notify(f"starting {recipe.servers.title}, which writes to {log}")
        api = await stack.enter_async_context(_connect(recipe, address))
        await _until_ready(api, address, recipe.servers.wait)
        yield await stack.enter_async_context(_hold(recipe, facts, api, address, name, scratch))


def _running(recipe: Recipe, url: str) -> Address:
    key = os.environ.get(admin_key_variable(recipe.servers.engine), "").strip()
    return Address(url, key, recipe.run.folder)


def _start(
    recipe: Recipe, model: Path, scratch: Path, log: Path, evaluates: bool
) -> AbstractAsyncContextManager[Address]:
    start: Callable[..., AbstractAsyncContextManager[Address]] = pkgutil.resolve_name(
        PRIVATE_SERVER
    )
    return start(recipe, model, scratch, log, evaluates)


def with_run(recipe: Recipe, **keys: object) -> Recipe:
    return recipe.model_copy(update={"run": recipe.run.model_copy(update=keys)})


@asynccontextmanager
async def _connect(recipe: Recipe, address: Address) -> AsyncIterator[Api]:
    key = find_api_key(with_run(recipe, dir=address.keys_in))
    async with open_session() as session:
        yield api_of(recipe)(session, address.url, address.admin_key, lambda: key)


async def _until_ready(api: Api, address: Address, wait: float) -> None:
    """Waits for as long as a server of its own lives, and `wait` seconds for any other."""
    deadline = asyncio.get_running_loop().time() + wait

    async def ask() -> None:
        while True:
            try:
                return await api.require_ready()
            except ServerDown:
                if not address.ended and asyncio.get_running_loop().time() > deadline:
                    raise
            await asyncio.sleep(_POLL_SECONDS)

    await (first_to_end(address.ended(), ask()) if address.ended else ask())


@asynccontextmanager
async def _hold(
    recipe: Recipe, facts: ModelFacts, api: Api, address: Address, name: str, scratch: Path
) -> AsyncIterator[HeldServer]:
    model = fetch_model(recipe.model.path)
    staging = await asyncio.to_thread(Staging, model, scratch / "staged", recipe)
    allow_many_connections()
    async with AsyncExitStack() as stack:
        engine = ServerEngine(type(api), with_run(recipe, name=name, dir=address.keys_in), facts)
        stack.push_async_callback(engine.close)
        stack.push_async_callback((server := HeldServer(api, engine, model, staging)).close)
        await examine_images(api, recipe, model)
        routes = recipe.moe.routing_replay
        await server.start(recipe.run.work_timeout, routes=routes, ended=address.ended)
        yield server


def _room_for_versions(recipe: Recipe) -> Path:
    """The run's folder, which its servers see. A recipe that has not run gets none by this."""
    if RunFolder(recipe.run.folder).exists and os.access(recipe.run.folder, os.W_OK):
        return cache_folder(recipe)
    return user_cache_folder() / "servers"


@asynccontextmanager
async def _log_of_a_command(recipe: Recipe) -> AsyncIterator[Path]:
    """A file that stays only after an error that names it."""
    log = Path(tempfile.mkdtemp(prefix="rollstream-"), f"{recipe.servers.engine}-server.log")
    try:
        yield log
    except BaseException as error:
        if str(log) not in str(error):
            shutil.rmtree(log.parent, ignore_errors=True)
        raise
    shutil.rmtree(log.parent, ignore_errors=True)
