"""Trainer ranks for one command: this process is rank 0, and runs the others as children."""

import asyncio
import os
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from rollstream.concurrency import first_to_end
from rollstream.planning.placement import place
from rollstream.processes.children import Children
from rollstream.schemas.addresses import RENDEZVOUS_VARIABLE
from rollstream.schemas.recipe import Recipe

if TYPE_CHECKING:
    from rollstream.trainer.worker_group import WorkerGroup


def layout_of(recipe: Recipe) -> str:
    """The ranks and dtype, in words. Steps give the same bits only under the same layout."""
    return f"{recipe.train.layout}, model.dtype {recipe.model.dtype}"


def become_rank_zero(recipe: Recipe) -> list[dict[str, str]]:
    """Takes rank 0's environment, and returns those of the other ranks.

    Call it before torch is imported: the number of threads decides how sums are rounded.
    """
    first, *others = place("trainer", recipe)
    os.environ.update(first.env)
    return [rank.env for rank in others]


@asynccontextmanager
async def local_workers(
    recipe: Recipe, others: list[dict[str, str]]
) -> AsyncIterator["WorkerGroup"]:
    from rollstream.trainer.worker_group import WorkerGroup

    with tempfile.TemporaryDirectory() as scratch:
        settings = Path(scratch, "recipe.json")
        settings.write_text(recipe.model_dump_json())
        # Not in the run's folder, where a trainer may be at work.
        address = str(Path(scratch, "rendezvous", "ranks"))
        rendezvous = {RENDEZVOUS_VARIABLE: address} if others else {}
        os.environ.update(rendezvous)
        async with Children.open(grace=0) as ranks:
            for number, env in enumerate(others, 1):
                command = [sys.executable, "-P", "-m", __name__, str(settings)]
                ranks.start(
                    "trainer", command, env=env | rendezvous, log=Path(scratch, f"{number}.log")
                )
            yield await first_to_end(WorkerGroup.start(recipe), _fail_on_exit(ranks))


async def _fail_on_exit(ranks: Children) -> NoReturn:
    raise (await ranks.first_exit()).failure()


async def _serve(recipe: Recipe) -> None:
    from rollstream.trainer.worker_group import WorkerGroup

    await (await WorkerGroup.start(recipe)).serve()


if __name__ == "__main__":
    asyncio.run(_serve(Recipe.model_validate_json(Path(sys.argv[1]).read_bytes())))
