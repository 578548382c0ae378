"""The recipe: every setting of a run, with its default and its rules."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rollstream.schemas.base import MAX_GROUP_SIZE
from rollstream.schemas.recipe_agents import AgentSettings, GatewaySettings, PromotionSettings
from rollstream.schemas.recipe_base import (
    AtLeastOne,
    FunctionName,
    PerHost,
    Positive,
    Section,
    Text,
)
from rollstream.schemas.recipe_hosts import GpuSettings, SchedulerSettings, SGLangSettings
from rollstream.schemas.recipe_kafka import KafkaSettings
from rollstream.schemas.recipe_store import StoreSettings

Level = Literal["batch", "group"]

NO_LAG_LIMIT = 10**9
ONLINE_BATCH_WAIT = 60.0


class RunSettings(Section):
    name: str
    dir: Annotated[Path | None, PerHost] = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    patience: AtLeastOne = 64
    restarts: Annotated[int, Field(ge=0)] = 5
    hang_timeout: Annotated[float, Field(ge=10)] = 300
    work_timeout: Annotated[float, Field(ge=10)] = 3600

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
    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    chat_template: Text | None = None
    chat_template_kwargs: dict[str, bool | int | float | str] = {}
    tool_parser: Literal["auto", "hermes", "qwen3_coder", "llama3", "mistral"] = "auto"
    reasoning_parser: Literal["auto", "think", "mistral", "off"] = "auto"


class DataSettings(Section):
    train: Text | None = None
    eval: Text | None = None
    subset: str | None = None
    prompt_field: str = "prompt"
    fields: list[str] = []
    system: str | None = None
    suffix: str = ""


class RewardSettings(Section):
    function: FunctionName | None = None
    timeout: Positive = 30
    workers: Annotated[int, Field(ge=1, le=1024)] = 4
    solved_at: float = 1.0


class RolloutSettings(Section):
    engine: str = "local"
    engine_options: dict[str, bool | int | float | str] = {}
    workers: Annotated[int, Field(ge=1, le=1024)] = 1
    group_size: Annotated[int, Field(ge=1, le=MAX_GROUP_SIZE)] = 8
    max_new_tokens: AtLeastOne = 256
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: AtLeastOne | None = None
    max_batch: AtLeastOne = 64
    deadline: Positive = 3600

    @property
    def engine_reads_files(self) -> bool:
        """SGLang's servers get their weights from followers of their own."""
        return self.engine != "sglang"

    @field_validator("engine")
    @classmethod
    def _names_an_engine(cls, engine: str) -> str:
        source, _, function = engine.rpartition(":")
        if engine not in ("local", "sglang") and not (source and function.isidentifier()):
            raise ValueError("must be local, sglang, or file.py:function for one of your own")
        return engine


class Normalization(Section):
    mean_level: Level | None = "batch"
    mean_leave1out: bool = False
    std_level: Level | None = "batch"
    std_unbiased: bool = True
    eps: Positive = 1e-5


class RewardNormalization(Normalization):
    mean_level: Level | None = "group"
    std_level: Level | None = "group"


class AdvantageSettings(Section):
    drop_no_signal: bool = True
    reward_bias: float = 0.0
    reward_scaling: float = 1.0
    reward_clip: Positive | None = None
    reward_norm: RewardNormalization | None = RewardNormalization()
    adv_norm: Normalization | None = None
    baseline_window: Annotated[int, Field(ge=2)] = 64

    @property
    def group_relative(self) -> bool:
        """Whether a rollout is judged against the others of its group."""
        norms = (self.reward_norm, self.adv_norm)
        return any(norm is not None and norm.mean_level == "group" for norm in norms)


class StalenessSettings(Section):
    run_ahead: Annotated[int, Field(ge=0, le=1024)] = 2
    max_lag: Annotated[int, Field(ge=0)] | None = None

    @property
    def lag_limit(self) -> int:
        return 4 * self.run_ahead if self.max_lag is None else self.max_lag

    @model_validator(mode="after")
    def _max_lag_covers_run_ahead(self) -> Self:
        if self.lag_limit < self.run_ahead:
            raise ValueError(
                f"max_lag ({self.max_lag}) is below run_ahead ({self.run_ahead}), so rollouts "
                "would be started only to be dropped: raise max_lag or lower run_ahead"
            )
        return self


class MaskerSettings(Section):
    score: bool = True


class RejectionSampling(Section):
    level: Literal["token", "sequence"] = "token"
    action: Literal["mask", "clamp"] = "mask"
    metric: Literal["ratio", "kl_k1", "kl_k2", "kl_k3", "binary_kl"] = "ratio"
    agg: Literal["sum", "mean", "max"] = "mean"
    lower: float | None = None
    upper: float = 5.0
    max_weight: Annotated[float, Field(ge=1)] = 5.0
    """Caps the importance weight under the KL metrics, which do not bound it themselves."""

    @model_validator(mode="after")
    def _bounds_suit_the_metric(self) -> Self:
        if self.action == "clamp" and self.metric != "ratio":
            raise ValueError(f"action clamp needs metric ratio, not {self.metric}")
        if self.lower is not None and self.lower > self.upper:
            raise ValueError(f"lower ({self.lower}) is above upper ({self.upper})")
        if self.metric == "ratio" and self.upper <= 1:
            raise ValueError("upper must be above 1 for metric ratio")
        if self.metric == "ratio" and self.lower is not None and self.lower <= 0:
            raise ValueError("lower must be above 0 for metric ratio")
        if self.metric in ("kl_k2", "kl_k3", "binary_kl") and self.upper <= 0:
            raise ValueError(f"upper must be above 0 for metric {self.metric}")
        return self


class LossSettings(Section):
    eps_clip: Annotated[float, Field(ge=0)] = 0.2
    eps_clip_higher: Annotated[float, Field(ge=0)] | None = None
    c_clip: Annotated[float, Field(gt=1)] | None = None


class TrainSettings(Section):
    steps: AtLeastOne = 100
    groups_per_step: Annotated[int, Field(ge=1, le=65_536)] = 4
    batch_wait: Positive | None = None
    lr: Annotated[float, Field(ge=0)] = 1e-6
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (
        0.9,
        0.999,
    )
    eps: Positive = 1e-8
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    max_grad_norm: Positive | None = 1.0
    micro_batch_tokens: AtLeastOne = 2048
    ranks: Annotated[int, Field(ge=1, le=4096)] = 1
    nodes: AtLeastOne = 1
    zero_stage: Annotated[int, Field(ge=0, le=3)] = 0
    checkpoint_every: AtLeastOne = 20
    keep_versions: Annotated[int, Field(ge=2)] = 3

    @model_validator(mode="after")
    def _nodes_share_the_ranks_evenly(self) -> Self:
        if self.ranks % self.nodes:
            raise ValueError(f"ranks ({self.ranks}) must be a multiple of nodes ({self.nodes})")
        return self


class Recipe(Section):
    run: RunSettings
    kafka: KafkaSettings = KafkaSettings()
    store: StoreSettings = StoreSettings()
    model: ModelSettings
    data: DataSettings = DataSettings()
    reward: RewardSettings = RewardSettings()
    rollout: RolloutSettings = RolloutSettings()
    advantage: AdvantageSettings = AdvantageSettings()
    staleness: StalenessSettings = StalenessSettings()
    masker: MaskerSettings = MaskerSettings()
    rejection_sampling: RejectionSampling | None = RejectionSampling()
    loss: LossSettings = LossSettings()
    train: TrainSettings = TrainSettings()
    agent: AgentSettings | None = None
    gateway: GatewaySettings | None = None
    promotion: PromotionSettings = PromotionSettings()
    sglang: Annotated[SGLangSettings, PerHost] = SGLangSettings()
    gpus: Annotated[GpuSettings, PerHost] = GpuSettings()
    scheduler: Annotated[SchedulerSettings, PerHost] = SchedulerSettings()

    @property
    def online(self) -> bool:
        """Whether the run learns from whatever agents bring to its gateway, with no tasks."""
        return self.gateway is not None and self.data.train is None

    @property
    def lag_limit(self) -> int:
        """A rating may come hours late, so an online run relies on the masks instead."""
        unlimited = self.online and self.staleness.max_lag is None
        return NO_LAG_LIMIT if unlimited else self.staleness.lag_limit

    @property
    def batch_wait(self) -> float | None:
        return self.train.batch_wait or (ONLINE_BATCH_WAIT if self.online else None)

    @model_validator(mode="before")
    @classmethod
    def _an_agent_gets_a_gateway(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("agent") and fields.get("gateway") is None:
            return fields | {"gateway": {}}
        return fields

    @model_validator(mode="after")
    def _tasks_come_with_a_reward(self) -> Self:
        data, scored = self.data, self.reward.function is not None
        if self.agent and data.train is None:
            raise ValueError("agent needs data.train, the tasks that it is given")
        if self.agent and self.agent.remote and scored:
            raise ValueError("a remote agent sets its own rewards: unset reward.function")
        if data.train is not None and not (scored or self.agent):
            raise ValueError("data.train needs reward.function, such as reward.py:reward")
        if data.eval is not None and not scored:
            raise ValueError("data.eval needs reward.function, such as reward.py:reward")
        if scored and data.train is None and data.eval is None:
            raise ValueError("reward.function needs data.train, the tasks that it scores")
        return self

    @model_validator(mode="after")
    def _promotion_guards_an_online_run(self) -> Self:
        guarded = self.gateway is not None and self.gateway.serve == "promoted"
        if guarded and self.data.train is not None:
            raise ValueError(
                "gateway.serve=promoted is for online runs: the tasks of data.train are always "
                "sampled from the newest version"
            )
        if self.data.eval is not None and not guarded:
            raise ValueError(
                "data.eval decides which versions are served: set gateway.serve=promoted"
            )
        return self

    @model_validator(mode="after")
    def _a_group_has_something_to_compare(self) -> Self:
        advantage = self.advantage
        if self.online and advantage.adv_norm and advantage.adv_norm.mean_level == "group":
            raise ValueError(
                "an online conversation is a group of one, so advantage.adv_norm.mean_level=group "
                "would centre it on itself: set it to batch, or null"
            )
        lone = self.rollout.group_size == 1 and not self.online
        if lone and (advantage.group_relative or advantage.drop_no_signal):
            raise ValueError(
                "rollout.group_size 1 learns nothing, because a lone reward equals its group's "
                "mean: set rollout.group_size to 2 or more, or compare across the batch with "
                "advantage.reward_norm.mean_level=batch, advantage.reward_norm.std_level=batch "
                "and advantage.drop_no_signal=false"
            )
        return self

    def warnings(self) -> list[str]:
        """Settings that are allowed but probably unwise."""
        run_ahead, max_lag = self.staleness.run_ahead, self.lag_limit
        spread, found = self.scheduler.type != "local", []
        if max_lag < 2 * run_ahead:
            found.append(
                f"staleness.max_lag ({max_lag}) is below twice run_ahead ({run_ahead}): slow "
                "rollouts will be dropped, and training will favour short ones"
            )
        if self.sglang.urls and self.rollout.engine != "sglang":
            found.append("sglang.urls has no effect without rollout.engine=sglang")
        if spread and self.store.uri is None:
            found.append(f"without store.uri, every node must share {self.run.folder}")
        if spread and self.agent and self.gateway and "//127.0.0.1:" in self.gateway.address:
            found.append("workers on other nodes need an address in gateway.host or gateway.url")
        return found
