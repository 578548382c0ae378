"""Clusters that refuse a topic's setting, or take another without a word."""

import asyncio
import os
import subprocess
from pathlib import Path

import pytest
from aiokafka.admin import AIOKafkaAdminClient
from hypothesis import given
from hypothesis import strategies as st

from rollstream.log import erasure
from rollstream.log.cluster import Cluster
from rollstream.log.erasure import delete_expired, erase_groups, erase_turns, limit_age
from rollstream.log.jars import ensure_jars
from rollstream.log.topic_settings import Tuning, read_settings
from rollstream.log.topics import Topic, create_topics
from rollstream.planning.checks.cluster import check_cluster
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.terminal import note
from tests.support.kafka import open_log, records, send_raw
from tests.support.programs import program
from tests.support.records import recipe, trajectory
from tests.support.secure_broker import secure_broker

WANTED = {"min.insync.replicas": "3", "segment.bytes": "1048576", "segment.ms": "15000"}


def check(recipe):
    for label, text in check_cluster(recipe, note):
        print(label, text)


@pytest.mark.parametrize(
    ("refusal", "changed"),
    [
        (
            "Config property 'segment.bytes' with value '1048576' is lower than the minimum "
            "allowed value of 52428800.",
            {"segment.bytes": "52428800"},
        ),
        ("segment.ms of run-77.tasks must be in [600000, 86400000]", {"segment.ms": "600000"}),
        ("segment.ms < 60000 on 2024.tasks; segment.bytes < 20000", {"segment.ms": "60000"}),
        ("min.insync.replicas must be 1 or 2", {"min.insync.replicas": "2"}),
        ("Invalid value 1048576 for configuration segment.bytes", {"segment.bytes": None}),
        ("segment.ms cannot be set", {"segment.ms": None}),
        ("Request parameters do not satisfy the configured policy.", {"segment.ms": None}),
        ("retention.ms must be at most 604800000", None),
        ("Topic replication factor must be 3", None),
    ],
)
def test_a_refusal_moves_the_setting_that_it_names(refusal, changed):
    tuning = Tuning(WANTED)
    assert tuning.adjust(refusal, ["retention.ms"]) == bool(changed)
    assert tuning.values == {k: v for k, v in (WANTED | (changed or {})).items() if v}


@given(st.lists(st.sampled_from([*WANTED, "0", "2", "0.5", "600000", "retention.ms", "is"])))
def test_a_cluster_that_refuses_everything_is_given_up(words):
    tuning = Tuning(WANTED)
    assert not all(tuning.adjust(" ".join(words), ["retention.ms"]) for _ in range(20))


@pytest.fixture(scope="module")
def managed(tmp_path_factory):
    """A real broker, which enforces ManagedPolicy.java."""
    folder, jars = tmp_path_factory.mktemp("managed"), ensure_jars(print)
    javac = [program("javac", "a JDK has it"), "-proc:none", "-d", folder / "policy"]
    source = Path(__file__).with_name("ManagedPolicy.java")
    subprocess.run([*javac, "-cp", os.pathsep.join(map(str, jars)), source], check=True)
    policies = {
        f"{kind}.policy.class.name": "ManagedPolicy" for kind in ("create.topic", "alter.config")
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rollstream.log.broker.ensure_jars", lambda _: [*jars, folder / "policy"])
        with secure_broker(folder, **policies) as broker:
            yield broker


def recipe_on(broker, name, **sections):
    return recipe(run={"name": name}, kafka={"bootstrap": broker.address["PLAINTEXT"]}, **sections)


async def own_settings(cluster, name):
    await asyncio.sleep(0.5)  # the broker applies a setting a moment after it has taken it
    async with cluster.admin() as admin:
        return (await read_settings(admin, [name]))[name].own


@pytest.mark.slow
async def test_topics_are_made_within_the_limits_and_check_says_so_first(managed, capsys):
    settings, said = recipe_on(managed, "managed-new"), []
    await asyncio.to_thread(check, settings)
    shown = capsys.readouterr()
    assert "0 of the 12 topics exist" in shown.out
    await create_topics(cluster := Cluster(settings.kafka.bootstrap), settings, said.append)
    assert "segment.bytes=52428800 in place of 50000000" in said[0] and said[0] in shown.err
    assert await own_settings(cluster, "managed-new.grouper-state") == {
        "cleanup.policy": "compact",
        "delete.retention.ms": "10000",
        "min.insync.replicas": "1",
        "segment.bytes": "52428800",
        "segment.ms": "600000",
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cause"),
    [("brief", "retention.ms must be from 1"), ("replicated", "kafka.replication")],
)
async def test_what_a_run_needs_is_never_given_up(managed, name, cause):
    settings = recipe_on(managed, name)
    with pytest.raises(InputError, match=cause):
        await asyncio.to_thread(check, settings)
    with pytest.raises(InputError, match=cause):
        await create_topics(Cluster(settings.kafka.bootstrap), settings)


@pytest.fixture
def silent_minimum(monkeypatch):
    """The broker gets a `segment.ms` of at least 10 minutes, and the client is not told."""
    alter = AIOKafkaAdminClient.alter_configs

    async def raised(admin, resources):
        for each in resources:
            each.configs = {
                key: str(max(int(value), 600_000))
                if key.endswith(("segment.ms", "lag.ms"))
                else value
                for key, value in each.configs.items()
            }
        return await alter(admin, resources)

    monkeypatch.setattr(AIOKafkaAdminClient, "alter_configs", raised)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["managed-forget", "silent"])
async def test_erased_records_leave_the_disk_though_segments_last_ten_minutes(
    managed, name, request
):
    if name == "silent":
        request.getfixturevalue("silent_minimum")

    def on_disk(text):
        data = managed.folder / "data"
        files = [*data.glob(f"{name}.turns-*/*.log"), *data.glob(f"{name}.trajectories-*/*.log")]
        return subprocess.run(["grep", "-qs", text, *files]).returncode == 0

    async with open_log(recipe_on(managed, name)) as log, asyncio.timeout(90):
        before = await own_settings(log.cluster, f"{name}.trajectories")
        await send_raw(log, Topic.TURNS, b"private words", b"mine/1")
        await send_raw(log, Topic.TURNS, b"other words", b"theirs/1")
        await log.write(Topic.TRAJECTORIES, trajectory("private-group", 0, 1.0))
        assert on_disk("private words") and on_disk("private-group")
        assert await erase_groups(log, {"private-group"}, None)
        assert await erase_turns(log, {"mine"}, None) == 1
        while on_disk("private"):
            await asyncio.sleep(0.5)
        assert on_disk("other words") and await records(log, Topic.TRAJECTORIES) == []
        assert await own_settings(log.cluster, f"{name}.trajectories") == before


@pytest.mark.slow
async def test_a_compaction_that_is_still_due_is_not_called_done(managed, monkeypatch):
    monkeypatch.setattr(erasure, "_COMPACTION_SECONDS", 0.5)
    async with open_log(recipe_on(managed, "managed-late")) as log:
        await send_raw(log, Topic.TURNS, b"private words", b"mine/1")
        with pytest.raises(RollstreamError, match="can still be read"):
            await erase_turns(log, {"mine"}, None)
        left = await own_settings(log.cluster, "managed-late.turns")
    assert left["max.compaction.lag.ms"] == "21600000" and "segment.ms" not in left


@pytest.mark.slow
async def test_an_age_below_the_shortest_segment_holds_and_can_be_lifted(managed):
    async with open_log(settings := recipe_on(managed, "managed-age", gateway={})) as log:
        await limit_age(log, 60)
        assert (await own_settings(log.cluster, "managed-age.turns"))["segment.ms"] == "600000"
        await log.write(Topic.TRAJECTORIES, trajectory("old", 0, 1.0), 0)
        await asyncio.sleep(3)
        await log.write(Topic.TRAJECTORIES, trajectory("new", 0, 1.0), 0)
        await delete_expired(log, 3)
        assert [each.group for each in await records(log, Topic.TRAJECTORIES)] == ["new"]
        await create_topics(log.cluster, settings)
        await limit_age(log, None)
        assert (await own_settings(log.cluster, "managed-age.turns"))["retention.ms"] == "-1"
