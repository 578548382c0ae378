"""How a request's reply is sampled, and which limit is to blame if it is cut."""

import secrets
from dataclasses import replace
from typing import NamedTuple

from rollstream.engines.interface import Sampling
from rollstream.producers.gateway.chat_request import ChatRequest
from rollstream.producers.gateway.context import GatewayContext
from rollstream.producers.gateway.conversation import Conversation
from rollstream.producers.gateway.untrained import GREEDY

# Below this the engine's arithmetic fails, and a caller means greedy anyway.
_LOWEST_TEMPERATURE = 1e-4


class Limit(NamedTuple):
    tokens: int
    name: str


def reply_limit(desk: GatewayContext, ask: ChatRequest, prompt_tokens: int) -> Limit:
    """The tightest limit on the reply. Of equal ones, the one that is hardest to raise."""
    most, context = desk.recipe.rollout.max_new_tokens, desk.context_length
    limits = [
        Limit(context - prompt_tokens, f"the end of the model's context ({context} tokens)"),
        Limit(most, f"rollout.max_new_tokens ({most})"),
    ]
    if total := ask.max_total_tokens:
        environment = desk.recipe.environment
        ours = environment and environment.max_tokens == total
        name = f"environment.max_tokens ({total})" if ours else "the request's max_total_tokens"
        limits.append(Limit(total - prompt_tokens, name))
    if ask.max_tokens:
        limits.append(Limit(ask.max_tokens, "the request's own limit, such as max_tokens"))
        if ask.max_tokens > most:
            ask.notice(f"rollout.max_new_tokens limits a reply to {most} tokens")
    return min(limits, key=lambda limit: limit.tokens)


def sampling_for(
    desk: GatewayContext, ask: ChatRequest, session: Conversation | None, limit: Limit
) -> Sampling:
    """In a task's rollout the recipe decides. Elsewhere it gives the request's defaults."""
    rollout = desk.recipe.rollout
    recipes = Sampling(
        max_new_tokens=limit.tokens,
        temperature=desk.settings.temperature or rollout.temperature,
        top_p=rollout.top_p,
        top_k=rollout.top_k,
        seed=secrets.randbits(62),
        routes=desk.recipe.moe.routing_replay,
    )
    if session and session.is_task:
        _notice_what_is_overruled(desk, ask, recipes)
        return recipes
    temperature = recipes.temperature if ask.temperature is None else ask.temperature
    if forced := desk.settings.temperature:
        if temperature != forced:
            ask.notice(f"gateway.temperature ({forced:g}) overrides the request's")
        temperature = forced
    if temperature < _LOWEST_TEMPERATURE:
        temperature = 0
        ask.notice(GREEDY)
    if ask.seed is not None and session and session.slot and session.slot.group_size > 1:
        ask.notice("one seed makes a group's sessions alike: gateway.ignore=seed passes it over")
    return replace(
        recipes,
        temperature=temperature,
        top_p=recipes.top_p if ask.top_p is None else max(ask.top_p, 1e-9),
        top_k=ask.top_k or recipes.top_k,
        seed=recipes.seed if ask.seed is None else ask.seed,
        frequency_penalty=ask.frequency_penalty,
        presence_penalty=ask.presence_penalty,
    )


def _notice_what_is_overruled(desk: GatewayContext, ask: ChatRequest, used: Sampling) -> None:
    """The notices leave out the request's values, so that each is announced once."""
    block = "gateway" if desk.settings.temperature else "rollout"
    reasons = {
        "temperature": f"{block}.temperature is {used.temperature:g}",
        "top_p": f"rollout.top_p is {used.top_p:g}",
        "top_k": f"rollout.top_k is {used.top_k or 'unset'}",
        "frequency_penalty": "rollouts have no penalties",
        "presence_penalty": "rollouts have no penalties",
        "seed": "it would make a group's rollouts alike",
    }
    for name, reason in reasons.items():
        if getattr(ask, name) not in (None, getattr(used, name)):
            ask.notice(f"in a task's rollout, a request's {name} is passed over: {reason}")
