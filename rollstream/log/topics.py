"""A run's topics, and creating them."""

import asyncio
from enum import StrEnum

from aiokafka.admin import AIOKafkaAdminClient, NewPartitions, NewTopic
from aiokafka.errors import TopicAlreadyExistsError, for_code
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


STAGE_SOURCES = {"grouper": Topic.TRAJECTORIES, "masker": Topic.GROUPS}

# Kafka's default of seven days would delete the recipe and the versions.
_FOR_EVER = {"retention.ms": "-1", "retention.bytes": "-1", "cleanup.policy": "delete"}
_COMPACTED = {"cleanup.policy": "compact", "segment.bytes": str(8 * 2**20)}


def changelog_name(run: str, stage: str) -> str:
    return f"{run}.{stage}-state"


def partition_of(key: str, partitions: int) -> int:
    return (int(murmur2(key.encode())) & 0x7FFFFFFF) % partitions


async def create_topics(cluster: Cluster, recipe: Recipe) -> None:
    """Creates whatever is missing. Every role may call this, also at the same time."""
    run, keyed = recipe.run.name, recipe.kafka.partitions
    counts = dict.fromkeys(Topic, 1) | {Topic.TASKS: recipe.rollout.workers}
    counts |= dict.fromkeys([Topic.TRAJECTORIES, Topic.GROUPS, Topic.SAMPLES], keyed)
    wanted = {f"{run}.{topic}": (count, _FOR_EVER) for topic, count in counts.items()}
    wanted |= {changelog_name(run, stage): (keyed, _COMPACTED) for stage in STAGE_SOURCES}

    async with cluster.admin() as admin, cluster.bounded("create the run's topics"):
        existing = set(await admin.list_topics())
        missing = [
            NewTopic(name, count, recipe.kafka.replication, topic_configs=config)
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
        if found[tasks] < recipe.rollout.workers:
            await admin.create_partitions({tasks: NewPartitions(recipe.rollout.workers)})
        while found[tasks] < recipe.rollout.workers:
            found = await _partitions_once_led(admin, [tasks])


async def _partitions_once_led(admin: AIOKafkaAdminClient, names: list[str]) -> dict[str, int]:
    while True:
        topics = await admin.describe_topics(names)
        if all(
            not topic["error_code"] and all(p["leader"] >= 0 for p in topic["partitions"])
            for topic in topics
        ):
            return {topic["topic"]: len(topic["partitions"]) for topic in topics}
        await asyncio.sleep(0.05)
