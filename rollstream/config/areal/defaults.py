"""The keys of AReaL's that are read, each with AReaL's default. A type stands for a null."""


def _under(block: str, **defaults: object) -> dict[str, object]:
    return {f"{block}.{name}": default for name, default in defaults.items()}


def _norm(block: str) -> dict[str, object]:
    levels = _under(block, mean_level="batch", std_level="batch")
    return levels | _under(block, mean_leave1out=False, std_unbiased=True, eps=1e-5, group_size=1)


def _generation(block: str) -> dict[str, object]:
    lengths = _under(block, n_samples=1, max_new_tokens=16_384, max_tokens=32_768)
    sampling = _under(block, temperature=1.0, top_p=1.0, top_k=100_000_000, greedy=False)
    return lengths | sampling | _under(block, reward_normalization=False)


DEFAULTS: dict[str, object] = {
    "experiment_name": str,
    "trial_name": str,
    "seed": 1,
    "total_train_epochs": 1,
    "total_train_steps": int,
    "tokenizer_path": "",
    "workflow": str,
    **_under("train_dataset", path=str, type=str, split=str, batch_size=1, max_length=int),
    **_under("valid_dataset", path=str, split=str, max_length=int),
    **_under("evaluator", freq_epochs=int, freq_steps=int, freq_secs=float),
    **_under("recover", freq_steps=int),
    **_under("stats_logger.wandb", mode="disabled", project=str, entity=str),
    **_generation("gconfig"),
    **_generation("eval_gconfig"),
    **_under("rollout", max_head_offpolicyness=0, consumer_batch_size=1),
    **_under("rollout.agent", mode="inline", turn_discount=1.0, session_timeout_seconds=3600.0),
    **_under("actor", path="", dtype="bfloat16", gradient_checkpointing=False, is_critic=False),
    **_under("actor", use_lora=False, lora_rank=32, lora_alpha=16.0, target_modules=list),
    **_under("actor.mb_spec", max_tokens_per_mb=int),
    **_under("actor.optimizer", lr=1e-3, weight_decay=0.01, beta1=0.9, beta2=0.999, eps=1e-8),
    **_under("actor.optimizer", lr_scheduler_type="constant", min_lr_ratio=0.0),
    **_under("actor.optimizer", warmup_steps_proportion=0.001, warmup_steps=int),
    **_under("actor.optimizer", gradient_clipping=1.0),
    **_under("actor", beta=0.1, loss_type="sigmoid"),
    **_under("actor", ppo_n_minibatches=4, eps_clip=0.2, eps_clip_higher=float, c_clip=float),
    **_under("actor", m2_threshold=float, importance_sampling_level="token", use_cispo_loss=False),
    **_under("actor", use_sapo_loss=False, sapo_tau_pos=1.0, sapo_tau_neg=1.05),
    **_under("actor", use_decoupled_loss=False, recompute_logprob=False),
    **_under("actor", prox_logp_method="recompute", temperature=1.0, max_new_tokens=1024),
    **_under("actor", reward_scaling=1.0, reward_bias=0.0, reward_clip=20.0),
    **_under("actor", overlong_reward_penalty=False, mask_no_eos_with_zero=False),
    **_under("actor", overlong_tokens=int, overlong_penalty_factor=float),
    **_under("actor", kl_ctl=0.1, kl_estimator="k1"),
    **_under("actor", discount=1.0, gae_lambda="1.0", gae_timestep_unit="token"),
    **_under("actor.gae_lambda_kwargs", alpha=float, q=float),
    **_norm("actor.reward_norm"),
    **_norm("actor.adv_norm"),
    **_under("actor.rejection_sampling", level="token", action="mask", metric="ratio", agg="mean"),
    **_under("actor.rejection_sampling", lower=float, upper=5.0),
    **_under("ref", path=""),
    **_under("critic", path="", eps_clip=0.5, ppo_n_minibatches=4),
    **_under("critic.optimizer", lr=1e-3),
    **_under("teacher", path="", rl_loss_weight=1.0, distill_loss_weight=0.005),
    **_under("teacher.train", path=""),
}

# Here a null means "none", where elsewhere AReaL refuses it.
NULLABLE = {
    *(f"actor.{n}_norm.{level}_level" for n in ("reward", "adv") for level in ("mean", "std")),
    *(key for key, default in DEFAULTS.items() if isinstance(default, type)),
}
