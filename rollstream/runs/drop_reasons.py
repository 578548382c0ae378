"""What each reason of a drop means, and which setting bears on it."""

_EPISODE = "Something other than the policy broke the episode"
_NO_RECORD = "The record does not belong on its topic."
_BAD_ITEM = "It kept ending a role, or it failed a step"

MEANINGS = {
    "no_signal": "No rollout did better than another, so the group teaches nothing.",
    "stale": "It was sampled more than staleness.max_lag versions before it could be trained.",
    "all_masked": "No token was left to train on: rejection_sampling kept none, or every rollout "
    "is marked as masked.",
    "no_pair": "The objective needs two rollouts with unequal rewards.",
    "unscored": "It passed the masker before a resume added a reference or a teacher.",
    "too_long": "It does not fit data.max_tokens or the model's context.",
    "empty": "The row has no reply to train on.",
    "identical": "The row's two replies are the same.",
    "labelled_bad": "The row's reply is labelled as bad, and SFT learns only from good ones.",
    "no_media": "The row needs an image or another file that the run cannot give to the model.",
    "unknown_version": "It names a version that is not committed.",
    "crowded_out": "Too many outside groups or conversations were open at once.",
    "below_floor": "Its ticket expired after a record claimed that it was closed, as records "
    "copied from another run do.",
    "lost": "The log lost its tail, and with it the group, its step or its sampling version.",
    "crashed": f"{_BAD_ITEM}.",
    "out_of_memory": f"{_BAD_ITEM}, for lack of memory.",
    "not_finite": f"{_BAD_ITEM}, with a number that is not finite.",
    "function_error": f"{_BAD_ITEM}, with an error in a function that the recipe names.",
    "forgotten": "rollstream forget has erased it.",
    "unrated": "No rating came in time.",
    "expired": "It did not finish within rollout.deadline.",
    "reward_error": "The reward function raised an error, or returned no number.",
    "reward_timeout": "The reward function ran for longer than reward.timeout.",
    "bad_task": "The chat template refused the prompt, the prompt fills the context, or the task "
    "cannot be set up.",
    "environment_error": f"{_EPISODE}: the environment.",
    "user_error": f"{_EPISODE}: the simulated user.",
    "checker_error": f"{_EPISODE}: the checker.",
    "judge_error": f"{_EPISODE}: the judge.",
    "overflow": "The episode reached a limit, and environment.overflow is drop.",
    "nothing_sampled": "It has no sampled token to train on.",
    "agent_error": "The agent failed, or gave no reward.",
    "abandoned": "The agent's session was silent for agent.idle_timeout.",
    "client_gone": "The client left before its reply was complete.",
    "engine_failed": "The engine failed before the reply was complete.",
    "role_unrated": "No reward reached one of the rollout's roles, so its turns are context.",
    "reply_lost": "A recorded reply did not reach the agent.",
    "redacted": "The hook changed a reply, so the gateway kept its turn out of the trajectory.",
    "branches_left_out": "Some turns did not fit into the trajectory.",
    "unreadable": "The record is garbage, or truncated.",
    "unknown_format": "The record has a format that this release does not know.",
    "unknown_type": _NO_RECORD,
    "wrong_topic": _NO_RECORD,
    "invalid": "A field of the record is missing or wrong.",
    "out_of_vocabulary": "It has a token that the model does not.",
    "bad_token_set": "A token is not in its own allowed set.",
    "bad_logprob": "A log-prob is above 0.",
    "other_temperature": "It was sampled at a temperature other than 1, which a frozen model's "
    "server cannot score.",
    "constrained": "It was sampled under a grammar, which a frozen model's server cannot score.",
    "bad_image": "An image is missing from the run or does not fit its tokens, or model.images is "
    "not set.",
    "too_large": "It is over a limit of the log's records.",
    "second_reward": "Its rollout already had another reward, and the first one counts.",
    "second_attempt": "Another rollout had already filled its slot.",
    "late": "Its group was already closed.",
}


def meaning_of(reason: str) -> str:
    return MEANINGS.get(reason, "The rollout's producer gave this reason.")
