"""The recipe's section for where weights and checkpoints are kept."""

import os
import re
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from rollstream.schemas.recipe.base import AtLeastOne, PerHost, Positive, Section, Text, Url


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
