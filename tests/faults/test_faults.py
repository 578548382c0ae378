import asyncio
import os
import re
import signal
from collections import Counter
from dataclasses import replace

import pytest

from rollstream.log.topics import Topic
from rollstream.store.disk import write_atomically
from tests.support.cli import rollstream
from tests.support.faults import disk, harness
from tests.support.faults.checker import summary, violations
from tests.support.faults.harness import POWER, Fault
from tests.support.faults.hooks import POINTS, SHARE_POINTS
from tests.support.faults.people import COMMANDS, ONLINE
from tests.support.faults.rig import Rig
from tests.support.three_brokers import three_brokers

SHORT = [
    [
        Fault("trainer", None, point=("trainer", "before_committing")),
        Fault("dispatcher", None, delay=1),
        Fault("grouper", 13.0),
    ],
    [
        Fault("grouper", None, point=("grouper", "before_snapshot")),
        Fault("broker", None, delay=1),
        Fault("rollout", None),
    ],
    [Fault("trainer", None, point=("trainer", "while_checkpointing")), Fault("masker", None)],
]


@pytest.fixture(scope="module")
def hurt(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("hurt")
    evidence, output = asyncio.run(harness.run(folder, tiny_model, SHORT, [], ["grouper"]))
    return folder, evidence, output


def test_a_few_faults_lose_and_repeat_nothing(hurt):
    _, evidence, output = hurt
    assert violations(evidence) == []
    assert summary(evidence)["aborted versions"] >= 1
    for role in ("trainer", "dispatcher", "broker", "rollout", "masker"):
        assert f"the {role} process was killed by SIGKILL" in output


def test_recovery_and_replay_are_bit_for_bit(hurt):
    folder, _, output = hurt
    assert output.count("resuming at version") >= 2
    assert "bit for bit" not in output
    assert "after version 0 came out bit for bit" in rollstream("replay", "run", cwd=folder).stdout


def test_no_attempt_leaves_files_behind(hurt):
    names = [path.name[:7] for path in hurt[0].glob("run/weights/*")]
    assert len(names) == len(set(names)) <= 5
    assert 1 <= len(list(hurt[0].glob("run/checkpoints/*"))) <= 2


def plant(evidence, topic, change):
    return replace(evidence, topics=evidence.topics | {topic: change(evidence.topics[topic])})


def changed(entry, **fields):
    return replace(entry, record=entry.record.model_copy(update=fields))


def test_the_checker_catches_a_planted_loss(hurt):
    evidence = hurt[1]
    victim = evidence.lines("trajectory")[0]["rollout"]
    gone = plant(
        evidence, Topic.TRAJECTORIES, lambda e: [x for x in e if x.record.rollout != victim]
    )
    assert f"lost: {victim} was acknowledged and is not on the log" in violations(gone)

    skipped = plant(evidence, Topic.WEIGHTS, lambda e: [changed(e[0], spans=[]), *e[1:]])
    assert any("its slot was never trained" in each for each in violations(skipped))


def test_the_checker_catches_a_planted_repeat(hurt):
    def again(entries):
        return [*entries[:-1], changed(entries[-1], groups=entries[0].record.groups[:1])]

    (found,) = violations(plant(hurt[1], Topic.WEIGHTS, again))
    assert found.endswith("was trained 2 times")


def test_the_checker_catches_a_second_checksum_and_an_aborted_load(hurt):
    evidence = hurt[1]
    forged = {"kind": "loaded", "version": 1, "checksum": "other", "uri": "v000001-aborted"}
    assert violations(replace(evidence, journal=[*evidence.journal, forged])) == [
        "versions: v000001-aborted was loaded and has no committed event",
        "versions: version 1 has 2 checksums",
    ]


def test_the_long_plan_strikes_everything_everywhere():
    faults = [fault for faults in harness.plan(1, 500) for fault in faults]
    assert len([fault for fault in faults if fault.target not in COMMANDS]) == 500
    assert {fault.kind for fault in faults} == {"power cut", *COMMANDS} | {
        f"{action} {target}" for target in harness.TARGETS for action in ("kill", "pause")
    }
    for action in ("kill", "pause", "power"):
        struck = {f.point for f in faults if f.point and f.kind.startswith(action)}
        assert struck == {(role, point) for role in POINTS for point in POINTS[role]}


@pytest.mark.slow
async def test_a_trainer_that_wakes_after_its_replacement_commits_nothing(
    tmp_path, tiny_model, on_cluster
):
    async with Rig.start(tmp_path, tiny_model, *on_cluster, "masker.score=false") as rig:
        sleeper = await rig.freeze_at("trainer", "before_committing")
        aborted = rig.journal("published")[-1]
        rig.join("trainer")
        await rig.steps(3)
        committed = len([line for line in rig.journal("committed") if line["pid"] == sleeper])
        os.kill(sleeper, signal.SIGCONT)
        await rig.until(lambda: "another trainer has taken over" in rig.output, "its end")
        await rig.steps(2)
        evidence = await rig.evidence()
    assert violations(evidence) == []
    assert len([e for e in evidence.lines("committed") if e["pid"] == sleeper]) == committed
    assert aborted["uri"] not in [line["uri"] for line in evidence.lines("loaded", "committed")]


@pytest.mark.slow
async def test_a_trainer_that_wakes_between_steps_drops_nothing(tmp_path, tiny_model, on_cluster):
    async with Rig.start(tmp_path, tiny_model, *on_cluster, "masker.score=false") as rig:
        sleeper = await rig.freeze_at("trainer", "while_deleting")
        rig.join("trainer")
        await rig.steps(6)
        os.kill(sleeper, signal.SIGCONT)
        await rig.until(lambda: "another trainer has taken over" in rig.output, "its end")
        await rig.steps(2)
        assert violations(await rig.evidence()) == []


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_a_trainer_that_dies_on_its_way_to_a_store_loses_and_repeats_nothing(
    tmp_path, tiny_model, on_cluster
):
    (store := tmp_path / "store").mkdir()
    settings = [f"store.uri={store}", "store.snapshot_every=4", "model.dtype=bfloat16"]
    settings += [*on_cluster, "train.lr=1e-5", "masker.score=false"]
    rounds = [
        [Fault("trainer", None, point=("trainer", "while_uploading")), Fault("rollout", None)],
        [Fault("trainer", None, point=("trainer", "before_committing"))],
    ]
    evidence, output = await harness.run(tmp_path, tiny_model, rounds, settings, [])
    assert violations(evidence) == []
    assert summary(evidence)["aborted versions"] >= 1
    assert "bit for bit" not in output
    assert "whole again" not in output
    names = [path.name[:7] for path in store.glob("*/*/weights/*")]
    assert 3 <= len(names) == len(set(names)) <= 8


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_ranks_killed_in_the_middle_of_their_shares(tmp_path, tiny_model, on_cluster):
    (store := tmp_path / "store").mkdir()
    settings = ["train.ranks=2", "train.zero_stage=3", "train.checkpoint_every=2", "train.lr=1e-5"]
    settings += [f"store.uri={store}", "model.dtype=bfloat16", "masker.score=false"]
    async with Rig.start(tmp_path, tiny_model, *on_cluster, *settings) as rig:
        for point in SHARE_POINTS:
            if point != "while_restoring":  # which the kill before it leads to
                await rig.steps(2)
            os.kill(await rig.freeze_at("trainer-1", point), signal.SIGKILL)
        await rig.steps(3)
        evidence = await rig.evidence()
    assert harness.findings(evidence, rig.output) == []
    assert rig.output.count("resuming at version") >= len(SHARE_POINTS)
    assert "whole again" not in rig.output and "state is lost" not in rig.output
    for kind in ("weights", "checkpoints"):
        names = [path.name[:7] for path in store.glob(f"*/*/{kind}/*")]
        assert len(names) == len(set(names))


@pytest.mark.slow
async def test_workers_and_stages_come_and_go(tmp_path, tiny_model, on_cluster):
    async with Rig.start(tmp_path, tiny_model, *on_cluster) as rig:
        joined = [rig.join(role) for role in ("rollout", "grouper", "masker")]
        for kind, process in (("trajectory", joined[0]), ("loaded", joined[2])):
            await rig.until(
                lambda k=kind, p=process: any(line["pid"] == p.pid for line in rig.journal(k)),
                "a newcomer's work",
            )
        await rig.steps(5)
        for process in joined:
            process.send_signal(signal.SIGINT)
        assert [await asyncio.to_thread(process.wait, 60) for process in joined] == [130] * 3
        await rig.steps(5)
        assert violations(await rig.evidence()) == []
        assert "restarting" not in rig.output


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_killing_the_leader_of_three_brokers_loses_nothing(tmp_path, tiny_model):
    async with three_brokers(tmp_path / "cluster") as cluster:
        settings = [f"kafka.bootstrap={cluster.bootstrap}", "kafka.replication=3"]
        async with Rig.start(tmp_path, tiny_model, *settings) as rig:
            outside = asyncio.create_task(rig.produce_from_outside())
            for topic in (Topic.TRAJECTORIES, Topic.WEIGHTS, Topic.SAMPLES):
                await rig.steps(5)
                leader = await cluster.leader_when_in_sync(rig.log.full_name(topic))
                cluster.kill(leader)
                await rig.steps(8)
                if topic != Topic.SAMPLES:  # the last one stays dead while the log is checked
                    cluster.start(leader)
            evidence = await rig.evidence()
            outside.cancel()
    print(summary(evidence))
    assert violations(evidence) == []


@pytest.mark.slow
@pytest.mark.timeout(5400)
async def test_two_hundred_faults(tmp_path, tiny_model):
    rounds = harness.plan(1, 200, disk.is_possible())
    settings = [*harness.CLUSTER_LIKE, *ONLINE]
    evidence, output = await harness.run(tmp_path, tiny_model, rounds, settings)
    print(summary(evidence))
    assert harness.findings(evidence, output) == []


needs_a_disk = pytest.mark.skipif(not disk.is_possible(), reason=disk.NEEDS)


@needs_a_disk
@pytest.mark.slow
def test_the_disk_keeps_only_what_was_synced(tmp_path):
    with disk.Disk.at(folder := tmp_path / "disk") as cuttable:
        (folder / "unsynced").write_text("text")
        write_atomically(folder / "synced", ["text"])
        cuttable.cut_power()
    assert (folder / "synced").read_text() == "text\n"
    assert not (folder / "unsynced").exists() or not (folder / "unsynced").read_text()


@needs_a_disk
@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_power_cuts_lose_no_turn_rating_or_order(tmp_path, tiny_model):
    rounds = [
        [Fault("forget", None), Fault("rollback", None)],
        [Fault(POWER, None, point=("trainer", "after_committing"))],
    ]
    settings = [*ONLINE, "masker.score=false"]
    evidence, output = await harness.run(tmp_path, tiny_model, rounds, settings, [])
    print(summary(evidence))
    assert harness.findings(evidence, output) == []

    def without(kind):
        return plant(evidence, Topic.TURNS, lambda e: [x for x in e if x.record.type != kind])

    assert any("lost: the turn" in each for each in violations(without("turn")))
    assert any("lost: the rating" in each for each in violations(without("rating")))
    kept = replace(evidence, flowing=evidence.forgotten)
    assert any("can still be read" in each for each in violations(kept))
    ignored = plant(evidence, Topic.WEIGHTS, lambda e: [changed(x, restores=None) for x in e])
    assert any("not carried out" in each for each in violations(ignored))


@needs_a_disk
@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_without_fsync_a_power_cut_loses_records_and_the_run_goes_on(tmp_path, tiny_model):
    rounds = [[Fault(POWER, None, delay=10)]]
    settings = [*ONLINE, "masker.score=false", "kafka.fsync=false"]
    evidence, output = await harness.run(tmp_path, tiny_model, rounds, settings, [], patience=5)
    found = violations(evidence)
    print(output, len(found), Counter(re.sub(r"\S*\d\S*", "", each) for each in found))
    assert any("was acknowledged and is not on the log" in each for each in found)
    assert "has lost its last records" in output
    assert not [each for each in found if "checksums" in each or each.startswith("repeat")]
