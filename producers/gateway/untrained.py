"""Why a reply that was served teaches nothing, and what to change."""

from collections.abc import Sequence

from rollstream.engines.interface import Sampling
from rollstream.schemas.conversations import Turn
from rollstream.schemas.rollouts import Segment

GREEDY = "a reply at temperature 0 teaches nothing: gateway.temperature overrides it"
ONE_SEED = "one seed makes a group's sessions alike: gateway.ignore=seed passes it over"
REDACTED = "a reply that gateway.redact changes is kept as text only, and teaches nothing"
FORWARDED = (
    "a reply from the provider teaches nothing: gateway.forward.policy_share is the share of "
    "conversations that the policy answers"
)
NO_CALL = (
    "the agent made no call that the gateway answered: its client may have a response cache, "
    "which must be off, or use another base URL than it was given"
)
UNDELIVERED = "no reply reached the agent: it hung up, as at a timeout, or the engine failed"
UNRECORDED = {
    "store_false": "a request with store: false is not recorded, so it teaches nothing: "
    "gateway.ignore=store overrides it",
    "redaction_failed": "gateway.redact failed, so the turn was served and not recorded",
    "broker_down": "the broker was out of reach, and gateway.when_broker_down is serve",
    "store_down": "the store was out of reach, and gateway.when_broker_down is serve",
}


def why_not_sampled(segments: Sequence[Segment], sampling: Sampling, engine: str) -> str | None:
    """Why a reply teaches nothing, or None if some token of it is trained on."""
    if any(each.sampled for each in segments):
        return None
    if not sampling.temperature:
        return GREEDY
    if all(each.forced for each in segments):
        return (
            "a reply whose every token is forced teaches nothing: let the request's schema or "
            "tool_choice leave the model a choice"
        )
    if engine == "sglang" and (sampling.frequency_penalty or sampling.presence_penalty):
        return (
            "on SGLang, a reply with penalties is trained only at temperature 1, without a schema "
            "and under the newest weights: gateway.ignore=[frequency_penalty,presence_penalty] "
            "passes them over"
        )
    if engine == "sglang" and sampling.top_k == 1 and sampling.temperature != 1:
        return (
            "on SGLang, a reply with top_k 1 is trained only at temperature 1: "
            "change rollout.top_k, or set gateway.ignore=top_k"
        )
    under = " under a schema or a forced tool_choice" if sampling.grammar else ""
    return (
        f"rollout.engine ({engine.rpartition('/')[2]}) gave no log-probs for a reply{under}, "
        "so it teaches nothing: the local engine gives them"
    )


def why_untrained(turn: Turn) -> str | None:
    if any(each.sampled for each in turn.segments):
        return None
    return turn.untrained or (FORWARDED if turn.forwarded else "a reply has no log-probs")
