"""A run's topics, and creating them."""

import asyncio
import math
from collections.abc import Mapping
from contextlib import suppress
from enum import StrEnum

from aiokafka.admin import AIOKafkaAdminClient, NewPartitions, NewTopic
from aiokafka.admin.config_resource import ConfigResource
from aiokafka.errors import InvalidPartitionsError, TopicAlreadyExistsError, for_code
from aiokafka.partitioner import murmur2

from rollstream.log.cluster import Cluster
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe


class Topic(StrEnum):
    TASKS = "tasks"
    TRAJECTORIES = "trajectories"
    GROUPS = "groups"
    SAMPLES = "samples"
    WEIGHTS = "weights"
    DROPS = "drops"
    METRICS = "metrics"
    CONTROL = "control"
    TURNS = "turns"
    KEYS = "keys"


STAGE_SOURCES = {"grouper": Topic.TRAJECTORIES, "masker": Topic.GROUPS}
FLOW = (Topic.TRAJECTORIES, Topic.GROUPS, Topic.SAMPLES)
WITH_CONVERSATIONS = (Topic.TURNS, *FLOW)

# Kafka's default of seven days would delete the recipe and the versions.
_FOR_EVER = {"retention.ms": "-1", "retention.bytes": "-1", "cleanup.policy": "delete"}
# A stage reads all of its changelog as it starts, so dead entries must go soon.
_COMPACTED = {
    "cleanup.policy": "compact",
    "segment.bytes": str(2**20),
    "segment.ms": "15000",
    "min.cleanable.dirty.ratio": "0.1",
    "delete.retention.ms": "10000",
}
_MAX_TASK_PARTITIONS = 24
_SET_ON_THE_TOPIC = 1


def changelog_name(run: str, stage: str) -> str:
    return f"{run}.{stage}-state"


def partition_of(key: str, partitions: int) -> int:
    return (int(murmur2(key.encode())) & 0x7FFFFFFF) % partitions


def task_partitions(recipe: Recipe) -> int:
    """About one for each open ticket, so that workers who join later get an even share."""
    tickets = (recipe.staleness.run_ahead + 1) * recipe.train.groups_per_step
    workers = recipe.rollout.workers
    return workers * math.ceil(min(tickets, _MAX_TASK_PARTITIONS) / workers)


async def create_topics(cluster: Cluster, recipe: Recipe) -> None:
    """Creates whatever is missing. Every role may call this, also at the same time."""
    run, keyed = recipe.run.name, recipe.kafka.partitions
    counts = dict.fromkeys(Topic, 1) | {Topic.TASKS: task_partitions(recipe)}
    counts |= dict.fromkeys(FLOW, keyed)
    # Deleted records free their space a whole segment at a time.
    segment_bytes = min(max(int(recipe.kafka.keep_gb * 1e9) // 200, 2**20), 2**28)
    kept = _FOR_EVER | {"segment.bytes": str(segment_bytes), "file.delete.delay.ms": "1000"}
    wanted = {f"{run}.{topic}": (count, kept) for topic, count in counts.items()}
    # Each of its messages has a key of its own, so compaction removes only what is erased.
    wanted[f"{run}.{Topic.TURNS}"] = (1, kept | {"cleanup.policy": "compact,delete"})
    wanted |= {changelog_name(run, stage): (keyed, _COMPACTED) for stage in STAGE_SOURCES}

    # With three replicas, a write waits for two, so that losing the leader loses nothing.
    durable = {"min.insync.replicas": str(recipe.kafka.replication // 2 + 1)}
    durable |= {"flush.messages": "1"} if recipe.kafka.fsync else {}

    async with cluster.admin() as admin, cluster.bounded("create the run's topics"):
        existing = set(await admin.list_topics())
        missing = [
            NewTopic(name, count, recipe.kafka.replication, topic_configs=config | durable)
            for name, (count, config) in wanted.items()
            if name not in existing
        ]
        # aiokafka reports a refusal in the response and raises nothing.
        refusals = (await admin.create_topics(missing)).topic_errors if missing else []
        for name, code, *message in refusals:
            if code not in (0, TopicAlreadyExistsError.errno):
                cause = next(filter(None, message), for_code(code).__name__)
                raise InputError(f"Kafka refused to create the topic {name}: {cause}")
        found = await _partitions_once_led(admin, list(wanted))
        tasks = f"{run}.{Topic.TASKS}"
        if found[tasks] < counts[Topic.TASKS]:
            with suppress(InvalidPartitionsError):  # another role was quicker
                await admin.create_partitions({tasks: NewPartitions(counts[Topic.TASKS])})
        while found[tasks] < counts[Topic.TASKS]:
            found = await _partitions_once_led(admin, [tasks])


async def configure_topic(cluster: Cluster, name: str, changes: Mapping[str, str | None]) -> None:
    """None gives a setting its default again. The topic's other settings stay."""
    async with cluster.admin() as admin, cluster.bounded(f"configure {name}"):
        (described,) = await admin.describe_configs([ConfigResource("topic", name)])
        entries = described.resources[0][4]
        own = {key: value for key, value, _, source, *_ in entries if source == _SET_ON_THE_TOPIC}
        wanted = {key: value for key, value in (own | dict(changes)).items() if value is not None}
        if wanted != own:
            (altered,) = await admin.alter_configs([ConfigResource("topic", name, wanted)])
            code, message, *_ = altered.resources[0]
            if code:
                raise InputError(f"Kafka refused to configure {name}: {message or for_code(code)}")


async def _partitions_once_led(admin: AIOKafkaAdminClient, names: list[str]) -> dict[str, int]:
    while True:
        topics = await admin.describe_topics(names)
        if all(
            not topic["error_code"] and all(p["leader"] >= 0 for p in topic["partitions"])
            for topic in topics
        ):
            return {topic["topic"]: len(topic["partitions"]) for topic in topics}
        await asyncio.sleep(0.05)
