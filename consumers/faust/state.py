"""A stage's changelogged Faust table, which holds snapshots and closed marks, no trajectories.

Faust does not fence its changelog, so a paused stage that wakes could overwrite anything mutable.
Each entry is therefore written once: `PARTITION/snapshot/POSITION` and `PARTITION/closed/GROUP`.
Any snapshot is safe to start from; an old one only costs repeats.
"""

import asyncio
from typing import Any

from faust.types import TableT

from rollstream.consumers.closed import Mark
from rollstream.log.cluster import Cluster
from rollstream.schemas.base import Part
from rollstream.schemas.records import Snapshot


class PartitionState:
    def __init__(self, cluster: Cluster, table: TableT[str, Any], partition: int) -> None:
        self.partition = partition
        self._cluster = cluster
        self._table = table
        self._snapshot_keys: list[str] = []

    def highest_snapshot(self) -> Snapshot:
        snapshots = map(Snapshot.model_validate, self._entries("snapshot").values())
        return max(snapshots, key=lambda snapshot: snapshot.position, default=Snapshot())

    def load(self) -> tuple[Snapshot, dict[str, Mark]]:
        self._snapshot_keys = [self._key("snapshot", name) for name in self._entries("snapshot")]
        marks = {group: Mark.model_validate(m) for group, m in self._entries("closed").items()}
        return self.highest_snapshot(), marks

    async def save(self, marks: dict[str, Mark], snapshot: Snapshot, forgotten: list[str]) -> None:
        """Writes marks and snapshot, then deletes old ones. One partition keeps them in order."""
        key = self._key("snapshot", str(snapshot.position))
        sends = [self._put(self._key("closed", group), mark) for group, mark in marks.items()]
        sends.append(self._put(key, snapshot))
        sends += [self._put(old, None) for old in self._snapshot_keys if old != key]
        sends += [self._put(self._key("closed", group), None) for group in forgotten]
        self._snapshot_keys = [key]
        # Faust only logs a failed send. Awaiting it here ends the process instead.
        async with self._cluster.bounded("write a stage's state"):
            await asyncio.gather(*sends)

    def _put(self, key: str, value: Part | None) -> asyncio.Future[Any]:
        # `table[key] = value` works only while Faust delivers an event, not during a catch-up.
        store = self._table.data
        if value is None:
            store.pop(key, None)
            return self._table.send_changelog(self.partition, key, None, value_serializer="raw")
        store[key] = value.model_dump()
        return self._table.send_changelog(self.partition, key, store[key])

    def _key(self, kind: str, name: str) -> str:
        return f"{self.partition}/{kind}/{name}"

    def _entries(self, kind: str) -> dict[str, Any]:
        prefix = self._key(kind, "")
        return {
            key.removeprefix(prefix): value
            for key, value in self._table.data.items()
            if key.startswith(prefix) and value is not None
        }
