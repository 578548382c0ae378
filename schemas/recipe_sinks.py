"""The recipe's section for where a run's metrics are sent besides the log."""

from typing import Annotated, Literal

from pydantic import Field

from rollstream.schemas.recipe_base import Section, Text

WandbName = Annotated[str, Field(min_length=1, max_length=128)]


class WandbSettings(Section):
    project: WandbName | None = None
    entity: WandbName | None = None
    mode: Literal["online", "offline"] | None = None


class PrometheusSettings(Section):
    port: Annotated[int, Field(ge=1, le=65_535)] | None = None
    host: Text = "127.0.0.1"


class SinkSettings(Section):
    tensorboard: bool = False
    wandb: WandbSettings = WandbSettings()
    prometheus: PrometheusSettings = PrometheusSettings()

    @property
    def in_use(self) -> list[str]:
        """Each is named as its key and its extra are."""
        switches = {
            "tensorboard": self.tensorboard,
            "wandb": self.wandb.project,
            "prometheus": self.prometheus.port,
        }
        return [name for name, switch in switches.items() if switch]
