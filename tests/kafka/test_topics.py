"""Topics that someone else has made, and rights that are missing."""

import asyncio

import pytest

from rollstream.log.cluster import Cluster
from rollstream.log.commits import fence
from rollstream.log.erasure import limit_age
from rollstream.log.ports import free_ports
from rollstream.log.retention import log_bytes
from rollstream.log.rights import needed_rights
from rollstream.log.run_log import RunLog
from rollstream.log.topic_settings import read_settings
from rollstream.log.topics import Topic, create_topics, topic_specs
from rollstream.planning.checks.cluster import check_cluster
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.terminal import note
from tests.support.kafka import records
from tests.support.records import recipe as plain_recipe
from tests.support.secure_broker import USER, secure_broker

pytestmark = pytest.mark.integration


def check(recipe):
    for label, text in check_cluster(recipe, note):
        print(label, text)


def cluster_of(recipe):
    return Cluster.of(recipe.kafka, recipe.kafka.bootstrap)


def required(recipe):
    return {name: (s.partitions, dict(s.required)) for name, s in topic_specs(recipe).items()}


async def test_each_unsafe_setting_is_refused_by_topic(broker, make_recipe):
    recipe = make_recipe(gateway={})
    run, topics = recipe.run.name, required(recipe)
    del topics[f"{run}.samples"][1]["retention.ms"]
    topics[f"{run}.tasks"][1]["retention.bytes"] = "5000000"
    topics[f"{run}.weights"][1]["cleanup.policy"] = "compact"
    topics[f"{run}.groups"][1]["max.message.bytes"] = "500000"
    topics[f"{run}.turns"][1]["cleanup.policy"] = "delete,compact"
    topics[f"{run}.control"] = (3, topics[f"{run}.control"][1])
    topics[f"{run}.masker-state"] = (1, {})
    await broker.create(topics)
    starting = create_topics(cluster_of(recipe), recipe)
    for attempt in (starting, asyncio.to_thread(check, recipe)):
        with pytest.raises(InputError) as caught:
            await attempt
        assert set(str(caught.value).partition(": ")[2].split("; ")) == {
            f"retention.ms=604800000 must be -1 on {run}.samples",
            f"retention.bytes=5000000 must be -1 on {run}.tasks",
            f"cleanup.policy=compact must be delete on {run}.weights",
            f"max.message.bytes=500000 must be at least 920000 on {run}.groups",
            f"3 partitions must be 1 on {run}.control",
            f"1 partitions must be 2 on {run}.masker-state",
            f"cleanup.policy=delete must be compact on {run}.masker-state",
        }


async def set_age(log, seconds):
    """The broker applies a new setting a moment after it has taken it."""
    await limit_age(log, seconds)
    name = log.full_name(Topic.SAMPLES)
    async with log.cluster.admin() as admin:
        while ("segment.ms" in (await read_settings(admin, [name]))[name].own) != bool(seconds):
            await asyncio.sleep(0.02)


async def test_the_gateways_own_age_limit_can_be_kept_or_lifted(log, make_recipe):
    await set_age(log, 300_000.005)
    for gateway in ({"max_age": 300_000.005}, {}):
        await create_topics(log.cluster, make_recipe(gateway=gateway))
    with pytest.raises(InputError, match=r"retention\.ms"):
        await create_topics(log.cluster, make_recipe())  # no gateway would lift it
    await set_age(log, None)
    await create_topics(log.cluster, make_recipe())


async def test_check_creates_nothing_and_warns_of_too_few_replicas(broker, make_recipe, capsys):
    recipe = make_recipe(kafka={"replication": 3})
    name = f"{recipe.run.name}.weights"
    await broker.create({name: required(recipe)[name]})
    for _ in range(2):
        await asyncio.to_thread(check, recipe)
        shown = capsys.readouterr()
        assert "1 of the 12 topics exist" in shown.out
    assert f"replication factor of 1 is below kafka.replication on {name}" in shown.err
    assert f"min.insync.replicas=1 should be 2 on {name}" in shown.err


def test_check_passes_without_a_cluster(capsys):
    check(plain_recipe())
    assert capsys.readouterr().out == ""
    address = f"127.0.0.1:{free_ports(1)[0]}"
    check(plain_recipe(kafka={"bootstrap": address, "timeout": 0.2}))
    assert f"not checked: no Kafka broker answered at {address}" in capsys.readouterr().out


async def test_each_missing_right_is_named(broker, make_recipe, secrets):
    recipe = make_recipe(kafka=broker.settings("SASL", sasl="PLAIN", username=USER))
    run, cluster = recipe.run.name, cluster_of(recipe)
    await broker.create(
        required(recipe) | {f"{run}.tasks": (2, required(recipe)[f"{run}.tasks"][1])}
    )
    with pytest.raises(InputError, match=f"the topic {run}.[a-z-]+ is missing or hidden"):
        await create_topics(cluster, recipe)

    await broker.allow([(["Write", "DescribeConfigs"], "topic", f"{run}.*")])
    with pytest.raises(InputError) as caught:
        await create_topics(cluster, recipe)
    for denied in (
        f"Read on the topics {run}.control, ",
        f"Delete on the topics {run}.control, ",
        f"Read on the group {run}.masker",
        f"Write on the transactional id {run}.trainer",
    ):
        assert denied in str(caught.value)
    assert "Write on the topics" not in str(caught.value)

    async with RunLog.open(run, cluster) as log:
        await log.report("test", "notice")
        with pytest.raises(RollstreamError, match=f"{run}.metrics"):
            await records(log, Topic.METRICS)
        with pytest.raises(InputError, match=f"the transactional id {run}.trainer"):
            async with fence(log):
                pass
        await limit_age(log, None)  # needs no right to alter
        with pytest.raises(InputError, match=f"refused to configure {run}.turns"):
            await limit_age(log, 86_400)

    await broker.allow(needed_rights(recipe))
    with pytest.raises(InputError, match=f"{run}.tasks needs 12 partitions.*denies Alter"):
        await create_topics(cluster, recipe)


async def test_a_run_goes_on_without_held_out_if_it_may_not_create_it(broker, make_recipe, secrets):
    kafka = broker.settings("SASL", sasl="PLAIN", username=USER)
    recipe = make_recipe(kafka=kafka, algorithm="sft", data={"eval": "held.jsonl"})
    run, cluster, said = recipe.run.name, cluster_of(recipe), []
    await broker.create({k: v for k, v in required(recipe).items() if k != f"{run}.held_out"})
    await broker.allow(needed_rights(recipe))
    await create_topics(cluster, recipe, said.append)
    assert f"{run}.held_out is missing and Kafka denies Create" in said.pop()
    async with RunLog.open(run, cluster) as log:
        assert not log.partitions[Topic.HELD_OUT]
        await broker.allow([(["Create"], "topic", f"{run}.*")])
        await create_topics(cluster, recipe, said.append)
        assert (await log.find_again(Topic.HELD_OUT), said) == (True, [])


@pytest.fixture
def small_broker(tmp_path):
    limits = {"message.max.bytes": 500_000, "socket.request.max.bytes": 600_000}
    with secure_broker(tmp_path, **limits) as started:
        yield started


@pytest.mark.slow
async def test_a_brokers_low_size_limits_are_named(small_broker):
    recipe = plain_recipe(kafka={"bootstrap": small_broker.address["PLAINTEXT"]})
    with pytest.raises(InputError, match=r"socket\.request\.max\.bytes=600000 on broker 1"):
        await asyncio.to_thread(check, recipe)
    with pytest.raises(InputError, match=r"500000 \(the broker's message.max.bytes\).*test.groups"):
        await create_topics(cluster_of(recipe), recipe)


@pytest.mark.slow
async def test_topics_that_cannot_be_measured_are_not_taken_for_empty(small_broker, secrets):
    recipe = plain_recipe(kafka=small_broker.settings("SASL", sasl="PLAIN", username=USER))
    await small_broker.create(required(recipe))
    await small_broker.allow([r for r in needed_rights(recipe) if r.kind != "cluster"])
    async with RunLog.open("test", cluster_of(recipe)) as log:
        with pytest.raises(RollstreamError, match="Describe on the cluster"):
            await log_bytes(log)
