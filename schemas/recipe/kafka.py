"""The recipe's section for Kafka."""

import re
from typing import Annotated, Literal

from pydantic import Field, field_validator

from rollstream.schemas.recipe.base import (
    AtLeastOne,
    FunctionName,
    PerHost,
    Positive,
    Section,
    Text,
)

Mechanism = Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"]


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
