"""The recipe's sections for the run, its model, and how rollouts are sampled and scored."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from rollstream.schemas.base import MAX_GROUP_SIZE
from rollstream.schemas.recipe.base import AtLeastOne, PerHost, Positive, Section, Text
from rollstream.schemas.recipe.hosts import SERVER_ENGINES

REPLY_TOKENS, AGENT_REPLY_TOKENS = 256, 4096

ToolParser = Literal[
    "hermes",
    "qwen3_coder",
    "glm",
    "seed_oss",
    "gemma4",
    "mistral",
    "mistral_args",
    "deepseek_v3",
    "deepseek_v31",
    "deepseek_dsml",
    "minimax",
    "kimi_k2",
    "lfm2",
    "olmo3",
    "gpt_oss",
    "muse",
    "inkling",
    "llama3",
]
ReasoningParser = Literal[
    "think", "mistral", "gemma4", "seed_oss", "cohere", "gpt_oss", "muse", "inkling"
]


class RunSettings(Section):
    name: str
    """Prefix of the run's topics: up to 100 letters, digits, `-` and `_`."""
    dir: Annotated[Path | None, PerHost] = None
    """Folder for the broker's data, weights and logs. Unset, it is `runs/NAME`."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds the order of tasks and the sampling."""
    patience: AtLeastOne = 64
    """The run stops after this many consecutive tickets were dropped. A ticket is one task, handed
    out for one group of rollouts."""
    restarts: Annotated[int, Field(ge=0)] = 5
    """Times in a row that `up` [restarts](../concepts/recovery.md#restarts) a process before it
    gives up."""
    hang_timeout: Annotated[float, Field(ge=10)] = 300
    """Seconds without a heartbeat after which `up` takes a process for hung, and restarts it."""
    work_timeout: Annotated[float, Field(ge=10)] = 3600
    """Seconds for one piece of the trainer's or the masker's work, such as a step or a checkpoint.
    After that the role exits as hung."""
    pass_env: Annotated[list[str], PerHost] = []
    """[Credentials](security.md#what-your-code-inherits) that rewards, agents, tools
    and MCP servers inherit all the same, by their variables' names, such as `[HF_TOKEN]`."""

    # A rule of the block, since the message about a single key would repeat its value.
    @model_validator(mode="after")
    def _passes_on_names(self) -> Self:
        if not all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,255}", name) for name in self.pass_env):
            raise ValueError("run.pass_env takes whole names of variables, and not their values")
        if "ROLLSTREAM_ADMIN_KEY" in self.pass_env:
            raise ValueError(
                "run.pass_env cannot pass on the admin key: code that needs it reads admin.key "
                "in the run's folder"
            )
        return self

    @field_validator("name")
    @classmethod
    def _name_suits_a_topic(cls, name: str) -> str:
        # No dots: Kafka takes `a.b` and `a_b` for the same topic.
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}", name):
            raise ValueError("must be 1 to 100 letters, digits, - or _, and not start with - or _")
        return name

    @property
    def folder(self) -> Path:
        return (self.dir or Path("runs", self.name)).expanduser().absolute()


class ModelSettings(Section):
    path: Text
    """A hub name, or a folder with `config.json`, `tokenizer.json`, safetensors and a chat
    template. A whole copy in the Hugging Face cache is used without asking the hub for a newer
    one. It may be [a PEFT adapter](../guides/lora.md#going-on-from-an-adapter)."""
    trust_remote_code: Annotated[bool, PerHost] = False
    """Runs [the Python code that comes with a model](models.md#models-with-their-own-code), for
    each of the recipe's models."""
    device: str = "auto"
    """A torch device, such as `cpu` or `cuda`."""
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    """`auto` is float32 on a CPU. On a GPU it is float32 with TF32 up to 500 million parameters.
    Beyond that, or on servers, it is float16, or bfloat16 for models that overflow in it. See
    [number types](../guides/gpu.md#number-types)."""
    chat_template: Text | None = None
    """A Jinja file to use in place of the model's template."""
    chat_template_kwargs: dict[str, bool | int | float | str] = {}
    """Variables for the template, such as `{enable_thinking: false}`: true, false, numbers or text.
    `model.chat_template_kwargs.NAME=VALUE` overrides one."""
    tool_parser: Literal["auto", ToolParser] = "auto"
    """How [tool calls](templates.md#tool-calls) are found in a reply. `auto` takes the parser that
    reads the template's own."""
    reasoning_parser: Literal["auto", "off", ReasoningParser] = "auto"
    """How [reasoning](templates.md#reasoning) is found in a reply."""
    images: bool = False
    """Loads the model with its [vision tower](../guides/images.md) and its processor. The tower is
    trained too."""
    image_options: dict[str, bool | int | float | str | dict[str, int]] = {}
    """Settings of the model's image processor, such as `do_image_splitting: false` or `size:
    {longest_edge: 512}`. They decide how many tokens an image takes, so keep them for the whole
    run."""


class RolloutSettings(Section):
    engine: str = "local"
    """What generates: `local` is torch in the worker's process. Or [`sglang`](../guides/sglang.md),
    [`vllm`](../guides/vllm.md), or [a function of yours](../guides/own-engine.md)."""
    engine_options: dict[str, bool | int | float | str] = {}
    """Settings for an engine of your own: true, false, numbers or text."""
    workers: Annotated[int, Field(ge=1, le=1024)] = 1
    """Worker processes, each with an engine."""
    group_size: Annotated[int, Field(ge=1, le=MAX_GROUP_SIZE)] = 8
    """Rollouts for each task."""
    max_new_tokens: AtLeastOne = REPLY_TOKENS
    """Limit for one reply, within the model's context. With an agent, an environment or a gateway,
    the default is 4,096."""
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    """From 0.01 to 100."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Samples from the likeliest tokens that have this share of the probability. Log-probs are
    recorded before it applies."""
    top_k: AtLeastOne | None = None
    """Samples from so many likeliest tokens. Log-probs are recorded before it applies."""
    max_batch: AtLeastOne = 64
    """Replies that one engine decodes at once. Unset on a GPU, [the memory
    plan](../concepts/memory.md) chooses it."""
    deadline: Positive = 3600
    """Seconds until a ticket expires, or an outside group, counted from its first record."""

    @property
    def on_servers(self) -> bool:
        return self.engine in SERVER_ENGINES

    @property
    def engine_reads_files(self) -> bool:
        """Whether the engine loads versions itself. Servers have followers for that."""
        return not self.on_servers

    @field_validator("engine")
    @classmethod
    def _names_an_engine(cls, engine: str) -> str:
        source, _, function = engine.rpartition(":")
        if engine not in ("local", *SERVER_ENGINES) and not (source and function.isidentifier()):
            raise ValueError("must be local, sglang, vllm, or file.py:function for one of your own")
        return engine


class StalenessSettings(Section):
    run_ahead: Annotated[int, Field(ge=0, le=1024)] | None = None
    """Steps that sampling may be ahead of training. 0 is synchronous. Unset, it is 2, and
    [up to 4 while rollouts wait](../concepts/algorithms.md#staleness) for tools or rewards."""
    max_lag: Annotated[int, Field(ge=0)] | None = None
    """Groups more than this many versions old are dropped. Below `run_ahead` is refused, and below
    twice it draws a warning. Unset, it is 8, or 4 times a stated `run_ahead`, and online there is
    no limit."""

    @property
    def least_ahead(self) -> int:
        """The steps that sampling may always be ahead."""
        return 2 if self.run_ahead is None else self.run_ahead

    @property
    def most_ahead(self) -> int:
        """The steps that it may be ahead while rollouts wait."""
        return max(min(self.lag_limit // 2, 4), 2) if self.run_ahead is None else self.run_ahead

    @property
    def lag_limit(self) -> int:
        return 4 * self.least_ahead if self.max_lag is None else self.max_lag

    @model_validator(mode="after")
    def _max_lag_covers_run_ahead(self) -> Self:
        if self.lag_limit < self.least_ahead:
            raise ValueError(
                f"max_lag ({self.max_lag}) is below run_ahead ({self.least_ahead}), so rollouts "
                "would be started only to be dropped: raise max_lag or lower run_ahead"
            )
        return self


class MaskerSettings(Section):
    score: bool = True
    """The masker scores groups with its own copy of the model. False saves that copy and leaves
    masking to the trainer."""
    engine: Literal["local", "sglang", "vllm"] = "local"
    """`sglang` or `vllm` scores the policy on the run's own servers. It needs the same
    `rollout.engine`, and excludes `moe.routing_replay`, since a server replays no routes."""
    spot_check: bool = True
    """Scores only [one group in eight](../guides/masks.md#spot-checks) while those show nothing
    amiss, and leaves the others to the trainer's masks. False scores every group."""
