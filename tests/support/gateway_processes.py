"""Gateways in processes of their own, with scripted engines. They are forks of one start."""

import asyncio
import json
import os
import signal
import sys
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

from rollstream.log.cluster import Cluster
from rollstream.log.run_log import RunLog
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.services import KafkaSettings
from tests.support.gateway import ADMIN, chat_for, gateway_on


@asynccontextmanager
async def gateway_processes(recipe, count):
    """Yields each one's process id by its URL."""
    settings = {
        "run": {"name": recipe.run.name, "dir": str(recipe.run.folder)},
        "model": {"path": recipe.model.path},
        "kafka": {"bootstrap": recipe.kafka.bootstrap},
        "gateway": recipe.gateway.model_dump(exclude_defaults=True) | {"admin_key": ADMIN},
    }
    parent = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", __name__, json.dumps(settings), str(count)),
        cwd=Path(__file__).parents[2],
        stdout=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    try:
        yield dict([json.loads(await parent.stdout.readline()) for _ in range(count)])
    finally:
        with suppress(ProcessLookupError):
            os.killpg(parent.pid, signal.SIGKILL)
        await parent.wait()


@contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


async def _serve(recipe):
    cluster = Cluster.of(KafkaSettings(), recipe.kafka.bootstrap)
    async with RunLog.open(recipe.run.name, cluster) as log, gateway_on(recipe, log) as gateway:
        os.write(1, f"{json.dumps([gateway.url, os.getpid()])}\n".encode())
        await asyncio.Event().wait()


if __name__ == "__main__":
    given = Recipe.model_validate_json(sys.argv[1])
    chat_for(Path(given.model.path), "keeping")
    for _ in range(int(sys.argv[2])):
        if not os.fork():
            asyncio.run(_serve(given))
    with suppress(ChildProcessError):
        while True:
            os.wait()
