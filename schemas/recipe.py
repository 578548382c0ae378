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
    """Prefix of the run's topics: up to 100 letters, digits, `-` and `_`."""
    dir: Annotated[Path | None, PerHost] = None
    """Folder for the broker's data, weights and logs. Unset, it is `runs/NAME`."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds the order of tasks and the sampling."""
    patience: AtLeastOne = 64
    """The run stops after this many consecutive tickets were dropped. A ticket is one task, handed
    out for one group of rollouts."""
    restarts: Annotated[int, Field(ge=0)] = 5
    """Times in a row that `up` [restarts](recovery.md#restarts) a process before it gives up."""
    hang_timeout: Annotated[float, Field(ge=10)] = 300
    """Seconds without a heartbeat after which `up` takes a process for hung, and restarts it."""
    work_timeout: Annotated[float, Field(ge=10)] = 3600
    """Seconds for one piece of the trainer's or the masker's work, such as a step or a checkpoint.
    After that the role exits as hung."""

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
    one."""
    device: str = "auto"
    """A torch device, such as `cpu` or `cuda`."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is float32 on a CPU and bfloat16 on a GPU."""
    chat_template: Text | None = None
    """A Jinja file to use in place of the model's template."""
    chat_template_kwargs: dict[str, bool | int | float | str] = {}
    """Variables for the template, such as `{enable_thinking: false}`: true, false, numbers or text.
    `model.chat_template_kwargs.NAME=VALUE` overrides one."""
    tool_parser: Literal["auto", "hermes", "qwen3_coder", "llama3", "mistral"] = "auto"
    """How the gateway [finds tool calls](gateway.md#parameters) in a reply."""
    reasoning_parser: Literal["auto", "think", "mistral", "off"] = "auto"
    """How the gateway [finds reasoning](gateway.md#parameters) in a reply."""
    images: bool = False
    """Loads the model with its [vision tower](images.md) and its processor. The tower is trained
    too."""
    image_options: dict[str, bool | int | float | str | dict[str, int]] = {}
    """Settings of the model's image processor, such as `do_image_splitting: false` or `size:
    {longest_edge: 512}`. They decide how many tokens an image takes, so keep them for the whole
    run."""


class RolloutSettings(Section):
    engine: str = "local"
    """What generates: `local` is torch in the worker's process. Or [`sglang`, or a function of
    yours](sglang.md)."""
    engine_options: dict[str, bool | int | float | str] = {}
    """Settings for an engine of your own: true, false, numbers or text."""
    workers: Annotated[int, Field(ge=1, le=1024)] = 1
    """Worker processes, each with an engine."""
    group_size: Annotated[int, Field(ge=1, le=MAX_GROUP_SIZE)] = 8
    """Rollouts for each task."""
    max_new_tokens: AtLeastOne = 256
    """Limit for one reply."""
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    """From 0.01 to 100."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Samples from the likeliest tokens that have this share of the probability. Log-probs are
    recorded before it applies."""
    top_k: AtLeastOne | None = None
    """Samples from so many likeliest tokens. Log-probs are recorded before it applies."""
    max_batch: AtLeastOne = 64
    """Replies that one engine decodes at once."""
    deadline: Positive = 3600
    """Seconds until a ticket expires, or an outside group, counted from its first record."""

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
    """Steps that sampling may be ahead of training. 0 is synchronous."""
    max_lag: Annotated[int, Field(ge=0)] | None = None
    """Groups more than this many versions old are dropped. Below `run_ahead` is refused, and below
    twice it draws a warning. Unset, it is 4 times `run_ahead`, and online there is no limit."""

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
    """The masker scores groups with its own copy of the model. False saves that copy and leaves
    masking to the trainer."""
    engine: Literal["local", "sglang"] = "local"
    """`sglang` scores the policy on the run's own servers. It needs `rollout.engine=sglang`, and
    excludes `moe.routing_replay`, since a server replays no routes."""
    spot_check: bool = False
    """Scores only [one in eight](masks.md#spot-checks) of the groups that the newest version
    sampled, while those match their recorded log-probs."""


class TrainSettings(Section):
    steps: AtLeastOne = 100
    """Versions in the run. With `epochs`, there is no limit unless this is set."""
    epochs: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """Passes over the data, or a fraction of one. Dropped groups count, and the last batch may be
    short. With `steps` too, the run ends at the earlier."""
    groups_per_step: Annotated[int, Field(ge=1, le=65_536)] = 4
    """Groups, or rows, in one step."""
    minibatches: AtLeastOne = 1
    """Updates in one step, at most one for each group."""
    batch_wait: Positive | None = None
    """Seconds after which a part-filled batch is trained. Unset, it is 60 online, and otherwise
    there is no such limit."""
    lr: Annotated[float, Field(ge=0)] = 1e-6
    """AdamW's learning rate."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How `lr` falls towards the run's end. Epochs are measured in rows, so the batch size may
    change on the way. A resume with more steps or epochs stretches the schedule."""
    warmup: Share = 0.0
    """The share of the run over which `lr` rises."""
    min_lr_ratio: Share = 0.0
    """The share of `lr` at which the schedule ends."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (
        0.9,
        0.999,
    )
    """AdamW's β₁ and β₂."""
    eps: Positive = 1e-8
    """AdamW's ε."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Positive | None = 1.0
    """Clips the gradient; `null` for never."""
    micro_batch_tokens: AtLeastOne = 2048
    """Token budget of one forward and backward pass. It sets the memory needed and leaves the
    gradient unchanged."""
    gradient_checkpointing: bool = False
    """Computes each layer again in the backward pass, to save memory."""
    ranks: Annotated[int, Field(ge=1, le=4096)] = 1
    """Trainer processes."""
    nodes: AtLeastOne = 1
    """[Hosts](clusters.md) that share the ranks evenly. A local `up` runs all of them itself."""
    zero_stage: Annotated[int, Field(ge=0, le=3)] = 0
    """DeepSpeed's ZeRO stage, 0 to 3."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """`optimizer` keeps AdamW's state and the master weights in the host's memory, and needs ZeRO
    stage 1 or more. `all` keeps the weights there too, and needs stage 3."""
    parallel: ParallelSettings = ParallelSettings()
    """How the ranks [split a large model](large-models.md)."""
    checkpoint_every: AtLeastOne = 20
    """Steps between optimizer checkpoints. A resume trains the logged steps since the last one
    again."""
    keep_versions: Annotated[int, Field(ge=2)] = 3
    """Newest weight versions kept on disk. At least 2."""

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
    """Versions between evaluations."""
    samples: Annotated[int, Field(ge=1, le=MAX_GROUP_SIZE)] = 1
    """Rollouts for each task, in RL."""
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    """Unset, it is 0 for one sample, and otherwise `rollout.temperature`. An agent keeps its own
    unless this is set; it is then at least 0.01."""
    max_rows: AtLeastOne | None = None
    """A fixed spread of so many rows, in place of all."""


class Recipe(Section):
    algorithm: Algorithm = "grpo"
    """A [preset for RL](algorithms.md), or [an objective on data](post-training.md). It changes
    some defaults of other keys."""
    run: RunSettings
    """The run's name, folder and patience with failures."""
    kafka: KafkaSettings = KafkaSettings()
    """The broker, and [how to reach a cluster](kafka.md). `partitions`, `replication` and `fsync`
    are fixed once the run has begun."""
    store: StoreSettings = StoreSettings()
    """Where [weights and checkpoints](weights.md) are kept."""
    model: ModelSettings
    """The model to train."""
    data: DataSettings = DataSettings()
    """The [rows](data.md) to train and evaluate on."""
    reward: RewardSettings = RewardSettings()
    """What [scores a reply](your-task.md#reward)."""
    rollout: RolloutSettings = RolloutSettings()
    """How replies are sampled."""
    advantage: AdvantageSettings = AdvantageSettings()
    """A reward becomes `(reward + reward_bias) * reward_scaling`, is clipped, and is normalised by
    `reward_norm`. `adv_norm` then normalises the tokens' advantages."""
    staleness: StalenessSettings = StalenessSettings()
    """How far sampling may be from training."""
    masker: MaskerSettings = MaskerSettings()
    """The stage that scores groups under the newest weights."""
    rejection_sampling: RejectionSampling | None = RejectionSampling()
    """Compares each token's probability under the newest weights with its probability when it was
    sampled. [KPop](masks.md) is `metric: binary_kl, upper: 2`. IcePop is `metric: ratio, lower:
    0.5, upper: 5`."""
    loss: LossSettings = LossSettings()
    """[The loss](algorithms.md#the-loss) of an update."""
    reference: ReferenceSettings = ReferenceSettings()
    """The frozen model of DPO, IPO and both KL terms."""
    teacher: TeacherSettings | None = None
    """A model to distil."""
    critic: CriticSettings | None = None
    """A value model, for [GAE](algorithms.md#gae-and-the-critic)."""
    lora: LoraSettings | None = None
    """Trains [adapters](post-training.md#lora) in place of the weights."""
    moe: MoeSettings = MoeSettings()
    """For [mixtures of experts](large-models.md#mixtures-of-experts)."""
    train: TrainSettings = TrainSettings()
    """Steps, the optimizer and the trainer's ranks."""
    eval: EvalSettings = EvalSettings()
    """[Evaluation](post-training.md#evaluation) on held-out rows."""
    agent: AgentSettings | None = None
    """[Your own agent](your-agent.md). Set one of `command`, `function` and `remote`. It switches
    the gateway on."""
    environment: EnvironmentSettings | None = None
    """[Tools and checks](environments.md) for episodes of several turns."""
    user: SpeakerSettings | None = None
    """The [simulated user](environments.md#the-simulated-user)."""
    judge: JudgeSettings | None = None
    """[A model as the reward](scaffolds.md#a-judge)."""
    swe: SweSettings | None = None
    """[Coding tasks](swe.md)."""
    sandbox: Annotated[SandboxSettings, PerHost] = SandboxSettings()
    """The [limits](sandbox.md) on code that a model writes."""
    synth: SynthSettings | None = None
    """For [`rollstream synth`](synth.md)."""
    gateway: GatewaySettings | None = None
    """Starts [the gateway](gateway.md). Without `data.train` the run is then online."""
    promotion: PromotionSettings = PromotionSettings()
    """Which versions [are served](production.md#promotion), with `gateway.serve=promoted`."""
    sglang: Annotated[SGLangSettings, PerHost] = SGLangSettings()
    """The [servers](sglang.md) of `rollout.engine=sglang`."""
    gpus: Annotated[GpuSettings, PerHost] = GpuSettings()
    """What each process gets of [the GPUs](clusters.md#placement-on-one-machine)."""
    scheduler: Annotated[SchedulerSettings, PerHost] = SchedulerSettings()
    """What starts the roles: this machine, or [a cluster](clusters.md)."""
    dashboard: Annotated[DashboardSettings | None, PerHost] = DashboardSettings()
    """The [page](dashboard.md) that `up` serves."""
    sinks: Annotated[SinkSettings, PerHost] = SinkSettings()
    """Where [metrics are sent](sinks.md) besides the log."""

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
