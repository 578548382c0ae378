"""What a topic should be, what it is on the cluster, and where that would harm a run."""

import asyncio
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.admin.config_resource import ConfigResource
from aiokafka.errors import (
    InvalidConfigurationError,
    PolicyViolationError,
    TopicAuthorizationFailedError,
    UnknownTopicOrPartitionError,
    for_code,
)

from rollstream.log.parts import PART_BYTES
from rollstream.schemas.errors import InputError

MIN_MESSAGE_BYTES = PART_BYTES + 20_000  # with its key and headers
ROLL_MILLISECONDS = 200
"""A topic's `segment.ms` while conversations are being erased from it."""

_SET_ON_THE_TOPIC = 1
_AGE_MARK = 1
REFUSED_SETTINGS = (PolicyViolationError.errno, InvalidConfigurationError.errno)
_NUMBER = r"(?<![\w.-])\d+(?:\.\d+)?(?![\w-]|\.\w)"


@dataclass(frozen=True)
class TopicSpec:
    partitions: int
    required: Mapping[str, str]
    """With other values, Kafka deletes records that the run needs."""
    tuning: Mapping[str, str]


@dataclass(frozen=True)
class Settings:
    values: dict[str, str]
    own: dict[str, str]
    """Those that are not the broker's defaults."""


@dataclass(frozen=True)
class FoundTopic:
    partitions: int
    replicas: int
    settings: Settings


async def find_topics(admin: AIOKafkaAdminClient, names: Collection[str]) -> dict[str, FoundTopic]:
    """The topics that exist. It lists all: asking for one by name may make a broker create it."""
    listed = {topic["topic"]: topic["partitions"] for topic in await admin.describe_topics()}
    found = {name: listed[name] for name in names if listed.get(name)}
    settings = await read_settings(admin, found)
    return {
        name: FoundTopic(len(parts), min(len(p["replicas"]) for p in parts), settings[name])
        for name, parts in found.items()
    }


async def read_settings(admin: AIOKafkaAdminClient, names: Collection[str]) -> dict[str, Settings]:
    found: dict[str, Settings] = {}
    while waiting := [ConfigResource("topic", name) for name in names if name not in found]:
        (answer,) = await admin.describe_configs(waiting)
        for code, message, _, name, entries in answer.resources:
            if code == UnknownTopicOrPartitionError.errno:  # it is new, and this broker is behind
                await asyncio.sleep(0.05)
            elif code == TopicAuthorizationFailedError.errno:
                raise InputError(f"Kafka denies DescribeConfigs on the topic {name}")
            elif code:
                raise for_code(code)(f"{name}: {message}")
            else:
                own = {k: v for k, v, _, source, *_ in entries if source == _SET_ON_THE_TOPIC}
                found[name] = Settings({key: value for key, value, *_ in entries}, own)
    return found


def unsafe_settings(spec: TopicSpec, topic: FoundTopic) -> list[str]:
    values, faults = topic.settings.values, []
    if topic.partitions != spec.partitions:
        faults.append(f"{topic.partitions} partitions must be {spec.partitions}")
    for key, wanted in spec.required.items():
        if set(values.get(key, wanted).replace(" ", "").split(",")) != set(wanted.split(",")):
            faults.append(f"{key}={values[key]} must be {wanted}")
    for key in ("max.message.bytes", "segment.bytes"):
        if int(values.get(key, MIN_MESSAGE_BYTES)) < MIN_MESSAGE_BYTES:
            inherited = key == "max.message.bytes" and key not in topic.settings.own
            origin = " (the broker's message.max.bytes)" if inherited else ""
            faults.append(f"{key}={values[key]}{origin} must be at least {MIN_MESSAGE_BYTES}")
    return faults


def weak_settings(spec: TopicSpec, topic: FoundTopic, replicas: int) -> list[str]:
    """The topic's settings that lose records only when a broker fails."""
    values, faults = topic.settings.values, []
    if topic.replicas < replicas:
        faults.append(f"a replication factor of {topic.replicas} is below kafka.replication")
    in_sync = max(int(spec.tuning["min.insync.replicas"]), min(topic.replicas, 3) // 2 + 1)
    if int(values.get("min.insync.replicas", in_sync)) < in_sync:
        faults.append(f"min.insync.replicas={values['min.insync.replicas']} should be {in_sync}")
    if "flush.messages" in spec.tuning and values.get("flush.messages") != "1":
        faults.append("flush.messages should be 1 for kafka.fsync")
    if values.get("unclean.leader.election.enable") == "true":
        faults.append("unclean.leader.election.enable=true should be false")
    return faults


def summary(faults: Mapping[str, list[str]]) -> str:
    """Each fault once, with the topics that have it."""
    topics: dict[str, list[str]] = {}
    for name, own in faults.items():
        for fault in own:
            topics.setdefault(fault, []).append(name)
    return "; ".join(f"{fault} on {', '.join(names)}" for fault, names in topics.items())


async def require_room_for_requests(admin: AIOKafkaAdminClient) -> None:
    """Refuses a broker that would hang up on our largest message, if we may read its limit."""
    key, node = "socket.request.max.bytes", admin._client.get_random_node()
    (answer,) = await admin.describe_configs([ConfigResource("broker", str(node), {key: None})])
    for _, value, *_ in answer.resources[0][4]:
        if value and int(value) < MIN_MESSAGE_BYTES:
            raise InputError(f"{key}={value} on broker {node} must be at least {MIN_MESSAGE_BYTES}")


def age_settings(max_age: float | None) -> dict[str, str | None]:
    if max_age is None:
        return {"retention.ms": "-1", "segment.ms": None}
    # Its last digit marks it as ours, also on a cluster that takes another segment.ms.
    retention = int(max_age * 90) * 10 + _AGE_MARK
    return {"retention.ms": str(retention), "segment.ms": str(max(1, int(max_age * 100)))}


def has_age_limit(settings: Settings) -> bool:
    """Whether the topic's retention comes from `age_settings`, and not from someone else."""
    retention, segment = (int(settings.own.get(key, 0)) for key in age_settings(None))
    # Topics of the first release lack the mark, and are known by their `segment.ms`.
    by_segment = segment == ROLL_MILLISECONDS or abs(retention - 9 * segment) < 10
    return retention > 0 and (retention % 10 == _AGE_MARK or by_segment)


class Tuning:
    """Settings that a run can do without. Each refusal moves one to its limit, or drops it.

    Kafka has no request that tells a cluster's limits. Its refusals mostly name the setting and the
    limit, in words that differ by vendor, so only the names and numbers in them are read.
    """

    def __init__(self, wanted: Mapping[str, str]) -> None:
        self.values = dict(wanted)
        self._wanted = wanted
        self._tried = {key: {float(value)} for key, value in wanted.items()}

    def adjust(self, refusal: str, required: Collection[str]) -> bool:
        """Changes the setting that the refusal names. False if no other tuning can help."""
        names = "|".join(map(re.escape, [*self.values, *required, "replication factor"]))
        _, *parts = re.split(rf"(?<![\w.])({names})(?!\.?\w)", refusal)
        for key, words in zip(parts[::2], parts[1::2], strict=True):
            if key in self.values:
                self._move(key, re.findall(_NUMBER, words))
                return True
        if parts or not self.values:
            return False
        self.values.popitem()  # the last matters least
        return True

    def changes(self) -> list[str]:
        return [
            f"{key}={self.values.get(key, 'its default')} in place of {value}"
            for key, value in self._wanted.items()
            if self.values.get(key) != value
        ]

    def _move(self, key: str, numbers: list[str]) -> None:
        if new := [number for number in numbers if float(number) not in self._tried[key]]:
            self.values[key] = min(new, key=lambda n: abs(float(n) - float(self._wanted[key])))
            self._tried[key].add(float(self.values[key]))
        else:
            del self.values[key]
