"""The recipe's sections for the services that a run uses: Kafka, the store and the sinks."""

import os
import re
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from rollstream.schemas.recipe.base import (
    AtLeastOne,
    FunctionName,
    PerHost,
    Positive,
    Section,
    Text,
    Url,
)

Mechanism = Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"]
WandbName = Annotated[str, Field(min_length=1, max_length=128)]


class KafkaSettings(Section):
    bootstrap: Annotated[str | None, PerHost] = None
    """`host:port` of a cluster, or several with commas between. Unset, a broker is started for the
    run."""
    host: Annotated[str | None, Field(pattern=r"^[A-Za-z0-9.-]{1,253}$"), PerHost] = None
    """This machine's address on which the run's own broker listens, for roles on other hosts.
    Unset, it is loopback."""
    partitions: Annotated[int, Field(ge=1, le=1024)] = 2
    """Partitions of each topic that is keyed by group."""
    replication: AtLeastOne = 1
    """Replicas of each topic. A write waits for most of them."""
    timeout: Positive = 15
    """Seconds to wait for a broker at the start."""
    fsync: Annotated[bool | None, PerHost] = None
    """The broker flushes each write to disk, so that a [power
    cut](../concepts/recovery.md#power-cuts) loses none. Unset, the run's own broker does, and a
    cluster is left to its replicas. On a cluster it applies as the topics are created."""
    keep_gb: Annotated[float, Field(ge=0.001, le=1e6)] = 10
    """Size of the run's topics above which [the oldest records are
    deleted](../concepts/recovery.md#disk)."""

    # How to reach `bootstrap`. Secrets have no key, so that no recipe can hold one.
    tls: Annotated[bool | None, PerHost] = None
    """Encrypts, and checks the broker's certificate and name. Unset, it is on if `sasl` or a file
    is set; `false` allows SASL in the clear."""
    ca_file: Annotated[Text | None, PerHost] = None
    """PEM file of the authorities to trust, in place of the system's."""
    cert_file: Annotated[Text | None, PerHost] = None
    """The client's PEM certificate, for mutual TLS."""
    key_file: Annotated[Text | None, PerHost] = None
    """The certificate's PEM key, unless that is in `cert_file`."""
    sasl: Annotated[Mechanism | None, PerHost] = None
    """The mechanism to log in with."""
    username: Annotated[Text | None, PerHost] = None
    """For PLAIN and SCRAM."""
    token_function: Annotated[FunctionName | None, PerHost] = None
    """For OAUTHBEARER: `file.py:function` or `module:function`."""

    @field_validator("bootstrap")
    @classmethod
    def _lists_hosts_and_ports(cls, bootstrap: str | None) -> str | None:
        if bootstrap is None:
            return None
        addresses = [address.strip() for address in bootstrap.split(",")]
        for address in addresses:
            match = re.fullmatch(r"(?:[\w.-]{1,253}|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})", address)
            if not match or not 0 < int(match[1]) < 65_536:
                raise ValueError("must be host:port, or several of those with commas between")
        return ",".join(addresses)


class StoreSettings(Section):
    uri: Text | None = None
    """A URI such as `s3://bucket/runs`, or a folder that every host has at the same path. The
    bucket or folder must exist. It cannot change during a run, unless it is a folder that moves
    with its project."""
    endpoint: Annotated[Url | None, PerHost] = None
    """The S3 server, such as `http://storage:8333`. Unset, it is `AWS_ENDPOINT_URL`, or else
    AWS."""
    snapshot_every: Annotated[AtLeastOne, Field(le=1000)] = 20
    """A version is stored whole at least this often. At most 1,000."""
    shard_gb: Annotated[Positive, Field(le=1000)] = 2
    """The size of a weight file. A larger tensor has a file to itself."""
    timeout: Annotated[Positive, PerHost] = 300
    """Seconds for which a role waits for the store, or for a repair."""

    @field_validator("uri")
    @classmethod
    def _names_one_place_everywhere(cls, uri: str | None) -> str | None:
        if uri is None or "://" in uri:
            return uri and re.sub(r"(?<=[^:/])/+$", "", uri)
        return os.path.abspath(os.path.expanduser(uri))

    # A rule of the block, since the message about a single key would repeat its value.
    @model_validator(mode="after")
    def _holds_no_secret(self) -> Self:
        uri = self.uri or ""
        if "://" in uri and re.search(r"[@?#]", uri):
            raise ValueError(
                "store.uri goes on the log, so it cannot hold a user, a password or a query: put "
                "credentials in the environment, such as AWS_SECRET_ACCESS_KEY"
            )
        if "://" in uri and not re.fullmatch(r"[a-z][a-z0-9+]*://(?!.*::)[^*\[\n]+", uri):
            raise ValueError("store.uri must be a folder, or a URI such as s3://bucket/runs")
        if uri.startswith("memory://"):
            raise ValueError("store.uri names one process's memory, which no other role can read")
        if self.endpoint and not uri.startswith(("s3://", "s3a://")):
            raise ValueError("store.endpoint is for a store.uri that starts with s3://")
        return self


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
