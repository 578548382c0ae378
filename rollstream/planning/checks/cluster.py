"""The part of `rollstream check` for a cluster's administrator: what a run needs there."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from rollstream.concurrency import run_blocking
from rollstream.events import Notify
from rollstream.log.cluster import Cluster, Unreachable
from rollstream.log.rights import group_ids, needed_rights, require_rights, transactional_id
from rollstream.log.topic_settings import (
    MIN_MESSAGE_BYTES,
    find_topics,
    require_room_for_requests,
    summary,
    weak_settings,
)
from rollstream.log.topics import create_within_limits, require_safe_topics, topic_specs
from rollstream.schemas.recipe import Recipe

_WAIT_SECONDS = 5


def check_cluster(recipe: Recipe, notify: Notify) -> Iterator[tuple[str, str]]:
    """Yields what the run needs on its cluster, by label, and then what the cluster has of it."""
    if recipe.kafka.bootstrap is None:
        return
    yield from _needs(recipe)  # first, since the list is needed before any login exists
    cluster = Cluster.of(recipe.kafka, recipe.kafka.bootstrap)
    try:
        hasty = replace(cluster, timeout=min(cluster.timeout, _WAIT_SECONDS))
        verdict = run_blocking(_inspect(hasty, recipe, notify))
    except Unreachable as error:
        verdict = f"not checked: {error}"
    yield "cluster", verdict


def _needs(recipe: Recipe) -> Iterator[tuple[str, str]]:
    run, specs = recipe.run.name, topic_specs(recipe)
    width = max(map(len, specs))
    for name, spec in specs.items():
        yield "topic", f"{name:<{width}} partitions={spec.partitions:<3} {_pairs(spec.required)}"
    durable = {
        key: value
        for key, value in next(iter(specs.values())).tuning.items()
        if key in ("min.insync.replicas", "flush.messages")
    }
    replicas = f"replication.factor={recipe.kafka.replication} {_pairs(durable)}"
    yield "each topic", f"{replicas} max.message.bytes>={MIN_MESSAGE_BYTES}"
    for group in group_ids(run):
        yield "group", group
    yield "txn id", transactional_id(run)
    for operations, kind, name, purpose in needed_rights(recipe):
        yield "right", f"{','.join(operations)} on {kind} {name}" + (purpose and f" ({purpose})")
    yield "optional", f"Create,Alter on topic {run}.* (for the run to make the topics itself)"


def _pairs(settings: Mapping[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())


async def _inspect(cluster: Cluster, recipe: Recipe, notify: Notify) -> str:
    specs, replicas = topic_specs(recipe), recipe.kafka.replication
    async with cluster.admin() as admin, cluster.bounded("check the run's topics"):
        found = await find_topics(admin, specs)
        require_safe_topics(recipe, found)
        await require_room_for_requests(admin)
        if cluster.security.is_configured:
            await require_rights(admin, recipe, list(found))
        missing = {name: spec for name, spec in specs.items() if name not in found}
        if changes := await create_within_limits(admin, missing, replicas, trial=True):
            notify(changes)
        brokers = len((await admin.describe_cluster())["brokers"])
    weak = {name: weak_settings(specs[name], topic, replicas) for name, topic in found.items()}
    if any(weak.values()):
        notify(f"warning: a broker's failure may lose records: {summary(weak)}")
    if len(found) < len(specs) and not min(brokers, 3) <= replicas <= brokers:
        notify(f"warning: kafka.replication is {replicas}, and the number of brokers is {brokers}")
    return f"reached; {len(found)} of the {len(specs)} topics exist" + (
        ", and their settings are safe" if found else ""
    )
