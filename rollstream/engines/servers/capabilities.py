"""What a follower tells the other roles about its server."""

from dataclasses import dataclass, fields
from typing import Any, Self

from rollstream.schemas.records import Metric


@dataclass(frozen=True)
class Capabilities:
    """What a follower has found out about its server."""

    max_prompt: int
    max_total: int
    grammars: bool
    seeded: bool
    route_layers: int = 0
    route_experts: int = 0
    """The shape of a token's route, if it records experts."""

    def announce(self, url: str, version: int, role: str) -> Metric:
        values = {name: float(value) for name, value in vars(self).items()} | {"version": version}
        return Metric(role=role, name="server", message=url, values=values)

    @classmethod
    def announced(cls, metric: Metric, role: str) -> Self | None:
        """Reads an announcement. None for any other metric."""
        types: dict[str, Any] = {each.name: each.type for each in fields(cls)}
        if (metric.role, metric.name) != (role, "server") or types.keys() - metric.values.keys():
            return None
        return cls(**{name: kind(metric.values[name]) for name, kind in types.items()})
