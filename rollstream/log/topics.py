"""A run's topics, and creating them."""

import asyncio
import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from enum import StrEnum

from aiokafka.admin import AIOKafkaAdminClient, NewPartitions, NewTopic
from aiokafka.admin.config_resource import ConfigResource
from aiokafka.errors import (
    InvalidPartitionsError,
    TopicAlreadyExistsError,
    TopicAuthorizationFailedError,
    for_code,
)
from aiokafka.partitioner import murmur2

from rollstream.events import Notify
from rollstream.log.cluster import Cluster
from rollstream.log.rights import require_rights
from rollstream.log.topic_settings import (
    REFUSED_SETTINGS,
    FoundTopic,
    TopicSpec,
    Tuning,
    find_topics,
    has_age_limit,
    read_settings,
    require_room_for_requests,
    summary,
    unsafe_settings,
)
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe


class Topic(StrEnum):
    """A run's topics. Each is `RUN.NAME` on the broker, and `topic_specs` has its settings.

    To add one, besides its member here:
    1. Define its record in schemas/records.py, and list it in schemas/wire.py: in `_PLAIN`, or in
       `_WITH_TOKENS` if it holds any. Describe both in docs/reference/topics.md.
    2. Add its name to `TOPICS` in rollstream/cli/arguments.py. `tail` then shows it as JSON, or as
       `_summary` in rollstream/cli/records.py says.
    3. Stored runs lack it, so list it in `OPTIONAL`. If only some runs need it, leave it out in
       `topic_specs` too.
    4. `kafka.keep_gb` deletes its old records, unless retention.py spares it. If it holds what
       users wrote, rollstream/runs/forget.py must erase that too.
    """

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
    SYNTH = "synth"
    HELD_OUT = "held_out"


OPTIONAL = (Topic.SYNTH, Topic.HELD_OUT)
# The partitions of `held_out`. Version 0's rows and all scores are never deleted, so that any two
# versions can be compared however long the run is.
HELD_OUT_KEPT, HELD_OUT_TRIMMED = 0, 1
STAGE_SOURCES = {"grouper": Topic.TRAJECTORIES, "masker": Topic.GROUPS}
FLOW = (Topic.TRAJECTORIES, Topic.GROUPS, Topic.SAMPLES)
WITH_CONVERSATIONS = (Topic.TURNS, *FLOW)

# Kafka's default of seven days would delete the recipe and the versions.
_FOR_EVER = {"retention.ms": "-1", "retention.bytes": "-1", "cleanup.policy": "delete"}
# A stage reads all of its changelog as it starts, so dead entries must go soon.
_EAGER_COMPACTION = {
    "segment.bytes": str(2**20),
    "segment.ms": "15000",
    "min.cleanable.dirty.ratio": "0.1",
    "delete.retention.ms": "10000",
}
_NEVER_FLUSHED = {"flush.messages": str(2**63 - 1)}
_MAX_TASK_PARTITIONS = 24
_logger = logging.getLogger("kafka")


def changelog_name(run: str, stage: str) -> str:
    return f"{run}.{stage}-state"


def partition_of(key: str, partitions: int) -> int:
    return (int(murmur2(key.encode())) & 0x7FFFFFFF) % partitions


def task_partitions(recipe: Recipe) -> int:
    """About one partition for each open ticket, so that later workers get an even share."""
    tickets = (recipe.staleness.least_ahead + 1) * recipe.train.groups_per_step
    workers = recipe.rollout.workers
    return workers * math.ceil(min(tickets, _MAX_TASK_PARTITIONS) / workers)


def topic_specs(recipe: Recipe) -> dict[str, TopicSpec]:
    """Every topic of the run, by its full name."""
    run, keyed = recipe.run.name, recipe.kafka.partitions
    # Deleted records free their space a whole segment at a time.
    segment_bytes = min(max(int(recipe.kafka.keep_gb * 1e9) // 200, 2**20), 2**28)
    # With three replicas, a write waits for two, so that losing the leader loses nothing.
    durable = {"min.insync.replicas": str(recipe.kafka.replication // 2 + 1)}
    # The run's own broker has this as its default, which can change from start to start.
    durable |= {"flush.messages": "1"} if recipe.kafka.fsync and recipe.kafka.bootstrap else {}
    tuning = durable | {"segment.bytes": str(segment_bytes), "file.delete.delay.ms": "1000"}

    counts = dict.fromkeys(Topic, 1) | {Topic.TASKS: task_partitions(recipe)}
    counts |= dict.fromkeys(FLOW, keyed) | {Topic.HELD_OUT: 2}
    if recipe.gateway:
        counts[Topic.TURNS] = recipe.gateway.partitions
    if not recipe.data.has_eval:
        del counts[Topic.HELD_OUT]
    if recipe.synth is None:
        del counts[Topic.SYNTH]
    # Each message on `turns` has a key of its own, so compaction removes only what is erased.
    turns = _FOR_EVER | {"cleanup.policy": "compact,delete"}
    specs = {
        f"{run}.{topic}": TopicSpec(count, turns if topic == Topic.TURNS else _FOR_EVER, tuning)
        for topic, count in counts.items()
    }
    if recipe.kafka.bootstrap is None:  # no recovery needs the metrics
        specs[f"{run}.{Topic.METRICS}"] = TopicSpec(1, _FOR_EVER, tuning | _NEVER_FLUSHED)
    changelog = TopicSpec(keyed, {"cleanup.policy": "compact"}, _EAGER_COMPACTION | durable)
    return specs | {changelog_name(run, stage): changelog for stage in STAGE_SOURCES}


def require_safe_topics(recipe: Recipe, found: Mapping[str, FoundTopic]) -> None:
    """Refuses those of these topics that would lose records, or could not take ours."""
    run, specs, gateway = recipe.run.name, topic_specs(recipe), recipe.gateway
    aging = {f"{run}.{topic}" for topic in WITH_CONVERSATIONS}
    keyed = [f"{run}.{topic}" for topic in FLOW] + [changelog_name(run, s) for s in STAGE_SOURCES]
    # Their number may differ from `kafka.partitions`, but not from one of them to the next.
    shared = next((found[name].partitions for name in keyed if name in found), 0)
    faults = {}
    for name, topic in found.items():
        spec = specs[name]
        if name in keyed or name == f"{run}.{Topic.TASKS}":
            spec = replace(spec, partitions=shared if name in keyed else topic.partitions)
        # The gateway sets this age as it starts, and lifts one that it set before.
        if gateway and name in aging and (gateway.max_age or has_age_limit(topic.settings)):
            required = {k: v for k, v in spec.required.items() if k != "retention.ms"}
            spec = replace(spec, required=required)
        if gateway and name == f"{run}.{Topic.TURNS}" and topic.partitions != spec.partitions:
            raise InputError(
                f"gateway.partitions is {spec.partitions}, and {name} has {topic.partitions}. "
                "A run keeps the number that it began with: set that, or start a new run"
            )
        faults[name] = unsafe_settings(spec, topic)
    if any(faults.values()):
        raise InputError(f"these topics are unsafe for a run: {summary(faults)}")


async def create_topics(cluster: Cluster, recipe: Recipe, notify: Notify = _logger.warning) -> None:
    """Creates what is missing and checks all. Every role may call this, also at the same time."""
    specs, tasks = topic_specs(recipe), f"{recipe.run.name}.{Topic.TASKS}"
    async with cluster.admin() as admin, cluster.bounded("create the run's topics"):
        existing = set(await admin.list_topics())
        missing = {name: spec for name, spec in specs.items() if name not in existing}
        if await _must_do_without_held_out(admin, recipe, missing):
            del specs[held_out := f"{recipe.run.name}.{Topic.HELD_OUT}"]
            notify(
                f"warning: held-out replies are not logged, since the topic {held_out} is missing "
                "and Kafka denies Create on it: `rollstream check` lists its settings"
            )
        elif changes := await create_within_limits(admin, missing, recipe.kafka.replication):
            notify(changes)
        counts = await _partitions_once_led(admin, list(specs))
        if cluster.security.is_configured:
            await require_rights(admin, recipe, list(specs))
        require_safe_topics(recipe, await find_topics(admin, specs))
        if recipe.kafka.bootstrap:
            await require_room_for_requests(admin)
        if counts[tasks] < specs[tasks].partitions:
            await _grow(admin, tasks, specs[tasks].partitions)


async def _must_do_without_held_out(
    admin: AIOKafkaAdminClient, recipe: Recipe, missing: Mapping[str, TopicSpec]
) -> bool:
    """Whether an administrator made the other topics, and a run may not add this one."""
    if list(missing) != [name := f"{recipe.run.name}.{Topic.HELD_OUT}"]:
        return False
    topic = NewTopic(name, missing[name].partitions, recipe.kafka.replication)
    answer = await admin.create_topics([topic], validate_only=True)
    return bool(answer.topic_errors[0][1] == TopicAuthorizationFailedError.errno)


async def configure_topic(
    cluster: Cluster, name: str, changes: Mapping[str, str | None]
) -> dict[str, str]:
    """Changes some of a topic's settings. None gives one its default again.

    Returns the topic's own settings, in which the cluster's limits may have replaced some tuning.
    """
    tuning = Tuning({k: v for k, v in changes.items() if v is not None and k not in _FOR_EVER})
    required = {key: value for key, value in changes.items() if key not in tuning.values}
    async with cluster.admin() as admin, cluster.bounded(f"configure {name}"):
        own = (await read_settings(admin, [name]))[name].own
        kept = {key: value for key, value in (own | required).items() if value is not None}
        while (wanted := kept | tuning.values) != own:
            (altered,) = await admin.alter_configs([ConfigResource("topic", name, wanted)])
            code, message, *_ = altered.resources[0]
            if not code:
                break
            if not (code in REFUSED_SETTINGS and tuning.adjust(message or "", required)):
                raise InputError(f"Kafka refused to configure {name}: {message or for_code(code)}")
    return wanted


async def create_within_limits(
    admin: AIOKafkaAdminClient,
    specs: Mapping[str, TopicSpec],
    replicas: int,
    *,
    trial: bool = False,
) -> str:
    """Creates topics, and returns a sentence on any tuning that the cluster did not take.

    A `trial` creates nothing, and minds only refusals of settings.
    """
    tunings = {name: Tuning(spec.tuning) for name, spec in specs.items()}
    waiting = list(specs)
    while waiting:
        topics = [
            NewTopic(
                name,
                specs[name].partitions,
                replicas,
                topic_configs={**specs[name].required, **tunings[name].values},
            )
            for name in waiting
        ]
        # aiokafka reports a refusal in the response and raises nothing.
        answer, waiting = await admin.create_topics(topics, validate_only=trial), []
        for name, code, *message in answer.topic_errors:
            cause = next(filter(None, message), for_code(code).__name__)
            if code in REFUSED_SETTINGS and tunings[name].adjust(cause, specs[name].required):
                waiting.append(name)
            elif code in REFUSED_SETTINGS or (code and not trial):
                _raise_unless_created(name, code, cause)
    changes = dict.fromkeys(change for each in tunings.values() for change in each.changes())
    return f"the cluster's limits give the topics {'; '.join(changes)}" if changes else ""


def _raise_unless_created(name: str, code: int, cause: str) -> None:
    if code == TopicAuthorizationFailedError.errno:
        raise InputError(
            f"the topic {name} is missing or hidden, and Kafka denies Create on it: "
            "`rollstream check` lists the topics and rights that a run needs"
        )
    if code != TopicAlreadyExistsError.errno:
        hint = " (set kafka.replication)" if "replication" in cause.lower() else ""
        raise InputError(f"Kafka refused to create the topic {name}: {cause}{hint}")


async def _grow(admin: AIOKafkaAdminClient, name: str, partitions: int) -> None:
    try:
        with suppress(InvalidPartitionsError):  # another role was quicker
            await admin.create_partitions({name: NewPartitions(partitions)})
    except TopicAuthorizationFailedError:
        raise InputError(
            f"the topic {name} needs {partitions} partitions, and Kafka denies Alter on it"
        ) from None
    while (await _partitions_once_led(admin, [name]))[name] < partitions:
        pass


async def _partitions_once_led(admin: AIOKafkaAdminClient, names: list[str]) -> dict[str, int]:
    while True:
        topics = await admin.describe_topics(names)
        if all(
            not topic["error_code"] and all(p["leader"] >= 0 for p in topic["partitions"])
            for topic in topics
        ):
            return {topic["topic"]: len(topic["partitions"]) for topic in topics}
        await asyncio.sleep(0.05)
