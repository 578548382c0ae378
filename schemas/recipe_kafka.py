"""The recipe's section for Kafka."""

import re
from typing import Annotated, Literal

from pydantic import Field, field_validator

from rollstream.schemas.recipe_base import (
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
    host: Annotated[str | None, Field(pattern=r"^[A-Za-z0-9.-]{1,253}$"), PerHost] = None
    """Where the embedded broker listens, if not on loopback."""
    partitions: Annotated[int, Field(ge=1, le=1024)] = 2
    replication: AtLeastOne = 1
    timeout: Positive = 15
    fsync: bool = False
    keep_gb: Annotated[float, Field(ge=0.001, le=1e6)] = 10

    # How to reach `bootstrap`. Secrets have no key, so that no recipe can hold one.
    tls: Annotated[bool | None, PerHost] = None
    ca_file: Annotated[Text | None, PerHost] = None
    cert_file: Annotated[Text | None, PerHost] = None
    key_file: Annotated[Text | None, PerHost] = None
    sasl: Annotated[Mechanism | None, PerHost] = None
    username: Annotated[Text | None, PerHost] = None
    token_function: Annotated[FunctionName | None, PerHost] = None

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
