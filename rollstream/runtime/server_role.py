"""The `sglang` and `vllm` roles: a server of its own, or running ones, each with its follower."""

import asyncio
import os
import re
import secrets
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import NoReturn

from rollstream.concurrency import first_to_end
from rollstream.engines.remote import api_of
from rollstream.engines.servers.client import open_session
from rollstream.engines.servers.keys import (
    admin_key_variable,
    api_key_variable,
    find_api_key,
    store_api_key,
)
from rollstream.engines.servers.staging import Staging
from rollstream.engines.servers.weight_sync import WeightSync
from rollstream.log.addresses import own_address
from rollstream.log.ports import free_ports
from rollstream.log.run_log import RunLog
from rollstream.processes.children import Children
from rollstream.processes.environment import ALLOCATOR_SETTINGS
from rollstream.schemas.errors import InputError, RollstreamError, one_line
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.hosts import ServerSettings
from rollstream.store.disk import make_private
from rollstream.store.locks import ScratchFolder
from rollstream.store.run_files import cache_folder
from rollstream.store.run_folder import RunFolder
from rollstream.text.model_files import fetch_model

STOP_SECONDS = 3
_BAD_ARGUMENTS = 2

ServerCommand = Callable[[Recipe, Path, str, int, Path], tuple[list[str], dict[str, str]]]
"""From a recipe, its model, a host, a port and a scratch folder, to a command and its variables."""


async def run_servers(recipe: Recipe, log: RunLog, server_command: ServerCommand) -> NoReturn:
    servers, engine = recipe.servers, recipe.servers.engine
    model = await asyncio.to_thread(fetch_model, recipe.model.path)
    key = os.environ.get(admin_key_variable(engine), "").strip()
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(open_session())

        async def follow(url: str, key: str, starting: bool = False) -> NoReturn:
            api_key = find_api_key(recipe)
            api = api_of(recipe)(session, url, key, lambda: api_key)
            with closing(ScratchFolder(cache_folder(recipe))) as scratch:
                staging = await asyncio.to_thread(Staging, model, scratch.path, recipe)
                await WeightSync(recipe, log, api, model, staging).run(starting=starting)

        if servers.urls:
            await first_to_end(*(follow(url, key) for url in servers.urls))
        children = await stack.enter_async_context(Children.open(STOP_SECONDS))
        host, key = own_address(log.cluster.bootstrap), key or secrets.token_hex(32)
        (port,) = free_ports(1, host)
        make_private(recipe.run.folder)
        (logs := RunFolder(recipe.run.folder).logs).mkdir(exist_ok=True)
        scratch = stack.enter_context(closing(ScratchFolder(cache_folder(recipe)))).path
        command, env = await asyncio.to_thread(server_command, recipe, model, host, port, scratch)
        output = logs / f"{engine}-server-{socket.gethostname()}-{port}.log"
        env |= {admin_key_variable(engine): key, api_key_variable(engine): store_api_key(recipe)}
        children.start(servers.title, command, env=env, log=output)
        await first_to_end(
            follow(f"http://{host}:{port}", key, True), fail_on_exit(children, servers)
        )
    raise AssertionError("a follower ends only with an error")


def server_environment(python: Path) -> dict[str, str]:
    """Our variables, but for our Python's paths and allocator, which are not the server's."""
    unwanted = {"PYTHONPATH", *ALLOCATOR_SETTINGS}
    env = {name: value for name, value in os.environ.items() if name not in unwanted}
    return env | {"PATH": os.pathsep.join([str(python.parent), env.get("PATH", os.defpath)])}


async def fail_on_exit(children: Children, servers: ServerSettings) -> NoReturn:
    ended = await children.first_exit()
    if ended.process.returncode == _BAD_ARGUMENTS:
        raise InputError(f"{servers.engine}.args: {ended.failure()}")
    # When one of its processes raises, the others kill themselves.
    raised = [line for line in ended.last_lines() if re.match(r"[\w.]+(Error|Exception): ", line)]
    if raised:
        raise RollstreamError(
            f"{servers.title} ended with {one_line(raised[-1], 500)} (see {ended.log})"
        )
    raise ended.failure()
