"""The recipe's sections for agents of the user's own: how they run, and the gateway they call."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rollstream.schemas.addresses import local_url
from rollstream.schemas.recipe.base import (
    AtLeastOne,
    FunctionName,
    PerHost,
    Positive,
    Seconds,
    Section,
    Share,
    Text,
    Url,
)

MAX_CALLS, MAX_CALLS_IN_A_TRY = 1000, 16


class AgentSettings(Section):
    command: Text | None = None
    """A shell command that does one task."""
    function: FunctionName | None = None
    """`file.py:function` or `module:function`."""
    remote: bool = False
    """Agents ask the gateway for tasks."""
    dir: Text = "."
    """Where the command runs, from the recipe's folder. For a command in an override, from the
    working folder."""
    concurrency: Annotated[int, Field(ge=1, le=65_536)] | None = None
    """Rollouts that one worker runs at once. Unset, it is 16 processes, 128 episodes, or 1,024
    async calls."""
    max_calls: Annotated[int, Field(ge=1, le=4096)] | None = None
    """The [limit on calls](../start/your-agent.md#an-agent-that-loops) to the model in one rollout.
    Unset, it is 1,000, and 16 in `rollstream try`."""
    idle_timeout: Seconds = 600
    """Seconds without a call after which a task's session is ended. With an environment, coding
    tasks, a judge or a group reward, it is at least `rollout.deadline`."""

    @property
    def ways(self) -> int:
        """How many of `command`, `function` and `remote` are set. Beside an environment, none."""
        return sum(map(bool, (self.command, self.function, self.remote)))

    @model_validator(mode="after")
    def _runs_in_one_way(self) -> Self:
        if self.ways > 1:
            raise ValueError("set exactly one of command, function and remote")
        return self


class ForwardSettings(Section):
    url: Url
    """The provider's base URL."""
    key_env: Text
    """The environment variable that holds the provider's key."""
    model: Text | None = None
    """The model to ask the provider for. Unset, it is the request's."""
    policy_share: Share = 0
    """The share of conversations that the policy answers."""
    timeout: Seconds = 600
    """Seconds for which the provider may be silent."""


class GatewaySettings(Section):
    host: Annotated[Text, PerHost] = "127.0.0.1"
    """The address on which it listens."""
    port: Annotated[int, Field(ge=0, le=65_535), PerHost] = 8400
    """With 0, `up` picks a free one."""
    url: Annotated[Url | None, PerHost] = None
    """Where workers and their agents reach it. Unset, it follows from host and port."""
    # Excluded from every dump, so that it reaches neither the log nor `recipe.json`.
    admin_key: Annotated[str, Field(pattern=r"^[!-~]{1,256}$")] | None = Field(
        None, exclude=True, repr=False
    )
    """The [admin key](../guides/production.md#keys). Unset, it is `ROLLSTREAM_ADMIN_KEY`, or else
    one is generated. It is never logged."""

    partitions: Annotated[int, Field(ge=1, le=256)] = 1
    """Partitions of `turns`, which [several gateways](../guides/production.md#many-gateways)
    divide. It cannot change during a run."""

    temperature: Annotated[float, Field(ge=0.01, le=100)] | None = None
    """Overrides every request's temperature."""
    ignore: list[str] = []
    """Parameters and tool types that are passed over instead of refused. `store` records every
    turn."""
    serve: Literal["newest", "promoted"] = "newest"
    """Which version answers. `promoted` is for an online run."""
    forward: ForwardSettings | None = None
    """Has [a provider](../guides/production.md#in-front-of-a-hosted-model) answer."""

    discount: Share = 1
    """The discount of [rewards by turn](gateway.md#rewards-by-turn)."""
    settle: Annotated[float, Field(ge=0, le=1e9)] = 5
    """Seconds for which a rating can still be changed."""
    rating_window: Seconds = 86_400
    """Idle seconds after which a conversation expires."""
    session_timeout: Seconds = 3600
    """Idle seconds after which a session is ended."""

    when_broker_down: Literal["refuse", "serve"] = "refuse"
    """`serve` answers without recording."""
    log_timeout: Positive = 10
    """Seconds that a request waits for the broker."""
    redact: FunctionName | None = None
    """A function that [redacts](../guides/privacy.md#redacting) each text."""
    max_age: Seconds | None = None
    """Seconds after which conversations are deleted. At least 3 times `rating_window`."""

    max_body_mb: Annotated[float, Field(ge=0.001, le=32)] = 16
    """The [limit](gateway.md#errors-and-limits) on a request's body, up to 32."""
    max_concurrent: AtLeastOne = 2048
    """The limit on requests at once."""
    max_open_mb: Positive = 1024
    """The limit on the estimated memory of one gateway's open conversations."""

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
    """Versions between two that are evaluated."""
    min_reward: float | None = None
    """The mean reward that a version must reach."""
    tolerance: Annotated[float, Field(ge=0)] = 0
    """How far its reward may be below that of the served version."""
