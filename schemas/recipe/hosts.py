"""The recipe's sections for where things run: servers, GPUs and the scheduler."""

import shlex
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field, field_validator

from rollstream.schemas.recipe.base import AtLeastOne, Positive, Section, Share, Text, Url

SERVER_ENGINES = ("sglang", "vllm")
"""Engines whose servers are a role of the same name."""
VLLM_TEMPERATURES = (0.01, 2.0)
"""vLLM raises a lower one to the least, and refuses a higher one."""
_SET_FOR_SERVERS = {
    "--model": "it comes from model.path",
    "--host": "set ROLLSTREAM_HOST_ADDRESS",
    "--port": "each server takes a free one",
}

_SIZING_FLAGS = (
    *("--ep", "--expert-p", "--enable-expert-p", "--enable-dp", "--moe-a2a", "--base-gpu-id"),
    *("--nnodes", "--node-rank", "--dist-init-addr", "--nccl-port"),
    *("--mem-fraction-static", "--max-total-tokens", "--gpu-memory-util", "--kv-cache-memory"),
)
"""How the flags begin that, like the layout's, suit only the GPUs that they were written for."""


def _splits_into_words(arguments: str) -> str:
    try:
        shlex.split(arguments)
    except ValueError as error:
        raise ValueError(f"must be words as a shell reads them: {str(error).lower()}") from None
    return arguments


Arguments = Annotated[str, Field(max_length=16_384), AfterValidator(_splits_into_words)]


class ServerSettings(Section):
    engine: ClassVar[str]
    """Its name in `rollout.engine`, and that of its block and its role."""
    title: ClassVar[str]
    refused_flags: ClassVar[dict[str, str]]
    layout_flags: ClassVar[tuple[str, ...]]

    servers: Annotated[int, Field(ge=0, le=1024)] = 1
    """Servers that `up` starts. With 0, it waits for ones that you start."""
    urls: list[Url] = []
    """Running servers to attach to, in place of starting any."""
    eval_url: Url | None = None
    """A running server for [the evaluator](../guides/evaluation.md#on-servers) alone, in place of
    one that it starts. It has no follower."""
    args: Arguments = ""
    environment: Text | None = None
    wait: Positive = 600
    """Seconds without a usable server, or without one that has the newest version, after which a
    worker exits with the cause, which counts as a [crash](../concepts/recovery.md#restarts). A
    gateway answers 503."""

    @property
    def flags(self) -> set[str]:
        return {word.partition("=")[0] for word in shlex.split(self.args)}

    @property
    def sets_layout(self) -> bool:
        return any(flag.startswith(self.layout_flags) for flag in self.flags)

    @property
    def args_for_any_gpus(self) -> str:
        """`args` without the flags for a server's layout and memory."""
        kept, keeps = [], True
        for word in shlex.split(self.args):
            if word.startswith("-"):
                keeps = not word.replace("_", "-").startswith(self.layout_flags + _SIZING_FLAGS)
            kept += [word] * keeps
        return shlex.join(kept)

    def model_post_init(self, context: object) -> None:
        # A rule of the block, since an error about the key would quote its value, secrets and all.
        for flag in sorted(self.flags & self.refused_flags.keys()):
            raise ValueError(f"args must not hold {flag}: {self.refused_flags[flag]}")
        if len({url.rstrip("/") for url in self.urls}) < len(self.urls):
            raise ValueError("urls names a server twice")
        if self.eval_url and self.eval_url.rstrip("/") in {url.rstrip("/") for url in self.urls}:
            raise ValueError("eval_url is in urls, whose servers move on with each version")


class SGLangSettings(ServerSettings):
    engine, title = "sglang", "SGLang"
    refused_flags = _SET_FOR_SERVERS | {
        "--model-path": "it comes from model.path",
        "--tokenizer-path": "it comes from model.path",
        "--api-key": "set SGLANG_API_KEY",
        "--admin-api-key": "set SGLANG_ADMIN_API_KEY",
    }
    layout_flags = ("--tp", "--dp", "--pp", "--tensor-p", "--data-p", "--pipeline-p")

    args: Arguments = ""
    """Flags for the servers, as in a shell: `sglang.args="--chunked-prefill-size 4096"`. They
    override ours. Address, model and keys are refused here. Up to 16,384 characters."""
    environment: Text | None = None
    """A virtual environment with SGLang. Unset, it is `ROLLSTREAM_SGLANG`, or where `install` puts
    it."""


class VllmSettings(ServerSettings):
    engine, title = "vllm", "vLLM"
    refused_flags = _SET_FOR_SERVERS | {
        "--tokenizer": "it comes from model.path",
        "--api-key": "set VLLM_API_KEY",
        "--logprobs-mode": "training needs log-probs after the temperature and before top-p",
        "--worker-extension-cls": "Rollstream's own loads the versions",
    }
    layout_flags = ("-tp", "-pp", "--tensor-p", "--pipeline-p")

    args: Arguments = ""
    """Flags for the servers, as in a shell: `vllm.args="--max-model-len 8192"`. They override
    ours. Address, model, keys and the kind of log-probs are refused here. Up to 16,384
    characters."""
    environment: Text | None = None
    """A virtual environment with vLLM. Unset, it is `ROLLSTREAM_VLLM`, or where `install` puts
    it."""

    @property
    def flags(self) -> set[str]:
        return {flag.replace("_", "-") for flag in super().flags}  # vLLM takes either


class GpuSettings(Section):
    """What one process of each role gets. The trainer's is for one rank."""

    trainer: Share | None = None
    """The share of one GPU's memory for each rank, from 0 to 1. With 0 it runs on the CPU. Where
    processes share a GPU, [the memory plan](../concepts/memory.md) chooses each share that is
    unset."""
    sglang: Annotated[float, Field(ge=0, le=64)] | None = None
    """The share for each SGLang server, or a whole number of GPUs, which becomes its
    `--tp-size`."""
    vllm: Annotated[float, Field(ge=0, le=64)] | None = None
    """The same for each vLLM server, and its `--tensor-parallel-size`."""
    rollout: Share | None = None
    """The share for each rollout worker."""
    gateway: Share | None = None
    """The gateway's share."""
    masker: Share | None = None
    """The masker's share."""
    evaluator: Annotated[float, Field(ge=0, le=64)] | None = None
    """The evaluator's share. In a run on servers, it may be a whole number of GPUs for
    [its own server](../guides/evaluation.md#on-servers)."""
    take_turns: bool | None = None
    """The trainer and the local engines on its GPU work one at a time, and each gives up memory
    while it waits. Unset, they do so only if they would not fit together."""
    memory_gb: Annotated[float, Field(gt=0, le=100_000)] | None = None
    """One GPU's memory, in GB, for [the memory plan](../concepts/memory.md). It counts where the
    GPUs are not this machine's: under Ray or Slurm, or for `check` if it has none."""
    count: Annotated[int, Field(ge=1, le=4096)] | None = None
    """How many such GPUs `check` plans for on a machine that has none. Unset, it is as many as the
    processes can use."""
    must_fit: bool = True
    """False only warns of a run that the memory plan expects not to fit its GPUs, and starts it."""

    @property
    def shares(self) -> dict[str, float | None]:
        """What one process gets, by role."""
        roles = ("trainer", "sglang", "vllm", "rollout", "gateway", "masker", "evaluator")
        return {role: getattr(self, role) for role in roles}

    @field_validator("sglang", "vllm", "evaluator")
    @classmethod
    def _whole_above_one(cls, gpus: float | None) -> float | None:
        if gpus is not None and gpus > 1 and not gpus.is_integer():
            raise ValueError("must be a fraction of one GPU, or a whole number of them")
        return gpus


class SchedulerSettings(Section):
    type: Literal["local", "ray", "slurm"] = "local"
    """`local` starts them on this machine."""
    cpus: AtLeastOne = 4
    """CPUs to ask for, for each rank, worker and process with a model. Others get 1."""
    address: Text = "auto"
    """Ray's head, as `host:port`. `auto` is the cluster that this machine is part of."""
    args: Arguments = ""
    """Flags for every `srun`, such as a partition, a time limit and memory."""
    env: list[Text] = []
    """Further environment variables that remote roles get, by name."""


class DashboardSettings(Section):
    host: Text = "127.0.0.1"
    """Where it listens. Anywhere, it asks for the token in the address that `up` prints."""
    port: Annotated[int, Field(ge=0, le=65_535)] | None = None
    """With 0, any free one. Unset, it is 8500, or any if that is taken."""
