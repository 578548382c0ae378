"""Images that nothing names any more, and conversations in earlier runs and forks."""

import os
import shutil
import time
from contextlib import AsyncExitStack

import pytest

from rollstream.images.markers import marker
from rollstream.images.store import ImageStore
from rollstream.log.control import begin_run, portable
from rollstream.log.image_retention import ImageRetention
from rollstream.log.retention import delete_below
from rollstream.log.topics import Topic
from rollstream.runs.attach import RunRef
from rollstream.runs.forget import forget
from rollstream.runs.replay.lineage import link_fork
from rollstream.schemas.conversations import Caller, Milestone, Turn
from rollstream.schemas.errors import DeleteRefused, InputError, RollstreamError
from rollstream.schemas.records import DispatcherState, Origin, Start, Task, Ticket
from rollstream.schemas.rollouts import Group, Segment
from rollstream.store.client import StoreClient
from rollstream.store.run_folder import RunFolder
from tests.support.cli import rollstream, tail, wait_until
from tests.support.gateway import user
from tests.support.kafka import open_log, records
from tests.support.online import online_run
from tests.support.records import trajectory

LONG_AGO = time.time() - 3600


def rollout(group, digest):
    shown = Segment(tokens=[1], images=[{"digest": digest, "at": 0}])
    return trajectory(group, segments=[shown, Segment(tokens=[2], logprobs=[-1.0], version=0)])


def turn(who, digest):
    return Turn(
        conversation=f"conv-{who}",
        id=f"turn-{who}",
        caller=Caller(owner="key", user=who),
        user=who,
        messages=[{"role": "user", "content": marker(digest)}],
        reply={"role": "assistant", "content": "ok"},
        finish="stop",
    )


def ticket(digest):
    task = Task(row={"images": [f"sha256:{digest}"]}, source="t:1")
    state = DispatcherState(clock=0, open=[], weights_offset=0, drops_offsets=[0])
    sizes = {"group_size": 1, "min_version": 0, "deadline": 1, "trajectories_offset": 0}
    return Ticket(group="ticket-0", number=0, task=task, dispatcher=state, **sizes)


def age(folder):
    for file in folder.rglob("*"):
        os.utime(file, (LONG_AGO, LONG_AGO))


async def cut(log, topic):
    await delete_below(log, {topic: await log.ends(topic)})


async def test_an_image_goes_with_the_last_record_that_names_it(log, make_recipe):
    shelf = ImageStore(recipe := make_recipe())
    names = ("task", "turn", "rollout", "grouped", "orphan", "shown again")
    task, said, rolled, grouped, _, again = (shelf.put(name.encode()) for name in names)
    await log.write(Topic.TASKS, ticket(task))
    await log.write(Topic.TURNS, turn("ann", said))
    for digest in (rolled, grouped):
        await log.write(Topic.TRAJECTORIES, rollout("g", digest))
    group = Group(group="g", trajectories=[rollout("g", grouped)], advantages=[1.0])
    await log.write(Topic.GROUPS, group)
    age(recipe.run.folder)
    young = {shelf.put(b"shown again"), shelf.put(b"new")}
    assert again in young

    async with AsyncExitStack() as stack:
        retention = ImageRetention(recipe, log, stack)
        await retention.sweep()
        assert len(shelf.digests()) == 7  # the log has lost nothing yet
        for topic, left in (
            (Topic.TRAJECTORIES, {task, said, grouped}),
            (Topic.TURNS, {task, grouped}),
            (Topic.GROUPS, {task}),
            (Topic.TASKS, set()),
        ):
            await cut(log, topic)
            await retention.sweep()
            assert shelf.digests() == left | young
        age(recipe.run.folder)
        await retention.sweep()
        assert shelf.digests() == set()


async def test_images_that_may_be_a_namesakes_stay_in_a_store(log, make_recipe, tmp_path):
    (store := tmp_path / "store").mkdir()
    recipe = make_recipe(store={"uri": str(store)})
    (bucket := StoreClient(recipe.store)).write_marker()
    earlier = ImageStore(recipe).put(b"of the run before --fresh")
    age(store)
    await begin_run(log, recipe)
    await log.write(Topic.TURNS, turn("ann", "0" * 64))
    await cut(log, Topic.TURNS)
    beside = ImageStore(recipe).put(b"of a run that is going too")
    await log.ends(Topic.TURNS)
    time.sleep(0.02)  # a file's time has coarse steps
    bucket.write(f"{store}/{log.name}/another/weights/delta", b"")
    time.sleep(0.02)
    ImageStore(recipe).put(b"ours")
    async with AsyncExitStack() as stack:
        (retention := ImageRetention(recipe, log, stack)).store.grace = 0
        await retention.sweep()
    assert ImageStore(recipe).digests() == {earlier, beside}


@pytest.fixture
def make_run(make_recipe, tmp_path):
    """A run with a rollout and an image each of ann and bob. A fork has no turns."""

    async def make(place, parent=None):
        name = f"{make_recipe().run.name}-{place.replace('/', '-')}"
        recipe = make_recipe(run={"name": name, "dir": tmp_path / place}, gateway={})
        with (folder := RunFolder(recipe.run.folder)).hold():
            folder.claim(recipe)
        origin = parent and Origin(run=parent.run.name, version=0)
        async with open_log(recipe) as log:
            start = Start(recipe=portable(recipe), rollstream="0", origin=origin)
            await log.write(Topic.CONTROL, start)
            for who in ("ann", "bob"):
                digest = ImageStore(recipe).put(who.encode())
                await log.write(Topic.TRAJECTORIES, rollout(f"conv-{who}", digest))
                if not parent:
                    await log.write(Topic.TURNS, turn(who, digest))
                    sent = Milestone(conversation=f"conv-{who}", stage="sent", group=f"conv-{who}")
                    await log.write(Topic.TURNS, sent)
        return recipe

    return make


async def holds(recipe):
    """Whose rollouts, and whose images."""
    async with open_log(recipe) as log:
        found = await records(log, Topic.TRAJECTORIES)
    shelf = ImageStore(recipe)
    rollouts = {each.group.removeprefix("conv-") for each in found if each.type == "trajectory"}
    return rollouts, {shelf.get(digest).decode() for digest in shelf.digests()}


@pytest.mark.slow
async def test_forget_reaches_earlier_runs_and_forks_and_no_other_run(make_run, capsys):
    earlier, run = await make_run("runs/a/earlier/1"), await make_run("runs/a")
    beside, far = await make_run("runs/beside", run), await make_run("elsewhere/far", earlier)
    second, stranger = await make_run("runs/second", beside), await make_run("runs/stranger")
    link_fork(RunFolder(run.run.folder), RunFolder(far.run.folder))

    await forget(RunRef(str(run.run.folder)), None, "ann", print)
    said = capsys.readouterr().out
    for each in (run, earlier, beside, far, second):
        assert await holds(each) == ({"bob"}, {"bob"})
        assert str(each.run.folder) in said
    assert await holds(stranger) == ({"ann", "bob"},) * 2
    assert "stranger" not in said

    (earlier.run.folder / "recipe.json").write_text("{")
    with pytest.raises(RollstreamError, match=r"copies may remain in \S+/earlier/1: .* damaged"):
        await forget(RunRef(str(run.run.folder)), None, "ann", print)


@pytest.mark.slow
async def test_a_refused_delete_is_not_called_done_and_can_be_tried_again(
    make_run, monkeypatch, capsys
):
    def refuse(*_):
        raise DeleteRefused("no")

    run = await make_run("a")
    with monkeypatch.context() as patch, pytest.raises(RollstreamError, match="are not erased"):
        patch.setattr(ImageStore, "delete", refuse)
        await forget(RunRef(str(run.run.folder)), None, "ann", print)
    assert capsys.readouterr().out == ""
    await forget(RunRef(str(run.run.folder)), None, "ann", print)
    assert await holds(run) == ({"bob"}, {"bob"})
    with pytest.raises(InputError, match="has no conversation"):
        await forget(RunRef(run.run.name, run.kafka.bootstrap), None, "ann", print)
    assert "earlier runs and forks were not looked for" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_forget_in_a_real_fork_with_a_broker_of_its_own(task):
    with online_run(task, "train.groups_per_step=2") as run:
        said = {name: run.say(user("say one"), user=name) for name in ("ann", "bob")}
        groups = {name: run.rate(said[name], float(name == "ann")) for name in said}
        wait_until(lambda: run.served_version() == 1, 400)
        rollstream("replay", "run", "--into", "fork", "run.dir=far/fork", cwd=task)
        assert f"in the fork {task}/far/fork: erased" in run.cli("forget", "--user", "ann")
    left = {each["group"] for each in tail("samples", "far/fork", cwd=task)}
    assert left <= {groups["bob"]}


@pytest.mark.slow
async def test_an_earlier_run_spares_an_image_that_another_user_showed_since(make_run):
    earlier, run = await make_run("runs/a/earlier/1"), await make_run("runs/a")
    fork = await make_run("runs/beside", earlier)
    async with open_log(run) as log:
        await log.write(Topic.TURNS, turn("cy", ImageStore(run).put(b"ann")))
    await forget(RunRef(str(run.run.folder)), None, "ann", print)
    assert await holds(run) == await holds(fork) == ({"bob"}, {"ann", "bob"})
    assert await holds(earlier) == ({"bob"}, {"bob"})


@pytest.mark.slow
async def test_forget_finds_a_deleted_forks_fork_and_spares_the_original_of_a_copy(
    make_run, tmp_path, capsys
):
    run = await make_run("project/runs/a")
    first = await make_run("project/runs/first", run)
    second = await make_run("project/runs/second", first)
    far = await make_run("elsewhere/far", run)
    link_fork(RunFolder(run.run.folder), RunFolder(far.run.folder))
    shutil.rmtree(first.run.folder)
    copy = shutil.copytree(run.run.folder, tmp_path / "copy/runs/a", symlinks=True)

    await forget(RunRef(str(run.run.folder)), None, "ann", print)
    for each in (second, far):
        assert await holds(each) == ({"bob"}, {"bob"})
    assert capsys.readouterr().out.count("in the fork") == 2

    await forget(RunRef(str(copy)), None, "bob", print)
    assert await holds(far) == ({"bob"}, {"bob"})
    assert f"left as it is: {far.run.folder}" in capsys.readouterr().out
