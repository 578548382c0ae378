"""Repairs on a real broker, of logs that the test writes with their last records missing."""

import json
from pathlib import Path

import pytest

from rollstream.log.control import begin_run, portable, read_control
from rollstream.log.history import History, run_files
from rollstream.log.repair import lost_versions, repair_log
from rollstream.log.topics import Topic, changelog_name
from rollstream.runtime.resume import begin_or_resume, repair
from rollstream.runtime.seen_ends import save_ends
from rollstream.schemas.errors import CannotResume
from rollstream.schemas.records import LogLoss, Metric, Snapshot, Start, Stop, VersionRange
from rollstream.store.folders import weight_folders
from rollstream.store.run_folder import RunFolder
from tests.support.kafka import open_log, records
from tests.support.records import group, sample, trajectory, weights


@pytest.fixture
def recipe(make_recipe):
    return make_recipe(kafka={"partitions": 1}, train={"groups_per_step": 1})


@pytest.fixture
async def log(recipe):
    async with open_log(recipe) as opened:
        yield opened


async def test_version_numbers_that_anything_names_are_passed_over(log, recipe):
    async def lost(seen=None):
        said = await repair_log(log, recipe, seen or {}, leads=True)
        return said and await lost_versions(log, 1)

    await begin_run(log, recipe)
    await log.write(Topic.WEIGHTS, weights(1))
    Path(weight_folders(recipe.run.folder).new_uri(2)).mkdir(parents=True)
    await log.write(Topic.TRAJECTORIES, trajectory("outside", version=99))
    assert await lost({"metrics/0": 7}) == []  # an attempt that was never committed
    assert await log.ends(Topic.METRICS) == {0: 7}

    await log.write(Topic.CONTROL, Stop(outcome="done", message="trained to version 3"))
    await log.write(Topic.METRICS, Metric(role="trainer", name="step", values={"version": 3.0}))
    await log.write(Topic.SAMPLES, sample(version=4))
    assert await lost() == VersionRange(first=2, last=4)
    assert (await read_control(log))[1] is None
    await log.write(Topic.WEIGHTS, weights(5))
    assert await lost() == []


async def test_a_run_that_logged_fsync_as_off_goes_on_under_the_default(log, recipe):
    logged, said = portable(recipe), []
    logged["kafka"]["fsync"] = False
    await log.write(Topic.CONTROL, Start(recipe=logged, rollstream="0.1.0"))
    assert not await begin_or_resume(log, recipe, RunFolder(recipe.run.folder), {}, said.append)
    assert (said, len(await records(log, Topic.CONTROL))) == ([], 1)


async def test_only_a_group_whose_output_is_gone_is_dropped(log, recipe):
    await begin_run(log, recipe)
    for name in ("passed-on", "gone", "unfinished"):
        await log.write(Topic.TRAJECTORIES, trajectory(name))
    await log.write(Topic.GROUPS, group("passed-on"))
    state = {f"0/closed/{name}": {"offset": 0} for name in ("passed-on", "gone", "ticket-2")}
    state["0/snapshot/3"] = Snapshot(position=3, written={"groups/0": 2}).model_dump()
    async with log.cluster.producer() as producer:
        for key, value in state.items():
            message = json.dumps(value).encode(), json.dumps(key).encode()
            await producer.send_and_wait(changelog_name(log.name, "grouper"), *message, 0)
    assert "1 of groups" in (await repair_log(log, recipe, {}, leads=False))[0]
    assert [(d.group, d.reason) for d in await records(log, Topic.DROPS)] == [
        ("gone", "lost"),
        ("ticket-2", "lost"),
    ]

    await log.write(Topic.CONTROL, LogLoss(message="a repair that was cut short"))
    assert await repair_log(log, recipe, {}, leads=False)


async def test_a_lost_recipe_is_logged_again_with_the_runs_place_in_its_store(
    log, make_recipe, tmp_path
):
    recipe = make_recipe(store={"uri": str(tmp_path)})
    place = f"{tmp_path}/{log.name}/20270101-010203-123457"
    await log.write(Topic.WEIGHTS, weights(1, uri=f"{place}/weights/v000001-00000000"))
    assert "1 of control" in (await repair_log(log, recipe, {}, leads=False))[0]
    history = await History.whole(log, await run_files(log, recipe))
    assert history.files.place == place
    assert history.recipes[history.last.recipe_offset].store.uri == recipe.store.uri


async def test_an_empty_log_is_refused_and_not_repaired(log, recipe):
    folder = RunFolder(recipe.run.folder)
    Path(weight_folders(folder.path).new_uri(19)).mkdir(parents=True)
    await save_ends(folder, recipe, {"weights/0": 38, "control/0": 2})
    for _ in range(2):
        with pytest.raises(CannotResume, match="knows nothing of"):
            await begin_or_resume(log, recipe, folder, {}, print)
    assert not any((await log.all_ends()).values())


async def test_the_files_of_another_brokers_run_are_no_sign_of_a_loss(log, recipe, make_recipe):
    folder = RunFolder(recipe.run.folder)
    Path(weight_folders(folder.path).new_uri(50)).mkdir(parents=True)
    folder.save_recipe(make_recipe(kafka={"bootstrap": None}))
    await begin_run(log, recipe)
    await log.write(Topic.WEIGHTS, weights(1))
    await repair(log, recipe, folder, print)
    assert not [each for each in await records(log, Topic.CONTROL) if isinstance(each, LogLoss)]
