"""The rights that a run needs on a cluster with ACLs, and whether it has them."""

from collections.abc import Sequence
from typing import NamedTuple

from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import (
    GroupAuthorizationFailedError,
    IncompatibleBrokerVersion,
    TransactionalIdAuthorizationFailed,
)
from aiokafka.protocol.coordination import FindCoordinatorRequest
from aiokafka.protocol.group import HeartbeatRequest
from aiokafka.protocol.types import Array, Boolean, Int16, Int32, Schema, String

from rollstream.log.cluster import request_type
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe

# Kafka's numbers for operations, which are their bits in an answer.
_BITS = {"Read": 3, "Write": 4, "Delete": 6, "Describe": 8, "DescribeConfigs": 10}
_NOT_TOLD = -(2**31)
_TRANSACTIONS = 1


class Right(NamedTuple):
    operations: tuple[str, ...]
    kind: str
    name: str
    """One that ends in `*` is a prefix."""
    purpose: str = ""


def group_ids(run: str) -> list[str]:
    return [f"{run}.{role}" for role in ("rollout", "grouper", "masker")]


def transactional_id(run: str) -> str:
    return f"{run}.trainer"


def needed_rights(recipe: Recipe) -> list[Right]:
    """The rights that a run needs once its topics exist. Delete is only for old records."""
    run = recipe.run.name
    rights = [
        Right(tuple(_BITS), "topic", f"{run}.*"),
        Right(("Read", "Describe"), "group", f"{run}.*"),
        Right(("Write", "Describe"), "transactional-id", transactional_id(run)),
        Right(("Describe",), "cluster", "kafka-cluster", "to measure topics for kafka.keep_gb"),
    ]
    if recipe.gateway:
        rights.append(Right(("AlterConfigs",), "topic", f"{run}.*", "for max_age and forget"))
    return rights


async def require_rights(admin: AIOKafkaAdminClient, recipe: Recipe, topics: Sequence[str]) -> None:
    """Raises if a right is denied, which Faust would take minutes to say. It changes nothing."""
    run, denied = recipe.run.name, await _denied_on_topics(admin, topics)
    for group in group_ids(run):
        # The right is checked first, and then the empty member is turned away.
        answer = await admin._send_request(HeartbeatRequest(group, -1, ""))
        if answer.error_code == GroupAuthorizationFailedError.errno:
            denied.append(f"Read on the group {group}")
    answer = await admin._send_request(FindCoordinatorRequest(transactional_id(run), _TRANSACTIONS))
    if answer.error_code == TransactionalIdAuthorizationFailed.errno:
        denied.append(f"Write on the transactional id {transactional_id(run)}")
    if denied:
        raise InputError(f"Kafka denies {'; '.join(denied)}")


async def _denied_on_topics(admin: AIOKafkaAdminClient, topics: Sequence[str]) -> list[str]:
    try:
        answer = await admin._send_request(_Metadata(list(topics), False, False, True))
    except IncompatibleBrokerVersion:
        return []
    allowed = {name: bits for code, name, *_, bits in answer.topics if not code}
    denied = []
    for operation, bit in _BITS.items():
        names = [n for n, bits in allowed.items() if bits != _NOT_TOLD and not bits >> bit & 1]
        if names:
            denied.append(f"{operation} on the topics {', '.join(sorted(names))}")
    return denied


# Version 8 of Kafka's Metadata request, which aiokafka lacks.
_TEXT, _NODES = String("utf-8"), Array(Int32)
_PARTITIONS = Array(
    *(("error_code", Int16), ("partition", Int32), ("leader", Int32), ("epoch", Int32)),
    *(("replicas", _NODES), ("in_sync", _NODES), ("offline", _NODES)),
)
_TOPICS = Array(
    *(("error_code", Int16), ("name", _TEXT), ("internal", Boolean)),
    *(("partitions", _PARTITIONS), ("operations", Int32)),
)
_Metadata = request_type(
    key=3,
    version=8,
    fields=Schema(
        ("topics", Array(_TEXT)),
        ("create_missing", Boolean),
        ("with_cluster_operations", Boolean),
        ("with_topic_operations", Boolean),
    ),
    answer=Schema(
        ("throttle_time_ms", Int32),
        ("brokers", Array(("node", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT))),
        ("cluster_id", _TEXT),
        ("controller", Int32),
        ("topics", _TOPICS),
        ("cluster_operations", Int32),
    ),
)
