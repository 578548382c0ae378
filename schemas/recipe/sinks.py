"""The recipe's section for where a run's metrics are sent besides the log."""

from typing import Annotated, Literal

from pydantic import Field

from rollstream.schemas.recipe.base import Section, Text

WandbName = Annotated[str, Field(min_length=1, max_length=128)]


class WandbSettings(Section):
    project: WandbName | None = None
    """Sends to this W&B project, with the logged recipe as the config. Log in with `wandb login` or
    `WANDB_API_KEY`."""
    entity: WandbName | None = None
    """The team. Unset, it is your account's default."""
    mode: Literal["online", "offline"] | None = None
    """Unset, it is `WANDB_MODE`, or else online."""


class PrometheusSettings(Section):
    port: Annotated[int, Field(ge=1, le=65_535)] | None = None
    """Serves the newest values at `/metrics` on this port, while the run goes."""
    host: Text = "127.0.0.1"
    """Where it listens. It asks for [a key](../guides/sinks.md#scraping)."""


class SinkSettings(Section):
    tensorboard: bool = False
    """Writes an event file under `<run.dir>/sinks/tensorboard`."""
    wandb: WandbSettings = WandbSettings()
    """Weights & Biases."""
    prometheus: PrometheusSettings = PrometheusSettings()
    """A Prometheus endpoint."""

    @property
    def in_use(self) -> list[str]:
        """The sinks that are switched on, each named as its key and its extra are."""
        switches = {
            "tensorboard": self.tensorboard,
            "wandb": self.wandb.project,
            "prometheus": self.prometheus.port,
        }
        return [name for name, switch in switches.items() if switch]
