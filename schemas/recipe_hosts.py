"""The recipe's sections for where things run: SGLang servers, GPUs and the scheduler."""

import shlex
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, field_validator

from rollstream.schemas.recipe_base import AtLeastOne, Positive, Section, Text, Url

_SET_FOR_SGLANG = {
    "--model-path": "it comes from model.path",
    "--model": "it comes from model.path",
    "--tokenizer-path": "it comes from model.path",
    "--host": "set ROLLSTREAM_HOST_ADDRESS",
    "--port": "each server takes a free one",
    "--api-key": "set SGLANG_API_KEY",
    "--admin-api-key": "set SGLANG_ADMIN_API_KEY",
}


def _splits_into_words(arguments: str) -> str:
    try:
        shlex.split(arguments)
    except ValueError as error:
        raise ValueError(f"must be words as a shell reads them: {str(error).lower()}") from None
    return arguments


Arguments = Annotated[str, Field(max_length=16_384), AfterValidator(_splits_into_words)]
Share = Annotated[float, Field(ge=0, le=1)]


class SGLangSettings(Section):
    servers: Annotated[int, Field(ge=0, le=1024)] = 1
    urls: list[Url] = []
    args: Arguments = ""
    environment: Text | None = None
    wait: Positive = 600

    @property
    def flags(self) -> set[str]:
        return {word.partition("=")[0] for word in shlex.split(self.args)}

    @property
    def sets_layout(self) -> bool:
        layouts = ("--tp", "--dp", "--pp", "--tensor-p", "--data-p", "--pipeline-p")
        return any(flag.startswith(layouts) for flag in self.flags)

    def model_post_init(self, context: object) -> None:
        # A rule of the block, since an error about the key would quote its value, secrets and all.
        for flag in sorted(self.flags & _SET_FOR_SGLANG.keys()):
            raise ValueError(f"args must not hold {flag}: {_SET_FOR_SGLANG[flag]}")
        if len({url.rstrip("/") for url in self.urls}) < len(self.urls):
            raise ValueError("urls names a server twice")


class GpuSettings(Section):
    """What one process of each role gets. The trainer's is for one rank."""

    trainer: Share | None = None
    sglang: Annotated[float, Field(ge=0, le=64)] | None = None
    rollout: Share | None = None
    gateway: Share | None = None
    masker: Share | None = None
    evaluator: Share | None = None
    memory_gb: Annotated[float, Field(gt=0, le=100_000)] | None = None

    @property
    def shares(self) -> dict[str, float | None]:
        """By role."""
        return {role: share for role, share in self if role != "memory_gb"}

    @field_validator("sglang")
    @classmethod
    def _whole_above_one(cls, gpus: float | None) -> float | None:
        if gpus is not None and gpus > 1 and not gpus.is_integer():
            raise ValueError("must be a fraction of one GPU, or a whole number of them")
        return gpus


class SchedulerSettings(Section):
    type: Literal["local", "ray", "slurm"] = "local"
    cpus: AtLeastOne = 4
    address: Text = "auto"
    args: Arguments = ""
    env: list[Text] = []


class DashboardSettings(Section):
    host: Text = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65_535)] | None = None
