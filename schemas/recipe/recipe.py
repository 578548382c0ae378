"""The recipe: its blocks, and what follows from several of them together."""

from collections.abc import Mapping
from typing import Annotated, Any, Self, get_args

from pydantic import ModelWrapValidatorHandler, PrivateAttr, model_validator

from rollstream.schemas.recipe.agents import AgentSettings, GatewaySettings, PromotionSettings
from rollstream.schemas.recipe.algorithm import (
    AdvantageSettings,
    CriticSettings,
    LoraSettings,
    LossSettings,
    ReferenceSettings,
    RejectionSampling,
    TeacherSettings,
)
from rollstream.schemas.recipe.base import PerHost, Section
from rollstream.schemas.recipe.data import DataSettings, RewardSettings
from rollstream.schemas.recipe.environments import (
    FROM_ENVIRONMENT,
    ChatModelSettings,
    EnvironmentSettings,
    JudgeSettings,
    SandboxSettings,
    SweSettings,
    SynthSettings,
    Tau2Settings,
)
from rollstream.schemas.recipe.generators import SCORER, names_generators
from rollstream.schemas.recipe.hosts import (
    DashboardSettings,
    GpuSettings,
    SchedulerSettings,
    ServerSettings,
    SGLangSettings,
    VllmSettings,
)
from rollstream.schemas.recipe.presets import Algorithm, Offline, preset_of, with_default
from rollstream.schemas.recipe.rules import conflicts, unwise_settings
from rollstream.schemas.recipe.run import (
    AGENT_REPLY_TOKENS,
    REPLY_TOKENS,
    MaskerSettings,
    ModelSettings,
    RolloutSettings,
    RunSettings,
    StalenessSettings,
)
from rollstream.schemas.recipe.services import KafkaSettings, SinkSettings, StoreSettings
from rollstream.schemas.recipe.training import EvalSettings, MoeSettings, TrainSettings

NO_LAG_LIMIT = 10**9
ONLINE_BATCH_WAIT = 60.0

Choices = dict[str, bool | int | float]
"""By key, the values that the memory plan chose where the recipe is silent."""


class Recipe(Section):
    algorithm: Algorithm = "grpo"
    """A [preset for RL](../concepts/algorithms.md), or [an objective on
    data](../guides/post-training.md). It changes some defaults of other keys."""
    run: RunSettings
    """The run's name, folder and patience with failures."""
    kafka: KafkaSettings = KafkaSettings()
    """The broker, and [how to reach a cluster](../guides/kafka.md). `partitions` and `replication`
    are fixed once the run has begun."""
    store: StoreSettings = StoreSettings()
    """Where [weights and checkpoints](../guides/weight-store.md) are kept."""
    model: ModelSettings
    """The model to train."""
    data: DataSettings = DataSettings()
    """The [rows](data.md) to train and evaluate on."""
    reward: RewardSettings = RewardSettings()
    """What [scores a reply](rewards.md)."""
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
    sampled. [KPop](../guides/masks.md) is `metric: binary_kl, upper: 2`. IcePop is `metric: ratio,
    lower: 0.5, upper: 5`."""
    loss: LossSettings = LossSettings()
    """[The loss](../concepts/algorithms.md#the-loss) of an update."""
    reference: ReferenceSettings = ReferenceSettings()
    """The frozen model of DPO, IPO and both KL terms."""
    teacher: TeacherSettings | None = None
    """A model to distil."""
    critic: CriticSettings | None = None
    """A value model, for [GAE](../concepts/algorithms.md#gae-and-the-critic)."""
    lora: LoraSettings | None = None
    """Trains [adapters](../guides/lora.md) in place of the weights."""
    moe: MoeSettings = MoeSettings()
    """For [mixtures of experts](../guides/large-models.md#mixtures-of-experts)."""
    train: TrainSettings = TrainSettings()
    """Steps, the optimizer and the trainer's ranks."""
    eval: EvalSettings = EvalSettings()
    """[Evaluation](../guides/evaluation.md) on held-out rows."""
    agent: AgentSettings | None = None
    """[Your own agent](../start/your-agent.md). Set one of `command`, `function` and `remote`. It
    switches the gateway on."""
    environment: EnvironmentSettings | None = None
    """[Tools and checks](../guides/environments.md) for episodes of several turns."""
    user: ChatModelSettings | None = None
    """The [simulated user](../guides/environments.md#the-simulated-user)."""
    judge: JudgeSettings | None = None
    """[A model as the reward](../guides/judges.md)."""
    swe: SweSettings | None = None
    """[Coding tasks](../guides/swe.md)."""
    sandbox: Annotated[SandboxSettings, PerHost] = SandboxSettings()
    """The [limits](sandbox.md) on code that a model writes."""
    synth: SynthSettings | None = None
    """For [`rollstream synth`](../guides/synth.md)."""
    gateway: GatewaySettings | None = None
    """Starts [the gateway](gateway.md). Without `data.train` or `data.mix`, the run is then
    online."""
    promotion: PromotionSettings = PromotionSettings()
    """Which versions [are served](../guides/production.md#promotion), with
    `gateway.serve=promoted`."""
    sglang: Annotated[SGLangSettings, PerHost] = SGLangSettings()
    """The [servers](../guides/sglang.md) of `rollout.engine=sglang`."""
    vllm: Annotated[VllmSettings, PerHost] = VllmSettings()
    """The [servers](../guides/vllm.md) of `rollout.engine=vllm`."""
    gpus: Annotated[GpuSettings, PerHost] = GpuSettings()
    """What each process gets of [the GPUs](../guides/gpu.md#placement)."""
    scheduler: Annotated[SchedulerSettings, PerHost] = SchedulerSettings()
    """What starts the roles: this machine, or [a cluster](../guides/clusters.md)."""
    dashboard: Annotated[DashboardSettings | None, PerHost] = DashboardSettings()
    """The [page](../guides/dashboard.md) that `up` serves."""
    sinks: Annotated[SinkSettings, PerHost] = SinkSettings()
    """Where [metrics are sent](../guides/sinks.md) besides the log."""

    _unchosen: dict[str, Any] = PrivateAttr(default_factory=dict)
    """By key, the values that the plan's choices have replaced."""

    @property
    def choices(self) -> Choices:
        return {key: self._value(key) for key in self._unchosen}

    def with_choices(self, choices: Mapping[str, object]) -> Self:
        """A copy with these in force, in place of any earlier ones. They stay off the log."""
        stated = self._with_values(self._unchosen)
        chosen = stated._with_values(choices)
        chosen._unchosen = {key: stated._value(key) for key in choices}
        return chosen

    @property
    def as_stated(self) -> Self:
        return self.with_choices({})

    def is_silent_on(self, key: str) -> bool:
        """Whether the user left the key unset. A recipe that was stored states every key."""
        block, name = key.split(".")
        return name not in getattr(self, block).model_fields_set or self._value(key) is None

    def continuing(self, begun: "Recipe") -> Self:
        """Keeps the defaults that a stored run has from its release, unless they are set."""
        earlier = {"staleness.run_ahead": 2}
        if self.gateway and begun.gateway:
            earlier["rollout.max_new_tokens"] = REPLY_TOKENS
        kept = {k: v for k, v in earlier.items() if begun._value(k) == v and self.is_silent_on(k)}
        return self._with_values(kept) if kept else self

    def _value(self, key: str) -> Any:
        block, name = key.split(".")
        return getattr(getattr(self, block), name)

    def _with_values(self, values: Mapping[str, object]) -> Self:
        blocks: dict[str, Section] = {}
        for key, value in values.items():
            name, field = key.split(".")
            block = blocks.get(name) or getattr(self, name)
            kept = block.model_fields_set | block.model_dump(exclude_defaults=True).keys()
            own = {each: getattr(block, each) for each in kept}
            blocks[name] = block.model_validate(own | {field: value})
        return self.model_copy(update=blocks)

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
        """The reference model, if anything is measured against one."""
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
    def servers(self) -> ServerSettings:
        """The block of `rollout.engine`, if that has servers."""
        return self.vllm if self.rollout.engine == "vllm" else self.sglang

    def with_servers(self, gpus: float | None, **keys: object) -> Self:
        """A copy whose servers each get `gpus`, and have these keys in their block."""
        engine = self.servers.engine
        shares = self.gpus.model_copy(update={engine: gpus})
        return self.model_copy(
            update={engine: self.servers.model_copy(update=keys), "gpus": shares}
        )

    def for_evaluators_server(self) -> Self:
        """A copy whose servers are like the one that the evaluator starts."""
        servers, gpus = self.servers, self.gpus.evaluator
        is_alike = gpus is not None and gpus == self.gpus.shares[servers.engine]
        return self.with_servers(gpus, args=servers.args if is_alike else servers.args_for_any_gpus)

    @property
    def model_paths(self) -> list[str]:
        """The path of every model that the run loads."""
        paths: list[str | None] = [self.model.path]
        paths += [p for field, p in self.frozen_paths.items() if field not in self.frozen_urls]
        paths += [self.critic.path if self.critic else None, self.reward.model]
        paths += [each.path for each in self.chat_models.values()]
        return list(dict.fromkeys(filter(None, paths)))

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
        some = self.library_reward or any(self.data.own_rewards.values())
        all_sets = some and not self.data.without_a_reward
        return bool(self.reward.function or self.reward.model or all_sets)

    @property
    def library_reward(self) -> str | None:
        """The function that scores generated rows, unless their set has a reward of its own."""
        replaced = self.reward.function and names_generators(self.data.train)
        unused = replaced or (self.agent and self.agent.remote)
        return SCORER if self.data.generators and not unused else None

    @property
    def reviews(self) -> bool:
        """Whether a judge or a group reward adds to each rollout's own."""
        return bool(self.reward.group or (self.judge and self.judge.rubric))

    @property
    def plays_seeds(self) -> bool:
        """Whether the tasks are seeds for an environment's `reset`."""
        own_tasks = self.environment is not None and self.data.train == FROM_ENVIRONMENT
        return own_tasks and not (self.environment and self.environment.verifiers)

    @property
    def offers_tools(self) -> bool:
        """Whether the environment surely has tools, so that the model's calls must be readable."""
        return not (self.environment is None or self.environment.library or self.plays_seeds)

    @property
    def tau2(self) -> Tau2Settings | None:
        return self.environment.tau2 if self.environment else None

    @property
    def chat_models(self) -> dict[str, ChatModelSettings]:
        """By its block's key, each model that is asked and not trained."""
        blocks = {"user": self.user, "judge": self.judge}
        if self.synth:
            blocks |= {"synth.writer": self.synth.writer, "synth.agent": self.synth.agent}
        return {key: settings for key, settings in blocks.items() if settings}

    @property
    def promotes(self) -> bool:
        return self.gateway is not None and self.gateway.serve == "promoted"

    @property
    def offers_shares(self) -> bool:
        """Whether each trainer rank keeps its share of two versions in memory, for servers."""
        return self.rollout.on_servers and not (self.lora or self.promotes)

    @property
    def follows_waits(self) -> bool:
        """Whether more tickets are opened while rollouts wait."""
        has_workers = self.data.has_tasks and not (self.agent and self.agent.remote)
        may_grow = self.staleness.most_ahead > self.staleness.least_ahead
        return may_grow and has_workers and not self.offline

    @property
    def lag_limit(self) -> int:
        # Data never ages. A rating may come hours late, so an online run relies on the masks.
        unlimited = self.offline or (self.online and self.staleness.max_lag is None)
        return NO_LAG_LIMIT if unlimited else self.staleness.lag_limit

    @property
    def batch_wait(self) -> float | None:
        return self.train.batch_wait or (ONLINE_BATCH_WAIT if self.online else None)

    @model_validator(mode="before")
    @classmethod
    def _an_agent_gets_a_gateway(cls, fields: Any) -> Any:
        # An environment takes an agent's place.
        if isinstance(fields, dict) and fields.get("environment") and not fields.get("agent"):
            fields = fields | {"agent": {"remote": False}}
        if isinstance(fields, dict) and fields.get("agent") and fields.get("gateway") is None:
            return fields | {"gateway": {}}
        return fields

    @model_validator(mode="before")
    @classmethod
    def _an_environment_may_bring_its_tasks(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or fields.get("synth"):
            return fields
        environment, data = dict(fields.get("environment") or {}), fields.get("data") or {}
        able = any(map(environment.get, ("function", "textarena", "openenv", "verifiers")))
        if able and isinstance(data, dict) and not (data.get("train") or data.get("mix")):
            return fields | {"data": data | {"train": FROM_ENVIRONMENT}}
        return fields

    @model_validator(mode="before")
    @classmethod
    def _the_algorithm_gives_defaults(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            for key, value in preset_of(fields.get("algorithm")).items():
                fields = with_default(fields, key, value)
        return fields

    @model_validator(mode="wrap")
    @classmethod
    def _agents_get_longer_replies(
        cls, fields: Any, validate: ModelWrapValidatorHandler[Self]
    ) -> Self:
        serves = isinstance(fields, dict) and (
            fields.get("agent") or fields.get("environment") or fields.get("gateway") is not None
        )
        if not serves:
            return validate(fields)
        longer = with_default(fields, "rollout.max_new_tokens", AGENT_REPLY_TOKENS)
        recipe = validate(longer)
        if longer["rollout"] != fields.get("rollout"):
            recipe.rollout.model_fields_set.discard("max_new_tokens")  # for `is_silent_on`
        return recipe

    @model_validator(mode="after")
    def _the_sections_fit_together(self) -> Self:
        for problem in conflicts(self):
            raise ValueError(problem)
        return self

    def warnings(self) -> list[str]:
        return list(unwise_settings(self))
