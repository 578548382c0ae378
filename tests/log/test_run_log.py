import asyncio

import numpy as np
import pytest
from aiokafka import TopicPartition
from aiokafka.admin import RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.producer.sender import Sender

from rollstream.log.cluster import Cluster
from rollstream.log.commits import fence
from rollstream.log.control import begin_run, read_control
from rollstream.log.ledger import Ledger, read_ledger
from rollstream.log.ports import free_ports
from rollstream.log.run_log import RunLog, send
from rollstream.log.topics import Topic, create_topics
from rollstream.schemas import wire
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.recipe.services import KafkaSettings
from rollstream.schemas.records import Drop, Span, Start, Stop, Weights
from rollstream.schemas.rollouts import Segment
from tests.support.kafka import open_log, records, send_raw
from tests.support.records import trajectory, weights


async def test_a_record_far_above_the_brokers_limit_arrives_whole(log):
    rng = np.random.default_rng(0)
    tokens, logprobs = rng.integers(0, 50_000, 10**6), -rng.random(10**6)
    reply = Segment(tokens=tokens, logprobs=logprobs, version=0)
    await log.write(Topic.TRAJECTORIES, trajectory(segments=[Segment(tokens=[1]), reply]))
    (entry,) = [entry async for entry in log.scan(Topic.TRAJECTORIES)]
    assert entry.span.last - entry.span.first >= 4
    assert np.array_equal(entry.record.segments[1].tokens, tokens)
    assert np.array_equal(entry.record.segments[1].logprobs, logprobs.astype(np.float32))


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
async def test_batches_that_a_client_compressed_are_read(log, codec):
    async with log.cluster.producer(compression_type=codec) as producer:
        value = wire.to_json(trajectory()).encode()
        await producer.send_and_wait(log.full_name(Topic.TRAJECTORIES), value)
    assert [each.rollout for each in await records(log, Topic.TRAJECTORIES)] == ["g-0"]


async def test_a_commit_whose_marker_is_lost_reaches_its_readers(log, monkeypatch):
    async def acknowledge_only(sender, _):
        monkeypatch.setattr(Sender, "_do_txn_commit", do_commit)
        sender._txn_manager.complete_transaction()

    do_commit = Sender._do_txn_commit
    monkeypatch.setattr(Sender, "_do_txn_commit", acknowledge_only)
    monkeypatch.setattr("rollstream.log.commits.MARKER_SECONDS", 0.1)
    async with fence(log) as commit:
        await commit(weights(1))
        assert await asyncio.wait_for(log.newest_version(), 20) == 1
        await commit(weights(2))
    assert [event.version for event in await records(log, Topic.WEIGHTS)] == [1, 2]


async def test_a_reader_gets_past_transaction_markers_and_skips_aborted_records(log):
    async with fence(log) as commit:
        for version in (1, 2, 3):
            await commit(weights(version))
    async with log.cluster.producer(transactional_id=f"{log.name}.trainer") as producer:
        await producer.begin_transaction()
        await send(producer, log.full_name(Topic.WEIGHTS), 0, weights(4))
        await producer.abort_transaction()
    assert [event.version for event in await records(log, Topic.WEIGHTS)] == [1, 2, 3]
    (last,) = await log.last(Topic.WEIGHTS, Weights, await log.ends(Topic.WEIGHTS))
    assert last.version == 3


async def test_a_fenced_trainer_commits_nothing(log):
    async with fence(log) as old, fence(log) as new:
        with pytest.raises(RollstreamError, match="another trainer has taken over"):
            await old(weights(1, uri="old"))
        await new(weights(1, uri="new"))
    assert [event.uri for event in await records(log, Topic.WEIGHTS)] == ["new"]


async def test_the_last_record_is_found_behind_any_amount_of_garbage(log):
    await log.write(Topic.WEIGHTS, weights(1))
    async with log.cluster.producer() as producer:
        for _ in range(100):
            await producer.send(log.full_name(Topic.WEIGHTS), b"garbage")
    (last,) = await log.last(Topic.WEIGHTS, Weights, await log.ends(Topic.WEIGHTS))
    assert last.version == 1


async def test_a_reader_whose_records_were_deleted_stops(log):
    for version in range(3):
        await log.write(Topic.WEIGHTS, weights(version))
    async with log.cluster.admin() as admin:
        partition = TopicPartition(log.full_name(Topic.WEIGHTS), 0)
        await admin.delete_records({partition: RecordsToDelete(before_offset=2)})
    with pytest.raises(RollstreamError, match="still needs are gone"):
        _ = [entry async for entry in log.scan(Topic.WEIGHTS, {0: 0})]


async def test_topics_never_expire(make_recipe):
    async with open_log(make_recipe(algorithm="sft", data={"eval": "held.jsonl"})) as log:
        resources = [
            ConfigResource(ConfigResourceType.TOPIC, log.full_name(topic), {"retention.ms": None})
            for topic in Topic
            if topic != Topic.SYNTH
        ]
        async with log.cluster.admin() as admin:
            (response,) = await admin.describe_configs(resources)
    assert [resource[4][0][1] for resource in response.resources] == ["-1"] * (len(Topic) - 1)


async def test_tasks_grows_to_an_even_share_for_each_worker(log, make_recipe):
    async with open_log(make_recipe(rollout={"workers": 5})) as grown:
        assert (log.partitions[Topic.TASKS], grown.partitions[Topic.TASKS]) == (12, 15)


async def test_a_refused_topic_is_reported(bootstrap, make_recipe):
    cluster = Cluster.of(KafkaSettings(), bootstrap)
    with pytest.raises(InputError, match=r"refused to create.*replication factor of 3"):
        await create_topics(cluster, make_recipe(kafka={"replication": 3}))


async def test_an_unknown_run_is_named(bootstrap):
    with pytest.raises(InputError, match="no run named 'nobody'"):
        async with RunLog.open("nobody", Cluster.of(KafkaSettings(), bootstrap)):
            pass


async def test_a_missing_broker_is_named():
    address = f"127.0.0.1:{free_ports(1)[0]}"
    with pytest.raises(RollstreamError, match=f"no Kafka broker answered at {address} within 0.5"):
        async with Cluster(address, timeout=0.5).admin():
            pass


async def test_a_run_is_over_until_it_has_more_steps(log, make_recipe):
    assert await begin_run(log, make_recipe()) is None
    assert await begin_run(log, make_recipe()) is None
    assert len(await records(log, Topic.CONTROL)) == 1
    await log.write(Topic.CONTROL, Stop(outcome="done", message="all steps"))
    assert (await begin_run(log, make_recipe())).message == "all steps"
    for idle in ({"lr": 0.5}, {"steps": 2}):
        assert (await begin_run(log, make_recipe(train=idle))).message == "all steps"
    assert await begin_run(log, make_recipe(train={"steps": 500})) is None
    start, stop, _ = await read_control(log)
    assert (start.recipe["train"]["steps"], stop) == (500, None)


async def test_a_failed_run_may_start_again(log, make_recipe):
    await begin_run(log, make_recipe())
    await log.write(Topic.CONTROL, Stop(outcome="failed", message="no signal"))
    assert await begin_run(log, make_recipe()) is None
    assert (await read_control(log))[1] is None


async def test_another_seed_is_refused_by_name(log, make_recipe):
    await begin_run(log, make_recipe())
    with pytest.raises(InputError, match=r"run\.seed=0 and cannot go on with 7"):
        await begin_run(log, make_recipe(run={"seed": 7}))


async def test_the_ledger_counts_each_group_once(log):
    for name in ("trained", "twice", "both", "dropped", "open"):
        await log.write(Topic.TRAJECTORIES, trajectory(name))
    await send_raw(log, Topic.TRAJECTORIES, b"garbage")
    await log.write(Topic.WEIGHTS, weights(1, ["trained", "twice", "both"]))
    await log.write(Topic.WEIGHTS, weights(2, ["twice"]))
    place = Span(partition=0, first=99, last=99)
    drops = [Drop(group=name, stage="masker", reason="stale") for name in ("both", "dropped")]
    drops.append(Drop(group="open", scope="record", stage="grouper", reason="late", span=place))
    for drop in drops * 2:
        await log.write(Topic.DROPS, drop)
    assert await read_ledger(log) == Ledger(
        version=2,
        trained=3,
        open=1,
        dropped={"stale": 1},
        trained_twice=1,
        failed_rollouts={},
        rejected_records={"late": 1},
    )


async def test_a_recipe_from_a_newer_release_is_refused_by_its_key(log, make_recipe):
    newer = make_recipe().model_dump(mode="json") | {"novelty": 1}
    await log.write(Topic.CONTROL, Start(recipe=newer, rollstream="9.0"))
    with pytest.raises(InputError, match=r"'novelty' .* Rollstream 9\.0"):
        await begin_run(log, make_recipe())
