"""The recipe's sections for the mathematics: advantages, masks, losses and the models they need."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rollstream.schemas.recipe_base import AtLeastOne, FunctionName, Positive, Section, Text, Url

Level = Literal["batch", "group"]
KlEstimator = Literal["k1", "k2", "k3"]
Weight = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]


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
    overlong_reward_penalty: bool = False
    overlong_tokens: AtLeastOne | None = None
    overlong_penalty_factor: Weight = 1.0
    mask_no_eos_with_zero: bool = False
    kl_ctl: Weight = 0.0
    kl_estimator: KlEstimator = "k1"
    discount: Share = 1.0
    gae_lambda: Share = 1.0
    gae_lambda_by_length: Literal["vapo", "relative_position"] | None = None
    gae_lambda_parameter: Positive | None = None
    gae_timestep_unit: Literal["token", "turn"] = "token"
    function: FunctionName | None = None

    @property
    def group_relative(self) -> bool:
        """Whether a rollout is judged against the others of its group."""
        norms = (self.reward_norm, self.adv_norm)
        return any(norm is not None and norm.mean_level == "group" for norm in norms)

    @model_validator(mode="after")
    def _a_rule_for_lambda_has_its_parameter(self) -> Self:
        rule, parameter = self.gae_lambda_by_length, self.gae_lambda_parameter
        if (rule is None) != (parameter is None):
            raise ValueError("gae_lambda_by_length and gae_lambda_parameter are set together")
        if rule == "relative_position" and parameter and parameter > 1:
            raise ValueError("gae_lambda_parameter must be at most 1 for relative_position")
        return self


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
    type: Literal["ppo", "sapo", "cispo"] = "ppo"
    eps_clip: Weight = 0.2
    eps_clip_higher: Weight | None = None
    c_clip: Annotated[float, Field(gt=1)] | None = None
    importance_sampling_level: Literal["token", "sequence"] = "token"
    sapo_tau_pos: Positive = 1.0
    sapo_tau_neg: Positive = 1.05
    m2_threshold: Positive | None = None
    use_decoupled_loss: bool = True
    prox_logp_method: Literal["recompute", "loglinear", "linear", "metrics"] = "recompute"
    kl_weight: Weight = 0.0
    kl_estimator: Literal["k2", "k3"] = "k3"  # the gradient of k1 ignores the reference
    entropy_bonus: Weight = 0.0
    beta: Positive = 0.1
    function: FunctionName | None = None
    mask_function: FunctionName | None = None

    @property
    def recomputes_prox(self) -> bool:
        return self.use_decoupled_loss and self.prox_logp_method in ("recompute", "metrics")

    @model_validator(mode="after")
    def _the_parts_fit_together(self) -> Self:
        if self.type == "sapo" and self.use_decoupled_loss:
            raise ValueError("type sapo needs use_decoupled_loss=false")
        if self.type == "cispo" and not self.eps_clip_higher:
            raise ValueError("type cispo needs an eps_clip_higher above 0")
        if self.type == "cispo" and self.importance_sampling_level == "sequence":
            raise ValueError("type cispo needs importance_sampling_level=token")
        if self.m2_threshold and not self.recomputes_prox:
            raise ValueError(
                "m2_threshold ranks a minibatch's tokens before it is trained, so it needs "
                "use_decoupled_loss=true and prox_logp_method=recompute"
            )
        if self.prox_logp_method != "recompute" and not self.use_decoupled_loss:
            raise ValueError("prox_logp_method needs use_decoupled_loss=true")
        return self


class ReferenceSettings(Section):
    path: Text | None = None
    sharded: bool = False
    url: Url | None = None


class TeacherSettings(Section):
    path: Text
    sharded: bool = False
    url: Url | None = None
    distill_loss_weight: Positive = 0.005
    rl_loss_weight: Weight = 1.0


class CriticSettings(Section):
    path: Text | None = None
    lr: Weight | None = None
    eps_clip: Positive = 0.5
    loss_type: Literal["mse", "huber"] = "mse"


class LoraSettings(Section):
    rank: Annotated[int, Field(ge=1, le=4096)] = 16
    alpha: Positive = 32
    target_modules: list[Text] = []
