"""Starting a server on loopback for one process alone: the evaluator, or a command."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from rollstream.engines.servers.keys import admin_key_variable, api_key_variable, store_api_key
from rollstream.log.ports import LOOPBACK, free_ports
from rollstream.model.device import memory_of, pick_device
from rollstream.planning.memory.roles import beside_scorers
from rollstream.processes.children import Children
from rollstream.producers.policy.servers import Address, CannotStart, with_run
from rollstream.runtime import sglang_role, vllm_role
from rollstream.runtime.server_role import STOP_SECONDS, fail_on_exit
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe


@asynccontextmanager
async def open_private_server(
    recipe: Recipe, model: Path, scratch: Path, log: Path, evaluates: bool
) -> AsyncIterator[Address]:
    """The evaluator's has `gpus.evaluator`. A command's is like one of the run's."""
    servers, engine = recipe.servers, recipe.servers.engine
    (port,), key = free_ports(1, LOOPBACK), secrets.token_hex(32)
    try:
        command, env = await asyncio.to_thread(_command, recipe, model, port, scratch, evaluates)
    except InputError as error:
        raise CannotStart(str(error)) from None
    api_key = store_api_key(with_run(recipe, dir=scratch))
    env |= {admin_key_variable(engine): key, api_key_variable(engine): api_key}
    async with Children.open(STOP_SECONDS) as children:
        children.start(servers.title, command, env=env, log=log)
        ended = partial(fail_on_exit, children, servers)
        yield Address(f"http://{LOOPBACK}:{port}", key, scratch, ended)


def _command(
    recipe: Recipe, model: Path, port: int, scratch: Path, evaluates: bool
) -> tuple[list[str], dict[str, str]]:
    is_vllm = recipe.rollout.engine == "vllm"
    command = vllm_role.server_command if is_vllm else sglang_role.server_command
    own = recipe.for_evaluators_server() if evaluates else recipe
    if (device := pick_device(recipe.model.device)).type != "cpu":
        own = beside_scorers(own, memory_of(device))
    return command(own, model, LOOPBACK, port, scratch)
