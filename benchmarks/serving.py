"""A broker and a real SGLang server with its follower, to time updates against."""

import itertools
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from rollstream.concurrency import first_to_end
from rollstream.config.loading import override_recipe
from rollstream.log.broker import writable_log
from rollstream.log.commits import fence
from rollstream.log.run_log import only
from rollstream.log.topics import Topic
from rollstream.planning.placement import role_command
from rollstream.processes.children import Children
from rollstream.processes.environment import DEFAULT_ENV
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Metric, Offer, StoredVersion, TrainerState, Weights

Serve = Callable[[StoredVersion, Offer | None], Awaitable[str]]


@asynccontextmanager
async def sglang_server(recipe: Recipe) -> AsyncIterator[Serve]:
    """Yields a function that commits a version, and says how long it took to be served."""
    folder = recipe.run.folder / "server"
    (folder / "kafka").mkdir(parents=True)
    async with (
        writable_log(recipe, folder / "kafka", print) as (log, _),
        fence(log) as commit,
        log.reader(Topic.METRICS, {0: 0}) as metrics,
        Children.open(grace=10) as children,
    ):

        async def updated() -> Metric:
            while True:
                for metric in only(Metric, await metrics.poll(1.0)):
                    if metric.name == "update":
                        return metric

        async def died() -> Metric:
            raise (await children.first_exit()).failure()

        versions = itertools.count(1)

        async def serve(stored: StoredVersion, offer: Offer | None) -> str:
            state = TrainerState(offsets=[], read_to=[], floor=0, trained=[])
            fields = {"version": next(versions), "uri": stored.uri, "checksum": stored.checksum}
            began = time.perf_counter()
            await commit(
                Weights(
                    **fields,
                    groups=[],
                    spans=[],
                    trainer=state,
                    metrics={},
                    recipe_offset=0,
                    rollbacks=0,
                    lr_share=1.0,
                    offer=offer,
                )
            )
            values = (await first_to_end(updated(), died())).values
            return (
                f"from {'memory' if values['direct'] else 'files'}: commit to serving "
                f"{time.perf_counter() - began:.2f} s  pause {values['pause_seconds']:.2f} s"
            )

        own = [f"kafka.bootstrap={log.cluster.bootstrap}", f"run.dir={folder}"]
        settings = override_recipe(recipe, ["rollout.engine=sglang", *own])
        (path := folder / "settings.json").write_text(settings.model_dump_json())
        command = role_command("sglang", str(path))
        children.start("sglang", command, log=folder / "log", env=DEFAULT_ENV | dict(os.environ))
        await first_to_end(updated(), died())
        yield serve
