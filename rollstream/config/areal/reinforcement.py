"""Carries over the settings of RL: sampling, advantages, the loss, and the models beside them."""

from typing import Any

from rollstream.config.areal.draft import RecipeDraft

_MAX_RUN_AHEAD = 1024
_NO_TOP_K = 1_000_000  # above any vocabulary
_LAMBDA_RULES = {
    "vapo_length_adaptive_gae": ("vapo", "alpha"),
    "relative_position_gae_lambda": ("relative_position", "q"),
}


def carry_reinforcement(draft: RecipeDraft) -> None:
    for step in (_sampling, _advantages, _norms, _lambda, _loss, _proximal, _critic, _teacher):
        step(draft)
    draft.settings["algorithm"] = _nearest_name(draft.settings)


def _sampling(draft: RecipeDraft) -> None:
    config, settings = draft.config, draft.settings
    draft.carry("rollout.group_size", "gconfig.n_samples")
    draft.carry_all("rollout", "gconfig", "max_new_tokens temperature top_p")
    if 0 < config["gconfig.top_k"] < _NO_TOP_K:
        draft.carry("rollout.top_k", "gconfig.top_k")
    if config["actor.temperature"] != settings["rollout.temperature"]:
        draft.lost["actor.temperature"] = "log-probs always use the temperature of the sampling"
    if config["rollout.consumer_batch_size"] != settings["train.groups_per_step"]:
        draft.lost["rollout.consumer_batch_size"] = "staleness is counted in training batches"
    if draft.carry("staleness.run_ahead", "rollout.max_head_offpolicyness") > _MAX_RUN_AHEAD:
        settings["staleness.run_ahead"] = _MAX_RUN_AHEAD
        draft.lost["rollout.max_head_offpolicyness"] = f"cut to the most there is, {_MAX_RUN_AHEAD}"


def _advantages(draft: RecipeDraft) -> None:
    config, settings = draft.config, draft.settings
    settings["advantage.drop_no_signal"] = False  # AReaL's filter is an argument in Python
    draft.carry_all("advantage", "actor", "reward_bias reward_scaling reward_clip kl_ctl")
    draft.carry_all("advantage", "actor", "kl_estimator mask_no_eos_with_zero")
    draft.carry_all("advantage", "actor", "discount gae_timestep_unit overlong_reward_penalty")
    if settings["advantage.reward_clip"] == float("inf"):
        settings["advantage.reward_clip"] = None
    penalised = settings["advantage.overlong_reward_penalty"]
    for name in ("overlong_tokens", "overlong_penalty_factor"):
        if config[f"actor.{name}"] is not None and penalised:
            draft.carry(f"advantage.{name}", f"actor.{name}")
    if config["actor.max_new_tokens"] != settings["rollout.max_new_tokens"] and penalised:
        draft.lost["actor.max_new_tokens"] = "the penalty counts back from rollout.max_new_tokens"
    if not settings["advantage.kl_ctl"]:
        draft.idle.add("ref")
        return
    draft.carry_model("reference.path", "ref.path")
    if not config.has("ref"):
        draft.notes.append("kl_ctl is above 0 with no ref, so the starting model is the reference")


def _norms(draft: RecipeDraft) -> None:
    config, settings = draft.config, draft.settings
    for name in ("reward_norm", "adv_norm"):
        ours, theirs = f"advantage.{name}", f"actor.{name}"
        settings[ours] = {} if config.has(theirs) else None
        if settings[ours] is None:
            continue
        draft.carry_all(ours, theirs, "mean_level mean_leave1out std_level std_unbiased eps")
        grouped = "group" in (settings[f"{ours}.mean_level"], settings[f"{ours}.std_level"])
        if config[f"{theirs}.group_size"] != settings["rollout.group_size"] and grouped:
            draft.lost[f"{theirs}.group_size"] = "a group is always all the samples of one prompt"
    if not config["gconfig.reward_normalization"]:
        return
    if settings["advantage.reward_norm"] is not None:
        draft.lost["gconfig.reward_normalization"] = "rewards are normalised once, by reward_norm"
        return
    norm = {"mean_level": "group", "std_level": "group", "std_unbiased": False, "eps": 1e-8}
    settings["advantage.reward_norm"] = {}
    settings |= {f"advantage.reward_norm.{name}": value for name, value in norm.items()}
    draft.notes.append(
        "gconfig.reward_normalization became advantage.reward_norm, "
        "which acts after the bias, scaling and clip, not before"
    )


def _lambda(draft: RecipeDraft) -> None:
    given = draft.config["actor.gae_lambda"]
    if rule := _LAMBDA_RULES.get(given.rpartition(".")[2]):
        draft.settings["advantage.gae_lambda_by_length"] = rule[0]
        draft.carry("advantage.gae_lambda_parameter", f"actor.gae_lambda_kwargs.{rule[1]}")
    elif "." in given and all(map(str.isidentifier, given.split("."))):
        reason = "a function of your own for lambda cannot be called: see advantage.function"
        draft.lost |= dict.fromkeys(("actor.gae_lambda", "actor.gae_lambda_kwargs"), reason)
    else:
        try:
            draft.settings["advantage.gae_lambda"] = float(given)
        except ValueError:
            raise draft.config.error("actor.gae_lambda must be a number or a function") from None
        draft.idle.add("actor.gae_lambda_kwargs")


def _loss(draft: RecipeDraft) -> None:
    kinds = [kind for kind in ("sapo", "cispo") if draft.config[f"actor.use_{kind}_loss"]]
    if len(kinds) > 1:
        raise draft.config.error("actor.use_sapo_loss and actor.use_cispo_loss exclude each other")
    draft.settings["loss.type"] = kinds[0] if kinds else "ppo"
    draft.carry("train.minibatches", "actor.ppo_n_minibatches")
    draft.carry_all("loss", "actor", "eps_clip eps_clip_higher c_clip importance_sampling_level")
    draft.carry_all("loss", "actor", "sapo_tau_pos sapo_tau_neg use_decoupled_loss")


def _proximal(draft: RecipeDraft) -> None:
    config, settings = draft.config, draft.settings
    decoupled, masked = settings["loss.use_decoupled_loss"], config.has("actor.rejection_sampling")
    settings["rejection_sampling"] = {} if decoupled and masked else None
    if config["actor.recompute_logprob"] and not decoupled:
        draft.lost["actor.recompute_logprob"] = (
            "without the decoupled loss the ratio is to the sampler's log-probs; "
            "loss.use_decoupled_loss=true recomputes them, and weighs the difference"
        )
    if not decoupled:
        draft.idle |= {"actor.prox_logp_method", "actor.rejection_sampling"}
    elif draft.carry("loss.prox_logp_method", "actor.prox_logp_method") == "reuse_train_logp":
        settings |= {"loss.prox_logp_method": "recompute", "train.minibatches": 1}
    if decoupled and masked:
        names = "level action metric agg lower upper"
        draft.carry_all("rejection_sampling", "actor.rejection_sampling", names)
    elif decoupled:
        draft.notes.append("the decoupled loss applies its importance weight even without a mask")
    if settings.get("loss.prox_logp_method") in ("recompute", "metrics"):
        draft.carry("loss.m2_threshold", "actor.m2_threshold")
    elif config["actor.m2_threshold"] is not None:
        draft.lost["actor.m2_threshold"] = "it needs the decoupled loss with recomputed log-probs"


def _critic(draft: RecipeDraft) -> None:
    config, settings = draft.config, draft.settings
    if not config.has("critic"):
        return
    settings["critic"] = {}
    draft.carry("critic.eps_clip", "critic.eps_clip")
    draft.carry_model("critic.path", "critic.path")
    if config.has("critic.optimizer"):
        draft.carry("critic.lr", "critic.optimizer.lr")
    if config["critic.ppo_n_minibatches"] != settings["train.minibatches"]:
        draft.lost["critic.ppo_n_minibatches"] = "the critic takes the policy's minibatches"
    draft.notes.append(
        "but for its rate, the critic has the policy's optimiser settings, schedule and "
        "minibatches, also where AReaL would give it defaults of its own"
    )


def _teacher(draft: RecipeDraft) -> None:
    config = draft.config
    if not config.has("teacher"):
        return
    path = "teacher.path" if config["teacher.path"] else "teacher.train.path"
    if not draft.carry("teacher.path", path):
        raise config.error("teacher needs a path")
    draft.carry_all("teacher", "teacher", "rl_loss_weight distill_loss_weight")
    if draft.settings["teacher.rl_loss_weight"]:
        draft.notes.append(
            "beside the RL loss, AReaL's distillation term has a gradient that ignores the "
            "teacher; here it follows the teacher, so check teacher.distill_loss_weight"
        )


def _nearest_name(settings: dict[str, Any]) -> str:
    """The nearest preset. It is only a label: the recipe states each key that differs from it."""
    mean, std = (settings.get(f"advantage.reward_norm.{each}_level") for each in ("mean", "std"))
    penalised = settings["advantage.kl_ctl"] and settings["advantage.adv_norm"] is not None
    signs = {
        "distill": settings.get("teacher.rl_loss_weight") == 0,
        "ppo": "critic" in settings,
        "sapo": settings["loss.type"] == "sapo",
        "cispo": settings["loss.type"] == "cispo",
        "m2po": settings.get("loss.m2_threshold"),
        "gspo": settings["loss.importance_sampling_level"] == "sequence",
        "dapo": settings["advantage.overlong_reward_penalty"],
        "rloo": mean == "group" and settings.get("advantage.reward_norm.mean_leave1out"),
        "reinforce_pp": penalised and settings["advantage.reward_norm"] is None,
        "reinforce_pp_baseline": penalised and (mean, std) == ("group", None),
        "dr_grpo": (mean, std) == ("group", None),
        "lite_ppo": (mean, std) == ("group", "batch"),
    }
    return next((name for name, fits in signs.items() if fits), "grpo")
