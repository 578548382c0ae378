"""The recipe: every setting of a run, with its default and its rules."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from rollstream.schemas.base import MAX_GROUP_SIZE
from rollstream.schemas.recipe_agents import AgentSettings, GatewaySettings, PromotionSettings
from rollstream.schemas.recipe_algorithm import (
    AdvantageSettings,
    CriticSettings,
    LoraSettings,
    LossSettings,
    ReferenceSettings,
    RejectionSampling,
    Share,
    TeacherSettings,
)
from rollstream.schemas.recipe_base import AtLeastOne, PerHost, Positive, Section, Text
from rollstream.schemas.recipe_data import DataSettings, RewardSettings
from rollstream.schemas.recipe_environments import (
    EnvironmentSettings,
    JudgeSettings,
    SandboxSettings,
    SpeakerSettings,
    SweSettings,
    SynthSettings,
    Tau2Settings,
)
from rollstream.schemas.recipe_hosts import (
    DashboardSettings,
    GpuSettings,
    SchedulerSettings,
    SGLangSettings,
)
from rollstream.schemas.recipe_kafka import KafkaSettings
from rollstream.schemas.recipe_parallel import MoeSettings, ParallelSettings
from rollstream.schemas.recipe_presets import Algorithm, Offline, preset_of, with_default
from rollstream.schemas.recipe_rules import conflicts
from rollstream.schemas.recipe_sinks import SinkSettings
from rollstream.schemas.recipe_store import StoreSettings

NO_LAG_LIMIT = NO_STEP_LIMIT = 10**9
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
    images: bool = False
    image_options: dict[str, bool | int | float | str | dict[str, int]] = {}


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
    engine: Literal["local", "sglang"] = "local"
    spot_check: bool = False


class TrainSettings(Section):
    steps: AtLeastOne = 100
    epochs: Annotated[float, Field(gt=0, le=1e6)] | None = None
    groups_per_step: Annotated[int, Field(ge=1, le=65_536)] = 4
    minibatches: AtLeastOne = 1
    batch_wait: Positive | None = None
    lr: Annotated[float, Field(ge=0)] = 1e-6
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup: Share = 0.0
    min_lr_ratio: Share = 0.0
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (
        0.9,
        0.999,
    )
    eps: Positive = 1e-8
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    max_grad_norm: Positive | None = 1.0
    micro_batch_tokens: AtLeastOne = 2048
    gradient_checkpointing: bool = False
    ranks: Annotated[int, Field(ge=1, le=4096)] = 1
    nodes: AtLeastOne = 1
    zero_stage: Annotated[int, Field(ge=0, le=3)] = 0
    offload: Literal["none", "optimizer", "all"] = "none"
    parallel: ParallelSettings = ParallelSettings()
    checkpoint_every: AtLeastOne = 20
    keep_versions: Annotated[int, Field(ge=2)] = 3

    @property
    def length_key(self) -> str:
        return "train.epochs" if self.steps == NO_STEP_LIMIT else "train.steps"

    @property
    def data_ranks(self) -> int:
        """Among how many copies of the model a batch is divided."""
        return self.ranks // self.parallel.ranks_per_copy

    @property
    def layout(self) -> str:
        parts = [f"{self.ranks} rank(s) at ZeRO stage {self.zero_stage}"]
        parts += [f"{kind} {degree}" for kind, degree in self.parallel.in_use.items()]
        return ", ".join(parts + [f"offload {self.offload}"] * (self.offload != "none"))

    def planned_steps(self, rows: int) -> int:
        """Fewer come out if groups are dropped."""
        by_epochs = math.ceil(self.tickets(rows) / self.groups_per_step) if self.epochs else None
        return min(self.steps, by_epochs or self.steps)

    def tickets(self, rows: int) -> int:
        return max(round((self.epochs or 0) * rows), 1)

    @model_validator(mode="before")
    @classmethod
    def _epochs_lift_the_default_steps(cls, fields: Any) -> Any:
        by_epochs = isinstance(fields, dict) and fields.get("epochs") is not None
        return {"steps": NO_STEP_LIMIT} | fields if by_epochs else fields

    @model_validator(mode="after")
    def _nodes_share_the_ranks_evenly(self) -> Self:
        if self.ranks % self.nodes:
            raise ValueError(f"ranks ({self.ranks}) must be a multiple of nodes ({self.nodes})")
        return self


class EvalSettings(Section):
    every: AtLeastOne = 10
    samples: Annotated[int, Field(ge=1, le=MAX_GROUP_SIZE)] = 1
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    max_rows: AtLeastOne | None = None


class Recipe(Section):
    algorithm: Algorithm = "grpo"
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
    reference: ReferenceSettings = ReferenceSettings()
    teacher: TeacherSettings | None = None
    critic: CriticSettings | None = None
    lora: LoraSettings | None = None
    moe: MoeSettings = MoeSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    agent: AgentSettings | None = None
    environment: EnvironmentSettings | None = None
    user: SpeakerSettings | None = None
    judge: JudgeSettings | None = None
    swe: SweSettings | None = None
    sandbox: Annotated[SandboxSettings, PerHost] = SandboxSettings()
    synth: SynthSettings | None = None
    gateway: GatewaySettings | None = None
    promotion: PromotionSettings = PromotionSettings()
    sglang: Annotated[SGLangSettings, PerHost] = SGLangSettings()
    gpus: Annotated[GpuSettings, PerHost] = GpuSettings()
    scheduler: Annotated[SchedulerSettings, PerHost] = SchedulerSettings()
    dashboard: Annotated[DashboardSettings | None, PerHost] = DashboardSettings()
    sinks: Annotated[SinkSettings, PerHost] = SinkSettings()

    @property
    def online(self) -> bool:
        """Whether the run learns from whatever agents bring to its gateway, with no tasks."""
        return self.gateway is not None and not self.data.has_tasks

    @property
    def offline(self) -> bool:
        """Whether the replies are in the data, so that nothing is sampled."""
        return self.algorithm in get_args(Offline)

    @property
    def on_pairs(self) -> bool:
        return self.offline and self.algorithm != "sft"

    @property
    def reference_path(self) -> str | None:
        """Set if anything is measured against a reference."""
        needed = self.algorithm in ("dpo", "ipo") or self.advantage.kl_ctl or self.loss.kl_weight
        return (self.reference.path or self.model.path) if needed else None

    @property
    def frozen_paths(self) -> dict[str, str]:
        """By the field of a sample that holds its log-probs, each model that is not trained."""
        teacher = self.teacher.path if self.teacher else None
        paths = {"reference_logprobs": self.reference_path, "teacher_logprobs": teacher}
        return {field: path for field, path in paths.items() if path}

    @property
    def frozen_in_trainer(self) -> dict[str, str]:
        """Those of `frozen_paths` that the trainer's ranks share. The masker has the others."""
        blocks = {"reference_logprobs": self.reference, "teacher_logprobs": self.teacher}
        sharded = {field for field, block in blocks.items() if block and block.sharded}
        return {field: path for field, path in self.frozen_paths.items() if field in sharded}

    @property
    def frozen_in_masker(self) -> dict[str, str]:
        return {f: path for f, path in self.frozen_paths.items() if f not in self.frozen_in_trainer}

    @property
    def frozen_urls(self) -> dict[str, str]:
        """For those of `frozen_in_masker` that an SGLang server computes, its address."""
        blocks = {"reference_logprobs": self.reference, "teacher_logprobs": self.teacher}
        urls = {field: block.url for field, block in blocks.items() if block and block.url}
        return {field: url for field, url in urls.items() if field in self.frozen_in_masker}

    @property
    def masker_models(self) -> list[str]:
        """The path of each model that the masker holds itself."""
        frozen = {p for field, p in self.frozen_in_masker.items() if field not in self.frozen_urls}
        return [self.model.path] * self.masker_holds_policy + sorted(frozen)

    @property
    def masker_holds_policy(self) -> bool:
        return self.masker_scores and self.masker.engine == "local"

    @property
    def constrains_architecture(self) -> bool:
        """Whether it has settings that only some models can take."""
        on_mesh = self.train.parallel.in_use or self.frozen_in_trainer
        return bool(on_mesh) or any(value for _, value in self.moe)

    @property
    def masker_scores(self) -> bool:
        return self.masker.score and self.rejection_sampling is not None

    @property
    def scores_replies(self) -> bool:
        """Whether a function or a model of the recipe's gives the rewards."""
        own = self.data.own_rewards.values()
        return bool(self.reward.function or self.reward.model or (own and all(own)))

    @property
    def reviews(self) -> bool:
        """Whether a judge or a group reward adds to each rollout's own."""
        return bool(self.reward.group or (self.judge and self.judge.rubric))

    @property
    def tau2(self) -> Tau2Settings | None:
        return self.environment.tau2 if self.environment else None

    @property
    def speakers(self) -> dict[str, SpeakerSettings]:
        """By its block's key, each model that is asked and not trained."""
        blocks = {"user": self.user, "judge": self.judge}
        if self.synth:
            blocks |= {"synth.writer": self.synth.writer, "synth.agent": self.synth.agent}
        return {key: settings for key, settings in blocks.items() if settings}

    @property
    def promotes(self) -> bool:
        return self.gateway is not None and self.gateway.serve == "promoted"

    @property
    def lag_limit(self) -> int:
        """Data never ages. A rating may come hours late, so an online run relies on the masks."""
        unlimited = self.offline or (self.online and self.staleness.max_lag is None)
        return NO_LAG_LIMIT if unlimited else self.staleness.lag_limit

    @property
    def batch_wait(self) -> float | None:
        return self.train.batch_wait or (ONLINE_BATCH_WAIT if self.online else None)

    @model_validator(mode="before")
    @classmethod
    def _an_agent_gets_a_gateway(cls, fields: Any) -> Any:
        """An environment takes an agent's place."""
        if isinstance(fields, dict) and fields.get("environment") and not fields.get("agent"):
            fields = fields | {"agent": {"remote": False}}
        if isinstance(fields, dict) and fields.get("agent") and fields.get("gateway") is None:
            return fields | {"gateway": {}}
        return fields

    @model_validator(mode="before")
    @classmethod
    def _the_algorithm_gives_defaults(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            for key, value in preset_of(fields.get("algorithm")).items():
                fields = with_default(fields, key, value)
        return fields

    @model_validator(mode="after")
    def _the_sections_fit_together(self) -> Self:
        for problem in conflicts(self):
            raise ValueError(problem)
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
        if self.data.max_tokens and not self.offline:
            found.append("data.max_tokens has no effect in RL: it is for SFT and pairs")
        for key in ("path", "sharded") if not self.reference_path else ():
            if getattr(self.reference, key):
                found.append(
                    f"reference.{key} has no effect without advantage.kl_ctl or loss.kl_weight"
                )
        if self.sglang.urls and self.rollout.engine != "sglang":
            found.append("sglang.urls has no effect without rollout.engine=sglang")
        if self.sandbox.type == "unsafe":
            found.append("sandbox.type is unsafe: code that a model writes runs with your rights")
        if spread and self.store.uri is None:
            found.append(f"without store.uri, every node must share {self.run.folder}")
        if spread and self.agent and self.gateway and "//127.0.0.1:" in self.gateway.address:
            found.append("workers on other nodes need an address in gateway.host or gateway.url")
        return found
