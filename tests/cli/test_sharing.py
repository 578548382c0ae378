"""Several commands on one run folder, and a run without a dispatcher."""

import asyncio

from rollstream.cli.attach import attach
from rollstream.cli.locks import try_lock
from rollstream.cli.run_folder import RunFolder
from rollstream.cli.running.progress import Progress
from rollstream.schemas.events import Drop
from tests.support.records import recipe


async def test_a_reader_that_waits_for_the_broker_joins_an_up_that_starts(log, make_recipe):
    embedded = make_recipe(kafka={"bootstrap": None})
    folder = RunFolder(embedded.run.folder)
    folder.kafka.mkdir(parents=True)
    folder.save_recipe(embedded)

    async def read():
        async with attach(str(folder.path), None) as run:
            return run.log.cluster.bootstrap, run.is_over()

    with try_lock(folder.kafka / "lock"):
        reading = asyncio.create_task(read())
        await asyncio.sleep(0.1)
        with folder.hold():
            await asyncio.sleep(0.3)
            folder.publish(log.name, log.cluster.bootstrap, {})
            assert await reading == (log.cluster.bootstrap, False)


def test_a_run_whose_outside_groups_are_all_dropped_says_so(capsys):
    progress = Progress(recipe(run={"name": "test", "patience": 3}))
    for name in "abcd":
        progress.show(Drop(group=name, stage="masker", reason="stale", detail="too old"))
    (line,) = capsys.readouterr().out.splitlines()
    assert "3 groups were dropped in a row (stale): too old. Raise staleness.max_lag" in line
