"""The recipe's sections for agents of the user's own: how they run, and the gateway they call."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rollstream.schemas.addresses import local_url
from rollstream.schemas.recipe_base import (
    AtLeastOne,
    FunctionName,
    PerHost,
    Positive,
    Section,
    Text,
    Url,
)

Seconds = Annotated[float, Field(gt=0, le=1e9)]


class AgentSettings(Section):
    command: Text | None = None
    function: FunctionName | None = None
    remote: bool = False
    dir: Text = "."
    concurrency: Annotated[int, Field(ge=1, le=65_536)] | None = None
    idle_timeout: Seconds = 600

    @property
    def ways(self) -> int:
        """It has none if the recipe's environment takes its place."""
        return sum(map(bool, (self.command, self.function, self.remote)))

    @model_validator(mode="after")
    def _runs_in_one_way(self) -> Self:
        if self.ways > 1:
            raise ValueError("set exactly one of command, function and remote")
        return self


class ForwardSettings(Section):
    url: Url
    key_env: Text
    model: Text | None = None
    policy_share: Annotated[float, Field(ge=0, le=1)] = 0
    timeout: Seconds = 600


class GatewaySettings(Section):
    host: Annotated[Text, PerHost] = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65_535), PerHost] = 8400
    url: Annotated[Url | None, PerHost] = None
    # Excluded from every dump, so that it reaches neither the log nor `recipe.json`.
    admin_key: Annotated[str, Field(pattern=r"^[!-~]{1,256}$")] | None = Field(
        None, exclude=True, repr=False
    )

    temperature: Annotated[float, Field(ge=0.01, le=100)] | None = None
    ignore: list[str] = []
    serve: Literal["newest", "promoted"] = "newest"
    forward: ForwardSettings | None = None

    discount: Annotated[float, Field(ge=0, le=1)] = 1
    settle: Annotated[float, Field(ge=0, le=1e9)] = 5
    rating_window: Seconds = 86_400
    session_timeout: Seconds = 3600

    when_broker_down: Literal["refuse", "serve"] = "refuse"
    log_timeout: Positive = 10
    redact: FunctionName | None = None
    max_age: Seconds | None = None

    max_body_mb: Annotated[float, Field(ge=0.001, le=32)] = 16
    max_concurrent: AtLeastOne = 2048
    max_open_mb: Positive = 1024

    @property
    def address(self) -> str:
        """Where the run's own workers, and agents on this machine, reach the gateway."""
        return (self.url or local_url(self.host, self.port)).rstrip("/")

    @model_validator(mode="after")
    def _conversations_end_before_they_are_deleted(self) -> Self:
        if self.max_age is not None and self.max_age < 3 * self.rating_window:
            raise ValueError(
                f"max_age ({self.max_age:g}) must be at least 3 times rating_window "
                f"({self.rating_window:g}), or conversations are deleted while they wait"
            )
        return self


class PromotionSettings(Section):
    every: AtLeastOne = 10
    min_reward: float | None = None
    tolerance: Annotated[float, Field(ge=0)] = 0
